"""A lower bound on epsilon from one training run (Steinke and others, arXiv 2305.08846)."""

import numpy as np
from numpy.typing import ArrayLike
from scipy import optimize, special, stats

from rlaudit.stats.tests import finite

_GUESSED_SHARES = (0.02, 0.1, 0.25, 0.5, 1.0)
_LEVEL = 0.05


def epsilon_lower_bound(
    members: ArrayLike, holdout: ArrayLike, delta: float, chance: float | None = None
) -> float:
    """No training with a smaller epsilon would, at 95% confidence, give scores so far apart.

    The highest scores are guessed to be members. Privacy limits how often such a guess is right,
    if each unit became a member by the flip of a coin. Its `chance` is by default their share.
    """
    inside, outside = finite(members), finite(holdout)
    scores = np.concatenate([outside, inside])  # so that a tie goes to the holdout
    right = np.cumsum(np.argsort(-scores, kind="stable") >= len(outside))
    prior = special.logit(chance or len(inside) / len(scores))

    def bound(guesses: int) -> float:
        hits = right[guesses - 1]

        def excess(epsilon: float) -> float:
            tails = stats.binom.sf(
                hits - 1 - np.arange(hits + 1), guesses, special.expit(prior + epsilon)
            )
            slack = np.max((tails[1:] - tails[0]) / np.arange(1, hits + 1), initial=0)
            return float(tails[0] + 2 * len(scores) * delta * slack - _LEVEL / len(_GUESSED_SHARES))

        return 0.0 if excess(0) >= 0 else float(optimize.brentq(excess, 0, 30))

    return max(bound(max(1, round(share * len(inside)))) for share in _GUESSED_SHARES)
