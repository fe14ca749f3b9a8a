"""A dry run of an ONNX model, on an observation of zeros.

It finds the shape of every value, and folds everything that does not depend on the observation into
constants.
"""

import heapq
import math
from collections.abc import Iterator, Sequence
from graphlib import TopologicalSorter
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from rlaudit.core.errors import InputError, one_line
from rlaudit.policies.formats.graphs import Feed
from rlaudit.policies.formats.load_options import OWN_CODE
from rlaudit.policies.formats.onnx_file import Weights
from rlaudit.policies.formats.onnx_lowering import LOWERED_OPERATORS, lowered
from rlaudit.policies.formats.onnx_operators import KNOWN_ATTRIBUTES, RANDOM
from rlaudit.policies.formats.onnx_plan import ALL_OPERATORS, Call, Plan
from rlaudit.policies.formats.onnx_quantization import INT8
from rlaudit.policies.formats.onnx_types import DeclaredTypes
from rlaudit.policies.formats.signature import Port, Signature
from rlaudit.policies.graph.budget import MAX_OPERATORS, TooCostlyError
from rlaudit.policies.graph.metering import KernelMeter
from rlaudit.storage.pickles import LimitExceededError

_OLDEST_OPSET = 7
_MAX_PORTS = 256
_FEED_KINDS = {1: "float", 10: "float", 11: "float", 16: "float", 9: "bool"}
"""By ONNX's codes for FLOAT, FLOAT16, DOUBLE, BFLOAT16 and BOOL. Other types are integers."""


