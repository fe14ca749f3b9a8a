"""From scores and membership to the figures that a release review needs."""

import numpy as np

from rlaudit.core.seeds import Seed
from rlaudit.policies.spaces import Array
from rlaudit.privacy.pool import Answers
from rlaudit.privacy.result import Batches, Leakage, Rate, Score
from rlaudit.stats.epsilon import epsilon_lower_bound
from rlaudit.stats.roc import auc, auc_interval, negatives_needed, tpr_at_fpr, tpr_interval
from rlaudit.stats.tests import rank_sum_p_value
from rlaudit.training.private import PrivateSettings

_BATCH_LEVEL = 0.01
_MOST_BATCHES = 200


def leakage(scores: Array, member: Array, *, random_split: bool) -> Leakage:
    inside, outside = scores[member], scores[~member]
    area, rates = auc(inside, outside), []
    for fpr in (0.01, 0.001):
        interval = tpr_interval(inside, outside, fpr)
        tpr = interval and tpr_at_fpr(inside, outside, fpr)
        rates.append(
            Rate(fpr=fpr, tpr=tpr, interval=interval, holdout_needed=negatives_needed(fpr))
        )
    return Leakage(
        p_value=rank_sum_p_value(inside, outside),
        auc=area,
        auc_interval=auc_interval(area, len(inside), len(outside)),
        rates=rates,
        epsilon_lower_bound=epsilon_lower_bound(inside, outside, PrivateSettings.delta)
        if random_split
        else None,
    )


def ranked(scores: Array, answers: Answers) -> tuple[Score, ...]:
    outside = np.sort(scores[~answers.member])
    above = len(outside) - np.searchsorted(outside, scores)
    return tuple(
        Score(
            id=answers.ids[i],
            member=bool(answers.member[i]),
            score=scores[i],
            holdout_as_high=int(above[i]),
        )
        for i in np.argsort(-scores, kind="stable")
    )


def batch_test(scores: Array, member: Array, size: int, seed: Seed) -> Batches | None:
    """Ask of each disjoint batch whether it outranks the holdout, less the batch itself."""
    inside, outside = scores[member], scores[~member]
    if len(inside) < size or len(outside) < 2 * size:
        return None
    own, held_out = (
        disjoint_batches(len(x), size, seed)[:_MOST_BATCHES] for x in (inside, outside)
    )
    used = [(inside[rows], outside) for rows in own]
    unused = [(outside[rows], np.delete(outside, rows)) for rows in held_out]
    found, flagged = (
        sum(rank_sum_p_value(*pair, permutations=999) <= _BATCH_LEVEL for pair in side)
        for side in (used, unused)
    )
    return Batches(
        size=size,
        members=len(used),
        members_found=found,
        holdout=len(unused),
        holdout_flagged=flagged,
    )


def disjoint_batches(count: int, size: int, seed: Seed) -> Array:
    """Indices, shape (batches, size). What is left over is in none."""
    return seed.rng().permutation(count)[: count - count % size].reshape(-1, size)
