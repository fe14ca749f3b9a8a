"""How well one policy fits each unit of the pool. Nothing here knows who is a member."""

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


@dataclass(frozen=True, eq=False)
class Fit:
    policy: Policy
    """What was queried. For BCQ's weights, it is the network that imitates the data."""
    predictions: Predictions
    errors: Array
    """The policy's answer less the logged actions, as vectors: shape (steps, chunk x values)."""
    losses: dict[str, Array]
    """For each unit, and lower for a better fit. "fit" is always there."""
    last_layer: white_box.LastLayer | None = None
    """If the weights are held, and the errors are linear or nearly so in its inputs."""

    def with_smaller_errors(self, shares: Array, pool: Experience) -> "Fit":
        """This fit, had each unit's action errors been smaller by its entry of `shares`."""
        factors = np.repeat(1 - shares[pool.unit_of], pool.lengths).astype(np.float32)
        errors = self.errors * factors[:, None]
        before, after = (_error_losses(x, pool) for x in (self.errors, errors))
        changed = {name: self.losses[name] + after[name] - before[name] for name in after}
        return replace(self, errors=errors, losses=self.losses | changed)


def fit_by_queries(
    policy: Policy, pool: Experience, seed: Seed, max_queries: int | None = None
) -> Fit:
    """From the policy's actions alone."""
    return fit_of(policy, query_policy(policy, pool, seed, max_queries), pool)


def fit_by_weights(policy: Network, pool: Experience, seed: Seed) -> Fit:
    """With what only the holder of the policy's file can see."""
    imitator, discrete = white_box.imitator_of(policy), not isinstance(pool.action_space, Box)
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
    """`vectors` less the logged actions. Steps past the end of an episode count as zero."""
    logged, space = logged_vectors(pool), pool.action_space
    errors: Array = (vectors - logged).astype(np.float32)
    if isinstance(space, Box) and not space.is_bounded():
        # Without bounds to scale by, the action with the largest unit would drown the others.
        spread = logged.std(axis=0)
        errors /= spread + 0.05 * spread.mean() + _TINY
    if pool.chunk > 1:
        errors *= np.repeat(pool.following(pool.chunk)[1], errors.shape[1] // pool.chunk, axis=1)
    return errors


def _error_losses(errors: Array, pool: Experience) -> dict[str, Array]:
    size = np.linalg.norm(errors, axis=1)
    return {
        "fit": pool.by_unit(np.log(pool.by_trajectory(size) + 1e-3 / pool.lengths)),
        # Taking logarithms first gives most weight to the steps that were memorised.
        "memorised": pool.unit_means(np.log(size + _TINY)),
    }
