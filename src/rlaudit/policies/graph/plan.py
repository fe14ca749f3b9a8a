"""A network that is not a plain chain of layers: a list of operators, run in PyTorch.

The graph is written for one observation. `torch.vmap` runs it for a batch, so a batch size that
was fixed at export does not matter, no row can affect another, and gradients flow.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

import torch
from pydantic import BaseModel, ConfigDict, Field
from torch import Tensor

from rlaudit.policies.formats.onnx_operators import OPERATORS, cost

MAX_NODES = 5000
MAX_VALUES = 2**25
MAX_WORK = 2**33


class TooCostlyError(ValueError):
    """One action would take more memory or time than any policy needs."""


@dataclass
class Budget:
    """What one action has cost so far."""

    values: int = 0
    work: int = 0

    def spend(self, values: int, work: int = 0) -> None:
        self.values += abs(values)
        self.work += abs(work)
        if self.values > MAX_VALUES:
            raise TooCostlyError(f"one action takes over the limit of {MAX_VALUES:,} values")
        if self.work > MAX_WORK:
            raise TooCostlyError(f"one action takes over the limit of {MAX_WORK:,} operations")


class _Part(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True, ser_json_inf_nan="constants")


class Node(_Part):
    op: str
    inputs: list[str]
    """An empty name leaves an optional input out."""
    outputs: list[str]
    attributes: dict[str, Any]

    def run(self, values: Mapping[str, Tensor], budget: Budget | None) -> dict[str, Tensor]:
        inputs = [values[name] if name else None for name in self.inputs]
        if budget is not None:
            budget.spend(*cost(self.op, self.attributes, inputs))
        made = OPERATORS[self.op](self.attributes, *inputs)
        return dict(zip(self.outputs, made if isinstance(made, tuple) else [made], strict=False))


class Feed(_Part):
    """An input of the graph. Its first `copies` rows are alike, where the batch size is fixed."""

    name: str
    shape: list[int]
    kind: Literal["float", "int", "bool"] = "float"
    copies: int = Field(default=1, ge=1)

    @property
    def size(self) -> int:
        return math.prod(self.shape) // self.copies

    def filled(self, values: Tensor) -> Tensor:
        if self.kind != "float":
            values = values.round().long() if self.kind == "int" else values > 0.5
        return values.expand(self.copies, -1).reshape(self.shape)


class Plan(_Part):
    observations: list[Feed]
    """They take the layer's columns, in order."""
    memory: list[tuple[Feed, str]]
    """Each with the output that it gets at the next step."""
    nodes: list[Node] = Field(max_length=MAX_NODES)
    output: str

    @property
    def memory_size(self) -> int:
        return sum(feed.size for feed, _ in self.memory)


class Graph:
    """A plan and its constants. It is tried on zeros first, within a budget."""

    def __init__(self, plan: Plan, constants: Mapping[str, Tensor]) -> None:
        self.plan, self._constants = plan, constants
        self._feeds = [*plan.observations, *(feed for feed, _ in plan.memory)]
        self.budget = budget = Budget()
        for feed in self._feeds:
            budget.spend(math.prod(feed.shape))
        like = next((t for t in constants.values() if t.is_floating_point()), torch.zeros(()))
        zeros = like.new_zeros(1, sum(feed.size for feed in self._feeds))
        _, memory = torch.vmap(lambda row: self._run(row, budget))(zeros)
        if memory.shape[1] != plan.memory_size:
            raise ValueError("the memory that comes out does not fit the memory that goes in")
        self._rows = max(1, MAX_VALUES // max(1, budget.values))

    def __call__(self, x: Tensor, memory: Tensor) -> tuple[Tensor, Tensor]:
        """Outputs and the next memory, each of shape (batch, values)."""
        rows = torch.cat([x.flatten(1), memory], dim=1)
        if len(rows) == 0:
            output, after = self(x.new_zeros(1, *x.shape[1:]), x.new_zeros(1, memory.shape[1]))
            return output[:0], after[:0]
        blocks = [torch.vmap(self._run)(block) for block in torch.split(rows, self._rows)]
        output, after = (torch.cat(parts) for parts in zip(*blocks, strict=True))
        return output, after

    def _run(self, row: Tensor, budget: Budget | None = None) -> tuple[Tensor, Tensor]:
        parts = torch.split(row, [feed.size for feed in self._feeds])
        values = dict(self._constants)
        values |= {f.name: f.filled(part) for f, part in zip(self._feeds, parts, strict=True)}
        taint = row.new_zeros(())
        for node in self.plan.nodes:
            made = node.run(values, budget)
            if not all(value.is_floating_point() for value in made.values()):
                # A choice among NaNs looks like any other, so the NaN is passed on by hand.
                for value in (values[name] for name in node.inputs if name):
                    taint = torch.where(value.isnan().any(), torch.nan, taint)
            values |= made
        memory = [values[name].flatten().float() for _, name in self.plan.memory]
        output = values[self.plan.output].reshape(self._feeds[0].copies, -1)[0]
        return output.float() + taint, torch.cat([row[:0], *memory])
