"""The user's own `torch.nn.Module`: filling it with weights, and seeing it as layers if it can be.

Layers can be stored in a key and compared by `lineage`. Code can only be asked for actions.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, fx, nn

from rlaudit.core.errors import InputError, blaming
from rlaudit.core.user_code import import_named, names_code
from rlaudit.policies.graph.nodes import ACTIVATIONS, SETTINGS, Node, channels_first, run
from rlaudit.policies.network import check_finite


def code_of(module: object) -> tuple[Any, str]:
    """What `--module` names, and what to call it."""
    if isinstance(module, str) and names_code(module):
        return import_named(module), module
    if not callable(module):
        raise InputError(f"--module is '{module}'. Write it like my_networks:Actor.")
    return module, getattr(module, "__name__", type(module).__name__)


def fill(module: nn.Module, tensors: Mapping[str, Tensor], name: str, label: str) -> None:
    own = module.state_dict()
    problems = [
        *(f"it lacks {key}" for key in own if key not in tensors),
        *(f"there is no place for {key}" for key in tensors if key not in own),
        *(
            f"{key} has shape {tuple(tensors[key].shape)}, not {tuple(own[key].shape)}"
            for key in own
            if key in tensors and tensors[key].shape != own[key].shape
        ),
    ]
    cure = "Name the network that these weights were saved from."
    if problems:
        raise InputError(f"{name} does not fit {label}: {problems[0][:200]}. {cure}")
    check_finite(tensors.values(), name)
    with blaming(f"{name} does not fit {label}", cure):
        module.load_state_dict(tensors)
    module.eval()


def as_layers(module: nn.Module, shape: tuple[int, ...]) -> list[Node] | None:
    """Layers that give the module's own outputs, from flat inputs; None if it is no plain chain."""
    try:
        traced = fx.symbolic_trace(module)
        before, *nodes, result = traced.graph.nodes
        layers = []
        for node in nodes:
            if node.all_input_nodes != [before]:
                return None
            layers += _layers(traced, node, flat=len(shape) == 1)
            before = node
        if result.args != (before,):
            return None
        if len(shape) == 3:
            layers.insert(0, channels_first(shape))
        x = torch.randn(6, *shape, generator=torch.Generator().manual_seed(0))
        x = x * torch.logspace(-1, 2, 6).reshape(-1, *[1] * len(shape))
        with torch.no_grad():
            torch.testing.assert_close(run(layers, x.flatten(1)), module(x), rtol=1e-4, atol=1e-5)
    except Exception:  # the user's code may do anything, and then it stays code
        return None
    return layers


def _layers(traced: fx.GraphModule, node: fx.Node, *, flat: bool) -> list[Node]:
    if node.op != "call_module":
        name = str(getattr(node.target, "__name__", node.target)).replace("_", "")
        if name == "flatten":
            return [Node("flatten")]
        options: Any = {k: v for k, v in node.kwargs.items() if k != "inplace"}
        return [] if name == "float" else [_activation(name, options)]
    part: Any = traced.get_submodule(str(node.target))
    tensors = {key: tensor.detach().clone() for key, tensor in part.state_dict().items()}
    match type(part):
        case nn.Linear:
            return [Node("linear", tensors)]
        case nn.Conv2d if not flat:
            return [Node("conv", tensors, {"stride": part.stride[0]})]
        case nn.LayerNorm:
            parts = {"scale": tensors["weight"], "shift": tensors["bias"]}
            return [Node("layernorm", parts, {"eps": part.eps})]
        case nn.Flatten:
            return [Node("flatten")]
        case nn.Dropout | nn.Identity:
            return []
    kind = type(part).__name__.lower()
    return [_activation(kind, {key: getattr(part, key) for key in SETTINGS.get(kind, ())})]


def _activation(kind: str, options: Mapping[str, float | str]) -> Node:
    if kind not in ACTIVATIONS:
        raise ValueError(f"{kind} is not a layer")
    return Node(kind, options=dict(options))
