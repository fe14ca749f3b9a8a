"""From scores to p-values: the suspect against each kind of reference."""

from collections.abc import Sequence
from typing import Literal

import numpy as np

from rlaudit.ownership.fingerprint.key import Key
from rlaudit.ownership.fingerprint.references import Reference
from rlaudit.ownership.result import Comparison
from rlaudit.policies.spaces import Array, as_vectors
from rlaudit.stats.similarity import cosine
from rlaudit.stats.tests import prediction_p_value, rank_p_value, references_needed

FEWEST_REFERENCES = 3
_DISTILLATION_FLOOR = 0.8
_MATCHING_SKILL = 0.8


def against_imitators(key: Key, score: float, references: Sequence[Reference]) -> Comparison:
    """One or two independent references cannot be a null, but they can raise the bar."""
    scores = key.facts.imitator_scores
    bar = max([key.facts.floor, *(reference.score for reference in references)])
    ranked = len(key.observation_space.shape) != 3
    return _compare("copy", "imitators", score, scores, bar, ranked=ranked)


def against_independents(
    key: Key, score: float, references: Sequence[Reference], alpha: float
) -> Comparison:
    """A suspect trained like the owner may outscore references that were not, hence the bar."""
    scores = [reference.score for reference in references]
    bar = max(key.facts.floor, max(scores), min(_halfway(scores), max(key.facts.imitator_scores)))
    return _compare("copy", "independent", score, scores, bar, ranked=_can_rank(scores, alpha))


def distillation(
    key: Key, answers: Array, references: Sequence[Reference], alpha: float
) -> Comparison:
    """Whether the suspect shares the owner's habits on visited states.

    A habit is an action minus the mean action of the other policies. The suspect counts among the
    others for each reference, so that under the null all the scores are exchangeable.
    """
    space = key.probes.action_space
    owner = as_vectors(space, key.visited_answers)
    crowd = np.array([as_vectors(space, a) for a in (answers, *(r.answers for r in references))])
    usual = (crowd.sum(axis=0) - crowd) / len(references)
    score, *scores = (
        cosine(owner - mean, own - mean) for own, mean in zip(crowd, usual, strict=True)
    )
    bar = max(_DISTILLATION_FLOOR, _halfway(scores))
    return _compare(
        "distillation", "independent", score, scores, bar, ranked=_can_rank(scores, alpha)
    )


def skill_matches(key: Key, suspect_return: float | None, references: Sequence[Reference]) -> bool:
    """Whether enough references play as well as the lesser of owner and suspect.

    Otherwise what those two share, and the references lack, may be no more than skill.
    """
    worst, own = key.facts.random_return, key.facts.owner_return
    lesser = own if suspect_return is None else min(own, suspect_return)
    needed = worst + _MATCHING_SKILL * (lesser - worst)
    skilled = sum(r.mean_return is not None and r.mean_return >= needed for r in references)
    return skilled >= max(FEWEST_REFERENCES, len(references) / 2)


def reachable(comparison: Comparison, alpha: float) -> bool:
    """Whether even a perfect score could be a finding."""
    return (
        comparison.bar < 1 - 1e-6
        and p_value_of(1 - 1e-6, comparison.reference_scores, comparison.method) <= alpha
    )


def p_value_of(
    score: float, scores: Sequence[float], method: Literal["rank", "student-t"]
) -> float:
    if method == "rank":
        return rank_p_value(score, scores)
    # Fisher's transform makes a score that is bounded by 1 more nearly normal.
    z = np.arctanh(np.clip([score, *scores], -0.9999, 0.9999))
    return prediction_p_value(z[0], z[1:])


def _compare(
    claim: Literal["copy", "distillation"],
    references: Literal["imitators", "independent"],
    score: float,
    scores: Sequence[float],
    bar: float,
    *,
    ranked: bool,
) -> Comparison:
    method: Literal["rank", "student-t"] = "rank" if ranked else "student-t"
    return Comparison(
        claim=claim,
        references=references,
        score=score,
        reference_scores=list(scores),
        bar=bar,
        method=method,
        p_value=p_value_of(score, scores, method),
    )


def _can_rank(scores: Sequence[float], alpha: float) -> bool:
    return len(scores) >= references_needed(alpha)


def _halfway(scores: Sequence[float]) -> float:
    """From the best reference to a perfect score."""
    return (1 + max(scores)) / 2
