"""What the privacy audit and the comparison of defences return."""

from collections.abc import Sequence
from typing import Literal

from pydantic import ConfigDict, Field, JsonValue

from rlaudit.core.results import AuditResult, Check, Frozen, Measurement, Result
from rlaudit.settings.privacy import Attack, Threat
from rlaudit.stats.intervals import Interval

SplitKind = Literal["drawn", "stated", "unknown"]
"""Drawn by `split` and checked, stated by the user to be random, or neither."""


class Draw(Frozen):
    """What is needed to repeat a random split, and to recognise the data that it was drawn for."""

    seed: int = Field(ge=0)
    holdout_share: float = Field(gt=0, lt=1)
    sha256: str
    """The digest of the data's files."""
    content: str
    """A digest of its episodes, which survives saving them again. Empty if only ids were read."""


class Split(Result):
    """The ids of the episodes, or of the groups, in each set."""

    model_config = ConfigDict(coerce_numbers_to_str=True)

    kind: Literal["split"] = "split"
    members: list[str]
    holdout: list[str] = Field(default_factory=list)
    """If this is empty, every unit that is not a member is held out."""
    group: str | None = None
    one_episode_per_person: bool = False
    """Whether the user said so with `--group none`."""
    draw: Draw | None = None
    lerobot_episodes: list[int] | None = None
    """For a LeRobot dataset, the members' episode indices, which its trainer takes."""
    warnings: list[str] = Field(default_factory=list)
    warnings_with_ids: list[str] = Field(default_factory=list)


class Score(Frozen):
    """How much a trajectory, or a group of them, looks like a member."""

    id: str
    member: bool
    score: float
    holdout_as_high: int
    """How many held-out units score at least as high."""


class BlindControl(Frozen):
    """Whether members and holdout can be told apart without the policy."""

    passed: bool
    p_value: float
    auc: float
    """The AUC of its best classifier, which estimates what the split alone could produce."""
    dimensions: int = 0
    """How many features it needed to model a change in how actions depend on states."""
    inflation: float = 1.0
    """The variance of the differences between the sets, relative to that of independent units."""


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
    """How many disjoint batches of each set were classified as training data."""

    size: int
    members: int
    members_found: int
    holdout: int
    holdout_flagged: int


class Decisions(Frozen):
    """Classification metrics on `count` candidates, at one probability `threshold`."""

    threshold: float
    count: int
    accuracy: float
    precision: float
    recall: float
    f1: float
    mcc: float
    false_positive_rate: float


class PaperMetrics(Frozen):
    """The metrics of Gomrokchi and others, for single trajectories and for batches."""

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
    split: SplitKind = "unknown"
    rank_p_value: float | None = None
    """The unadjusted rank test. Unless the split is random, `p_value` is larger than this."""
    samples: int = 1
    """How many sampled actions were averaged at each step."""
    chunk: int = 1
    """How many of the actions that followed each step were scored."""
    scored_steps: int | None = None
    """On how many steps a policy with cameras, or a LeRobot policy, was run."""
    warnings_with_ids: list[str] = Field(default_factory=list)
    """Those of the warnings that may name an episode or a person."""


class Estimate(Frozen):
    value: float
    interval: Interval


class Recall(Frozen):
    """How often a policy takes one action in the held-out steps in which the log took it."""

    action: str
    """A discrete choice, or a tail of a continuous action's logged values."""
    steps: int
    units: int
    """How many held-out steps, and how many independent units, have that action."""
    recall: float | None
    """None if the holdout has no such step."""


def open_checks(checks: Sequence[Check]) -> list[Check]:
    """The checks that failed, followed by those that could not be made."""
    return [check for result in (False, None) for check in checks if check.passed is result]


class Defence(Leakage):
    name: str
    mean_return: float | None
    """None without a simulator, as is its interval."""
    return_interval: Interval | None
    kept: float
    """The share of the original's usefulness, measured from `DefenceResult.baseline`."""
    promised_epsilon: float | None
    held_out: Estimate | None = None
    """Agreement with the holdout's logged actions, or the error on them."""
    off_policy: Estimate | None = None
    """An off-policy estimate of its return, from the holdout's rewards."""
    recalls: list[Recall] = Field(default_factory=list)
    checks: list[Check] = Field(default_factory=list)
    """Its acceptance test. A check that applied but could not be made has `passed` None."""
    accepted: bool | None = None
    """Whether it may be saved. None for the original."""


class DefenceResult(Measurement):
    kind: Literal["defences"] = "defences"
    summary: str
    chosen: str | None
    """The defence that leaks least among those that passed the acceptance test."""
    defences: list[Defence]
    """The first is the policy as it is."""
    blind: BlindControl
    split: SplitKind = "unknown"
    measure: Literal["return", "agreement", "error"] = "return"
    constant: float | None = None
    """The agreement or error of the best constant action."""
    baseline: Literal["uninformed", "zero"] = "uninformed"
    """Where `kept` is measured from: the best constant action or random play, or zero if the
    original is no better than those."""
    checks: list[Check] = Field(default_factory=list)
    """Whether the data is as the original saw it."""
    thresholds: dict[str, JsonValue] = Field(default_factory=dict)
    members_needed: int | None = None
    """If every useful policy still leaks, roughly how many members would make the leak small."""
    warnings_with_ids: list[str] = Field(default_factory=list)
