"""What the privacy audit and the comparison of defences return."""

from typing import Literal

from rlaudit.core.results import AuditResult, Frozen, Measurement
from rlaudit.stats.intervals import Interval

Threat = Literal["weights", "query", "watch"]
Attack = Literal["combined", "paired", "lira", "rmia", "paper"]


class Score(Frozen):
    """How much a trajectory, or a group of them, looks like a member."""

    id: str
    member: bool
    score: float
    holdout_as_high: int


class BlindControl(Frozen):
    """Whether members and holdout can be told apart without the policy."""

    passed: bool
    p_value: float
    auc: float


class Rate(Frozen):
    """The true-positive rate at `fpr`; None with fewer than `holdout_needed` held out."""

    fpr: float
    tpr: float | None
    interval: Interval | None
    holdout_needed: int


class Leakage(Frozen):
    p_value: float
    auc: float
    auc_interval: Interval
    rates: list[Rate]
    epsilon_lower_bound: float | None
    """At delta 1e-5 and 95% confidence. None unless the split was random."""


class Batches(Frozen):
    """How many disjoint batches of each set were taken for training data."""

    size: int
    members: int
    members_found: int
    holdout: int
    holdout_flagged: int


class Decisions(Frozen):
    """Of `count` candidates, calling those above the probability `threshold` members."""

    threshold: float
    count: int
    accuracy: float
    precision: float
    recall: float
    f1: float
    mcc: float
    false_positive_rate: float


class PaperMetrics(Frozen):
    individual: list[Decisions]
    collective: list[Decisions]
    """Empty if either set is smaller than a batch."""


class PrivacyResult(AuditResult):
    audit: Literal["privacy"] = "privacy"
    audited: Literal["policy", "recipe"]
    threat: Threat
    attack: Attack
    members: int
    holdout: int
    """Both count independent units: trajectories, or groups of them."""
    auc: float
    auc_interval: Interval
    tpr_at_1pct_fpr: float
    """Read off the ROC curve, however few were held out. `rates` says what can be relied on."""
    rates: list[Rate]
    epsilon_lower_bound: float | None
    auc_by_attack: dict[str, float]
    """For comparison. Only `attack` gives the verdict."""
    batches: Batches | None
    blind: BlindControl
    duplicates: list[tuple[str, str]]
    """Ids of members and held-out trajectories that repeat each other."""
    paper: PaperMetrics | None
    scores: tuple[Score, ...]
    """Highest first."""


class Defence(Leakage):
    name: str
    mean_return: float
    return_interval: Interval
    kept: float
    """The share of the undefended return, measured from a random policy's."""
    promised_epsilon: float | None


class DefenceResult(Measurement):
    kind: Literal["defences"] = "defences"
    summary: str
    chosen: str | None
    """The only defence tried, or else the tightest that keeps 90% of the return."""
    defences: list[Defence]
    """The first is the policy as it is."""
    blind: BlindControl
