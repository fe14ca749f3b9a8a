"""The part of an ONNX model that the action needs, for one observation."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from pydantic import Field
from torch import Tensor

from rlaudit.core.results import Frozen
from rlaudit.policies.formats.graphs import Feed
from rlaudit.policies.formats.onnx_operators import OPERATORS
from rlaudit.policies.formats.onnx_quantization import QUANTIZATION_OPERATORS
from rlaudit.policies.graph.budget import MAX_OPERATORS, Budget
from rlaudit.policies.graph.metering import KernelMeter
from rlaudit.policies.graph.nodes import Node
from rlaudit.policies.graph.tracing import trace

ALL_OPERATORS = OPERATORS | QUANTIZATION_OPERATORS


class Call(Frozen):
    op: str
    inputs: list[str]
    """An empty name leaves an optional input out."""
    outputs: list[str]
    attributes: dict[str, Any]

    def run(self, values: Mapping[str, Tensor]) -> dict[str, Tensor]:
        inputs = [values[name] if name else None for name in self.inputs]
        results = ALL_OPERATORS[self.op](self.attributes, *inputs)
        return dict(
            zip(self.outputs, results if isinstance(results, tuple) else [results], strict=False)
        )


class Plan(Frozen):
    """The operators that compute the action. Policies of format 2 store these fields by name."""

    observations: list[Feed]
    """The model's observation inputs, in the order of the network's input vector."""
    memory: list[tuple[Feed, str]]
    """Each recurrent input, with the name of the output that feeds it at the next step."""
    nodes: list[Call] = Field(max_length=MAX_OPERATORS)
    output: str
    masks: list[Feed] = Field(default_factory=list)

    def traced(self, constants: Mapping[str, Tensor]) -> list[Node]:
        feeds = [*self.observations, *self.masks, *(feed for feed, _ in self.memory)]
        Budget().spend(sum(abs(math.prod(feed.shape)) for feed in feeds))

        def act(x: Tensor, memory: Tensor) -> tuple[Tensor, Tensor]:
            parts = torch.split(torch.cat([x, memory]), [feed.size for feed in feeds])
            values = dict(constants)
            values |= {f.name: f.filled(part) for f, part in zip(feeds, parts, strict=True)}
            for call in self.nodes:
                values |= call.run(values)
            after = [values[name].flatten().float() for _, name in self.memory]
            return values[self.output].reshape(feeds[0].copies, -1)[0], torch.cat([x[:0], *after])

        inputs, mask = (sum(x.size for x in part) for part in (self.observations, self.masks))
        memory = sum(feed.size for feed, _ in self.memory)
        with KernelMeter():  # tracing has no limits of its own, and a stored plan is untrusted
            act(torch.zeros(inputs + mask), torch.zeros(memory))
        return trace(act, inputs, memory, mask=mask, noise=True)
