"""What `mark` tells the user about a run."""

from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

from rlaudit.ownership.marks.issuing import Issuer
from rlaudit.ownership.marks.key import Key
from rlaudit.ownership.marks.result import LicensedCopy, MarkResult, RejectedCopy

_NAMES_LISTED = 5


class Run(Protocol):
    """What a run of `mark` did, for a policy or a data set."""

    written: list[LicensedCopy]
    rejected: list[RejectedCopy]
    replaced_key: Path | None

    @property
    def key(self) -> Key: ...


def summarize(issuer: Issuer, notes: Sequence[str], *, unchanged: int, has_key: bool) -> MarkResult:
    """`unchanged` counts the copies that were there already."""
    notes = [*notes, *strength_notes(issuer.written)]
    if issuer.written and issuer.source.format is not None:
        notes += issuer.source.format.notes
    return describe_run(issuer, notes, unchanged=unchanged, has_key=has_key)


def describe_run(issuer: Run, notes: Sequence[str], *, unchanged: int, has_key: bool) -> MarkResult:
    notes = list(notes)
    if issuer.replaced_key is not None:
        notes.append(
            f"The key that was in this folder is now {issuer.replaced_key}. Keep it: only that key "
            "traces the copies that were made with it."
        )
    if unchanged:
        notes.append(f"{unchanged:,} of the copies were there already, and are unchanged.")
    result = issuer.key.describe(issuer.written, notes)
    if not issuer.rejected:
        return result
    asked = len(issuer.rejected) + len(issuer.written) + unchanged
    summary = (
        f"Not written: {len(issuer.rejected):,} of {asked:,} copies failed the acceptance test."
    )
    update = {
        "summary": f"{summary} {result.summary if has_key else 'No key was saved.'}",
        "commitment": result.commitment if has_key else None,
        "rejected": issuer.rejected,
    }
    return result.model_copy(update=update)


def unlisted_note(files: Sequence[str]) -> str:
    return (
        f"The key does not list {_listed(files)}, which it traces, so it may be an old backup. "
        "Their slots are now reserved. To record their licensees again, name them with --licensee."
    )


def strength_notes(copies: Sequence[LicensedCopy]) -> list[str]:
    fragile = (
        "An unchanged copy is traced, but the watermark may not survive distillation, "
        "quantisation or noise in a log."
    )
    groups = [
        (
            [x for x in copies if x.accepted_as == "faint" and not x.episodes],
            "The return was not checked, so the watermark for {} is too faint to matter. "
            f"{fragile} Pass --env for a stronger one.",
        ),
        (
            [x for x in copies if x.accepted_as == "faint" and x.episodes and x.scale < 1],
            "No stronger watermark could be shown to be harmless, so the one for {} is faint. "
            f"{fragile} If the policy's own return varies much, more --episodes can help.",
        ),
        (
            [x for x in copies if x.accepted_as == "tested" and x.scale < 1],
            "The watermark for {} was weakened to keep the return, and is harder to trace.",
        ),
        (
            [x for x in copies if x.accepted_as == "unchecked"],
            "The return was not checked for {}, and a watermark this strong can make a policy "
            "fail. Test each copy before you ship it.",
        ),
        (
            [x for x in copies if x.traced_by == ["weights"]],
            "The watermark for {} can be traced only from the file, and not from a log or from "
            "queries.",
        ),
    ]
    return [
        text.format(_listed([f"'{copy.licensee}'" for copy in group]))
        for group, text in groups
        if group
    ]


def _listed(names: Sequence[str]) -> str:
    listed = ", ".join(names[:_NAMES_LISTED])
    rest = len(names) - _NAMES_LISTED
    return f"{listed} and {rest:,} more" if rest > 0 else listed
