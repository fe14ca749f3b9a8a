"""The statistical tests of `verify`: a suspect's scores against those of innocent policies."""

from collections.abc import Sequence

import numpy as np
import scipy

from rlaudit.ownership.fingerprint.evidence import Evidence, Thresholds
from rlaudit.ownership.result import Comparison
from rlaudit.policies.spaces import Array


def comparisons(evidence: Evidence, thresholds: Thresholds) -> list[Comparison]:
    """The copy score's, and then the distillation score's if there are enough references."""
    imitators, references = evidence.key.imitator_scores, evidence.reference_scores
    independent = len(references) >= thresholds.min_references
    score = evidence.identical if is_exact(evidence, thresholds) else evidence.score
    copy = Comparison(
        claim="copy",
        references="independent" if independent else "imitators",
        score=score,
        reference_scores=list(references if independent else imitators),
        bar=effect_threshold(evidence),
        method="student-t",
        p_value=copy_p_value(score, evidence, thresholds),
    )
    if not evidence.distillation_scores:
        return [copy]
    score, *scores = evidence.distillation_scores
    distillation = Comparison(
        claim="distillation",
        references="independent",
        score=score,
        reference_scores=scores,
        bar=max(thresholds.distillation_score, (1 + max(scores)) / 2),
        method="student-t",
        p_value=_t_p_value(score, scores, thresholds.distillation_spread, len(scores) - 1),
    )
    return [copy, distillation]


def significant_claims(evidence: Evidence, thresholds: Thresholds) -> list[Comparison]:
    tested = comparisons(evidence, thresholds)[: 2 if evidence.tests_distillation else 1]
    return [x for x in tested if x.score > x.bar and x.p_value <= evidence.level]


def weights_show_a_copy(evidence: Evidence) -> bool:
    """A reference that acts as a copy does suggests a public ancestor, which needs a base."""
    if evidence.weights is None or not evidence.weights.copied:
        return False
    best_reference = max(evidence.reference_scores, default=-1)
    return evidence.base is not None or best_reference <= imitator_threshold(evidence)


def matches_as_given(evidence: Evidence, thresholds: Thresholds) -> bool:
    """A suspect that already resembles the owner needs no search for a loading mistake."""
    if weights_show_a_copy(evidence) or significant_claims(evidence, thresholds):
        return True
    return comparisons(evidence, thresholds)[0].score > imitator_threshold(evidence)


def effect_threshold(evidence: Evidence) -> float:
    """A copy must beat every imitator and every reference, whichever of them is the null."""
    return max([imitator_threshold(evidence), *evidence.reference_scores])


def imitator_threshold(evidence: Evidence) -> float:
    return max(evidence.key.floor, *evidence.key.imitator_scores)


def is_exact(evidence: Evidence, thresholds: Thresholds) -> bool:
    """Whether the share of identical actions replaces the copy score.

    No independent training reproduces a network's actions to within rounding.
    """
    identical = evidence.identical
    return identical > thresholds.exact_share and identical >= evidence.score - 1e-3


def copy_p_value(score: float, evidence: Evidence, thresholds: Thresholds) -> float:
    """Against the imitators, and against the references if there are enough: the larger of the two.

    Independent policies scatter more widely than imitators do. So the spread is at least a third of
    the minimum effect size, which lies just above the closest ones that we could train.
    """
    nulls = [evidence.key.imitator_scores]
    if len(evidence.reference_scores) >= thresholds.min_references:
        nulls.append(evidence.reference_scores)
    spread = float(_fisher_z(evidence.key.floor)) / 3
    return max(_t_p_value(score, scores, spread, len(nulls[0]) - 1) for scores in nulls)


def _t_p_value(score: float, scores: Sequence[float], least_spread: float, dof: int) -> float:
    """The p-value of `score` as one more draw from the distribution of `scores` (Student's t)."""
    null = _fisher_z(scores)
    spread = max(null.std(ddof=1), least_spread) * np.sqrt(1 + 1 / len(null))
    return float(scipy.stats.t.sf((_fisher_z(score) - null.mean()) / spread, dof))


def _fisher_z(scores: float | Sequence[float]) -> Array:
    """Fisher's transform, which makes a score that is bounded by 1 more nearly normal."""
    return np.asarray(np.arctanh(np.clip(scores, -0.9999, 0.9999)))
