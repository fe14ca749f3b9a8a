"""What `mark` and `trace` return."""

from typing import Literal

from rlaudit.core.results import AuditResult, Frozen, Input, Result

CodeName = Literal["behaviour", "weights", "distant"]
SuspectKind = Literal["log", "queries", "file"]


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


class Reading(Frozen):
    """How like each slot's code the suspect is."""

    code: CodeName
    dimensions: int
    scores: list[float]
    """For each slot, the best cosine among its permitted draws."""
    needed: float
    """The least cosine that names a slot."""


class Match(Frozen):
    slot: int
    licensee: str | None
    """None if the key records nobody in this slot."""
    code: CodeName
    score: float
    p_value: float
    """Corrected for every slot, code and permitted draw."""


class TraceResult(AuditResult):
    audit: Literal["trace"] = "trace"
    licensees: list[str]
    """Those whose mark the suspect carries, the clearest first."""
    matches: list[Match]
    readings: list[Reading]
    given_slots: list[int]
    draws: int
    tests: int
    """What each p-value was multiplied by."""
    read_from: SuspectKind
    steps: int
    """Of the log, or the states that the suspect was asked about."""
    steps_needed: int | None
    """If a log names nobody: about how many steps it takes, where that could be worked out."""
    commitment: str
    commitment_checked: bool
    beacon_source: str | None
    date: str
    command: str
    """What repeats this verdict."""
