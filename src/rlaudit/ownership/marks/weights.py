"""The code in the weights: faint noise in the hidden layers, which further training leaves there.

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
from rlaudit.ownership.marks.head import Head, contrasts
from rlaudit.ownership.marks.replay import showing
from rlaudit.policies.graph.nodes import Node
from rlaudit.policies.network import Network
from rlaudit.policies.spaces import Array, width
from rlaudit.worlds.replay import replay

DIMENSIONS = 1024
MAX_NOISE_RATIO = 0.1
"""The noise's standard deviation, as a share of a layer's typical weight."""
MAX_EFFECT_RATIO = 0.25
"""How far the noise may move the scores, as a share of how far the behaviour code does."""
SMALL_LAYER = 128
"""A layer with at most this many weights needs all of them to carry the code."""
_MAX_DIRECT_CHANGE = 2.0
"""In deviations of the noise. A layer that has changed by more has not only been watermarked."""


@dataclass(frozen=True, eq=False)
class NoisyLayer:
    place: int
    """Among the network's nodes."""
    size: float
    """The noise's standard deviation."""
    avoided: Array
    """Orthonormal directions of the layer's input that get no noise, shape (directions, inputs)."""

    def without_avoided(self, matrix: Array) -> Array:
        return np.asarray(matrix - matrix @ self.avoided.T @ self.avoided)


class WeightCode:
    """Each weight gets one entry of the code, with a sign. Both are the same for every slot."""

    def __init__(self, network: Network, layers: Sequence[NoisyLayer], book: CodeBook) -> None:
        self._network, self._layers = network, []
        for layer in layers:
            weight = matrix_of(network.nodes[layer.place])
            bits = book.bits(weight.size, "spread", layer.place).reshape(weight.shape)
            self._layers.append((layer, (bits >> 1) % DIMENSIONS, np.where(bits & 1, 1.0, -1.0)))

    def written(self, network: Network, code: Array) -> Network:
        noise = [(layer, code[entries] * signs) for layer, entries, signs in self._layers]
        return _with_noise(network, noise)

    def read(self, suspect: Network) -> Array | None:
        """From the suspect's weights, in any order and scale; None if its layers differ."""
        owner = self._network
        ours, theirs = layers_of(owner, like=owner), layers_of(suspect, like=owner)
        if not self._layers or not same_shape(ours, theirs):
            return None
        aligned = np.concatenate([layer.matrix.ravel() for layer in align(ours, theirs)])
        reading = np.zeros(DIMENSIONS)
        for layer, entries, signs in self._layers:
            weight = matrix_of(owner.nodes[layer.place])
            other = np.zeros(weight.size + 1)
            other[_positions(owner, layer.place)] = aligned
            evidence = _direct_evidence(layer, weight, suspect)
            if evidence is None:
                evidence = _evidence(layer, weight, other[1:].reshape(weight.shape))
            reading += np.bincount(entries.ravel(), (evidence * signs).ravel(), DIMENSIONS)
        return reading


def noisy_layers(head: Head, sizes: Array, episodes: Sequence[Array]) -> list[NoisyLayer]:
    """The hidden layers, each with as much noise as the actions on `episodes` can bear.

    `sizes` say how far the behaviour code moves each direction of the scores.
    """
    network, rng = head.network, np.random.default_rng(0)
    uses = Counter(id(tensor) for node in network.nodes for tensor in node.tensors.values())
    places = [
        i
        for i, node in enumerate(network.nodes)
        if node.units and i not in head.places and uses[id(node.tensors[_name(node)])] == 1
    ]
    scores, layers = head.view(episodes)[0], []
    for place in places:
        weight = matrix_of(network.nodes[place])
        size = MAX_NOISE_RATIO * 1.5 * float(np.median(np.abs(weight)))
        layer = NoisyLayer(place, size, _strong_inputs(network, place, episodes))
        noisy = _with_noise(network, [(layer, rng.standard_normal(weight.shape))])
        moved = replace(head, network=noisy).view(episodes)[0] - scores
        effect = np.linalg.norm(moved @ contrasts(network.action_space).T, axis=1)
        allowed = MAX_EFFECT_RATIO * np.linalg.norm(sizes) / np.sqrt(len(places))
        size *= min(1.0, allowed / (np.sqrt(np.square(effect).mean()) + 1e-30))
        if size > 0:
            layers.append(replace(layer, size=float(size)))
    return layers


