"""What `trace` returns."""

from typing import Literal

from rlaudit.core.results import AuditResult, Frozen
from rlaudit.ownership.marks.result import CodeName

SuspectKind = Literal["log", "queries", "file"]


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
