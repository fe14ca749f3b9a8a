"""Tracking each tensor element that depends on the observation, while PyTorch code runs once.

Every such element gets an id. Every storage gets a shadow tensor that holds the ids of its
elements, or 0 for a constant. A view of a tensor is then the same view of its shadow, and an
operation that only moves elements is repeated on the shadows. So nodes are made only for
arithmetic, and for any rearrangement that its inputs need.
"""

import math
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from rlaudit.policies.graph.budget import MAX_VALUES, TooCostlyError, check_count
from rlaudit.policies.graph.exactness import must_be_exact
from rlaudit.policies.graph.nodes import Node, columns

Shape = tuple[int, ...]
INFINITY = float(torch.finfo(torch.float32).max)
"""What stands for infinity in a node's constants, which must be finite."""
_LARGEST_FINITE = torch.tensor(INFINITY).nextafter(torch.zeros(())).item()
"""Some masks hold the lowest float32 on purpose. This keeps it apart from minus infinity."""
_MAX_CONSTANTS = 2**27


def squeezed(shape: Sequence[int], rank: int = 1) -> Shape:
    """`shape` without leading ones, such as the example's batch, in at least `rank` dimensions."""
    kept = tuple(shape[next((i for i, n in enumerate(shape) if n != 1), len(shape)) :])
    return (1,) * (rank - len(kept)) + kept


