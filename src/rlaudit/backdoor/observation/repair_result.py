"""What a repair without a scan returns."""

from typing import Literal

from rlaudit.core.results import Frozen, Measurement
from rlaudit.stats.intervals import Interval

ENOUGH = 0.95
"""The share of the return that a repair should keep."""


class Cost(Frozen):
    """Mean returns on the same fresh episodes, none of which the pupil was trained or chosen on."""

    episodes: int
    before: float
    after: float
    random: float
    kept: float | None
    """The share of the policy's lead over random play that is left. None if it has no lead."""
    kept_interval: Interval | None
    """95% confidence; None for one episode too."""


class BlindRepairResult(Measurement):
    kind: Literal["blind repair"] = "blind repair"
    summary: str
    limits: str
    env: str | None
    cost: Cost | None
    """None if there was no simulator to measure it in."""
    disagreement: float
    """On normal states that the pupil was not trained on: the share of choices that differ, or the
    error of continuous actions as a share of their deviation."""
    discrete: bool
    guard: Literal["mixture", "range"]
    guard_share: float
    """The share of those states that the guard changes."""
    units: int
    """In each of the pupil's dense layers."""
    states: int
    rounds: int
    """Of the pupils' own play."""

    @property
    def falls_short(self) -> bool:
        return self.cost is not None and (self.cost.kept is None or self.cost.kept < ENOUGH)
