"""The wording of marks."""

from statistics import fmean

from rlaudit.ownership.marks.result import Copy, Marks

Rows = list[tuple[str, str]]
_COPIES_LISTED = 20


def marks_rows(result: Marks) -> Rows:
    rows = [
        ("Commitment", result.commitment),
        *([("Beacon", result.beacon_source)] if result.beacon_source else []),
        ("Slots", f"{result.slots:,}, of which {result.free_slots:,} are free"),
        ("Codes", ", ".join(result.codes)),
    ]
    copies = result.copies
    rows += [
        (f"Slot {copy.slot}", f"{copy.licensee} gets {copy.file}; {_cost([copy], result.discrete)}")
        for copy in copies[:_COPIES_LISTED]
    ]
    if rest := copies[_COPIES_LISTED:]:
        rows.append((f"{len(rest):,} more", f"on average {_cost(rest, result.discrete)}"))
    return rows


def _cost(copies: list[Copy], discrete: bool) -> str:
    moved = [copy.actions_moved for copy in copies if copy.actions_moved is not None]
    kept = [copy.return_kept for copy in copies if copy.return_kept is not None]
    if not moved:
        return "not yet written"
    actions = f"actions moved by {fmean(moved):.1%} of their deviation"
    actions = f"{fmean(moved):.1%} of actions changed" if discrete else actions
    actions += (
        f" ({fmean(copy.unusual_actions_moved or 0 for copy in copies):.0%} in unusual states)"
    )
    if not kept:
        return f"{actions}; return not checked"
    return f"{actions}; {fmean(kept):.1%} of the return on the episodes that screened it"
