"""Matching the hidden units of two networks, whatever their order, scale and sign."""

from dataclasses import dataclass

import numpy as np
from scipy.optimize import linear_sum_assignment

from rlaudit.policies.network import Network
from rlaudit.policies.spaces import Array, width
from rlaudit.stats.similarity import cosine


@dataclass(frozen=True, eq=False)
class Weights:
    """One layer. `matrix` is (units, units before, values for each of those)."""

    matrix: Array
    bias: Array

    def rows(self) -> Array:
        """All that flows into each unit, shape (units, values)."""
        return np.asarray(np.c_[self.matrix.reshape(len(self.bias), -1), self.bias])

    def columns(self) -> Array:
        """All that flows out of each unit of the layer before, shape (units before, values)."""
        return self.matrix.swapaxes(0, 1).reshape(self.matrix.shape[1], -1)


@dataclass(frozen=True, eq=False)
class Match:
    """The suspect's unit `order[i]` is the owner's unit i, times `scale[i]`."""

    order: Array
    scale: Array


def weights_of(policy: Network, like: Network) -> list[Weights]:
    """The layers that have units, the first as if it read inputs normalised as `like`'s."""
    layers: list[Weights] = []
    for layer in policy.nodes:
        tensors = {name: tensor.double().numpy() for name, tensor in layer.tensors.items()}
        if layer.op in ("linear", "conv"):
            weight = tensors["weight"]
            before = len(layers[-1].bias) if layers else weight.shape[1]
            bias = tensors.get("bias", np.zeros(len(weight)))
            layers.append(Weights(weight.reshape(len(weight), before, -1), bias))
        elif layer.op in ("lstm", "gru"):  # a unit has one row for each of its gates
            units, weight = tensors["weight_hh"].shape[1], tensors["weight_ih"]
            gates = np.split(weight, len(weight) // units)
            layers.append(Weights(np.stack(gates, axis=2), np.zeros(units)))
    # A thief may fold the observation statistics into the first layer, or take them out of it.
    (own_mean, own_std), (mean, std) = _statistics(policy), _statistics(like)
    if layers and layers[0].matrix.shape[1:] == (len(std), 1) and len(std) == len(own_std):
        flat = layers[0].matrix[..., 0] / own_std
        layers[0] = Weights((flat * std)[..., None], layers[0].bias + flat @ (mean - own_mean))
    return layers


def _statistics(policy: Network) -> tuple[Array, Array]:
    size = width(policy.observation_space)
    scale = policy.normalizer
    mean, std = (scale.mean, scale.std) if scale else (0.0, 1.0)
    zeros = np.zeros((policy.frames, size))
    return (zeros + mean).ravel(), (zeros + std).ravel()


def likeness(a: Array, b: Array) -> Array:
    """The absolute cosine between each row of `a` and each of `b`, where `b` was not pruned."""
    lengths = np.sqrt((a**2) @ (b != 0).T * (b**2).sum(axis=1))
    whole = np.outer(np.linalg.norm(a, axis=1), np.linalg.norm(b, axis=1))
    # Over a few surviving weights any two rows look alike, so the plain cosine counts too.
    return np.asarray(np.abs(a @ b.T) * (0.5 / (lengths + 1e-30) + 0.5 / (whole + 1e-30)))


def best_order(similarity: Array) -> Array:
    return np.asarray(linear_sum_assignment(similarity, maximize=True)[1])


def matched(own: Weights, other: Weights, order: Array) -> Match:
    """The scale of each matched unit, from the weights that it still has."""
    a, b = own.rows(), other.rows()[order]
    size = np.linalg.norm(b, axis=1) / (np.linalg.norm(a * (b != 0), axis=1) + 1e-30)
    return Match(order, np.where(size > 0, size, 1) * np.where((a * b).sum(axis=1) < 0, -1, 1))


def after(layer: Weights, match: Match | None) -> Weights:
    """`layer` as if the layer before it were in the owner's order and scale."""
    if match is None:
        return layer
    return Weights(layer.matrix[:, match.order] * match.scale[:, None], layer.bias)


def undone(layer: Weights, match: Match) -> Weights:
    """`layer` in the owner's order and scale."""
    return Weights(
        layer.matrix[match.order] / match.scale[:, None, None],
        layer.bias[match.order] / match.scale,
    )


def align(owner: list[Weights], suspect: list[Weights]) -> list[Weights]:
    """The suspect's layers in the owner's order and scale.

    With few inputs many first-layer units look alike, so later passes also use what a unit feeds.
    """
    matches: list[Match] = []
    for _ in range(3):
        earlier, matches, aligned = matches, [], []
        for i, own in enumerate(owner[:-1]):
            other = after(suspect[i], matches[-1] if matches else None)
            similarity = likeness(own.rows(), other.rows())
            if earlier:
                fed = suspect[i + 1]
                fed = fed if i + 1 == len(earlier) else undone(fed, earlier[i + 1])
                share = min(1.0, fed.columns().shape[1] / own.rows().shape[1])
                similarity += share * likeness(owner[i + 1].columns(), fed.columns())
            matches.append(matched(own, other, best_order(similarity)))
            aligned.append(undone(other, matches[-1]))
        aligned.append(after(suspect[-1], matches[-1]))
    return aligned


def similarity(own: Weights, other: Weights) -> float:
    """The cosine over the weights that `other` still has."""
    return cosine(own.matrix * (other.matrix != 0), other.matrix)
