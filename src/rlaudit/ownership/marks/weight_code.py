"""The weight code: faint noise in the hidden layers, which survives fine-tuning.

Gradient updates lie mostly in the span of a layer's usual inputs. The noise lies in the orthogonal
directions, where it also changes the actions least.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from rlaudit.ownership.lineage.alignment import align, same_shape
from rlaudit.ownership.lineage.layers import layers_of
from rlaudit.ownership.marks.codes import CodeBook
from rlaudit.ownership.marks.episodes import with_intermediate_outputs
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
            weight = weight_matrix(network.nodes[layer.node_index])
            bits = codebook.bits(weight.size, "spread", layer.node_index).reshape(weight.shape)
            self._layers.append(
                (layer, (bits >> 1) % WEIGHT_CODE_DIMENSIONS, np.where(bits & 1, 1.0, -1.0))
            )

    def embed(self, network: Network, code: Array) -> Network:
        noise = [(layer, code[entries] * signs) for layer, entries, signs in self._layers]
        return _with_noise(network, noise)

    def estimate(self, suspect: Network) -> Array | None:
        """The code in the suspect's weights, once its units are aligned. None for other layers."""
        owner = self._network
        ours, theirs = layers_of(owner, like=owner), layers_of(suspect, like=owner)
        if not self._layers or not same_shape(ours, theirs):
            return None
        aligned = np.concatenate([layer.matrix.ravel() for layer in align(ours, theirs)])
        estimate = np.zeros(WEIGHT_CODE_DIMENSIONS)
        for layer, entries, signs in self._layers:
            weight = weight_matrix(owner.nodes[layer.node_index])
            other = np.zeros(weight.size + 1)
            other[_positions(owner, layer.node_index)] = aligned
            change = _direct_change(layer, weight, suspect)
            if change is None:
                change = _weighted_change(layer, weight, other[1:].reshape(weight.shape))
            estimate += np.bincount(
                entries.ravel(), (change * signs).ravel(), WEIGHT_CODE_DIMENSIONS
            )
        return estimate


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
    scores = head.scores_and_features(episodes)[0]
    layers = []
    for node_index in node_indices:
        weight = weight_matrix(network.nodes[node_index])
        size = MAX_NOISE_RATIO * robust_deviation(weight)
        layer = NoisyLayer(node_index, size, _principal_inputs(network, node_index, episodes))
        noisy = _with_noise(network, [(layer, rng.standard_normal(weight.shape))])
        moved = replace(head, network=noisy).scores_and_features(episodes)[0] - scores
        effect = np.linalg.norm(moved @ score_contrasts(network.action_space).T, axis=1)
        allowed = MAX_EFFECT_RATIO * np.linalg.norm(sizes) / np.sqrt(len(node_indices))
        size *= min(1.0, allowed / (np.sqrt(np.square(effect).mean()) + 1e-30))
        if size > 0:
            layers.append(replace(layer, size=float(size)))
    return layers


def _weight_name(node: Node) -> str:
    return "weight" if "weight" in node.tensors else "weight_ih"


def weight_matrix(node: Node) -> Array:
    return node.tensors[_weight_name(node)].flatten(1).double().numpy()


def _with_noise(network: Network, noise: Sequence[tuple[NoisyLayer, Array]]) -> Network:
    nodes = list(network.nodes)
    for layer, values in noise:
        node = nodes[layer.node_index]
        weight = node.tensors[_weight_name(node)]
        # A weight that is zero may have been pruned for the hardware's sake.
        change = torch.tensor(layer.size * layer.without_avoided(values)).float().view(weight.shape)
        tensors = {**node.tensors, _weight_name(node): weight + change * (weight != 0)}
        nodes[layer.node_index] = replace(node, tensors=tensors)
    return replace(network, nodes=tuple(nodes))


def _principal_inputs(network: Network, node_index: int, episodes: Sequence[Array]) -> Array:
    """The principal directions of a dense layer's input, up to half of its dimensions."""
    inputs = weight_matrix(network.nodes[node_index]).shape[1]
    sources = network.program.sources[node_index]
    shapes = network.program.shapes(width(network.observation_space) * network.frames)
    dense = network.nodes[node_index].op == "linear" and shapes[sources[0]].numel() == inputs
    if not dense or weight_matrix(network.nodes[node_index]).size <= SMALL_LAYER:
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
    numbers = torch.arange(1, weight.numel() + 1, dtype=torch.float32).view(weight.shape)
    nodes[node_index] = replace(
        nodes[node_index], tensors={**nodes[node_index].tensors, name: numbers}
    )
    numbered = replace(network, nodes=tuple(nodes))
    layers = layers_of(numbered, like=numbered)
    return np.asarray(np.concatenate([x.matrix.ravel() for x in layers]).round(), np.int64)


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
    left, singular_values, right = np.linalg.svd(change / deviation, full_matrices=False)
    floor = max(np.median(singular_values[singular_values > 1e-6 * singular_values[0]]), 1e-9)
    damped = singular_values * max(change.shape) / np.maximum(singular_values, floor) ** 2
    return np.asarray(layer.without_avoided((left * damped) @ right / deviation) * kept)