class DryRun:
    """The values of a model for one observation of zeros, and the operators that depend on it."""

    def __init__(self, model: Any, path: Path) -> None:
        self.weights = Weights(path)
        self._meter = KernelMeter()
        self._types = DeclaredTypes()
        self._count = 0
        self.values: dict[str, Tensor] = {}
        self.failures: dict[str, str] = {}
        """Why a value could not be computed. That matters only if the action needs it."""
        self.producers: dict[str, Call] = {}
        self._feeds: dict[str, Feed] = {}
        graph = model.graph
        self._opset = max(x.version for x in model.opset_import if x.domain in ("", "ai.onnx"))
        if self._opset < _OLDEST_OPSET:
            raise InputError(f"{path} has opset {self._opset}. Export it with a later one.")
        stored = {tensor.name for tensor in graph.initializer}
        declared = [value for value in graph.input if value.name not in stored]
        if max(len(declared), len(graph.output)) > _MAX_PORTS:
            raise LimitExceededError(f"it is over the limit of {_MAX_PORTS} inputs or outputs")
        self.inputs = [self._feed(value, path) for value in declared]
        self._run(graph)
        self.outputs = [self._port(value) for value in graph.output]

    def _feed(self, value: Any, path: Path) -> Port:
        sizes = [dim.dim_value for dim in value.type.tensor_type.shape.dim]
        # A recurrent state has its batch dimension second. The last dimension must be static.
        if not sizes or sum(n < 1 for n in sizes) > 2 or (len(sizes) > 1 and sizes[-1] < 1):
            raise InputError(
                f"{path} does not give the size of its input '{value.name}'. "
                "Export it with only the batch dimension dynamic."
            )
        shape = [max(n, 1) for n in sizes]
        self._meter.budget.spend(math.prod(shape))
        self._types.by_name[value.name] = value.type.tensor_type.elem_type
        kind: Any = _FEED_KINDS.get(value.type.tensor_type.elem_type, "int")
        feed = self._feeds[value.name] = Feed(name=value.name, shape=shape, kind=kind)
        self.values[value.name] = feed.filled(torch.zeros(feed.size))
        return Port(value.name, tuple(shape), kind != "float")

    def _port(self, value: Any) -> Port:
        if value.name in self.failures:
            shape = tuple(max(dim.dim_value, 1) for dim in value.type.tensor_type.shape.dim)
            return Port(
                value.name, shape, _FEED_KINDS.get(value.type.tensor_type.elem_type) != "float"
            )
        results = self.values[value.name]
        return Port(value.name, tuple(results.shape), not results.is_floating_point())

    def _run(self, graph: Any) -> None:
        self._count += len(graph.node)
        if self._count > MAX_OPERATORS:
            raise TooCostlyError(f"it is over the limit of {MAX_OPERATORS:,} operators")
        self.weights.reserve(graph.initializer)
        self.values |= {tensor.name: self.weights.read(tensor) for tensor in graph.initializer}
        self._types.by_name |= {tensor.name: tensor.data_type for tensor in graph.initializer}
        for proto in _topological_order(graph.node):
            if any(name in self.values or name in self.failures for name in proto.output):
                raise ValueError(f"'{proto.output[0]}' is computed twice")
            if failure := self._run_operator(proto):
                self.failures |= {name: failure for name in proto.output if name}

    def _run_operator(self, proto: Any) -> str | None:
        """Run one operator. Returns the reason if that fails, and otherwise None."""
        op = proto.op_type if proto.domain in ("", "ai.onnx") else f"{proto.domain}.{proto.op_type}"
        if failed := [self.failures[name] for name in proto.input if name in self.failures]:
            return failed[0]
        if op not in (*ALL_OPERATORS, *LOWERED_OPERATORS, "Constant", "If"):
            return _unsupported(f"the operator {op}")
        unknown = [x.name for x in proto.attribute if x.name not in KNOWN_ATTRIBUTES]
        if unknown and op not in ("Constant", "If"):
            return _unsupported(f"{op} with the attribute {unknown[0]}")
        try:
            if op == "If":
                return self._branch(proto)
            if op == "Constant":
                value = self._attribute(proto.attribute[0])
                self.values[proto.output[0]] = torch.as_tensor(value)
                if declared := proto.attribute[0].t.data_type:
                    self._types.by_name[proto.output[0]] = declared
                return None
            attributes = {x.name: self._attribute(x) for x in proto.attribute}
            attributes = {k: v.item() if torch.is_tensor(v) else v for k, v in attributes.items()}
            attributes |= {"opset": self._opset, "outputs": len(proto.output)}
            if op in RANDOM:
                attributes["seed"] = len(self.values)
            inputs, outputs = list(proto.input), list(proto.output)
            call = Call(op=op, inputs=inputs, outputs=outputs, attributes=attributes)
            for part in lowered(call, self.producers, self.values):
                self._apply(part)
            for name in (name for name in outputs if name and name not in self.values):
                self.failures[name] = _unsupported(f"an optional output of {op}")
        except (InputError, TooCostlyError):
            raise
        except Exception as error:
            reason = one_line(f"{type(error).__name__}: {error}", 120)
            return f"has a {op} that cannot be run ({reason}). Export it again. {OWN_CODE}"
        return None

    def add(self, op: str, inputs: list[str], **attributes: Any) -> str:
        """Append an operator that the model lacks, and return the name of its output."""
        name = f"\0{len(self.values)}"
        self._apply(Call(op=op, inputs=inputs, outputs=[name], attributes=attributes))
        return name

    def _apply(self, call: Call) -> None:
        for node in self._types.explicit(call):
            varying = node.op not in ("Shape", "Size") and any(map(self._varies, node.inputs))
            with self._meter:
                results = node.run(self.values)
            results.pop("", None)
            self.values |= results
            if varying or node.op in RANDOM:
                self.producers |= dict.fromkeys(results, node)

    def _varies(self, name: str) -> bool:
        return name in self.producers or name in self._feeds

    def _branch(self, proto: Any) -> str | None:
        """Run one side of an If. Exporters branch on shapes, which are constants by now."""
        if self._varies(proto.input[0]):
            return f"branches on its observations, which rlaudit does not run. {OWN_CODE}"
        side = "then_branch" if self.values[proto.input[0]].item() else "else_branch"
        graph = next(x.g for x in proto.attribute if x.name == side)
        self._run(graph)
        for inner, outer in zip(graph.output, proto.output, strict=True):
            if inner.name in self.failures:
                return self.failures[inner.name]
            self._apply(Call(op="Identity", inputs=[inner.name], outputs=[outer], attributes={}))
        return None

    def _attribute(self, proto: Any) -> Any:
        match proto.type:
            case proto.TENSOR:
                return self.weights.read(proto.t)
            case proto.STRING:
                return proto.s.decode()
            case proto.STRINGS:
                return [text.decode() for text in proto.strings]
            case proto.INTS | proto.FLOATS:
                return list(proto.ints or proto.floats)
        return {proto.INT: proto.i, proto.FLOAT: proto.f}[proto.type]

    def has_full_range_int8_weights(self) -> bool:
        """Whether some matrix of weights uses all 8 bits of a signed integer."""
        weights = (
            self.values[name]
            for name, kind in self._types.by_name.items()
            if kind == INT8 and name in self.values and not self._varies(name)
        )
        return any(x.ndim > 1 and bool((x.abs() > 64).any()) for x in weights)

    def dependencies(self, signature: Signature, output: str) -> tuple[list[Call], set[str]]:
        """The nodes that `output` and the memory need, and the names of their values."""
        needed = {output, *(after.name for _, after in signature.memory)}
        nodes: list[Call] = []
        for node in reversed({id(node): node for node in self.producers.values()}.values()):
            if needed & {*node.outputs} - {""}:
                nodes.insert(0, node)
                needed |= {*node.inputs}
        return nodes, needed

    def plan(self, signature: Signature, output: str) -> tuple[Plan, dict[str, Tensor]]:
        """The plan that computes `output` and the next memory, and the constants that it uses."""
        nodes, needed = self.dependencies(signature, output)
        nodes[:0] = [
            Call(
                op="RandomNormal",
                inputs=[],
                outputs=[x.name],
                attributes=_noise_attributes(x, seed),
            )
            for seed, x in enumerate(signature.noise)
        ]
        fixed = {port.name for port in signature.starts}
        constants = {
            name: value
            for name, value in self.values.items()
            if name in needed and (name in fixed or not self._varies(name))
        }
        self.weights.check_size(constants.values())
        observations, masks = (
            [self._feeds[port.name].model_copy(update={"copies": port.copies}) for port in ports]
            for ports in (signature.observations, signature.masks)
        )
        memory = [(self._feeds[before.name], after.name) for before, after in signature.memory]
        if len(nodes) > MAX_OPERATORS:  # a quantised operator has become several
            raise TooCostlyError(f"it is over the limit of {MAX_OPERATORS:,} operators")
        plan = Plan(
            observations=observations, masks=masks, memory=memory, nodes=nodes, output=output
        )
        return plan, constants


def _topological_order(nodes: Sequence[Any]) -> Iterator[Any]:
    """Each node after those that it reads, and otherwise in the file's order.

    ONNX requires this order, but ONNX Runtime's float16 converter appends its casts at the end.
    """
    producers = {name: i for i, node in enumerate(nodes) for name in node.output if name}
    sorter = TopologicalSorter(
        {i: [producers[x] for x in node.input if x in producers] for i, node in enumerate(nodes)}
    )
    sorter.prepare()
    ready: list[int] = []
    while sorter.is_active():
        for i in sorter.get_ready():
            heapq.heappush(ready, i)
        first = heapq.heappop(ready)
        yield nodes[first]
        sorter.done(first)


def _unsupported(what: str) -> str:
    return f"uses {one_line(what, 80)}, which rlaudit does not run. {OWN_CODE}"


def _noise_attributes(port: Port, seed: int) -> dict[str, Any]:
    return {"shape": list(port.shape), "seed": seed}
