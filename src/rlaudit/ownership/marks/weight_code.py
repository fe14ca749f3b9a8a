"""The weight code: faint noise in the hidden layers, which survives fine-tuning.

Gradient updates lie mostly in the span of a layer's usual inputs. The noise lies in the orthogonal
directions, where it also changes the actions least.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np
import torch

from rlaudit.ownership.lineage.alignment import align, same_shape
from rlaudit.ownership.lineage.layers import layers_of
from rlaudit.ownership.marks.codes import CodeBook
from rlaudit.ownership.marks.episodes import is_large, with_intermediate_outputs
from rlaudit.ownership.marks.estimation import robust_deviation
from rlaudit.ownership.marks.head import Head, score_contrasts
from rlaudit.policies.graph.nodes import Node
from rlaudit.policies.network import Network
from rlaudit.policies.spaces import Array, width
from rlaudit.worlds.replay import replay

WEIGHT_CODE_DIMENSIONS = 1024
MAX_NOISE_RATIO = 0.1
"""The noise's standard deviation, as a share of a layer's typical weight."""
MAX_EFFECT_RATIO = 0.25
"""How far the noise may move the scores, as a share of how far the behaviour code does."""
SMALL_LAYER = 128
"""A layer with at most this many weights needs all of them to carry the code."""
_MAX_DIRECT_CHANGE = 2.0
"""In deviations of the noise. A layer that has changed by more has not only been watermarked."""
_AVOIDED_VARIANCE = 0.999
"""The share of a layer's input variance that lies in the directions which get no noise."""
_MAX_WHOLE_LAYER = 2**21
_BLOCK_ROWS = 128
"""A layer with more weights than that is processed this many rows at a time."""
_MAX_CHANGE_IN_PLACE = 0.5
"""A layer that differs from the owner's by less than this share has its units in the same order."""
_EXACT_FLOAT32 = 2**24
"""A float32 holds every whole number up to this."""


@dataclass(frozen=True, eq=False)
class NoisyLayer:
    """A hidden layer that holds a part of the weight code."""

    node_index: int
    size: float
    """The noise's standard deviation."""
    avoided: Array
    """Orthonormal directions of the layer's input that get no noise, shape (directions, inputs)."""

    def without_avoided(self, matrix: Array) -> Array:
        """`matrix` projected onto the orthogonal complement of the avoided directions."""
        return np.asarray(matrix - matrix @ self.avoided.T @ self.avoided)


class WeightCode:
    """Spreads a code over the weights: each gets one entry and a sign, the same for every slot."""

    def __init__(self, network: Network, layers: Sequence[NoisyLayer], codebook: CodeBook) -> None:
        self._network = network
        self._layers = []
        for layer in layers:
            shape = _weights(network.nodes[layer.node_index]).shape
            bits = codebook.bits(shape.numel(), "spread", layer.node_index).reshape(shape)
            entries = (bits >> 1).astype(np.uint16) % WEIGHT_CODE_DIMENSIONS
            self._layers.append((layer, entries, 2 * (bits.astype(np.int8) & 1) - 1))

    def embed(self, network: Network, code: Array) -> Network:
        for layer, entries, signs in self._layers:
            noise = ((rows, code[entries[rows]] * signs[rows]) for rows in _blocks(entries))
            network = _with_noise(network, layer, noise)
        return network

    def estimate(self, suspect: Network) -> Array | None:
        """The code in the suspect's weights, once its units are aligned. None for other layers."""
        aligned = self._aligned_weights(suspect) if self._layers else None
        if aligned is None:
            return None
        estimate = np.zeros(WEIGHT_CODE_DIMENSIONS)
        for (layer, entries, signs), other in zip(self._layers, aligned, strict=True):
            weights = _weights(self._network.nodes[layer.node_index]).numpy()
            for rows in _blocks(weights):
                weight = weights[rows].astype(np.float64)
                change = _direct_change(layer, weight, suspect) if rows == slice(None) else None
                if change is None:
                    change = _weighted_change(layer, weight, other[rows].astype(np.float64))
                estimate += np.bincount(
                    entries[rows].ravel(), (change * signs[rows]).ravel(), WEIGHT_CODE_DIMENSIONS
                )
        return estimate

    def _aligned_weights(self, suspect: Network) -> list[Array] | None:
        """The suspect's weights for each noisy layer, in the owner's order and scale."""
        owner = self._network
        indices = [layer.node_index for layer, _, _ in self._layers]
        # Aligning takes time in the cube of a layer's width.
        if is_large(owner) and all(_is_in_place(owner, suspect, index) for index in indices):
            return [_weights(suspect.nodes[index]).numpy() for index in indices]
        ours, theirs = layers_of(owner, like=owner), layers_of(suspect, like=owner)
        if not same_shape(ours, theirs):
            return None
        values = np.concatenate([layer.matrix.ravel() for layer in align(ours, theirs)])
        aligned = []
        for index in indices:
            shape = _weights(owner.nodes[index]).shape
            other = np.zeros(shape.numel() + 1)
            other[_positions(owner, index)] = values
            aligned.append(other[1:].reshape(shape))
        return aligned


