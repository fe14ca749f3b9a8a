"""Querying a policy at every logged step. Sampled actions are averaged until they are precise."""

from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import torch
from gymnasium.spaces import Box, MultiBinary
from torch.nn import functional

from rlaudit.core.errors import InputError
from rlaudit.core.seeds import Seed
from rlaudit.execution.tasks import progress
from rlaudit.policies.modules import seeded_noise
from rlaudit.policies.network import Network
from rlaudit.policies.policy import Policy
from rlaudit.policies.served.endpoint import OutOfQueriesError
from rlaudit.policies.spaces import Array, as_vectors, choices, width
from rlaudit.training.experience import Experience
from rlaudit.worlds.replay import replay

MAX_SAMPLES = 20_000
"""The most samples that are averaged at each step, for a policy that samples its actions."""
MAX_NOISE_SHARE = 0.05
"""Sampling stops once the variance of the mean is this share of the policy's squared error."""
SETUP_QUERIES = 2500
"""The most queries that it takes to learn a policy's shapes and whether it samples."""
_PROBE_STEPS = 256
"""How many observations are sent twice to find out whether the policy is stochastic."""
_BATCH_SIZE = 1024


@dataclass(frozen=True, eq=False)
class Predictions:
    """A policy's actions at every logged step."""

    vectors: Array
    """Shape (steps, chunk x values), as `as_vectors` gives them; or probabilities."""
    samples: int = 1
    noisy: bool = False
    """Whether a limit on queries left noise in them that could hide a leak."""
    probabilities: bool = False
    """Whether they are the softmax of a network's outputs."""


def logged_vectors(pool: Experience) -> Array:
    """The logged actions in the form of `Predictions.vectors`."""
    vectors = as_vectors(pool.action_space, pool.actions).astype(np.float32)
    return vectors[pool.following(pool.chunk)[0]].reshape(len(vectors), -1)


def action_chunks(actions: Array, length: int, steps: Array | None = None) -> Array:
    """The chunk that starts at each step. Past the episode's end, its last action is repeated."""
    starts = np.arange(len(actions)) if steps is None else steps
    return actions.take(starts[:, None] + np.arange(length), axis=0, mode="clip")


def probabilities(policy: Network, pool: Experience) -> Predictions:
    """The softmax of a discrete policy's outputs."""
    values = torch.from_numpy(_replay(policy, pool, outputs=True))[:, : width(pool.action_space)]
    # DP-SGD's private estimate of the number of actions can leave the last ones out.
    values = functional.pad(values, (0, width(pool.action_space) - values.shape[1]), value=-np.inf)
    if isinstance(pool.action_space, MultiBinary):
        values = torch.stack([torch.zeros_like(values), values], dim=2).flatten(1)
    parts = torch.split(values.double(), choices(pool.action_space), dim=1)
    softmax = torch.cat([part.softmax(dim=1) for part in parts], dim=1)
    return Predictions(softmax.numpy(), probabilities=True)


def query_policy(
    policy: Policy, pool: Experience, seed: Seed, max_queries: int | None = None
) -> Predictions:
    """The policy's actions; if they vary, their mean over as many samples as it takes."""
    steps = len(pool.observations)
    max_samples = MAX_SAMPLES
    if max_queries is not None:
        max_samples = (max_queries - SETUP_QUERIES) // (steps + 1)
    if max_samples < 1:
        needed = steps + SETUP_QUERIES + 1
        raise InputError(f"The attack takes at least {needed:,} queries. Raise --max-queries.")
    with seeded_noise(seed.integer()):
        if is_stochastic(policy, pool):
            return _mean_of_samples(policy, pool, max_samples, seed.rng())
        return Predictions(action_vectors(policy, pool))


