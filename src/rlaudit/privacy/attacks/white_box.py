"""White-box losses, which need a policy's weights or its critic."""

from dataclasses import replace

import numpy as np

from rlaudit.policies.graph import bcq
from rlaudit.policies.graph.nodes import Node, columns
from rlaudit.policies.graph.program import run
from rlaudit.policies.network import Network
from rlaudit.policies.spaces import Array, width
from rlaudit.training.experience import Experience

MAX_LAYER_WIDTH = 1024
"""A wider last layer is not analysed, since its covariance would be too costly."""
PCA_STEPS = 4000
"""How many steps the layer's principal components are estimated from."""
MAX_LEADING_COMPONENTS = 64
"""How many components are projected out of the errors; never more than a quarter of them."""
_TINY = 1e-10
_BATCH_SIZE = 1024


def imitator_of(policy: Network) -> Network:
    """The behaviour-cloning part of a BCQ policy, without its critic. Others are returned as is."""
    nodes = bcq.decoder_only(policy.nodes)
    ops = [node.op for node in nodes]
    if ops[-1:] == ["allowed"]:  # its input is the values, and then the imitator's logits
        nodes = [*nodes[:-1], columns(width(policy.action_space))]
    elif ops[:1] == ["candidates"] and "best_candidate" in ops:
        # d3rlpy's decoder is the first chain of layers. It is run with a latent of zero.
        start, end = ops.index("linear"), ops.index("concat")
        zero = replace(nodes[0], tensors={"latents": 0 * nodes[0].tensors["latents"][:1]})
        decoder = [replace(nodes[start], inputs=(1,)), *nodes[start + 1 : end]]
        nodes = [zero, *decoder, *nodes[ops.index("best_candidate") + 1 :]]
    return replace(policy, nodes=tuple(nodes))


class LastLayer:
    """The inputs of a network's last dense layer, along their principal axes over the pool."""

    def __init__(self, policy: Network, index: int, pool: Experience) -> None:
        self._policy = policy
        self._pool = pool
        self._body = [*policy.nodes[:index], Node("flatten", inputs=policy.nodes[index].inputs)]
        sample = self._inputs(slice(None, None, 1 + len(pool.observations) // PCA_STEPS))
        variances, axes = np.linalg.eigh(sample.T.astype(float) @ sample / len(sample))
        self._whiten = (axes / np.sqrt(variances + 1e-4 * variances.mean())).astype(np.float32)

    @classmethod
    def if_possible(cls, policy: Network, pool: Experience) -> "LastLayer | None":
        dense = [i for i, layer in enumerate(policy.nodes) if layer.op == "linear"]
        if not dense or policy.nodes[dense[-1]].tensors["weight"].shape[1] > MAX_LAYER_WIDTH:
            return None
        return cls(policy, dense[-1], pool)

    def gradient_loss(self, errors: Array) -> Array:
        """How much a Newton step on this layer would improve the fit to each trajectory.

        Training has already minimised the loss on the members, so their improvement is smaller.
        """
        lengths = self._pool.lengths
        gains = []
        ends = np.cumsum(lengths)
        for block in np.split(
            np.arange(len(ends)), np.flatnonzero(np.diff(ends // _BATCH_SIZE)) + 1
        ):
            rows = slice(ends[block[0]] - lengths[block[0]], ends[block[-1]])
            cuts = ends[block[:-1]] - rows.start
            pairs = zip(
                np.split(self._inputs(rows), cuts), np.split(errors[rows], cuts), strict=True
            )
            gains += [np.square((own.T @ x) @ self._whiten).sum() / len(own) for x, own in pairs]
        return self._pool.by_unit(np.log(np.array(gains) + _TINY))

    def residual(self, values: Array) -> Array:
        """`values`, shape (steps, columns), minus their regression on the leading components.

        Optimiser noise and a critic's gradient both act mostly along the leading components,
        whereas memorisation of single steps lies along the others.
        """
        leading = self._whiten[:, -max(1, min(MAX_LEADING_COMPONENTS, len(self._whiten) // 4)) :]
        blocks = [slice(i, i + _BATCH_SIZE) for i in range(0, len(values), _BATCH_SIZE)]
        terms = np.concatenate([self._inputs(rows) @ leading for rows in blocks])
        slopes = np.linalg.lstsq(terms.T @ terms, terms.T @ values)[0]
        return np.asarray(values - terms @ slopes)

    def _inputs(self, rows: slice) -> Array:
        units = run(self._body, self._policy.normalised(self._pool.observations[rows])).numpy()
        return np.concatenate([units, np.ones((len(units), 1), np.float32)], axis=1)


def critic_loss(policy: Network, imitator: Network, pool: Experience) -> Array | None:
    """The critic's temporal-difference error.

    A file gives neither the discount nor the scale of rewards reliably, so both are fitted.
    """
    known = pool.continues
    if not policy.critic or pool.rewards is None or known.sum() < 10:
        return None
    logged = []
    own = []
    for rows in np.array_split(np.arange(len(known)), 1 + len(known) // _BATCH_SIZE):
        observations = pool.observations[rows]
        logged.append(policy.values(observations, pool.actions[rows]))
        own.append(policy.values(observations, imitator.act(observations)))
    values = np.concatenate(logged)
    terms = np.c_[pool.rewards, np.roll(np.concatenate(own), -1), np.ones(len(values))]
    fitted = terms @ np.linalg.lstsq(terms[known], values[known])[0]
    loss = np.log(np.abs(values - fitted) + _TINY)
    return pool.unit_means(np.where(known, loss, loss[known].mean()))
