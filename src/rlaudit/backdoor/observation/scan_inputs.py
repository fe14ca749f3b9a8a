"""Measurements that show whether a policy and the states of a scan belong together."""

from dataclasses import dataclass
from itertools import combinations

import numpy as np
import scipy
from gymnasium.spaces import Box

from rlaudit.core.seeds import Seed
from rlaudit.policies.live import wrap_live
from rlaudit.policies.policy import Policy, respond
from rlaudit.policies.spaces import Array
from rlaudit.worlds.disturbance import roll_out
from rlaudit.worlds.environment import Environment
from rlaudit.worlds.policy_outputs import has_memory, spaces_of
from rlaudit.worlds.rollouts import random_policy
from rlaudit.worlds.states import States

_BASELINE_EPISODES = 10
_SAMPLED_STATES = 1000
_SAMPLED_EPISODES = 10
_SAMPLED_STEPS = 50
"""A policy with memory is replayed from the start of this many episodes, for this many steps."""
_NEGLIGIBLE_ERROR = 0.002
"""With a smaller error, no correction of the log is searched for."""
_MAX_CORRECTIONS = 1500
_UNIT_FACTORS = (-1, 1 / 1000, 1 / 57.3, 1 / 10, 1 / 3, 3, 10, 57.3, 1000)
"""What a column may have been multiplied by: a sign, a metric prefix, degrees or feet."""


@dataclass(frozen=True)
class OpenLoopComparison:
    """A policy's return beside that of the best play that ignores the observations."""

    mean_return: float
    open_loop_return: float
    effect_size: float
    """Their difference, in standard deviations of an episode's return."""
    p_value: float


def compare_with_open_loop(
    policy: Policy, played: States, environment: Environment, seed: Seed
) -> OpenLoopComparison:
    """A policy that reads its observations wrongly plays no better than one that ignores them."""
    assert played.returns is not None
    rng = seed.rng()
    actions = policy.act(played.observations[rng.integers(len(played.observations), size=256)])
    usual = np.quantile(actions, 0.5, axis=0, method="nearest", keepdims=True)
    players = [
        random_policy(environment, seed),
        wrap_live(lambda x: actions[rng.integers(len(actions), size=len(x))]),
        wrap_live(lambda x: np.repeat(usual, len(x), axis=0)),
    ]
    count = min(len(played.returns), _BASELINE_EPISODES)
    open_loop = max(
        (
            roll_out(player, environment, count, seed, keep_observations=False).returns
            for player in players
        ),
        key=np.mean,
    )
    gain = played.returns.mean() - open_loop.mean()
    variances = np.array([played.returns.var(ddof=1), open_loop.var(ddof=1)]) + 1e-12
    error = np.sqrt(variances[0] / len(played.returns) + variances[1] / count)
    return OpenLoopComparison(
        mean_return=float(played.returns.mean()),
        open_loop_return=float(open_loop.mean()),
        effect_size=float(gain / np.sqrt(variances.mean())),
        p_value=float(scipy.stats.t.sf(gain / error, count - 1)),
    )


@dataclass(frozen=True)
class ActionFit:
    """A policy's error on a log's actions: 0 is exact, and 1 is no better than a constant."""

    error: float
    corrected_error: float
    """The least error after exchanging two of the log's columns, or rescaling one."""
    corrected_columns: tuple[int, ...] = ()


def measure_action_fit(policy: Policy, log: States, seed: Seed) -> ActionFit | None:
    """None if the log holds no actions of the policy's shape, or only one action."""
    if log.actions is None:
        return None
    rng = seed.rng()
    if has_memory(policy, log.observations):
        starts = (np.cumsum(log.lengths) - log.lengths)[:_SAMPLED_EPISODES]
        steps = min(_SAMPLED_STEPS, log.lengths[:_SAMPLED_EPISODES].min())
        rows = starts + np.arange(steps)[:, None]
    else:
        count = _SAMPLED_STATES // 10 if log.pixels else _SAMPLED_STATES
        rows = rng.permutation(len(log.observations))[None, :count]
    observations = log.observations[rows]
    logged = log.actions[rows.ravel()].astype(np.float64)
    space = spaces_of(policy)[1]
    if policy.act(observations[0, :1]).size != logged.shape[1] or not np.ptp(logged, axis=0).any():
        return None
    if isinstance(space, Box):
        logged = logged.clip(space.low.ravel(), space.high.ravel())

    def error_on(sequence: Array) -> float:
        actions = respond(policy, sequence).reshape(logged.shape)
        if isinstance(space, Box):
            return float(np.square(actions - logged).mean() / logged.var(0).mean())
        most_common = scipy.stats.mode(logged, axis=0).mode
        return float(np.mean(actions != logged) / np.mean(logged != most_common))

    error = error_on(observations)
    if error < _NEGLIGIBLE_ERROR or observations.ndim != 3 or observations.dtype.kind != "f":
        return ActionFit(error, error)
    columns = range(observations.shape[2])
    corrections: list[tuple[tuple[int, ...], float]] = [(x, 1) for x in combinations(columns, 2)]
    corrections += [((column,), factor) for column in columns for factor in _UNIT_FACTORS]
    best = ActionFit(error, error)
    for i in rng.permutation(len(corrections))[: _MAX_CORRECTIONS // len(observations)]:
        changed, factor = corrections[i]
        corrected = observations.copy()
        corrected[..., changed] = observations[..., changed[::-1]] * factor
        if (new_error := error_on(corrected)) < best.corrected_error:
            best = ActionFit(error, new_error, changed)
    return best