def _mean_of_samples(
    policy: Policy, pool: Experience, max_samples: int, rng: np.random.Generator
) -> Predictions:
    logged = logged_vectors(pool)
    total = action_vectors(policy, pool, rng)
    squares = np.square(total).mean(axis=0, dtype=float)
    count = 1
    next_check = 4
    converged = False
    with suppress(OutOfQueriesError):
        while count < max_samples and not converged:
            progress(f"Averaging the policy's sampled actions ({count} so far)")
            sample = action_vectors(policy, pool, rng)
            total += sample
            squares += np.square(sample).mean(axis=0, dtype=float)
            count += 1
            if count in (next_check, max_samples):
                next_check += 1 + count // 4
                converged = _has_converged(total / count, squares / count, count, logged)
    return Predictions(_rescaled(total / count, logged), count, noisy=not converged)


def queries_left(predictions: Predictions, max_queries: int | None) -> float:
    """What remains of `max_queries` after `query_policy` gave `predictions`."""
    if max_queries is None:
        return np.inf
    return max_queries - SETUP_QUERIES - predictions.samples * (len(predictions.vectors) + 1)


def is_stochastic(policy: Policy, pool: Experience) -> bool:
    """Whether repeating a query changes the actions by more than rounding error."""
    if isinstance(policy, Network):
        return False
    observations = pool.observations[:: 1 + len(pool.observations) // _PROBE_STEPS]
    first, second = (policy.plan(observations)[0].astype(float) for _ in range(2))
    return bool(np.abs(first - second).max() > 1e-5 * np.abs(first).max())


def _has_converged(mean: Array, squares: Array, count: int, logged: Array) -> bool:
    """Whether the sampling noise in `mean` is small compared with the policy's own errors."""
    noise = (squares - np.square(mean).mean(axis=0, dtype=float)) / (count - 1)
    std = mean.std(axis=0, dtype=float)
    # A policy that ignores its observations has no error of its own to compare with.
    negligible = count >= 1000 and noise.sum() <= 0.002 * logged.var(axis=0).sum()
    shares = noise / (std**2 * (1 - correlations(mean, logged) ** 2) + 1e-20)
    return bool(negligible or shares[std > 0].mean() <= MAX_NOISE_SHARE)


def _rescaled(mean: Array, logged: Array) -> Array:
    """Undo the shrinkage that clipping, exploration or temperature cause, by linear regression."""
    slope = correlations(mean, logged) * logged.std(axis=0) / (mean.std(axis=0) + 1e-12)
    return np.asarray((mean - mean.mean(axis=0)) * slope + logged.mean(axis=0), dtype=np.float32)


def correlations(a: Array, b: Array) -> Array:
    """Pearson's correlation in each column; 0 where either is constant."""
    a, b = (x - x.mean(axis=0, dtype=float) for x in (a, b))
    return np.asarray((a * b).mean(axis=0) / (a.std(axis=0) * b.std(axis=0) + 1e-20))


def action_vectors(
    policy: Policy, pool: Experience, rng: np.random.Generator | None = None
) -> Array:
    """One prediction for every step, in the form of `Predictions.vectors`."""
    chunks = _replay(policy, pool, rng=rng)
    vectors = as_vectors(pool.action_space, chunks.reshape(-1, *chunks.shape[2:]))
    # Samples will be summed, so they need double precision.
    is_sample = isinstance(pool.action_space, Box) and rng is not None
    return vectors.reshape(len(chunks), -1).astype(float if is_sample else np.float32)


def _replay(
    policy: Policy,
    pool: Experience,
    *,
    outputs: bool = False,
    rng: np.random.Generator | None = None,
) -> Array:
    """The policy's output at every logged step. A recurrent policy keeps its state per episode."""

    def predict(observations: Array, state: Array | None) -> tuple[Array, Array]:
        if outputs and isinstance(policy, Network):
            values, state = policy.outputs(observations, state)
            return values.numpy(), state
        chunks, state = policy.plan(observations, state, rng=rng)
        return chunks[:, : pool.chunk], state

    episodes = [trajectory.observations for trajectory in pool.trajectories]
    return replay(predict, episodes, max_batch=_BATCH_SIZE)
