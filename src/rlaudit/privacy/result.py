"""What a privacy audit returns."""

from typing import Literal

from rlaudit.runs.results import AuditResult, Frozen
from rlaudit.stats.intervals import Interval


class Score(Frozen):
    """How much better the policy fits a trajectory, or a group of them, than the shadows do."""

    id: str
    member: bool
    score: float


class BlindControl(Frozen):
    """Whether members and holdout can be told apart without the policy."""

    passed: bool
    p_value: float
    auc: float


class PrivacyResult(AuditResult):
    audit: Literal["privacy"] = "privacy"
    members: int
    holdout: int
    """Both count independent units: trajectories, or groups of them."""
    auc: float | None = None
    auc_interval: Interval | None = None
    tpr_at_1pct_fpr: float | None = None
    blind: BlindControl | None = None
    scores: tuple[Score, ...] = ()
    """Highest first."""
