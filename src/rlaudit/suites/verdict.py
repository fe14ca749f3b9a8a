"""A suite's verdict and exit status, from those of its audits."""

from collections import Counter
from collections.abc import Collection, Sequence

from rlaudit.core.results import Verdict
from rlaudit.suites.result import Entry

_WORDS = {
    "finding": "with a finding",
    "not_audited": "not audited",
    "inconclusive": "inconclusive",
    "no_finding": "with no finding",
}


def suite_verdict(verdicts: Collection[str]) -> tuple[Verdict, int]:
    if "finding" in verdicts:
        return "finding", 1
    if "not_audited" in verdicts:
        return "inconclusive", 2
    if "inconclusive" in verdicts:
        return "inconclusive", 3
    return "no_finding", 0


def tally(verdicts: Sequence[str]) -> str:
    counts = Counter(verdicts)
    parts = (f"{counts[verdict]} {words}" for verdict, words in _WORDS.items() if counts[verdict])
    noun = "audit" if len(verdicts) == 1 else "audits"
    return f"{len(verdicts)} {noun} in all: {', '.join(parts)}."


def correction_warning(entry: Entry, alpha: float) -> str | None:
    """A warning if only the correction prevents a finding, as adding policies could hide one."""
    result = entry.result
    if result is None or result.p_value is None or not result.alpha < result.p_value <= alpha:
        return None
    return (
        f"The {entry.audit} audit of {entry.policy} has a p-value of {result.p_value:.2g}, which "
        f"is below alpha {alpha:g} only before the correction. Audit it again, alone, on new data "
        "or with another seed."
    )
