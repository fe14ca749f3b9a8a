"""Extracting the weight matrices from a network's graph, and which layer reads which."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from rlaudit.policies.graph import bcq
from rlaudit.policies.graph.nodes import Node
from rlaudit.policies.graph.operations import ELEMENTWISE, REARRANGING
from rlaudit.policies.graph.program import Program
from rlaudit.policies.network import Network
from rlaudit.policies.spaces import Array, width

CONVOLUTIONAL, DENSE = "convolutional layers", "dense layers"
"""The parts of a network whose modules have no names."""
_MIXED = -1
"""The tag of a value that is not one unit's output. Input j has the tag -2 - j."""


@dataclass(frozen=True, eq=False)
class Layer:
    matrix: Array
    """Shape (units, incoming weights), the weights from each earlier layer side by side."""
    bias: Array
    sources: dict[int, tuple[slice, int]]
    """For each layer whose units it reads: their columns of `matrix`, and how many units."""
    hidden: bool = False
    """Whether a later layer depends on it, so that the order of its units is arbitrary."""
    part: str = DENSE
    """The top-level module that it belongs to."""

    def rows(self) -> Array:
        """Each unit's incoming weights and bias, shape (units, values)."""
        return np.asarray(np.c_[self.matrix, self.bias])

    def block(self, source: int) -> Array:
        """The weights from one layer, shape (units, its units, weights for each pair)."""
        columns, units = self.sources[source]
        return self.matrix[:, columns].reshape(len(self.bias), units, -1)

    def outgoing(self, source: int) -> Array:
        """The weights that leave each unit of `source`, shape (its units, values)."""
        return self.block(source).swapaxes(0, 1).reshape(self.sources[source][1], -1)


def layers_of(policy: Network, like: Network) -> list[Layer]:
    """The dense, convolutional and recurrent layers, each after those that it depends on.

    Layers that read the observation are given as if it were normalised as `like` does it, since a
    thief may fold the statistics into them, or take them out.
    """
    nodes, size = bcq.decoder_only(policy.nodes), width(policy.observation_space) * policy.frames
    program = Program(nodes)
    shapes, places = program.shapes(size), _layer_nodes(nodes, program.sources)
    units = [nodes[i].units for i in places]
    first_units = np.cumsum([0, *units])
    # Each value is tagged with the unit that it comes from, and tags move as the values would.
    tags, layers = [-2 - torch.arange(size)[None]], {}
    for i, node in enumerate(nodes):
        inputs = [tags[j] for j in program.sources[i]]
        shape = shapes.get(i + 1)  # None for a value that only the next step reads
        if not node.units:
            tags.append(_propagate_tags(node, inputs, shape) if shape else torch.zeros(0))
            continue
        own = torch.arange(node.units) + int(first_units[list(places).index(i)])
        read, layer = _as_layer(node, inputs[0])
        layer = _renormalised(layer, read, policy, like)
        part = CONVOLUTIONAL if node.op == "conv" else DENSE
        layers[i] = replace(_by_source(layer, read, first_units), hidden=places[i], part=part)
        if node.op == "conv":
            own = own.reshape(-1, *[1] * (node.tensors["weight"].ndim - 2))
        elif node.op == "lstm_cell":  # its cells follow its outputs
            own = torch.cat([own, torch.full_like(own, _MIXED)])
        tags.append(own.expand(shape or own.shape))
    return [layers[i] for i in places]


def comparable_layers(policy: Network, like: Network) -> list[Layer]:
    """`layers_of`, with the normalisers applied or ignored, whichever fits `like` better.

    An export may have lost its normaliser, or have been given the wrong one. The choice reads only
    the norms of columns, which do not depend on the order of units, so the tests stay valid.
    """
    normalised = layers_of(policy, like)
    if policy.normalizer is None and like.normalizer is None:
        return normalised
    as_stored = layers_of(policy, policy)
    targets = layers_of(like, like)
    if not targets or not as_stored or targets[0].matrix.shape != as_stored[0].matrix.shape:
        return normalised

    def mismatch(layers: list[Layer]) -> float:
        ours, theirs = (np.linalg.norm(x[0].rows(), axis=0) + 1e-12 for x in (targets, layers))
        return float(np.log(ours / theirs).std())

    return min(normalised, as_stored, key=mismatch)


