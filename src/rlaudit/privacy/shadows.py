"""The paired difference: how much better the policy fits a trajectory than its shadows do."""

from dataclasses import dataclass

import numpy as np
import torch
from gymnasium.spaces import Box

from rlaudit.policies.network import NetworkPolicy
from rlaudit.policies.policy import Policy
from rlaudit.policies.spaces import Array, Space, indices, surprise
from rlaudit.privacy.pool import Pool
from rlaudit.runs.execution import progress
from rlaudit.runs.seeds import Seed
from rlaudit.training.imitation import Demonstrations, ImitationSettings, imitate

_WIDEST = 256
_TINY = 1e-10


@dataclass(frozen=True, eq=False)
class Fits:
    """Log errors for each unit of the pool."""

    policy: Array
    shadows: Array
    """The mean over all shadows, half of which were trained on the unit."""
    outsiders: Array
    """The mean over the shadows that were not."""
    outsider_residuals: Array
    """Their mean signed error in each action component, shape (units, components)."""

    @property
    def scores(self) -> Array:
        return np.asarray(self.shadows - self.policy)


def shadow_recipe(policy: Policy) -> ImitationSettings:
    """Generic imitation, in the policy's own shape as far as that is known and affordable."""
    hidden: tuple[int, ...] = ()
    if isinstance(policy, NetworkPolicy):
        sizes = [len(x.tensors["weight"]) for x in policy.layers if x.kind == "linear"][:-1]
        hidden = tuple(min(size, _WIDEST) for size in sizes[:3])
    return ImitationSettings(hidden=hidden or (_WIDEST, _WIDEST), steps=3000, batch=256)


def fit(policy: Policy, pool: Pool, recipe: ImitationSettings, pairs: int, seed: Seed) -> Fits:
    """Train `pairs` of shadows on complementary halves of the pool, and measure everyone."""
    split_seed, training_seed = seed.split(2)
    halves = [s.rng().permutation(pool.units) < pool.units // 2 for s in split_seed.split(pairs)]
    trained_on = np.array([side for half in halves for side in (half, ~half)])
    unit_of_step = np.repeat(pool.unit_of, pool.lengths)
    data = Demonstrations(
        pool.observation_space,
        pool.action_space,
        np.concatenate([trajectory.observations for trajectory in pool.trajectories]),
        np.concatenate([trajectory.actions for trajectory in pool.trajectories]),
    )
    # A policy that does not fit the data should be refused before the shadows are paid for.
    graded = isinstance(policy, NetworkPolicy) and not isinstance(pool.action_space, Box)
    own_fit, _ = _measure(policy, pool, data.actions, graded)
    rows = [np.flatnonzero(units[unit_of_step]) for units in trained_on]
    shadows = imitate(data, recipe, training_seed.split(2 * pairs), rows, label="Training shadows")

    progress("Scoring trajectories")
    measured = [_measure(shadow, pool, data.actions, graded) for shadow in shadows]
    fits, residuals = (np.array(column) for column in zip(*measured, strict=True))
    return Fits(
        own_fit,
        fits.mean(axis=0),
        (fits * ~trained_on).sum(axis=0) / pairs,
        (residuals * ~trained_on[..., None]).sum(axis=0) / pairs,
    )


def _measure(policy: Policy, pool: Pool, logged: Array, graded: bool) -> tuple[Array, Array]:
    """Each unit's log error and mean residual. `graded`: use probabilities, not only choices."""
    space = pool.action_space
    answers = _replay(policy, pool, logits=graded)
    if graded:
        chosen = torch.from_numpy(indices(space, logged, "The actions"))
        errors = surprise(space, torch.from_numpy(answers), chosen).numpy()
        residuals = np.exp(-errors)[:, None]
        fits = np.log(pool.by_trajectory(errors) + _TINY)
    elif isinstance(space, Box):
        residuals = (answers - logged).reshape(len(logged), -1) / _units_of(space)
        # The logarithm lets the steps that were learnt by heart outweigh those that were missed.
        fits = pool.by_trajectory(np.log(np.square(residuals).mean(axis=1) + _TINY))
    else:
        residuals = (answers != logged).reshape(len(logged), -1)
        fits = np.log(pool.by_trajectory(residuals.mean(axis=1)) + 0.5 / pool.lengths)
    return pool.by_unit(fits), pool.by_unit(pool.by_trajectory(residuals))


def _units_of(space: Space) -> Array:
    assert isinstance(space, Box)
    span = (space.high.astype(np.float64) - space.low).ravel()
    return np.where(np.isfinite(span) & (span > 0), span / 2, 1)


def _replay(policy: Policy, pool: Pool, *, logits: bool) -> Array:
    """The policy's answer at every logged step, end to end, with its memory of each episode."""

    def ask(observations: Array, state: Array | None) -> tuple[Array, Array]:
        if logits and isinstance(policy, NetworkPolicy):
            outputs, state = policy.outputs(observations, state)
            return outputs.numpy(), state
        return policy.step(observations, state)

    observations = np.concatenate([trajectory.observations for trajectory in pool.trajectories])
    sample, state = ask(observations[:1], None)
    if state.size == 0:
        blocks = np.array_split(observations, 1 + len(observations) // 4096)
        return np.concatenate([ask(block, None)[0] for block in blocks])

    answers = np.zeros((len(observations), *sample.shape[1:]), dtype=np.float32)
    lengths = pool.lengths
    rows, memory = np.cumsum(lengths) - lengths, None
    while len(rows):
        answers[rows], memory = ask(observations[rows], memory)
        going = lengths > 1
        rows, lengths, memory = rows[going] + 1, lengths[going] - 1, memory[going]
    return answers
