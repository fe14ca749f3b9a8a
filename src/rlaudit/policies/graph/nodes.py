"""The nodes that a network is made of, and ways to compose them.

A node refers to each input by its distance back in the list. A list of nodes therefore means the
same at any position, and concatenating two lists feeds the first one's output to the second.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

_TRAINABLE_OPS = (
    "linear",
    "conv",
    "lstm",
    "gru",
    "lstm_cell",
    "gru_cell",
    "prelu",
    "layernorm",
    "bcq",
)


@dataclass(frozen=True, eq=False)
class Node:
    """One operation from `operations.py`. Its tensors have PyTorch's names and shapes."""

    op: str
    tensors: Mapping[str, Tensor] = field(default_factory=dict)
    options: Mapping[str, Any] = field(default_factory=dict)
    inputs: tuple[int, ...] = (1,)
    """The distance back to each input. 1 is the previous node, or else the network's input."""

    @property
    def memory_size(self) -> int:
        """How many values it carries from one step to the next."""
        if self.op in ("lstm", "gru"):
            return self.tensors["weight_hh"].shape[1] * (2 if self.op == "lstm" else 1)
        return int(self.options["size"]) if self.op == "memory" else 0

    @property
    def units(self) -> int:
        """How many units or channels it has, if it is a layer; else 0."""
        if "weight_hh" in self.tensors:
            return self.tensors["weight_hh"].shape[1]
        return len(self.tensors.get("weight", ()))

    @property
    def learned(self) -> list[Tensor]:
        """The trainable tensors, as opposed to statistics, bounds and indices."""
        return [
            t for name, t in self.tensors.items() if self.op in _TRAINABLE_OPS and name != "latents"
        ]


def is_chain(nodes: Sequence[Node]) -> bool:
    return all(node.inputs == (1,) for node in nodes)


def map_tensors(nodes: Sequence[Node], change: Callable[[str, Tensor], Tensor]) -> tuple[Node, ...]:
    """Copies with `change(name, tensor)` for each tensor. One that nodes share stays shared."""
    distinct = {id(t): (name, t) for node in nodes for name, t in node.tensors.items()}
    changed = {key: change(*pair) for key, pair in distinct.items()}
    return tuple(
        replace(node, tensors={name: changed[id(t)] for name, t in node.tensors.items()})
        for node in nodes
    )


def affine(scale: object, shift: object) -> Node:
    parts = {"scale": scale, "shift": shift}
    return Node("affine", {k: torch.as_tensor(v).float().clone() for k, v in parts.items()})


def columns(start: int, stop: int = 2**31) -> Node:
    return Node("columns", options={"start": start, "stop": stop})


def branches(*chains: Sequence[Node], join: str = "concat") -> list[Node]:
    """Runs each chain on the same input, and gives their outputs to the operation `join`."""
    nodes: list[Node] = []
    ends = []
    for chain in chains:
        skipped = len(nodes)
        for i, node in enumerate(chain):
            inputs = tuple(back + skipped if back > i else back for back in node.inputs)
            nodes.append(replace(node, inputs=inputs))
        ends.append(len(nodes) if chain else 0)
    return [*nodes, Node(join, inputs=tuple(len(nodes) + 1 - end for end in ends))]


def best_of(latents: Tensor, propose: Sequence[Node], critic: Sequence[Node]) -> list[Node]:
    """Nodes that propose an action for each latent, and return the one that `critic` prefers."""
    count, size = latents.shape
    scored = [*branches([columns(0, -size)], propose), *critic]
    # The proposals are the last input of the node that `critic` reads.
    best = Node("best_candidate", options={"count": count}, inputs=(len(critic) + 2, 1))
    return [Node("candidates", {"latents": latents}), *scored, best]


def channels_first(shape: Sequence[int]) -> Node:
    """Restores flat inputs to images of this shape, however many channels they have."""
    sides = dict(zip(("channels", "height", "width"), shape, strict=True))
    return Node("image", options={**sides, "order": "channels_first"})


def image_layer(shape: tuple[int, ...]) -> Node:
    """Reshape flat inputs to channels-first images. The channel axis is the shorter end axis."""
    last = shape[2] < shape[0]
    channels, height, width = (shape[2], *shape[:2]) if last else shape
    order = "channels_last" if last else "channels_first"
    return Node(
        "image", options={"channels": channels, "height": height, "width": width, "order": order}
    )