def _name(node: Node) -> str:
    return "weight" if "weight" in node.tensors else "weight_ih"


def matrix_of(node: Node) -> Array:
    return node.tensors[_name(node)].flatten(1).double().numpy()


def _with_noise(network: Network, noise: Sequence[tuple[NoisyLayer, Array]]) -> Network:
    nodes = list(network.nodes)
    for layer, values in noise:
        node = nodes[layer.place]
        weight = node.tensors[_name(node)]
        # A weight that is zero may have been pruned for the hardware's sake.
        change = torch.tensor(layer.size * layer.without_avoided(values)).float().view(weight.shape)
        tensors = {**node.tensors, _name(node): weight + change * (weight != 0)}
        nodes[layer.place] = replace(node, tensors=tensors)
    return replace(network, nodes=tuple(nodes))


def _strong_inputs(network: Network, place: int, episodes: Sequence[Array]) -> Array:
    """The directions that hold nearly all of a dense layer's input, up to a half of them."""
    inputs, sources = matrix_of(network.nodes[place]).shape[1], network.program.sources[place]
    shapes = network.program.shapes(width(network.observation_space) * network.frames)
    dense = network.nodes[place].op == "linear" and shapes[sources[0]].numel() == inputs
    if not dense or matrix_of(network.nodes[place]).size <= SMALL_LAYER:
        return np.zeros((0, inputs))
    values = replay(showing(network, sources).outputs, episodes).astype(np.float64)
    _, strengths, directions = np.linalg.svd(values, full_matrices=False)
    count = np.searchsorted(np.cumsum(strengths**2), 0.999 * np.sum(strengths**2)) + 1
    return np.asarray(directions[: min(int(count), inputs // 2, 128)])


def _positions(network: Network, place: int) -> Array:
    """For each weight as `layers_of` lays them out, its position from 1 in this node, or else 0."""
    nodes = [
        replace(node, tensors={k: 0 * t for k, t in node.tensors.items()}) if node.units else node
        for node in network.nodes
    ]
    name = _name(nodes[place])
    weight = nodes[place].tensors[name]
    numbers = torch.arange(1, weight.numel() + 1, dtype=torch.float32).view(weight.shape)
    nodes[place] = replace(nodes[place], tensors={**nodes[place].tensors, name: numbers})
    numbered = replace(network, nodes=tuple(nodes))
    layers = layers_of(numbered, like=numbered)
    return np.asarray(np.concatenate([x.matrix.ravel() for x in layers]).round(), np.int64)


def _direct_evidence(layer: NoisyLayer, weight: Array, suspect: Network) -> Array | None:
    """The plain change of a small layer whose units were neither reordered nor retrained.

    Allowing for rescaled units, as `_evidence` does, would use up most of such a layer's weights.
    """
    node = suspect.nodes[layer.place] if layer.place < len(suspect.nodes) else None
    if weight.size > SMALL_LAYER or node is None or not node.units:
        return None
    other = matrix_of(node)
    if other.shape != weight.shape:
        return None
    change = (other - weight) / layer.size
    return change if np.sqrt(np.square(change).mean()) <= _MAX_DIRECT_CHANGE else None


def _evidence(layer: NoisyLayer, weight: Array, other: Array) -> Array:
    """The change of each weight, divided by the variance of whatever else changed it."""
    kept = other != 0
    weight = weight * kept
    change = other - weight
    for axis in (0, 1, 0, 1):  # matching the units leaves the scale of each slightly wrong
        along = (change * weight).sum(axis, keepdims=True)
        change -= weight * along / (np.square(weight).sum(axis, keepdims=True) + 1e-30)
    if np.abs(change).max() < 1e-2 * layer.size:
        return np.zeros(change.shape)
    change, deviation = layer.without_avoided(change) / layer.size, np.ones_like(change)
    for axis in (1, 0):  # training hardly moves a unit that is seldom active
        deviation *= np.sqrt(np.square(change / deviation).mean(axis, keepdims=True))
        deviation = deviation.clip(min=1)
    left, strengths, right = np.linalg.svd(change / deviation, full_matrices=False)
    floor = max(np.median(strengths[strengths > 1e-6 * strengths[0]]), 1e-9)
    damped = strengths * max(change.shape) / np.maximum(strengths, floor) ** 2
    return np.asarray(layer.without_avoided((left * damped) @ right / deviation) * kept)
