"""Running an ONNX model once, on zeros.

That shows every shape, and turns all that does not depend on the observation into constants.
"""

import math
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from rlaudit.core.errors import InputError, one_line
from rlaudit.policies.formats.answers import OWN_CODE
from rlaudit.policies.formats.graphs import Feed
from rlaudit.policies.formats.onnx_file import Weights
from rlaudit.policies.formats.onnx_operators import OPERATORS, RANDOM
from rlaudit.policies.formats.onnx_plan import Call, Plan
from rlaudit.policies.formats.signature import Port, Signature
from rlaudit.policies.graph.budget import MAX_OPERATORS, Budget, TooCostlyError
from rlaudit.storage.pickles import PastLimitError

_OLDEST_OPSET = 7
_MOST_PORTS = 256
_KINDS = {1: "float", 10: "float", 11: "float", 16: "float", 9: "bool"}


class DryRun:
    """Every value of a model for one observation of zeros, and the nodes that vary with it."""

    def __init__(self, model: Any, path: Path) -> None:
        self.weights, self._budget, self._count = Weights(path), Budget(), 0
        self.values: dict[str, Tensor] = {}
        self.failures: dict[str, str] = {}
        """Why a value could not be worked out. That matters only if the action needs it."""
        self.makers: dict[str, Call] = {}
        self._feeds: dict[str, Feed] = {}
        graph = model.graph
        self._opset = max(x.version for x in model.opset_import if x.domain in ("", "ai.onnx"))
        if self._opset < _OLDEST_OPSET:
            raise InputError(f"{path} has opset {self._opset}. Export it with a later one.")
        stored = {tensor.name for tensor in graph.initializer}
        declared = [value for value in graph.input if value.name not in stored]
        if max(len(declared), len(graph.output)) > _MOST_PORTS:
            raise PastLimitError(f"it is over the limit of {_MOST_PORTS} inputs or outputs")
        self.inputs = [self._feed(value, path) for value in declared]
        self._run(graph)
        self.outputs = [self._port(value) for value in graph.output]

    def _feed(self, value: Any, path: Path) -> Port:
        sizes = [dim.dim_value for dim in value.type.tensor_type.shape.dim]
        # A recurrent layer's memory has its batch second, but nothing can size a last dimension.
        if not sizes or sum(n < 1 for n in sizes) > 2 or (len(sizes) > 1 and sizes[-1] < 1):
            raise InputError(
                f"{path} does not give the size of its input '{value.name}'. "
                "Export it with only the batch left open."
            )
        shape = [max(n, 1) for n in sizes]
        self._budget.spend(math.prod(shape))
        kind: Any = _KINDS.get(value.type.tensor_type.elem_type, "int")
        feed = self._feeds[value.name] = Feed(name=value.name, shape=shape, kind=kind)
        self.values[value.name] = feed.filled(torch.zeros(feed.size))
        return Port(value.name, tuple(shape), kind != "float")

    def _port(self, value: Any) -> Port:
        if value.name in self.failures:
            shape = tuple(max(dim.dim_value, 1) for dim in value.type.tensor_type.shape.dim)
            return Port(value.name, shape, _KINDS.get(value.type.tensor_type.elem_type) != "float")
        made = self.values[value.name]
        return Port(value.name, tuple(made.shape), not made.is_floating_point())

    def _run(self, graph: Any) -> None:
        self._count += len(graph.node)
        if self._count > MAX_OPERATORS:
            raise TooCostlyError(f"it is over the limit of {MAX_OPERATORS:,} operators")
        self.weights.reserve(graph.initializer)
        self.values |= {tensor.name: self.weights.read(tensor) for tensor in graph.initializer}
        for proto in graph.node:
            if any(name in self.values or name in self.failures for name in proto.output):
                raise ValueError(f"'{proto.output[0]}' is worked out twice")
            if failure := self._try(proto):
                self.failures |= {name: failure for name in proto.output if name}

    def _try(self, proto: Any) -> str | None:
        op = proto.op_type if proto.domain in ("", "ai.onnx") else f"{proto.domain}.{proto.op_type}"
        if failed := [self.failures[name] for name in proto.input if name in self.failures]:
            return failed[0]
        if op not in (*OPERATORS, "Constant", "If"):
            return f"uses the operator {one_line(op, 60)}, which rlaudit does not run. {OWN_CODE}"
        try:
            if op == "If":
                return self._branch(proto)
            if op == "Constant":
                value = self._attribute(proto.attribute[0])
                self.values[proto.output[0]] = torch.as_tensor(value)
                return None
            attributes = {x.name: self._attribute(x) for x in proto.attribute}
            attributes = {k: v.item() if torch.is_tensor(v) else v for k, v in attributes.items()}
            attributes |= {"opset": self._opset, "outputs": len(proto.output)}
            attributes |= {"seed": len(self.values)} if op in RANDOM else {}
            inputs, outputs = list(proto.input), list(proto.output)
            self._apply(Call(op=op, inputs=inputs, outputs=outputs, attributes=attributes))
        except (InputError, TooCostlyError):
            raise
        except Exception as error:
            reason = one_line(f"{type(error).__name__}: {error}", 120)
            return f"has a {op} that cannot be run ({reason}). Export it again. {OWN_CODE}"
        return None

    def add(self, op: str, inputs: list[str], **attributes: Any) -> str:
        """Apply an operator of our own, and give the name of its value."""
        name = f"\0{len(self.values)}"
        self._apply(Call(op=op, inputs=inputs, outputs=[name], attributes=attributes))
        return name

    def _apply(self, node: Call) -> None:
        varying = node.op not in ("Shape", "Size") and any(map(self._varies, node.inputs))
        varying |= node.op in RANDOM
        # Rearranging weights costs no more than they do, so it counts as reading them.
        free = not varying and node.op in ("Identity", "Transpose", "Unsqueeze", "Squeeze")
        made = node.run(self.values, None if free else self._budget)
        made.pop("", None)
        self.values |= made
        self.makers |= dict.fromkeys(made, node) if varying else {}

    def _varies(self, name: str) -> bool:
        return name in self.makers or name in self._feeds

    def _branch(self, proto: Any) -> str | None:
        """Exporters branch on shapes, which are known by now."""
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

    def needs(self, signature: Signature, output: str) -> tuple[list[Call], set[str]]:
        """The nodes that `output` and the memory need, and the names of their values."""
        needed = {output, *(after.name for _, after in signature.memory)}
        nodes: list[Call] = []
        for node in reversed({id(node): node for node in self.makers.values()}.values()):
            if needed & {*node.outputs} - {""}:
                nodes.insert(0, node)
                needed |= {*node.inputs}
        return nodes, needed

    def plan(self, signature: Signature, output: str) -> tuple[Plan, dict[str, Tensor]]:
        """Those nodes as a plan, and their constants."""
        nodes, needed = self.needs(signature, output)
        nodes[:0] = [
            Call(op="RandomNormal", inputs=[], outputs=[x.name], attributes=_draw(x, seed))
            for seed, x in enumerate(signature.noise)
        ]
        fixed = {port.name for port in signature.starts}
        constants = {
            name: value
            for name, value in self.values.items()
            if name in needed and (name in fixed or not self._varies(name))
        }
        self.weights.hold(constants.values())
        observations, masks = (
            [self._feeds[port.name].model_copy(update={"copies": port.copies}) for port in ports]
            for ports in (signature.observations, signature.masks)
        )
        memory = [(self._feeds[before.name], after.name) for before, after in signature.memory]
        plan = Plan(
            observations=observations, masks=masks, memory=memory, nodes=nodes, output=output
        )
        return plan, constants


def _draw(port: Port, seed: int) -> dict[str, Any]:
    return {"shape": list(port.shape), "seed": seed}