def _layer_nodes(nodes: Sequence[Node], sources: list[list[int]]) -> dict[int, bool]:
    """Which nodes are layers, in an order that exporters agree on, and whether each is hidden."""
    depth, feeds_a_layer = [0], [False] * (len(nodes) + 1)
    for node, inputs in zip(nodes, sources, strict=True):
        depth.append(max((depth[j] for j in inputs), default=0) + bool(node.units))
    for i in reversed(range(len(nodes))):
        for j in sources[i]:
            feeds_a_layer[j] |= feeds_a_layer[i + 1] or bool(nodes[i].units)
    places = [i for i, node in enumerate(nodes) if node.units]
    ranks = _order_from_output(sources)

    def position(i: int) -> tuple[int, int, int]:
        size = max(tensor.numel() for tensor in nodes[i].tensors.values())
        return depth[i + 1], size, ranks.get(i, len(nodes))

    return {i: feeds_a_layer[i + 1] for i in sorted(places, key=position)}


def _order_from_output(sources: list[list[int]]) -> dict[int, int]:
    """Each node's rank in a depth-first walk from the output.

    Unlike its place in the file, this stays the same when a tool reorders parallel branches.
    """
    ranks: dict[int, int] = {}
    waiting = [len(sources) - 1]
    while waiting:
        if (node := waiting.pop()) >= 0 and node not in ranks:
            ranks[node] = len(ranks)
            waiting += [value - 1 for value in reversed(sources[node])]
    return ranks


def _propagate_tags(node: Node, inputs: list[Tensor], shape: torch.Size) -> Tensor:
    if node.op in REARRANGING:
        moved: Tensor = REARRANGING[node.op](node, *inputs)
        return moved
    if node.op in ELEMENTWISE or node.op == "layernorm":
        for tags in inputs:  # a residual sum keeps the units of its first term
            if tags.shape == shape and (tags >= 0).any():
                return tags.clamp(min=_MIXED)
    elif node.op in ("maxpool", "avgpool"):
        return inputs[0][..., :1, :1].clamp(min=_MIXED).expand(shape)
    elif node.op == "reduce" and (inputs[0] == inputs[0][..., :1]).all():
        return inputs[0][..., :1].clamp(min=_MIXED)
    return torch.full(shape, _MIXED)


def _as_layer(node: Node, tags: Tensor) -> tuple[Array, Layer]:
    """The tag that each column of the layer's matrix reads, and the layer."""
    tensors = {name: tensor.double().numpy() for name, tensor in node.tensors.items()}
    if "weight" in tensors:
        weight, bias = tensors["weight"], tensors.get("bias", np.zeros(node.units))
    else:  # a recurrent unit has one row for each of its gates
        gates = tensors["weight_ih"].reshape(-1, node.units, tensors["weight_ih"].shape[1])
        weight, bias = np.moveaxis(gates, 0, 2), np.zeros(node.units)
    if node.op == "conv":
        tags = tags.movedim(1 - weight.ndim, -1).clamp(min=_MIXED)
    read = tags.reshape(-1, tags.shape[-1])[0].numpy()
    if len(read) != weight.shape[1]:  # a convolution in groups
        read = np.full(weight.shape[1], _MIXED)
    return read.repeat(weight[0, 0].size), Layer(weight.reshape(node.units, -1), bias, {})


def _renormalised(layer: Layer, read: Array, policy: Network, like: Network) -> Layer:
    (own_mean, own_std), (mean, std) = _statistics(policy), _statistics(like)
    raw = read < _MIXED
    if len(std) != len(own_std) or not raw.any():
        return layer
    matrix, inputs = layer.matrix.copy(), -2 - read[raw]
    plain = matrix[:, raw] / own_std[inputs]
    matrix[:, raw] = plain * std[inputs]
    return Layer(matrix, layer.bias + plain @ (mean - own_mean)[inputs], {})


def _statistics(policy: Network) -> tuple[Array, Array]:
    scale = policy.normalizer
    mean, std = (scale.mean, scale.std) if scale else (0.0, 1.0)
    zeros = np.zeros((policy.frames, width(policy.observation_space)))
    return (zeros + mean).ravel(), (zeros + std).ravel()


def _by_source(layer: Layer, read: Array, first_units: Array) -> Layer:
    """With its columns sorted by the unit that they read. Any others stay in front, in order."""
    order = np.argsort(read.clip(min=_MIXED), kind="stable")
    ends, sources = np.searchsorted(read.clip(min=_MIXED)[order], first_units), {}
    for source, units in enumerate(np.diff(first_units)):
        columns = slice(*ends[source : source + 2])
        counts = np.bincount(read[order][columns] - first_units[source], minlength=units)
        if counts.min() == counts.max() > 0:
            sources[source] = columns, int(units)
    return Layer(layer.matrix[:, order], layer.bias, sources)
