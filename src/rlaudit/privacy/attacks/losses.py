"""A policy's losses on each unit of the pool. No membership label is used."""

from dataclasses import dataclass, replace

import numpy as np
from gymnasium.spaces import Box

from rlaudit.core.seeds import Seed
from rlaudit.policies.network import Network
from rlaudit.policies.policy import Policy
from rlaudit.policies.spaces import Array
from rlaudit.privacy.attacks import white_box
from rlaudit.privacy.attacks.queries import Predictions, logged_vectors, probabilities, query_policy
from rlaudit.training.experience import Experience

_TINY = 1e-10
_LOSS_FLOOR = 1e-3
"""Added to an episode's summed error, so that an exact fit has a finite logarithm."""


@dataclass(frozen=True, eq=False)
class Fit:
    """One policy's predictions, errors and losses on the pool."""

    policy: Policy
    """What was queried. For BCQ's weights, it is the network that imitates the data."""
    predictions: Predictions
    errors: Array
    """The predicted minus the logged action vectors, shape (steps, chunk x values)."""
    losses: dict[str, Array]
    """By name, one loss for each unit. "fit", the log of the mean error, is always present."""
    last_layer: white_box.LastLayer | None = None
    """Set for a white-box attack on continuous actions, where errors are nearly linear in it."""

    def with_smaller_errors(self, shares: Array, pool: Experience) -> "Fit":
        """This fit with each unit's action errors reduced by its fraction in `shares`."""
        factors = np.repeat(1 - shares[pool.unit_of], pool.lengths).astype(np.float32)
        errors = self.errors * factors[:, None]
        before = _error_losses(self.errors, pool)
        after = _error_losses(errors, pool)
        changed = {name: self.losses[name] + after[name] - before[name] for name in after}
        return replace(self, errors=errors, losses=self.losses | changed)


def fit_by_queries(
    policy: Policy, pool: Experience, seed: Seed, max_queries: int | None = None
) -> Fit:
    """The black-box losses, which need only the policy's actions."""
    return fit_of(policy, query_policy(policy, pool, seed, max_queries), pool)


def fit_by_weights(policy: Network, pool: Experience, seed: Seed) -> Fit:
    """The white-box losses, which also use probabilities, gradients and the critic."""
    imitator = white_box.imitator_of(policy)
    discrete = not isinstance(pool.action_space, Box)
    predictions = probabilities(imitator, pool) if discrete else query_policy(imitator, pool, seed)
    fit = fit_of(imitator, predictions, pool)
    if discrete:
        cross_entropy = -(logged_vectors(pool) * np.log(predictions.vectors + _TINY)).sum(axis=1)
        fit.losses["fit"] = pool.by_unit(np.log(pool.by_trajectory(cross_entropy).clip(min=_TINY)))
    if policy.recurrent:
        return fit
    if layer := white_box.LastLayer.if_possible(imitator, pool):
        fit.losses["gradient"] = layer.gradient_loss(fit.errors)
    if (critic := white_box.critic_loss(policy, imitator, pool)) is not None:
        fit.losses["critic"] = critic
    return fit if discrete else replace(fit, last_layer=layer)


def fit_of(policy: Policy, predictions: Predictions, pool: Experience) -> Fit:
    errors = action_errors(predictions.vectors, pool)
    compact = replace(predictions, vectors=predictions.vectors.astype(np.float32, copy=False))
    return Fit(policy, compact, errors, _error_losses(errors, pool))


def action_errors(vectors: Array, pool: Experience) -> Array:
    """`vectors` minus the logged actions. Steps past the end of an episode count as zero."""
    logged = logged_vectors(pool)
    space = pool.action_space
    errors: Array = (vectors - logged).astype(np.float32)
    if isinstance(space, Box) and not space.is_bounded():
        # Without bounds to scale by, the action with the largest range would dominate the error.
        errors /= action_scale(logged)
    if pool.chunk > 1:
        errors *= np.repeat(pool.following(pool.chunk)[1], errors.shape[1] // pool.chunk, axis=1)
    return errors


def action_scale(vectors: Array) -> Array:
    """Each action's standard deviation, with a floor so that a constant one is not amplified."""
    std = vectors.std(axis=0)
    return np.asarray(std + 0.05 * std.mean() + _TINY)


def _error_losses(errors: Array, pool: Experience) -> dict[str, Array]:
    size = np.linalg.norm(errors, axis=1)
    return {
        "fit": pool.by_unit(np.log(pool.by_trajectory(size) + _LOSS_FLOOR / pool.lengths)),
        # Taking logarithms first gives most weight to the steps that were memorised.
        "memorised": pool.unit_means(np.log(size + _TINY)),
    }
