"""Losses that need a policy's weights, or its critic. Each is None where it does not apply."""

import numpy as np

from rlaudit.policies.graph.nodes import Node
from rlaudit.policies.graph.program import run
from rlaudit.policies.network import Network
from rlaudit.policies.spaces import Array
from rlaudit.training.experience import Experience

_TINY, _WIDEST, _SAMPLE = 1e-10, 1024, 4000


def gradient_loss(policy: Network, pool: Experience, errors: Array) -> Array | None:
    """How much a Newton step on the last layer would improve the fit to each trajectory.

    Training has already taken such steps for its own data, which has less left to gain.
    """
    dense = [i for i, layer in enumerate(policy.nodes) if layer.op == "linear"]
    if not dense or policy.nodes[dense[-1]].tensors["weight"].shape[1] > _WIDEST:
        return None
    body = [*policy.nodes[: dense[-1]], Node("flatten", inputs=policy.nodes[dense[-1]].inputs)]

    def hidden(observations: Array) -> Array:
        units = run(body, policy.normalised(observations)).numpy()
        return np.concatenate([units, np.ones((len(units), 1), np.float32)], axis=1)

    sample = hidden(pool.observations[:: 1 + len(errors) // _SAMPLE]).astype(np.float64)
    spread, axes = np.linalg.eigh(sample.T @ sample / len(sample))
    whiten = (axes / np.sqrt(spread + 1e-4 * spread.mean())).T.astype(np.float32)
    gains = [
        np.square(whiten @ (hidden(trajectory.observations).T @ own)).sum() / len(own)
        for trajectory, own in zip(
            pool.trajectories, np.split(errors, np.cumsum(pool.lengths)[:-1]), strict=True
        )
    ]
    return pool.by_unit(np.log(np.array(gains) + _TINY))


def critic_loss(policy: Network, pool: Experience, chosen: Array) -> Array | None:
    """The critic's temporal-difference error. `chosen` are the policy's own actions.

    A file gives neither the discount nor the scale of rewards reliably, so both are fitted.
    """
    known = pool.continues
    if not policy.critic or pool.rewards is None or known.sum() < 10:
        return None
    blocks = np.array_split(np.arange(len(known)), 1 + len(known) // 1024)
    taken, own = (
        np.concatenate([policy.values(pool.observations[rows], actions[rows]) for rows in blocks])
        for actions in (pool.actions, chosen)
    )
    terms = np.c_[pool.rewards, np.roll(own, -1), np.ones(len(own))]
    fitted = terms @ np.linalg.lstsq(terms[known], taken[known])[0]
    loss = np.log(np.abs(taken - fitted) + _TINY)
    return pool.unit_means(np.where(known, loss, loss[known].mean()))
