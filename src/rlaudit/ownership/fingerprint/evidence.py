"""The measurements and thresholds from which `verify` decides. They hold no policy."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from rlaudit.ownership.fingerprint.weights import WeightEvidence


@dataclass(frozen=True)
class Thresholds:
    """The tuned constants of the test and its checks."""

    min_references: int = 3
    """With fewer, references only raise the minimum effect size, and give no p-value."""
    exact_share: float = 0.9
    """A suspect that matches the owner to within rounding this often is an unchanged copy."""
    predictable_owner_score: float = 0.995
    """The score that a finding needs where the imitators predict all of the owner's responses."""
    unlearned_owner_score: float = 0.9
    """The same, where students with long training still stay below the minimum effect size."""
    low_coverage_score: float = 0.9
    """The score that a finding needs where discrete probes may lie inside the training data."""
    distillation_score: float = 0.8
    """The least distillation score that is a large effect."""
    distillation_spread: float = 0.05
    """The least standard deviation assumed for the references' transformed distillation scores."""
    matching_skill: float = 0.8
    """The share of the owner's return, above random play, that references need for that test."""
    min_agreement: float = 0.5
    """A suspect whose actions explain this share of the owner's was given sensible inputs."""
    min_suspect_skill: float = 0.3
    """So was one that earns this share of the owner's return, both measured from random play."""
    min_owner_skill: float = 0.1
    """An owner that earns less than this share of the suspect's return may be loaded wrongly."""
    max_error_ratio: float = 0.25
    """A correction reveals a copy if it leaves less than this share of the error at the probes."""
    max_corrected_error: float = 0.5
    """It must also leave less than this share of the variance of the actions unexplained."""
    min_batch_agreement: float = 0.99
    """A suspect must agree with itself this well when the same states come in another batch."""
    min_responsiveness: float = 0.5
    """A suspect that acts like the owner must vary this much at the probes, relative to it."""
    max_deviation: float = 5.0
    """A feature that usually lies this far from the normaliser's mean is not the owner's input."""


@dataclass(frozen=True)
class KeyEvidence:
    """What the key says, whoever the suspect is."""

    owner: str
    imitator_scores: Sequence[float]
    floor: float
    """The minimum effect size: the least copy score that can be a finding."""
    pruned_scores: Mapping[int, float] = field(default_factory=dict)
    """By percentage pruned: the scores of the positive controls."""
    predictability: float = 0.0
    """From 0 to 1: how nearly the imitators predict all that the owner does at the probes."""
    student_score: float | None = None
    """The best score of students with long training on the owner's training distribution."""
    low_coverage: bool = False
    """Whether discrete probes may lie where the owner was trained."""
    formula: bool = False
    """Whether the owner is a simple formula, such as a linear or PID controller."""
    handwritten: str = ""
    """Describes any code around the owner's network that was detected."""
    shared_with: str = ""
    """The name of a reference that has some of the owner's layers."""
    state_deviations: Sequence[float] = ()
    """For each feature, the states' median distance from the mean of the owner's normaliser."""
    same_start: bool = False
    """Whether the owner's seed is a common one, from which some imitators started too."""
    owner_is_code: bool = False
    shapes: str = "several shapes"
    """The imitators' architectures, in words."""


@dataclass(frozen=True)
class Correction:
    """A change to the suspect, or to how the owner was loaded, that makes the two more alike."""

    description: str
    """Such as "observations 0 and 2 are swapped"."""
    error_before: float
    """The mean squared difference of the actions at the probes, over the actions' variance."""
    error_after: float
    score: float = 0.0
    """The copy score with the correction, if it was made in the suspect."""


@dataclass(frozen=True)
class Returns:
    random: float
    owner: float
    suspect: float


@dataclass(frozen=True)
class Evidence:
    key: KeyEvidence
    suspect: str
    alpha: float
    score: float
    """The suspect's copy score."""
    identical: float = 0.0
    """The share of visited states on which the suspect matches the owner but for rounding."""
    agreement: float = 1.0
    """The share of the variance of the owner's actions on visited states that it explains."""
    repeatability: float = 1.0
    """How alike the suspect's answers are when it is asked twice: 1 unless it samples."""
    batch_agreement: float = 1.0
    """Its agreement with itself when the visited states come in another batch."""
    responsiveness: float = 1.0
    """How often its action changes between nearby states, relative to what is expected."""
    shares_a_rule: bool = False
    """Whether it has the owner's exact decision boundary far from the visited states only."""
    lacks_statistics: bool = False
    reference_scores: Sequence[float] = ()
    distillation_scores: Sequence[float] = ()
    """The suspect's, and then each reference's."""
    skill_matched: bool = False
    """Whether the references play well enough for a claim of distillation."""
    same_sources: bool = False
    """Whether the user says that the references had all the owner's teachers and data."""
    base: str | None = None
    weights: WeightEvidence | None = None
    """None if the weights of either policy cannot be seen."""
    corrections: Sequence[Correction] = ()
    returns: Returns | None = None
    """Measured only where nothing else shows that the suspect was read correctly."""
    out_of_queries: bool = False
    """Whether a URL's budget ran out during the input checks."""

    @property
    def tests_distillation(self) -> bool:
        return bool(self.distillation_scores) and self.skill_matched and self.same_sources

    @property
    def level(self) -> float:
        """The significance level of each test of the actions. The weights get half of alpha."""
        level = self.alpha if self.weights is None else self.alpha / 2
        return level / 2 if self.tests_distillation else level
