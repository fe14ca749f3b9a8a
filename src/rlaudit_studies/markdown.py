"""Tables for the studies' reports."""

from collections.abc import Sequence

from rlaudit.core.results import Verdict
from rlaudit_studies.clustered import clustered_interval

Row = Sequence[str]
VERDICT_ORDER = "findings / inconclusive / no finding"


def table(title: str, header: Row, rows: Sequence[Row]) -> str:
    """Without the columns that are empty, and nothing at all without figures."""
    used = [i for i in range(len(header)) if any(row[i] for row in rows)]
    lines = [header, ["---"] * len(header), *rows]
    body = "\n".join(f"| {' | '.join(line[i] for i in used)} |" for line in lines)
    return f"### {title}\n\n{body}" if len(used) > 1 else ""


def share(hits: Sequence[int], trials: Sequence[int]) -> str:
    return f"{sum(hits)} of {sum(trials)} ({percent_interval(hits, trials)})"


def verdict_counts(verdicts: Sequence[Verdict]) -> str:
    """The three counts in `VERDICT_ORDER`, and nothing at all without verdicts."""
    counts = (verdicts.count(verdict) for verdict in ("finding", "inconclusive", "no_finding"))
    return " / ".join(map(str, counts)) if verdicts else ""


def percent_interval(hits: Sequence[int], trials: Sequence[int]) -> str:
    """The 95% interval of a share. Both arguments have one number for each cluster."""
    low, high = clustered_interval(hits, trials)
    return f"{100 * low:.0f} to {100 * high:.0f}%"