def noisy_layers(head: Head, sizes: Array, episodes: Sequence[Array]) -> list[NoisyLayer]:
    """The hidden layers, each with as much noise as the actions on `episodes` can bear.

    `sizes` say how far the behaviour code moves each score contrast.
    """
    network = head.network
    rng = np.random.default_rng(0)
    uses = Counter(id(tensor) for node in network.nodes for tensor in node.tensors.values())
    node_indices = [
        i
        for i, node in enumerate(network.nodes)
        if node.units
        and i not in head.node_indices
        and uses[id(node.tensors[_weight_name(node)])] == 1
    ]
    measured = episodes
    if is_large(network) and not network.recurrent:
        # It has so few states that noise which avoids them all would seem to have no effect.
        states = np.concatenate(episodes)
        episodes, measured = [states[::2]], [states[1::2]]
    scores = head.scores_and_features(measured)[0]
    layers = []
    for node_index in node_indices:
        weight = _weights(network.nodes[node_index]).numpy()
        sample = weight[:: 1 + weight.size // _MAX_WHOLE_LAYER].astype(np.float64)
        size = MAX_NOISE_RATIO * robust_deviation(sample)
        layer = NoisyLayer(node_index, size, _principal_inputs(network, node_index, episodes))
        noise = ((rows, rng.standard_normal(weight[rows].shape)) for rows in _blocks(weight))
        noisy = _with_noise(network, layer, noise)
        moved = replace(head, network=noisy).scores_and_features(measured)[0] - scores
        effect = np.linalg.norm(moved @ score_contrasts(network.action_space).T, axis=1)
        allowed = MAX_EFFECT_RATIO * np.linalg.norm(sizes) / np.sqrt(len(node_indices))
        size *= min(1.0, allowed / (np.sqrt(np.square(effect).mean()) + 1e-30))
        if size > 0:
            layers.append(replace(layer, size=float(size)))
    return layers


def _weight_name(node: Node) -> str:
    return "weight" if "weight" in node.tensors else "weight_ih"


def _weights(node: Node) -> torch.Tensor:
    """Shape (units, inputs). It shares the node's memory."""
    return node.tensors[_weight_name(node)].flatten(1)


def weight_matrix(node: Node) -> Array:
    return _weights(node).double().numpy()


def _blocks(matrix: Array) -> list[slice]:
    if matrix.size <= _MAX_WHOLE_LAYER:
        return [slice(None)]
    starts = np.linspace(0, len(matrix), 1 + max(1, len(matrix) // _BLOCK_ROWS), dtype=int)
    return [slice(start, end) for start, end in pairwise(starts)]


def _with_noise(
    network: Network, layer: NoisyLayer, noise: Iterator[tuple[slice, Array]]
) -> Network:
    """`noise` gives standard normal values for each block of the layer's rows."""
    nodes = list(network.nodes)
    node = nodes[layer.node_index]
    name = _weight_name(node)
    weight = _weights(node).clone()
    for rows, values in noise:
        change = torch.from_numpy(layer.size * layer.without_avoided(values)).float()
        # A weight that is zero may have been pruned for the hardware's sake.
        weight[rows] += change * (weight[rows] != 0)
    tensors = {**node.tensors, name: weight.reshape(node.tensors[name].shape)}
    nodes[layer.node_index] = replace(node, tensors=tensors)
    return replace(network, nodes=tuple(nodes))


def _is_in_place(owner: Network, suspect: Network, node_index: int) -> bool:
    if node_index >= len(suspect.nodes) or not suspect.nodes[node_index].units:
        return False
    ours, theirs = (_weights(network.nodes[node_index]) for network in (owner, suspect))
    return ours.shape == theirs.shape and bool(
        torch.dist(ours, theirs) < _MAX_CHANGE_IN_PLACE * ours.norm()
    )


def _principal_inputs(network: Network, node_index: int, episodes: Sequence[Array]) -> Array:
    """The principal directions of a dense layer's input, up to half of its dimensions."""
    units, inputs = _weights(network.nodes[node_index]).shape
    sources = network.program.sources[node_index]
    shapes = network.program.shapes(width(network.observation_space) * network.frames)
    dense = network.nodes[node_index].op == "linear" and shapes[sources[0]].numel() == inputs
    if not dense or units * inputs <= SMALL_LAYER:
        return np.zeros((0, inputs))
    values = replay(with_intermediate_outputs(network, sources).outputs, episodes).astype(
        np.float64
    )
    _, singular_values, directions = np.linalg.svd(values, full_matrices=False)
    count = (
        np.searchsorted(
            np.cumsum(singular_values**2), _AVOIDED_VARIANCE * np.sum(singular_values**2)
        )
        + 1
    )
    return np.asarray(directions[: min(int(count), inputs // 2, 128)])


def _positions(network: Network, node_index: int) -> Array:
    """For each weight in the order of `layers_of`, its 1-based position in this node, or else 0."""
    nodes = [
        replace(node, tensors={k: 0 * t for k, t in node.tensors.items()}) if node.units else node
        for node in network.nodes
    ]
    name = _weight_name(nodes[node_index])
    weight = nodes[node_index].tensors[name]
    numbers = torch.arange(1, weight.numel() + 1).view(weight.shape)

    def in_layer_order(values: torch.Tensor) -> Array:
        tensors = {**nodes[node_index].tensors, name: values.float()}
        nodes[node_index] = replace(nodes[node_index], tensors=tensors)
        numbered = replace(network, nodes=tuple(nodes))
        layers = layers_of(numbered, like=numbered)
        return np.asarray(np.concatenate([x.matrix.ravel() for x in layers]).round(), np.int64)

    positions = in_layer_order(numbers % _EXACT_FLOAT32)
    if weight.numel() >= _EXACT_FLOAT32:
        positions += _EXACT_FLOAT32 * in_layer_order(numbers // _EXACT_FLOAT32)
    return positions


def _direct_change(layer: NoisyLayer, weight: Array, suspect: Network) -> Array | None:
    """The plain change of a small layer whose units were neither reordered nor retrained.

    Allowing for rescaled units, as `_weighted_change` does, would use up most of its weights.
    """
    node = suspect.nodes[layer.node_index] if layer.node_index < len(suspect.nodes) else None
    if weight.size > SMALL_LAYER or node is None or not node.units:
        return None
    other = weight_matrix(node)
    if other.shape != weight.shape:
        return None
    change = (other - weight) / layer.size
    return change if np.sqrt(np.square(change).mean()) <= _MAX_DIRECT_CHANGE else None


def _weighted_change(layer: NoisyLayer, weight: Array, other: Array) -> Array:
    """The change of each weight, divided by the variance of whatever else changed it.

    This approximates generalised least squares. The change from training is large in some rows and
    columns and has a low rank, so those rows, columns and singular vectors are weighted down.
    """
    kept = other != 0
    weight = weight * kept
    change = other - weight
    for axis in (0, 1, 0, 1):  # Alignment leaves each unit's scale slightly wrong.
        along = (change * weight).sum(axis, keepdims=True)
        change -= weight * along / (np.square(weight).sum(axis, keepdims=True) + 1e-30)
    if np.abs(change).max() < 1e-2 * layer.size:
        return np.zeros(change.shape)
    change = layer.without_avoided(change) / layer.size
    deviation = np.ones_like(change)
    for axis in (1, 0):  # Training hardly moves a unit that is seldom active.
        deviation *= np.sqrt(np.square(change / deviation).mean(axis, keepdims=True))
        deviation = deviation.clip(min=1)
    return np.asarray(layer.without_avoided(_damped(change / deviation) / deviation) * kept)


def _damped(matrix: Array) -> Array:
    """`matrix` with each singular value divided by its own square, or by that of their median."""
    if len(matrix) > matrix.shape[1]:
        return _damped(matrix.T).T
    squares, left = np.linalg.eigh(matrix @ matrix.T)  # which is much faster than an SVD
    singular_values = np.sqrt(squares.clip(min=0))
    floor = max(np.median(singular_values[singular_values >= 1e-6 * singular_values[-1]]), 1e-9)
    factors = matrix.shape[1] / np.maximum(singular_values, floor) ** 2
    return np.asarray((left * factors) @ left.T @ matrix)
