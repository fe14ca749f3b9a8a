"""Turning PyTorch code into nodes, by running it once. All readers of whole graphs share this."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from rlaudit.policies.graph.nodes import Node, map_tensors
from rlaudit.policies.graph.recording import Recording, squeezed
from rlaudit.policies.graph.rewrites import rewrite
from rlaudit.policies.graph.translation import TRANSLATIONS, Arguments, UnsupportedError, translate

Step = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]

_DATA_MOVEMENT = {
    **dict.fromkeys(("clone", "constant_pad_nd", "flip", "repeat", "roll", "tril", "triu"), "self"),
    **dict.fromkeys(("gather", "index", "index_select", "fill_", "zero_"), "self"),
    **dict.fromkeys(("cat", "stack"), "tensors"),
    "copy_": "self src",
    "index_put_": "self values",
}
"""Operators that only move elements, each with the names of the arguments that hold them."""
_SHAPE_ONLY = ("new_", "empty_like", "zeros_like", "ones_like", "full_like", "result_type")
_RESHAPING = ("_unsafe_view", "unsafe_split", "squeeze_", "t_", "transpose_", "unsqueeze_")
"""Operators that keep their input's memory, although PyTorch does not list them as views."""
_PYTHON_CONVERSIONS = (
    "numpy",
    "tolist",
    "__array__",
    "item",
    "__bool__",
    "__int__",
    "__float__",
    "__index__",
)


def trace(
    function: Step, inputs: int, memory: int = 0, *, mask: int = 0, noise: bool = False
) -> list[Node]:
    """Nodes that do for a batch what `function` does for one observation.

    `function` is called with two flat tensors: `inputs` zeros followed by `mask` ones for an action
    mask, and `memory` zeros. It returns the outputs and the next memory. With `noise` it may call
    `torch.rand` and `torch.randn`, whose samples become the default values of "noise" nodes.

    Raises `UnsupportedError` for what nodes cannot express, such as a branch on the observation.
    """
    # In inference mode, composite operators reach the tracer before PyTorch decomposes them.
    with torch.inference_mode():
        x, before = torch.cat([torch.zeros(inputs), torch.ones(mask)]), torch.zeros(memory)
        graph = Recording(x[:inputs])
        graph.write(x[inputs:], graph.add(Node("mask", options={"size": mask}), (mask,)))
        memory_node = graph.add(Node("memory", options={"size": memory}), (memory,))
        graph.write(before, memory_node)
        with _ConversionGuard(graph), _Tracer(graph, noise):
            outputs, after = function(x, before)
        if after.numel() != memory:
            raise ValueError("the output state and the input state differ in size")
        output = graph.read(outputs, (outputs.numel(),))
        nodes = graph.finished(
            output, (memory_node, graph.read(after, (memory,))) if memory else None
        )
    # Inference tensors cannot have gradients, so they are cloned.
    return list(map_tensors(nodes, lambda _, tensor: tensor.clone()))


class _ConversionGuard(TorchFunctionMode):
    """Refuses to turn an observation-dependent tensor into a Python value, and so a constant."""

    def __init__(self, graph: Recording) -> None:
        super().__init__()
        self._graph = graph

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "") in _PYTHON_CONVERSIONS:
            with torch.utils._python_dispatch._disable_current_modes():
                if self._graph.varies(args[0]):
                    raise UnsupportedError(
                        "branches on its observations, or sizes a tensor by them"
                    )
        return func(*args, **(kwargs or {}))


class Dispatch(TorchDispatchMode):
    """Sees each operator that PyTorch is about to run."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or else PyTorch imports its compiler, which takes seconds


def named_arguments(func: Any, args: Any, kwargs: Arguments) -> Arguments:
    schema = func._schema.arguments
    defaults = {x.name: kwargs.get(x.name, x.default_value) for x in schema}
    return defaults | {x.name: value for x, value in zip(schema, args, strict=False)}


class _Tracer(Dispatch):  # type: ignore[no-untyped-call]
    def __init__(self, graph: Recording, noise: bool) -> None:
        super().__init__()
        self._graph = graph
        self._noise = noise

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunction():
            return self._dispatch(func, args, kwargs or {})

    def _dispatch(self, func: Any, args: Any, kwargs: Arguments) -> Any:
        graph = self._graph
        name = func.overloadpacket.__name__
        is_primitive = not func._can_decompose()
        random = torch.Tag.nondeterministic_seeded in func.tags
        if name in _RESHAPING:
            return func(*args, **kwargs)
        if is_primitive and random:
            return self._draw(name, func(*args, **kwargs) if self._noise else None)
        varying = [x for x in tree_leaves((args, kwargs)) if graph.varies(x)]
        if varying and func is torch.ops.aten.view.dtype:
            raise UnsupportedError("reinterprets the bits of a tensor as another type")
        if (
            not (varying or random)
            or name.startswith(_SHAPE_ONLY)
            or (is_primitive and func.is_view)
        ):
            return func(*args, **kwargs)
        a = named_arguments(func, args, kwargs)
        moved = _DATA_MOVEMENT.get(name, "").split()
        if moved and not any(map(graph.varies, tree_leaves([a[k] for k in a.keys() - {*moved}]))):
            return self._move(func, a, moved)
        known = {id(x) for x in varying}
        with self:
            if (out := rewrite(name, a, lambda x: id(x) in known)) is not None:
                return out
            if name.endswith("_") and hasattr(torch.ops.aten, name[:-1]):  # it works in place
                return args[0].copy_(getattr(torch.ops.aten, name[:-1])(*args, **kwargs))
            if name not in TRANSLATIONS and not is_primitive:
                return func.decompose(*args, **kwargs)
        if name not in TRANSLATIONS or "out" in a:
            raise UnsupportedError(f"uses the operation {name}, which rlaudit does not run")
        out = func(*args, **kwargs)
        translate(name, graph, out, a)
        return out

    def _draw(self, name: str, out: Tensor | None) -> Tensor:
        if out is None or name not in ("rand", "randn"):
            raise UnsupportedError("samples its actions")
        shape = squeezed(out.shape)
        node = Node("noise", {"value": out.reshape(shape).clone()}, {"uniform": name == "rand"})
        self._graph.write(out, self._graph.add(node, shape))
        return out

    def _move(self, func: Any, a: Arguments, moved: list[str]) -> Any:
        """Run a data movement on both the tensors and their shadows. A fill value is a constant."""
        graph = self._graph
        if a.get("accumulate"):
            raise UnsupportedError("adds into a tensor by index")
        if "src" in a and a["src"].dtype != a["self"].dtype:
            with self:
                a["src"] = a["src"].to(a["self"].dtype)
        shadows = a | {key: tree_map_only(Tensor, graph.shadow, a[key]) for key in moved}
        if "src" in a:  # it may overlap its target, as when a history is shifted by one step
            a["src"], shadows["src"] = a["src"].clone(), shadows["src"].clone()
        if "value" in a:
            shadows["value"] = torch.zeros(()) if isinstance(a["value"], Tensor) else 0
        out, ids = func(**a), func(**shadows)
        graph.shadow(out).copy_(ids)
        return out
