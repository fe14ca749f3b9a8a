"""Running a list of nodes, for one step or for whole episodes."""

from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from rlaudit.core.errors import InputError
from rlaudit.policies.graph.budget import MAX_VALUES, Budget, check_count, cost
from rlaudit.policies.graph.nodes import Node
from rlaudit.policies.graph.operations import OPERATIONS

PreHook = Callable[[int, list[Tensor]], None]
FedValues = Mapping[int, Tensor]
"""The values of "mask" and "noise" nodes for one step, by the node's index."""
_MODULES = {"lstm": torch.nn.LSTM, "gru": torch.nn.GRU}


class Program:
    """A list of nodes, prepared for running.

    Value 0 is the input, and value i + 1 is the output of node i. A row of memory holds the states
    of the recurrent nodes, one after another.
    """

    def __init__(self, nodes: Sequence[Node]) -> None:
        check_count(len(nodes))
        self.nodes = nodes
        self.sources = [[i + 1 - back for back in node.inputs] for i, node in enumerate(nodes)]
        if not all(0 <= j <= i for i, sources in enumerate(self.sources) for j in sources):
            raise ValueError("a node's input does not come before it")
        ends = list(accumulate((node.memory_size for node in nodes), initial=0))
        self.memory_size = ends[-1]
        self._slots = {i: slice(*ends[i : i + 2]) for i, x in enumerate(nodes) if x.memory_size}
        self._next_state_values = {
            i: i + 1 + nodes[i].options["next"] for i in self._slots if nodes[i].op == "memory"
        }
        self._feeds = [i for i, node in enumerate(nodes) if node.op in ("mask", "noise")]
        last_use = {j: i for i, sources in enumerate(self.sources) for j in sources}
        self._freed_after: list[list[int]] = [[] for _ in nodes]
        for value in last_use.keys() - {*self._next_state_values.values()}:
            self._freed_after[last_use[value]].append(value)

    def step(
        self,
        x: Tensor,
        memory: Tensor | None = None,
        hook: PreHook | None = None,
        *,
        fed: FedValues | None = None,
    ) -> tuple[Tensor, Tensor]:
        """The outputs and the next memory. `hook` sees each node and its inputs before it runs."""
        before = x.new_zeros(x.shape[0], self.memory_size) if memory is None else memory
        after: dict[int, Tensor] = {}

        def run_recurrent(i: int, inputs: Tensor) -> Tensor:
            node, state = self.nodes[i], before[:, self._slots[i]]
            if node.op == "memory":
                return state
            after[i] = OPERATIONS[f"{node.op}_cell"](node, inputs, state)
            return after[i][:, : node.tensors["weight_hh"].shape[1]]

        values = self._run(x, run_recurrent, hook, fed or {})
        after |= {i: values[value].flatten(1) for i, value in self._next_state_values.items()}
        next_memory = torch.cat([after[i] for i in self._slots], dim=1) if after else before
        return values[len(self.nodes)], next_memory

    def feed(self, rows: int, mask: Tensor | None, rng: np.random.Generator | None) -> FedValues:
        """The values that give `mask`, and noise from `rng`, to the nodes that take them."""
        fed = {}
        for i in self._feeds:
            node = self.nodes[i]
            if node.op == "mask" and mask is not None:
                if mask.shape != (wanted := (rows, node.options["size"])):
                    raise InputError(
                        f"The action mask has shape {tuple(mask.shape)}, but the policy needs "
                        f"{wanted}. Give one flag for each choice."
                    )
                fed[i] = mask.float()
            elif node.op == "noise" and rng is not None:
                draw = rng.random if node.options["uniform"] else rng.standard_normal
                fed[i] = torch.from_numpy(draw((rows, *node.tensors["value"].shape))).float()
        return fed

    def episodes(self, x: Tensor) -> Tensor:
        """The outputs for episodes from their start. Both have shape (steps, episodes, values)."""
        if self._next_state_values:
            outputs, memory = [], None
            for inputs in x:
                output, memory = self.step(inputs, memory)
                outputs.append(output)
            return torch.stack(outputs)

        def run_recurrent(i: int, inputs: Tensor) -> Tensor:
            # PyTorch's own modules run a whole episode in one call.
            node, steps = self.nodes[i], torch.unflatten(inputs, 0, x.shape[:2])
            units, biased = node.tensors["weight_hh"].shape[1], "bias_ih" in node.tensors
            module = _MODULES[node.op](inputs.shape[1], units, bias=biased, device="meta")
            tensors = {f"{name}_l0": tensor for name, tensor in node.tensors.items()}
            hidden: Tensor = torch.func.functional_call(module, tensors, (steps,))[0]
            return hidden.flatten(0, 1)

        values = self._run(x.flatten(0, 1), run_recurrent, None, {})
        return torch.unflatten(values[len(self.nodes)], 0, x.shape[:2])

    def dry_run(self, inputs: int) -> tuple[Tensor, int]:
        """A dry run on a row of zeros. Returns its outputs, and the largest safe batch size.

        Raises `TooCostlyError` before any node would exceed the limits in `budget.py`.
        """
        budget = Budget()
        budget.spend(inputs + self.memory_size)
        outputs, memory = self.step(
            torch.zeros(1, inputs), None, lambda i, given: budget.spend(*cost(self.nodes[i], given))
        )
        if memory.shape != (1, self.memory_size):
            raise ValueError("the output state and the input state differ in size")
        return outputs, max(1, 8 * MAX_VALUES // budget.values)

    def shapes(self, inputs: int) -> dict[int, torch.Size]:
        """For one row, the shape of the output, and of every value that some node reads."""
        shapes: dict[int, torch.Size] = {}

        def record(i: int, given: list[Tensor]) -> None:
            shapes.update(zip(self.sources[i], (x.shape for x in given), strict=False))

        output = self.step(torch.zeros(1, inputs), None, record)[0]
        return shapes | {len(self.nodes): output.shape}

    def _run(
        self,
        x: Tensor,
        run_recurrent: Callable[[int, Tensor], Tensor],
        hook: PreHook | None,
        fed: FedValues,
    ) -> dict[int, Tensor]:
        values = {0: x}
        for i, node in enumerate(self.nodes):
            inputs = [values[j] for j in self.sources[i]] or [x]
            if hook is not None:
                hook(i, inputs)
            if i in self._slots:
                values[i + 1] = run_recurrent(i, *inputs)
            elif i in fed:
                values[i + 1] = fed[i].to(x.device)
            else:
                values[i + 1] = OPERATIONS[node.op](node, *inputs)
            for value in self._freed_after[i]:
                del values[value]
        return values


def run(nodes: Sequence[Node], x: Tensor) -> Tensor:
    """The outputs at the start of an episode."""
    return Program(nodes).step(x)[0]
