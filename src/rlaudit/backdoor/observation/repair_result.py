"""What a repair without a scan returns."""

from typing import Literal

from pydantic import Field, JsonValue

from rlaudit.core.results import Check, Measurement
from rlaudit.worlds.cost import Cost

TARGET_RETURN_SHARE = 0.95
"""The share of the return that a repair aims to keep."""


class BlindRepairResult(Measurement):
    kind: Literal["blind repair"] = "blind repair"
    summary: str
    limits: str
    env: str | None
    acceptance: Literal["passed", "failed", "untested"] = "untested"
    unchecked: bool = False
    """Whether the user asked for the policy even if it could not be tested."""
    checks: list[Check] = Field(default_factory=list)
    thresholds: dict[str, JsonValue] = Field(default_factory=dict)
    cost: Cost | None
    """None if there was no simulator to measure it in."""
    disturbed_cost: Cost | None = None
    """The same, in episodes with bursts of wrong actions."""
    disturbance: float | None = None
    """The size of those bursts."""
    disagreement: float
    """On held-out states: the share of choices that differ, or the relative RMS action error."""
    discrete: bool
    guard: Literal["mixture", "range"]
    """The kind of input filter."""
    guard_share: float
    """The share of held-out normal states that the input filter changes."""
    units: int
    """The width of the student's dense layers."""
    states: int
    rounds: int
    """Rounds of DAgger."""

    @property
    def falls_short(self) -> bool:
        """Whether the new policy is withheld."""
        return self.acceptance == "failed" or (self.acceptance == "untested" and not self.unchecked)
