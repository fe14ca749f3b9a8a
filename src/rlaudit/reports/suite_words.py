"""The wording of a suite's result."""

from rlaudit.suites.result import Entry, SuiteResult

_AUDITS = {
    "check": "Check",
    "trace": "Trace",
    "verify": "Ownership",
    "lineage": "Lineage",
    "privacy": "Privacy",
    "scan": "Backdoor",
}


def audit_name(entry: Entry) -> str:
    return _AUDITS.get(entry.audit, entry.audit)


def entry_title(entry: Entry) -> str:
    return f"{audit_name(entry)}, {entry.policy}: {entry.verdict.replace('_', ' ')}"


def correction(result: SuiteResult) -> str:
    bound = "at most" if result.p_value_kind == "exact" else "at most about"
    if not (count := sum(entry.audit != "check" for entry in result.audits)):
        return "A check leaves nothing to chance, so there is no correction."
    return (
        f"Each audit ran at alpha {result.alpha:g} / {count} (Bonferroni), so the chance of any "
        f"false finding is {bound} {100 * result.alpha:g}%."
    )
