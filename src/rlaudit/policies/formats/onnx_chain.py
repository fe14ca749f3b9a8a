"""Seeing a graph as a plain chain of layers, which is faster and lets `lineage` compare it."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from rlaudit.policies.graph.nodes import Node, affine, channels_first, run, try_out
from rlaudit.policies.graph.plan import Node as PlanNode
from rlaudit.policies.network import Normalizer

RESHAPING = ("Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Expand", "Cast", "Dropout")
_PLAIN = ("Relu", "Tanh", "Sigmoid", "Softplus", "Softsign", "Selu", "Mish", "HardSwish", "Softmax")
_SETTINGS = {
    "Elu": {"alpha": "alpha"},
    "Celu": {"alpha": "alpha"},
    "Gelu": {"approximate": "approximate"},
    "LeakyRelu": {"alpha": "negative_slope"},
}
_HUGE = float(np.finfo(np.float32).max)


def as_chain(graph: Node, shapes: Mapping[str, tuple[int, ...]]) -> list[Node] | None:
    """Layers that give the graph's own outputs; None if it is no such chain."""
    plan = graph.graph.plan
    feed, *others = plan.observations
    if others or plan.memory or feed.copies > 1 or feed.kind != "float":
        return None
    chain, current = _Chain(graph.tensors), feed.name
    nodes = list(plan.nodes)
    try:
        while nodes:
            node = nodes.pop(0)
            if [x for x in node.inputs if x and x not in graph.tensors] != [current]:
                return None
            after = nodes[0] if nodes else node
            if node.op == "Sigmoid" and (after.op, {*after.inputs}) == (
                "Mul",
                {current, *node.outputs},
            ):
                node = nodes.pop(0)
                chain.layers.append(Node("silu"))
            else:
                chain.add(node, current, shapes[current], shapes[node.outputs[0]])
            current = node.outputs[0]
        layers = [*chain.layers, *[Node("flatten")] * chain.image]
        try_out(layers, feed.size)
        x = torch.randn(4, feed.size, generator=torch.Generator().manual_seed(0))
        x = x * torch.tensor([[0.1], [1], [10], [100]])
        theirs = graph(x)
        error = (run(layers, x) - theirs).abs().amax(dim=1)
        same = (error <= 1e-4 * (1e-2 + theirs.abs().amax(dim=1))).all()
    except (ValueError, KeyError, IndexError, RuntimeError, TypeError):
        return None
    return layers if same and current == plan.output else None


def lift_scaling(layers: Sequence[Node]) -> tuple[list[Node], Normalizer | None]:
    """Take a leading scale, shift and clip out as observation statistics, as a zip holds them."""
    scale, shift, rest = np.ones(1), np.zeros(1), list(layers)
    while len(rest) > 1 and rest[0].op == "affine" and (rest[0].tensors["scale"] > 0).all():
        times, plus = (rest[0].tensors[k].double().numpy().ravel() for k in ("scale", "shift"))
        scale, shift, rest = scale * times, shift * times + plus, rest[1:]
    if len(rest) == len(layers):
        return rest, None
    clip, first = np.inf, rest[0]
    if len(rest) > 1 and first.op == "hardtanh":
        low, high = (float(first.options[key]) for key in ("min_val", "max_val"))
        if low == -high < 0:
            clip, rest = high, rest[1:]
    mean, std = (np.array(x, np.float32) for x in np.broadcast_arrays(-shift / scale, 1 / scale))
    return rest, Normalizer(mean, std, clip)


class _Chain:
    """Its values are flat, except from a convolution to the next reshaping."""

    def __init__(self, constants: Mapping[str, Tensor]) -> None:
        self._constants, self.image = constants, False
        self.layers: list[Node] = []

    def add(
        self, node: PlanNode, name: str, before: tuple[int, ...], after: tuple[int, ...]
    ) -> None:
        a, op = node.attributes, node.op
        given = [self._constants.get(x) for x in node.inputs if x != name]
        if node.inputs[0] != name and op not in ("Add", "Mul", "Sub"):
            raise ValueError("the observation is not the first input")
        if op in ("Gemm", "MatMul", "Conv"):
            self._weighted(node, [t for t in given if t is not None], before)
        elif math.prod(before) != math.prod(after):
            raise ValueError("the size changes")
        elif op in RESHAPING:
            if op == "Cast" and a["to"] not in (1, 10, 11, 16):
                raise ValueError("it rounds")
            if self.image and before != after:
                self.layers.append(Node("flatten"))
                self.image = False
        elif op in _PLAIN:
            self.layers.append(Node(op.lower()))
        elif op in _SETTINGS:
            options = {ours: a[theirs] for theirs, ours in _SETTINGS[op].items() if theirs in a}
            self.layers.append(Node(op.lower(), options=options))
        elif op == "Clip":
            sides = [*given, None, None]
            low, high = (
                a.get(key, sign * _HUGE) if t is None else t.item()
                for key, sign, t in zip(("min", "max"), (-1, 1), sides, strict=False)
            )
            options = {"min_val": max(low, -_HUGE), "max_val": min(high, _HUGE)}
            self.layers.append(Node("hardtanh", options=options))
        elif op == "LayerNormalization":
            tensors = dict(
                zip(("scale", "shift"), (t for t in given if t is not None), strict=True)
            )
            self.layers.append(Node("layernorm", tensors, {"eps": a.get("epsilon", 1e-5)}))
        elif op in ("Add", "Sub", "Mul", "Div") and given[0] is not None:
            self._arithmetic(op, given[0], after, first=node.inputs[0] == name)
        else:
            raise ValueError(f"{op} is not a layer")

    def _weighted(self, node: PlanNode, given: list[Tensor], before: tuple[int, ...]) -> None:
        a, (weight, *rest) = node.attributes, given
        if node.op == "Conv":
            usual = {*a.get("pads", [0]), *(n - 1 for n in a.get("dilations", [1]))} == {0}
            (stride,) = {*a.get("strides", [1])}
            if not usual or a.get("auto_pad", "VALID") not in ("NOTSET", "VALID"):
                raise ValueError("the convolution is padded or dilated")
            if not self.image:
                self.layers.append(channels_first(before[1:]))
            kind, options, self.image = "conv", {"stride": stride}, True
        else:
            if self.image or a.get("transA") or weight.ndim != 2:
                raise ValueError("it is not a dense layer")
            weight = a.get("alpha", 1) * (weight if a.get("transB") else weight.T).contiguous()
            kind, options = "linear", {}
        bias = torch.zeros(len(weight)) + (a.get("beta", 1) * rest[0].flatten() if rest else 0)
        self.layers.append(Node(kind, {"weight": weight, "bias": bias}, options))

    def _arithmetic(self, op: str, value: Tensor, shape: tuple[int, ...], *, first: bool) -> None:
        if value.numel() == 1:
            value = value.reshape(1)
        elif not self.image:
            value = value.expand(shape).flatten()
        last = self.layers[-1] if self.layers else Node("identity")
        if op == "Add" and last.op == "linear":
            tensors = {**last.tensors, "bias": last.tensors["bias"] + value}
            self.layers[-1] = Node("linear", tensors)
        elif op in ("Mul", "Div"):
            self.layers.append(affine(value if op == "Mul" else 1 / value, 0.0))
        elif op == "Sub":
            self.layers.append(affine(1.0, -value) if first else affine(-1.0, value))
        else:
            self.layers.append(affine(1.0, value))