class Recording:
    """A graph under construction. Its values are numbered, and value 0 is the input."""

    def __init__(self, inputs: Tensor) -> None:
        self.nodes = [Node("input", inputs=())]
        """Until `finished` is called, their inputs are value numbers, and not distances."""
        self._shapes: list[Shape] = [tuple(inputs.shape)]
        self._first_ids = [1, 1 + inputs.numel()]
        self._shadows: dict[torch.UntypedStorage, Tensor] = {}
        self._constants: dict[tuple[Any, ...], Tensor] = {}
        self._constant_values = 0
        self.reciprocals: dict[int, Node] = {}
        """For each division by a constant, the "affine" node that may replace it."""
        self.masks_with_infinity = False
        """Whether some constant was minus infinity, which `constant` made finite."""
        self.write(inputs, 0)

    def varies(self, value: object) -> bool:
        tracked = isinstance(value, Tensor) and value.untyped_storage() in self._shadows
        return isinstance(value, Tensor) and tracked and bool(self.shadow(value).any())

    def shadow(self, tensor: Tensor) -> Tensor:
        storage = tensor.untyped_storage()
        if storage not in self._shadows:
            size = storage.nbytes() // tensor.element_size()
            self._shadows[storage] = torch.zeros(size, dtype=torch.int32)
        position = tensor.shape, tensor.stride(), tensor.storage_offset()
        return self._shadows[storage].as_strided(*position)

    def add(self, node: Node, shape: Sequence[int], *inputs: int) -> int:
        """Add a node whose output has `shape` in each row, and return the number of that value."""
        check_count(len(self.nodes) // 4)  # many will turn out not to be needed
        self.nodes.append(replace(node, inputs=inputs))
        self._shapes.append(tuple(shape))
        self._first_ids.append(self._first_ids[-1] + math.prod(shape))
        if self._first_ids[-1] > 4 * MAX_VALUES:
            raise TooCostlyError(f"one action takes over the limit of {MAX_VALUES:,} values")
        return len(self.nodes) - 1

    def write(self, tensor: Tensor, value: int) -> None:
        """Record that `tensor` holds the elements of `value`, in order."""
        ids = torch.arange(*self._first_ids[value : value + 2], dtype=torch.int32)
        self.shadow(tensor).copy_(ids.reshape(tensor.shape))

    def constant(self, tensor: Tensor, *, may_be_infinite: bool = False) -> Tensor:
        """A copy for a node. Weights that are used several times stay one tensor.

        An infinite weight is kept, so that the network is refused as diverged. A mask or an open
        bound `may_be_infinite`, and then holds `INFINITY` instead.
        """
        key = tensor.data_ptr(), tensor.shape, tensor.stride()
        copy = tensor.float().clone(memory_format=torch.contiguous_format)
        if may_be_infinite:
            self.masks_with_infinity |= bool(copy.isneginf().any())
            finite = copy.clamp(-_LARGEST_FINITE, _LARGEST_FINITE)
            copy = torch.where(copy.isinf(), copy.sign() * INFINITY, finite)
        if key not in self._constants or not self._constants[key].equal(copy):
            self._constants[key] = copy
            self._constant_values += copy.numel()
        if self._constant_values > _MAX_CONSTANTS:
            raise TooCostlyError(f"it is over the limit of {_MAX_CONSTANTS:,} weights")
        return self._constants[key]

    def matching_value(self, tensor: Tensor) -> int | None:
        """The value whose elements are exactly those of `tensor`, in order, if there is one."""
        ids = self.shadow(tensor).flatten()
        value = bisect_right(self._first_ids, int(ids[0])) - 1
        if value < 0:
            return None
        expected = torch.arange(*self._first_ids[value : value + 2], dtype=torch.int32)
        return value if ids.equal(expected) else None

    def shape(self, value: int) -> Shape:
        return self._shapes[value]

    def read(self, tensor: Tensor, shape: Shape) -> int:
        """A value of `shape` with the elements of `tensor`, in order."""
        if not self.varies(tensor):
            value = self.constant(tensor.reshape(shape), may_be_infinite=True)
            return self.add(Node("constant", {"value": value}), shape)
        if (whole := self.matching_value(tensor)) is not None:
            return self._reshaped(whole, shape)
        source, positions = self._gathered(tensor)
        size, start = math.prod(self._shapes[source]), int(positions[0])
        if not positions.equal(torch.arange(start, start + len(positions))):
            return self.add(Node("take", {"indices": positions.reshape(shape)}), shape, source)
        if len(positions) < size:
            flat = self._reshaped(source, (size,))
            source = self.add(columns(start, start + len(positions)), positions.shape, flat)
        return self._reshaped(source, shape)

    def _gathered(self, tensor: Tensor) -> tuple[int, Tensor]:
        """One value that contains all the elements of `tensor`, and their positions in it."""
        ids = self.shadow(tensor).flatten().long()
        first_ids = torch.tensor(self._first_ids)
        owners = torch.bucketize(ids, first_ids, right=True) - 1
        is_constant = ids == 0
        positions = ids - first_ids[owners]
        if is_constant.any():
            constants, positions[is_constant] = torch.unique(
                tensor.flatten()[is_constant], return_inverse=True
            )
            owners[is_constant] = self.read(constants, (len(constants),))
        parts = list(dict.fromkeys(torch.unique_consecutive(owners).tolist()))
        if len(parts) == 1:
            return parts[0], positions
        sizes = torch.tensor([math.prod(self._shapes[part]) for part in parts])
        starts = torch.zeros(len(self.nodes), dtype=torch.long)
        starts[parts] = sizes.cumsum(0) - sizes
        return self.add(Node("concat"), (int(sizes.sum()),), *parts), positions + starts[owners]

    def _reshaped(self, value: int, shape: Shape) -> int:
        if self._shapes[value] == shape:
            return value
        node = Node("flatten") if len(shape) == 1 else Node("reshape", {}, {"shape": list(shape)})
        return self.add(node, shape, value)

    def finished(self, output: int, memory: tuple[int, int] | None) -> list[Node]:
        """The nodes that `output` needs. `memory` is a "memory" node, and its next value."""
        if memory is not None and memory[1] > output:  # the last node is the output
            output = self.add(Node("flatten"), self._shapes[output], output)
        self._use_reciprocals(self._needed(output, memory))
        needed = self._needed(output, memory)
        position = {value: i for i, value in enumerate(sorted(needed))}
        nodes = []
        for value in sorted(needed)[1:]:
            node = self.nodes[value]
            if memory is not None and value == memory[0]:
                ahead = position[memory[1]] - position[value]
                node = replace(node, options={**node.options, "next": ahead})
            nodes.append(
                replace(node, inputs=tuple(position[value] - position[x] for x in node.inputs))
            )
        return nodes

    def _use_reciprocals(self, needed: set[int]) -> None:
        sources = [node.inputs if i in needed else () for i, node in enumerate(self.nodes)]
        exact = must_be_exact(self.nodes[1:], sources[1:])
        for value in self.reciprocals.keys() - exact:
            dividend = self.nodes[value].inputs[0]
            self.nodes[value] = replace(self.reciprocals[value], inputs=(dividend,))

    def _needed(self, output: int, memory: tuple[int, int] | None) -> set[int]:
        """The values that `output` depends on, at this step or through the memory."""
        needed = self._ancestors({0, output})
        if memory is not None and memory[0] in needed:
            return self._ancestors({*needed, memory[1]})
        return needed

    def _ancestors(self, values: set[int]) -> set[int]:
        for value in reversed(range(len(self.nodes))):
            if value in values:
                values.update(self.nodes[value].inputs)
        return values
