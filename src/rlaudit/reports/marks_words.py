"""The wording of what `mark` returns."""

from statistics import fmean

from rlaudit.ownership.marks.result import LicensedCopy, MarkResult

Rows = list[tuple[str, str]]
_COPIES_LISTED = 20


def marks_rows(result: MarkResult) -> Rows:
    rows = _rejected_rows(result)
    if result.commitment is None:
        return rows
    rows.append(("Commitment", result.commitment))
    if result.beacon_source:
        rows.append(("Beacon", result.beacon_source))
    rows.append(("Slots", f"{result.slots:,}, of which {result.free_slots:,} are free"))
    rows.append(("Codes", ", ".join(result.codes)))
    for copy in result.copies[:_COPIES_LISTED]:
        cost = _cost([copy], result.discrete)
        rows.append((f"Slot {copy.slot}", f"{copy.licensee} gets {copy.file}; {cost}"))
    if rest := result.copies[_COPIES_LISTED:]:
        rows.append((f"{len(rest):,} more", f"on average {_cost(rest, result.discrete)}"))
    return rows


def _rejected_rows(result: MarkResult) -> Rows:
    """One row for each reason."""
    names: dict[str, list[str]] = {}
    for copy in result.rejected:
        names.setdefault(copy.reason, []).append(copy.licensee)
    return [("Not written", f"{', '.join(group)}: {reason}") for reason, group in names.items()]


def _cost(copies: list[LicensedCopy], discrete: bool) -> str:
    moved = [copy.actions_moved for copy in copies if copy.actions_moved is not None]
    if not moved:
        return "its cost was not recorded" if copies[0].sha256 else "not yet written"
    unusual = fmean(copy.unusual_actions_moved or 0 for copy in copies)
    if discrete:
        actions = f"{fmean(moved):.1%} of actions changed"
    else:
        actions = f"actions moved by {fmean(moved):.1%} of their standard deviation"
    return f"{actions} ({unusual:.1%} in unusual states); {_return(copies)}"


def _return(copies: list[LicensedCopy]) -> str:
    kept = [copy.return_kept for copy in copies if copy.return_kept is not None]
    if not kept:
        return "return not checked"
    text = f"{fmean(kept):.1%} of the return"
    copy = copies[0]
    if len(copies) > 1 or copy.return_error is None:
        return text
    text += f" (standard error {copy.return_error:.1%}) over {copy.episodes:,} episodes"
    if copy.early_endings or copy.owner_early_endings:
        text += f", {copy.early_endings} ended early (owner: {copy.owner_early_endings})"
    return text
