"""The text of a search of a folder for one policy's descendants."""

from collections import Counter

from rlaudit.ownership.result import LineageSearchResult
from rlaudit.reports.view import Row, View, audit_view, counted, verdict_text
from rlaudit.reports.views.lineage import AFTER_A_FINDING

_MAX_LISTED = 10
"""How many policies of each outcome the short output names."""
_LISTED = ("finding", "inconclusive", "unreadable")
_COUNTED = {
    "no_finding": "compared, with no sign of a common origin",
    "incomparable": "with layers of other sizes, whose weights cannot be compared",
}


def view(result: LineageSearchResult) -> View:
    counts = Counter(entry.outcome for entry in result.policies)
    brief: list[Row] = []
    for outcome in _LISTED:
        paths = [entry.path for entry in result.policies if entry.outcome == outcome]
        if len(paths) > _MAX_LISTED:
            paths[_MAX_LISTED:] = [f"and {len(paths) - _MAX_LISTED:,} more; see --verbose"]
        brief += [(outcome.capitalize(), path) for path in paths]
    totals = [
        (verdict_text(outcome).capitalize(), f"{counted(count, 'file')} {_COUNTED[outcome]}")
        for outcome, count in counts.items()
        if outcome in _COUNTED
    ]
    full = [
        (outcome.capitalize(), f"{entry.path}: {entry.summary}")
        for outcome in _LISTED
        for entry in result.policies
        if entry.outcome == outcome
    ]
    level = ("Each test", f"at alpha {result.alpha_each:.2g}, to correct for the number of files")
    return audit_view(
        result,
        "Search for descendants",
        brief=brief + totals,
        full=[level, *full, *totals],
        after_finding=AFTER_A_FINDING,
    )
