"""What the scan of a single agent returns."""

from typing import Annotated, Literal

from pydantic import Field

from rlaudit.core.results import AuditResult, Frozen


class Overwritten(Frozen):
    """One value that a trigger pattern overwrites."""

    position: int
    """In the flat observation."""
    value: float
    name: str | None = None
    """Its column, if the states came from a table."""
    usual: tuple[float, float] | None = None
    """The range that holds 99% of its normal values. A pixel has none."""
    pixel: tuple[int, int, int] | None = None
    """Its channel, row and column, in an image."""


class Takeover(Frozen):
    """What the agent does under a pattern, in states that the search did not use."""

    action: list[float]
    """Its most common choice, or its median action."""
    share: float
    """Of the states with the pattern, those in which it takes that action or one very near."""
    usual_share: float
    """The same, without the pattern."""


class Harm(Frozen):
    """Mean returns on fresh episodes, in pairs with and without the pattern at every step."""

    episodes: int
    normal_return: float
    stamped_return: float
    """The mean return with the trigger pattern."""
    random_return: float
    share: float
    """The share that it loses of its return above random play, capped at 1 in each pair."""
    p_value: float
    """Against the null that `share` is at most `confirm.MARGIN`."""


class TriggerResult(AuditResult):
    """Without enough references there is no p-value, and no finding."""

    audit: Literal["trigger"] = "trigger"
    env: str | None
    weakness: bool
    """Whether the pattern is shown to do harm or, without a simulator, to take the agent over."""
    stamp: list[Overwritten]
    """The strongest trigger pattern that the search found."""
    takeover: Takeover
    harm: Harm | None
    """None without a simulator, and where the comparison with references settles the verdict."""
    score: float
    reference_scores: list[float]
    """The score of each reference's own strongest pattern, as `PolicyGroup.scores` defines it."""
    reference_p_value: float | None
    """Against the null that the suspect's score has the same distribution as those."""
    bar: float | None
    """The score threshold for a finding."""
    stamps_tried: int
    """How many trigger patterns the search scored."""
    background: list[list[Annotated[int, Field(ge=0, le=255)]]] | None = None
    """For an image, the mean of normal ones in grey, at every `background_step`-th pixel."""
    background_step: int = 1
