"""The records of the watermark study."""

from collections.abc import Sequence
from typing import Literal

from pydantic import Field

from rlaudit.core.results import Frozen, Measurement, Result, Verdict
from rlaudit.ownership.marks.result import LicensedCopy
from rlaudit_studies.markdown import verdict_counts

Source = Literal["log", "simulator"]
"""What `mark` was given."""


class Traced(Frozen):
    verdict: Verdict
    p_value: float
    guilty_named: int
    innocent_named: int


def outcome_counts(traces: Sequence[Traced]) -> str:
    """The counts of the verdicts, without any finding that names only innocent slots."""
    return verdict_counts([x.verdict for x in traces if x.verdict != "finding" or x.guilty_named])


class Suspect(Frozen):
    return_kept: float | None
    """Its return as a share of the owner's, on episodes that no screening used."""
    traces: dict[str, Traced]
    """The outcome for each kind of evidence."""
    weakened: bool = False
    moved: float | None = None
    """An unchanged copy's change of the actions, as `mark` reported it."""
    unusual_moved: float | None = None


class Redrawn(Frozen):
    """Codes estimated from real suspects, tested against keys that none of them was made with."""

    codes: int
    tests: int
    hits: dict[str, int]
    """How many tests gave at most each p-value."""
    traces: int
    """The number of pairs of an estimated code and a whole key."""
    named: int
    """How many of those named a slot."""


class Group(Result):
    """The suspects of one kind, on one task."""

    task: str
    kind: str
    suspects: list[Suspect] = Field(default_factory=list)
    redrawn: Redrawn | None = None
    seconds: float = 0.0
    """This process's CPU time."""


class Played(Result):
    """Episodes that `mark` never saw."""

    returns: list[float]
    terminated: list[bool]


class WalkerCopy(Result):
    """One copy of a walking policy, beside its owner from the same initial states."""

    policy: str
    source: Source
    copy_record: LicensedCopy | None
    """None if the copy was not written, as are the episodes."""
    own: Played | None = None
    owner: Played | None = None
    traced: dict[str, bool] = Field(default_factory=dict)
    """Whether its licensee alone was named, by how the copy was read."""
    seconds: float = 0.0
    """This process's CPU time. That of a run's first copy includes the run of `mark`."""


class MotionTrace(Traced):
    noise: float
    """In degrees."""
    seconds: float
    """This process's CPU time. That of a key's first trace includes training its decoder."""


class MotionSuspect(Result):
    """One policy's recordings on several robots, or every copy's with mistakes in the columns."""

    policy: str
    key: int
    kind: Literal["unchanged", "student", "unmarked", "misread"]
    traces: list[MotionTrace]
    actions_moved: float | None = None
    return_kept: float | None = None


class MarksStudy(Measurement):
    kind: Literal["marks study"] = "marks study"
    alpha: float
    groups: list[Group]
    walkers: list[WalkerCopy] = Field(default_factory=list)
    motion: list[MotionSuspect] = Field(default_factory=list)
