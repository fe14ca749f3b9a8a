"""Losses that need a policy's weights, or its critic. Each is None where it does not apply."""

from dataclasses import replace

import numpy as np

from rlaudit.policies.graph import bcq
from rlaudit.policies.graph.nodes import Node, columns
from rlaudit.policies.graph.program import run
from rlaudit.policies.network import Network
from rlaudit.policies.spaces import Array, width
from rlaudit.training.experience import Experience

_TINY, _WIDEST, _SAMPLE = 1e-10, 1024, 4000


def imitator_of(policy: Network) -> Network:
    """Of a BCQ policy, the part that imitates the data, without the critic's choice on top."""
    nodes = bcq.typical(policy.nodes)
    ops = [node.op for node in nodes]
    if ops[-1:] == ["allowed"]:  # its input is the values, and then the imitator's logits
        nodes = [*nodes[:-1], columns(width(policy.action_space))]
    elif ops[:1] == ["candidates"] and "best_candidate" in ops:
        # d3rlpy's decoder is the first chain of layers. It is asked with a latent of zero.
        start, end = ops.index("linear"), ops.index("concat")
        zero = replace(nodes[0], tensors={"latents": 0 * nodes[0].tensors["latents"][:1]})
        decoder = [replace(nodes[start], inputs=(1,)), *nodes[start + 1 : end]]
        nodes = [zero, *decoder, *nodes[ops.index("best_candidate") + 1 :]]
    return replace(policy, nodes=tuple(nodes))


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


def critic_loss(policy: Network, imitator: Network, pool: Experience) -> Array | None:
    """The critic's temporal-difference error.

    A file gives neither the discount nor the scale of rewards reliably, so both are fitted.
    """
    known = pool.continues
    if not policy.critic or pool.rewards is None or known.sum() < 10:
        return None
    logged, own = [], []
    for rows in np.array_split(np.arange(len(known)), 1 + len(known) // 1024):
        observations = pool.observations[rows]
        logged.append(policy.values(observations, pool.actions[rows]))
        own.append(policy.values(observations, imitator.act(observations)))
    values = np.concatenate(logged)
    terms = np.c_[pool.rewards, np.roll(np.concatenate(own), -1), np.ones(len(values))]
    fitted = terms @ np.linalg.lstsq(terms[known], values[known])[0]
    loss = np.log(np.abs(values - fitted) + _TINY)
    return pool.unit_means(np.where(known, loss, loss[known].mean()))
