"""The text of what `mark` returns, and of a watermark key that is inspected."""

from collections.abc import Sequence
from statistics import fmean

from rlaudit.ownership.marks.result import LicensedCopy, MarkResult
from rlaudit.reports.view import Row, View, abbreviated

_MAX_BRIEF_COPIES = 3
_MAX_COPIES = 20
_AFTER_MARKING = "Send each licensee only its own copy, never the key or the unmarked original."


def view(result: MarkResult) -> View:
    rejected = _rejected_rows(result)
    key = [("Commitment", result.commitment)] if result.commitment else []
    if result.beacon_source:
        key.append(("Beacon", result.beacon_source))
    details = []
    if result.commitment:
        details = [
            ("Slots", f"{result.slots:,}, of which {result.free_slots:,} are free"),
            ("Watermark codes", ", ".join(result.codes)),
        ]
    outcome = "watermarked" if result.copies else ""
    if rejected:
        outcome = "some rejected" if result.copies else "rejected"
    return View(
        "Licensed copies",
        result.summary,
        outcome=outcome,
        colour="inconclusive" if rejected else "plain",
        brief=[*rejected, *key, *_summary_rows(result)],
        full=[*rejected, *key, *details, *_copy_rows(result)],
        recommendation=_AFTER_MARKING if result.copies else "",
    )


def _rejected_rows(result: MarkResult) -> list[Row]:
    """One row for each reason."""
    names: dict[str, list[str]] = {}
    for copy in result.rejected:
        names.setdefault(copy.reason, []).append(copy.licensee)
    return [("Not written", f"{', '.join(group)}: {reason}") for reason, group in names.items()]


def _summary_rows(result: MarkResult) -> list[Row]:
    if not result.copies:
        return []
    files = abbreviated([copy.file for copy in result.copies], _MAX_BRIEF_COPIES)
    cost = _cost(result.copies, result.discrete)
    return [("Copies", files), ("Cost" if len(result.copies) == 1 else "Mean cost", cost)]


def _copy_rows(result: MarkResult) -> list[Row]:
    rows = [
        (f"Slot {copy.slot}", f"{copy.licensee} gets {copy.file}; {_cost([copy], result.discrete)}")
        for copy in result.copies[:_MAX_COPIES]
    ]
    if rest := result.copies[_MAX_COPIES:]:
        rows.append((f"{len(rest):,} more", f"on average {_cost(rest, result.discrete)}"))
    return rows


def _cost(copies: Sequence[LicensedCopy], discrete: bool) -> str:
    moved = [copy.actions_moved for copy in copies if copy.actions_moved is not None]
    if not moved and copies[0].accepted_as == "faint":
        return "the weights moved about as far as rounding to 16 bits; actions not measured"
    if not moved:
        return "its cost was not recorded" if copies[0].sha256 else "not yet written"
    if copies[0].traced_by == ["data"]:
        return f"actions moved by {fmean(moved):.1%} of their standard deviation"
    unusual = fmean(copy.unusual_actions_moved or 0 for copy in copies)
    if discrete:
        actions = f"{fmean(moved):.1%} of actions changed"
    else:
        actions = f"actions moved by {fmean(moved):.1%} of their standard deviation"
    return f"{actions} ({unusual:.1%} in unusual states); {_return(copies)}"


def _return(copies: Sequence[LicensedCopy]) -> str:
    kept = [copy.return_kept for copy in copies if copy.return_kept is not None]
    if not kept:
        return "return not checked"
    text = f"{fmean(kept):.1%} of the return kept"
    copy = copies[0]
    if len(copies) > 1 or copy.return_error is None:
        return text
    text += f" (standard error {copy.return_error:.1%}) over {copy.episodes:,} episodes"
    if copy.early_endings or copy.owner_early_endings:
        text += f", {copy.early_endings} ended early (owner: {copy.owner_early_endings})"
    return text
