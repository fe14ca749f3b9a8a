"""An attack's metrics, from its scores and the true membership labels."""

import numpy as np
from scipy import stats

from rlaudit.core.seeds import Seed
from rlaudit.policies.spaces import Array
from rlaudit.privacy.case import Case
from rlaudit.privacy.pool import Labels
from rlaudit.privacy.result import Batches, Leakage, Rate, Score
from rlaudit.stats.epsilon import epsilon_lower_bound
from rlaudit.stats.roc import auc, auc_interval, negatives_needed, tpr_at_fpr, tpr_interval
from rlaudit.stats.tests import bonferroni, rank_sum_p_value
from rlaudit.training.private import PrivateSettings

BATCH_LEVEL = 0.01
"""The level at which a batch is said to look like training data."""
MAX_BATCHES = 200
"""The most batches of each set that are tested."""
MAX_TIED_UNITS = 2000
"""In a larger pool, ties are broken at random, since a permutation test would be slow."""
TAIL_SHARES = (0.01, 0.03, 0.1, 0.2)
MIN_TAIL = 10
"""The shares of the pool, and the fewest units, that count as its highest scores."""


def leakage(scores: Array, case: Case, *, random_split: bool) -> Leakage:
    """The rank test, the ROC metrics, and a lower bound on epsilon (Steinke and others)."""
    member_probability = None if case.holdout_share is None else 1 - case.holdout_share
    members, holdout = _sides(scores, case.labels.member)
    area = auc(members, holdout)
    rates = []
    for fpr in (0.01, 0.001):
        interval = tpr_interval(members, holdout, fpr)
        tpr = interval and tpr_at_fpr(members, holdout, fpr)
        needed = negatives_needed(fpr)
        rates.append(Rate(fpr=fpr, tpr=tpr, interval=interval, holdout_needed=needed))
    epsilon = None
    if random_split:
        epsilon = epsilon_lower_bound(members, holdout, PrivateSettings.delta, member_probability)
    return Leakage(
        p_value=rank_sum_p_value(members, holdout),
        auc=area,
        auc_interval=auc_interval(area, len(members), len(holdout)),
        rates=rates,
        epsilon_lower_bound=epsilon,
    )


def rank_p_value(scores: Array, member: Array) -> float:
    """The Mann-Whitney test of the null hypothesis that members score no higher than the rest."""
    return rank_sum_p_value(*_sides(scores, member))


def upper_tail_p_value(scores: Array, member: Array) -> float:
    """Fisher's exact test that members are over-represented among the highest scores.

    The rank test dilutes a leak that exposes only a few of the members.
    """
    found = member[np.argsort(-scores, kind="stable")].cumsum()
    sizes = np.unique([max(MIN_TAIL, round(share * len(member))) for share in TAIL_SHARES])
    p_values = stats.hypergeom.sf(found[sizes - 1] - 1, len(member), member.sum(), sizes)
    return bonferroni(float(np.min(p_values)), len(sizes))


def _sides(scores: Array, member: Array) -> tuple[Array, Array]:
    """The members' scores and the holdout's."""
    if len(scores) > MAX_TIED_UNITS:
        tie_breakers = np.random.default_rng(0).random(len(scores))
        scores = np.lexsort((tie_breakers, scores)).argsort().astype(float)
    return scores[member], scores[~member]


def ranked(scores: Array, labels: Labels) -> tuple[Score, ...]:
    """Every unit's score, highest first."""
    holdout = np.sort(scores[~labels.member])
    member = labels.member.tolist()
    above = (len(holdout) - holdout.searchsorted(scores)).tolist()
    return tuple(
        Score(id=labels.ids[i], member=member[i], score=scores[i], holdout_as_high=above[i])
        for i in np.argsort(-scores, kind="stable")
    )


def batch_test(scores: Array, member: Array, size: int, seed: Seed) -> Batches | None:
    """Test whether each disjoint batch scores higher than the rest of the holdout."""
    members, holdout = _sides(scores, member)
    if len(members) < size or len(holdout) < 2 * size:
        return None
    batches = [disjoint_batches(len(x), size, seed)[:MAX_BATCHES] for x in (members, holdout)]
    used = [(members[rows], holdout) for rows in batches[0]]
    unused = [(holdout[rows], np.delete(holdout, rows)) for rows in batches[1]]
    found, flagged = (
        sum(rank_sum_p_value(*pair, permutations=999) <= BATCH_LEVEL for pair in side)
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
    """Indices, shape (batches, size). The remainder is dropped."""
    return seed.rng().permutation(count)[: count - count % size].reshape(-1, size)
