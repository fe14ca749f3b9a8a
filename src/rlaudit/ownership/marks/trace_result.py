"""What `trace` returns."""

from typing import Literal

from pydantic import Field

from rlaudit.core.results import AuditResult, Frozen
from rlaudit.ownership.marks.result import CodeName

SuspectKind = Literal["log", "queries", "file", "motion", "data queries", "data copy"]


class SlotScores(Frozen):
    """How well the code that was estimated from the suspect agrees with each slot's."""

    code: CodeName
    dimensions: int
    """How many entries of the code could be estimated."""
    scores: list[float]
    """For each slot, the best cosine among its permitted draws."""
    needed: float
    """The smallest cosine that names a slot."""


class SlotMatch(Frozen):
    """A slot whose watermark the suspect carries."""

    slot: int
    licensee: str | None
    """None if the key records nobody in this slot."""
    code: CodeName
    score: float
    p_value: float
    """Corrected for every key, slot, code and permitted draw."""
    key: str | None = None
    """The key's file."""


class KeyOutcome(Frozen):
    """One of the keys that `trace` was given."""

    name: str
    commitment: str
    beacon: str | None
    p_value: float | None
    """The smallest p-value of its slots. None if its policy has other inputs or outputs."""


class UserCode(Frozen):
    """The user's own code that a result depends on."""

    flag: Literal["--preprocess", "--module", "--env"]
    name: str
    source: str | None
    """The source of the function or class, if Python can find it."""
    file: str | None
    sha256: str | None
    """The hash of the whole file that defines it."""


class TraceResult(AuditResult):
    """With several keys, the fields that describe one key are those of the deciding one."""

    audit: Literal["trace"] = "trace"
    licensees: list[str]
    """In a finding, those whose watermark the suspect carries, the clearest first."""
    matches: list[SlotMatch]
    readings: list[SlotScores]
    """Every slot's score, for each code that could be estimated."""
    given_slots: list[int]
    """The slots that have a licensee."""
    draws: int
    """How many candidate codes each slot has."""
    tests: int
    """The Bonferroni factor, which each p-value was multiplied by."""
    keys: list[KeyOutcome] = Field(default_factory=list)
    read_from: SuspectKind
    steps: int
    """The policy steps that were read from the log, or the states that were queried."""
    steps_needed: int | None
    """If a log names nobody: about how many steps a watermark takes, where that is known."""
    faintest_share: float | None = None
    """If a data set's trace names nobody: the share of a watermark that would have shown."""
    rows_per_step: float | None = None
    """A log's rate, as a multiple of the policy's."""
    lag: float | None = None
    """By how many rows a log's actions follow their observations."""
    user_code: UserCode | None = None
    """The code that the evidence passed through."""
    simulator_code: UserCode | None = None
    """For a recording of motion, the environment in which the decoder was trained."""
    commitment: str
    commitment_checked: bool
    beacon_source: str | None
    date: str
    command: str
    """The shell command that repeats this verdict."""
