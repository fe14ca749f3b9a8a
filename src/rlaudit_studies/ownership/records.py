"""What the ownership study stores: one record for each owner, so that it can resume."""

from typing import Literal

from rlaudit.core.results import Frozen, Measurement, Result, Verdict

MIN_RETURN_KEPT = 0.9
"""The share of the owner's return that a copy must keep to count."""
Truth = Literal["weights", "retrained", "distilled", "innocent"]


class Suspect(Frozen):
    name: str
    truth: Truth
    kind: str
    """How a copy was made, or how an innocent policy relates to the owner."""
    mean_return: float
    kept: float
    """The share of the owner's return, measured from a random policy's."""
    verdicts: dict[str, Verdict]
    """By test: "imitators", "all references", "lineage" or "lineage, disguised". A copy that
    has lost too much return is not tested."""
    votes: tuple[int, int] | None = None
    """FLARE's votes for "copy", and its masks."""
    impact: float | None = None


class Sweep(Frozen):
    """FLARE's vote with one setting changed from the paper's."""

    setting: str
    value: float
    masks: int
    copies: list[bool]
    innocents: list[bool]
    """For each suspect, whether the vote called it a copy."""


class OwnerRecord(Result):
    task: str
    owner: str
    mean_return: float
    suspects: list[Suspect]
    sweeps: list[Sweep]
    random_return: float | None = None
    formula: bool = False
    """Whether the owner is linear, and so has no fingerprint."""


class Study(Measurement):
    study: Literal["ownership"] = "ownership"
    alpha: float
    owners: list[OwnerRecord]
