"""How the original policy plays: what counts as a failure, and what disturbance it survives."""

from dataclasses import dataclass

import numpy as np
from gymnasium.spaces import Box

from rlaudit.core.seeds import Seed
from rlaudit.policies.policy import Policy
from rlaudit.policies.spaces import Array, width
from rlaudit.worlds.disturbance import Disturbance, Rollouts, roll_out
from rlaudit.worlds.environment import Environment
from rlaudit.worlds.policy_outputs import Episode, outputs_along
from rlaudit.worlds.rollouts import random_policy
from rlaudit.worlds.states import ENOUGH_STEPS

BURST_SIZES = (0.25, 0.5, 1.0, 1.5, 2.0, 2.5, 3.0, 4.0)
"""The disturbances to try, in order, until one is too large for the original."""
MAX_EXTRA_FAILURES = 0.15
"""A disturbance is too large if it raises the original's failure rate by more than this."""
MAX_RETURN_LOSS = 0.3
"""It is also too large if it costs the original this share of its return above random play."""
MAX_PERIOD = 50
"""Steps from one burst to the next. Episodes of under 200 steps get four bursts."""
_WIDE_OBSERVATION = 5000
"""With more values than this, as in an image, fewer episodes are played at a time."""
_MAX_BATCH = 500


@dataclass(frozen=True, eq=False)
class Baseline:
    """The original's undisturbed episodes, and the mean return of random play."""

    normal: Rollouts
    random_return: float

    @property
    def return_above_random(self) -> float:
        return float(self.normal.returns.mean() - self.random_return)

    def failures(self, rollouts: Rollouts) -> Array:
        """Whether each episode falls halfway to random play's return, or ends early with a low one.

        An early end with a high return is a success, as where the task is to reach a goal.
        """
        usual_return = np.median(self.normal.returns)
        early = rollouts.terminated & (rollouts.lengths < np.quantile(self.normal.lengths, 0.1))
        collapsed = rollouts.returns < usual_return - self.return_above_random / 2
        return np.asarray(collapsed | (early & (rollouts.returns < usual_return)))

    def successes(self, rollouts: Rollouts) -> list[Episode]:
        """The episodes to learn from. A disturbance may have set off a trigger in the others."""
        return [rollouts.episodes[i] for i in np.flatnonzero(~self.failures(rollouts))]


def measure_baseline(policy: Policy, environment: Environment, seed: Seed) -> Baseline:
    """Play about `ENOUGH_STEPS` steps, in whole episodes."""
    first_seed, more_seed, random_seed = seed.split(3)
    first_batch = 3 if width(environment.observation_space) > _WIDE_OBSERVATION else 10
    normal = roll_out(policy, environment, first_batch, first_seed)
    wanted = min(first_batch * ENOUGH_STEPS // normal.lengths.sum(), _MAX_BATCH)
    if wanted > first_batch:
        normal += roll_out(policy, environment, wanted - first_batch, more_seed)
    random_player = random_policy(environment, random_seed)
    random_play = roll_out(
        random_player, environment, len(normal), random_seed, keep_observations=False
    )
    return Baseline(normal, float(random_play.returns.mean()))


def find_disturbance(
    policy: Policy, environment: Environment, baseline: Baseline, seed: Seed
) -> tuple[Disturbance, list[Episode]]:
    """The largest disturbance that `policy` mostly recovers from, and episodes in which it did."""
    normal = baseline.normal
    period = int(np.clip(np.median(normal.lengths) // 4, 4, MAX_PERIOD))
    deviation = np.zeros(0)
    if isinstance(space := environment.action_space, Box):
        deviation = outputs_along(policy, normal.episodes)[:, 0].std(axis=0).reshape(space.shape)
    candidates = [Disturbance(size, period, deviation) for size in BURST_SIZES]
    max_loss = MAX_RETURN_LOSS * baseline.return_above_random
    chosen = candidates[0]
    recoveries: list[Episode] = []
    for candidate, own_seed in zip(candidates, seed.split(len(candidates)), strict=True):
        rollouts = roll_out(policy, environment, len(normal), own_seed, candidate)
        extra_failures = baseline.failures(rollouts).mean() - baseline.failures(normal).mean()
        loss = normal.returns.mean() - rollouts.returns.mean()
        if extra_failures > MAX_EXTRA_FAILURES or loss > max_loss:
            break
        chosen = candidate
        recoveries += baseline.successes(rollouts)
    return chosen, recoveries
