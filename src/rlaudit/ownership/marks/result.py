"""What `mark` returns."""

from typing import Literal

from rlaudit.core.results import Frozen, Input, Result

CodeName = Literal["behaviour", "weights", "distant"]


class Copy(Frozen):
    """One licensee's copy, and what its mark costs."""

    licensee: str
    slot: int
    file: str
    """Its name in the folder."""
    sha256: str | None = None
    """None until it has been written."""
    draw: int = 0
    scale: float = 1.0
    """Below 1 if its codes were weakened."""
    actions_moved: float | None = None
    """As a share of their deviation; for discrete actions, the share that changed."""
    unusual_actions_moved: float | None = None
    """The same, in states that are spread three times as widely."""
    return_kept: float | None = None
    """As a share of the owner's, on the episodes that screened it. None if it was not checked."""


class Marks(Result):
    """All that may be said of a key and its copies. Only the commitment is meant for the public."""

    kind: Literal["marks"] = "marks"
    summary: str
    commitment: str
    beacon_source: str | None
    slots: int
    free_slots: int
    codes: list[CodeName]
    discrete: bool
    copies: list[Copy]
    """Those that this call wrote; for a key that is inspected, all."""
    warnings: list[str]
    inputs: list[Input]
