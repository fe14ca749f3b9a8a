"""What many audits amount to."""

from collections import Counter
from typing import Any

from rlaudit.core.results import Verdict
from rlaudit.suites.result import Entry

# The first that occurs gives the suite its verdict and its exit status.
_OUTCOMES: dict[str, tuple[Verdict, int, str]] = {
    "finding": ("finding", 1, "with a finding"),
    "not_audited": ("inconclusive", 2, "not audited"),
    "inconclusive": ("inconclusive", 3, "inconclusive"),
    "no_finding": ("no_finding", 0, "with no finding"),
}


def judge(entries: list[Entry], alpha: float) -> dict[str, Any]:
    """The fields of a result that state the verdict."""
    counts = Counter[str](entry.verdict for entry in entries)
    present = [outcome for outcome in _OUTCOMES if counts[outcome]]
    verdict, status, _ = _OUTCOMES[present[0]]
    tally = ", ".join(f"{counts[outcome]} {_OUTCOMES[outcome][2]}" for outcome in present)
    results = [entry.result for entry in entries if entry.result is not None]
    exact = all(result.p_value_kind == "exact" for result in results)
    p_values = [e.corrected_p_value for e in entries if e.corrected_p_value is not None]
    power = "Each audit says what it could have seen. The more there are, the less that is."
    if verdict == "inconclusive":
        power = "Repair what was not audited, and do what each inconclusive audit asks for."
    return {
        "verdict": verdict,
        "status": status,
        "summary": f"{len(entries)} audit{'s' * (len(entries) > 1)} in all: {tally}.",
        "p_value": min(p_values, default=None),
        "p_value_kind": "exact" if exact else "approximate",
        "null": "The null hypothesis of every audit holds.",
        "power": power,
        "warnings": [warning for entry in entries if (warning := _near_miss(entry, alpha))],
    }


def _near_miss(entry: Entry, alpha: float) -> str | None:
    """A longer list of policies must not quietly open the gate."""
    result = entry.result
    if result is None or result.p_value is None or not result.alpha < result.p_value <= alpha:
        return None
    return (
        f"The {entry.audit} audit of {entry.policy} has a p-value of {result.p_value:.2g}, which "
        f"is below alpha {alpha:g} only before the correction. Audit it again, alone, on new data "
        "or with another seed."
    )
