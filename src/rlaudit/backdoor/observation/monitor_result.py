"""What `monitor` returns."""

from typing import Literal

from pydantic import Field

from rlaudit.core.results import AuditResult, Frozen


class Alarm(Frozen):
    """One episode with steps that normal play does not explain."""

    episode: str
    score: float
    """The highest anomaly score of its steps."""
    flagged_steps: int
    steps: list[int]
    """The first hundred of those, counted from 0."""
    features: list[int]
    """The positions in the observation that were most often the cause."""
    feature_names: list[str]
    """Their columns, if the log is a table."""


class MonitorResult(AuditResult):
    audit: Literal["monitor"] = "monitor"
    episodes: int
    columns: list[str] = Field(default_factory=list)
    """What was watched: a table's column names, or else "value 0", "value 1" and so on."""
    alarms: list[Alarm]
    level: float
    """The false alarm rate: how often a normal episode raises an alarm."""
    threshold: float
    sensitivity: float
    """The share of the log's steps that were flagged once a value was set outside its range."""
    scores: list[float]
    normal_scores: list[float]
    """Both hold each episode's highest score."""
    warnings_with_ids: list[str] = Field(default_factory=list)
    """Those of `warnings` that come from reading the logs, and so may name episodes."""
