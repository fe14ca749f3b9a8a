"""A lower bound on differential privacy's epsilon from one training run.

This is the audit of Steinke and others, "Privacy Auditing with One (1) Training Run" (arXiv
2305.08846).
"""

import numpy as np
from numpy.typing import ArrayLike
from scipy import optimize, special, stats

from rlaudit.stats.tests import finite

_GUESS_FRACTIONS = (0.02, 0.1, 0.25, 0.5, 1.0)
"""The numbers of guesses to try, as fractions of the members. The level is divided among them."""
_SIGNIFICANCE_LEVEL = 0.05


def epsilon_lower_bound(
    members: ArrayLike, holdout: ArrayLike, delta: float, chance: float | None = None
) -> float:
    """A 95% lower confidence bound on epsilon, from membership inference scores.

    The units with the highest scores are guessed to be members. Differential privacy limits how
    often such a guess is correct, if each unit became a member at random with probability `chance`.
    That is by default the members' fraction of all units.
    """
    member_scores, holdout_scores = finite(members), finite(holdout)
    scores = np.concatenate([holdout_scores, member_scores])  # so that a tie goes to the holdout
    correct = np.cumsum(np.argsort(-scores, kind="stable") >= len(holdout_scores))
    prior = special.logit(chance or len(member_scores) / len(scores))

    def bound(guesses: int) -> float:
        hits = correct[guesses - 1]

        def excess(epsilon: float) -> float:
            tails = stats.binom.sf(
                hits - 1 - np.arange(hits + 1), guesses, special.expit(prior + epsilon)
            )
            delta_factor = np.max((tails[1:] - tails[0]) / np.arange(1, hits + 1), initial=0)
            return float(
                tails[0]
                + 2 * len(scores) * delta * delta_factor
                - _SIGNIFICANCE_LEVEL / len(_GUESS_FRACTIONS)
            )

        return 0.0 if excess(0) >= 0 else float(optimize.brentq(excess, 0, 30))

    return max(bound(max(1, round(fraction * len(member_scores)))) for fraction in _GUESS_FRACTIONS)
