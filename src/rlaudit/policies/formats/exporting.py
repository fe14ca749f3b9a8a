"""Exporting any network as a self-contained ONNX model or TorchScript module.

It takes observations in float32, with any batch size, and a state if the network has one. It
returns the actions, their logits if they are discrete, and the next state.
"""

import io
import warnings
import zipfile
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any
from unittest import mock

import numpy as np
import torch
from gymnasium.spaces import Box, MultiBinary
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from rlaudit.policies.formats.export_metadata import METADATA_KEY, metadata_json
from rlaudit.policies.formats.onnx_file import import_onnx
from rlaudit.policies.network import Network
from rlaudit.policies.spaces import Joined, Space, choices, network_shape, shape_of

_OPSET = 17
_FLOAT32_MAX = np.finfo(np.float32).max
_ONNX_EQUIVALENTS: dict[Any, Callable[[Tensor], Tensor]] = {
    torch.atanh: lambda x: 0.5 * ((1 + x) / (1 - x)).log(),
    torch.expm1: lambda x: x.exp() - 1,
    torch.trunc: lambda x: torch.where(x < 0, x.ceil(), x.floor()),
}
"""Operations that PyTorch's exporter cannot write, in terms of those that it can."""
_TRACED_DEVICE = b'torch.device("cpu")'
_WEIGHTS_DEVICE = b"ops.prim.device(self.tensor_0)"


class _UsingOnnxEquivalents(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _ONNX_EQUIVALENTS.get(func, func)(*args, **(kwargs or {}))


def onnx_bytes(network: Network) -> bytes:
    onnx = import_onnx("Writing ONNX")
    observations, state = _examples(network)
    named = observations if isinstance(observations, dict) else {"obs": observations}
    inputs = [*named, "state_in"] if state else [*named]
    outputs = _output_names(network)
    # The exporter logs its whole graph to standard output if it fails, whatever `verbose` says.
    with warnings.catch_warnings(action="ignore"), mock.patch.object(torch._C, "_jit_onnx_log"):
        torch.onnx.export(
            _module(network, _UsingOnnxEquivalents),
            (observations, *state, {}),  # a last dictionary would be taken for keywords
            content := io.BytesIO(),  # type: ignore[arg-type]
            dynamo=False,  # the newer exporter takes seconds to start, and needs another package
            opset_version=_OPSET,
            input_names=inputs,
            output_names=outputs,
            dynamic_axes={name: {0: "batch"} for name in (*inputs, *outputs)},
        )
    model = onnx.load_from_string(content.getvalue())
    scores = outputs[-1 - len(state)]
    memory = "state_in=state_out" if state else ""
    model.metadata_props.add(key=METADATA_KEY, value=metadata_json(network, scores, memory))
    return bytes(model.SerializeToString())


def torchscript_bytes(network: Network) -> bytes:
    observations, state = _examples(network)
    last = len(_output_names(network)) - 1
    metadata = metadata_json(network, str(last - len(state)), f"state={last}" if state else "")
    with warnings.catch_warnings(action="ignore"):
        module = _module(network, nullcontext)
        traced = torch.jit.trace(module, (observations, *state), check_trace=False)  # type: ignore[no-untyped-call]
        torch.jit.save(traced, content := io.BytesIO(), _extra_files={METADATA_KEY: metadata})
    with zipfile.ZipFile(content) as whole, zipfile.ZipFile(kept := io.BytesIO(), "w") as archive:
        for entry in whole.namelist():
            if entry.endswith(".debug_pkl"):
                continue  # it holds local paths for tracebacks, and PyTorch loads without it
            data = whole.read(entry)
            if entry.endswith(".py"):
                # Tracing writes the device into the code, but the module must follow `.to(device)`.
                data = data.replace(_TRACED_DEVICE, _WEIGHTS_DEVICE)
            archive.writestr(zipfile.ZipInfo(entry), data)
    return kept.getvalue()


def _output_names(network: Network) -> list[str]:
    names = ["action"]
    if not isinstance(network.action_space, Box):
        names.append("logits")
    if network.recurrent:
        names.append("state_out")
    return names


def _examples(network: Network) -> tuple[Any, list[Tensor]]:
    """One observation, and the state if there is one."""
    space = network.observation_space
    observation: Any = torch.zeros(1, *shape_of(space))
    if isinstance(space, Joined):
        observation = {key: torch.zeros(1, *network_shape(x)) for key, x in space.parts.items()}
    return observation, [torch.zeros(1, network.state_size)] if network.recurrent else []


def _module(network: Network, context: Callable[[], AbstractContextManager[Any]]) -> nn.Module:
    """A module that runs `network` inside `context`, and returns what an export must."""

    def act(observations: Any, state: Tensor | None) -> Any:
        x = _features(network.observation_space, observations)
        with context():
            outputs, state = network(x, state)
        results = [_actions(network, outputs)]
        if not isinstance(network.action_space, Box):
            results.append(outputs)
        if network.recurrent:
            results.append(state)
        return tuple(results) if len(results) > 1 else results[0]

    # TorchScript takes the names of the inputs from the method.
    class Policy(nn.Module):
        def forward(self, obs: Any) -> Any:
            return act(obs, None)

    class RecurrentPolicy(nn.Module):
        def forward(self, obs: Any, state: Tensor) -> Any:
            return act(obs, state)

    module = RecurrentPolicy() if network.recurrent else Policy()
    # Even a network without weights needs one tensor, which tells the module's device.
    parameters = list(network.parameters()) or [nn.Parameter(torch.zeros(1), requires_grad=False)]
    for i, parameter in enumerate(parameters):
        module.register_parameter(f"tensor_{i}", parameter)
    return module.eval()


def _features(space: Space, observations: Any) -> Tensor:
    """What `spaces.features` and `Joined.join` do, in PyTorch."""
    if isinstance(space, Joined):
        return torch.cat([x.reshape(x.shape[0], -1) for x in observations.values()], dim=1)
    x: Tensor = observations.reshape(observations.shape[0], -1)
    if isinstance(space, Box | MultiBinary):
        return x
    counts, starts = choices(space), np.ravel(space.start)
    values = [start + np.arange(count) for start, count in zip(starts, counts, strict=True)]
    repeated = x[:, np.repeat(np.arange(len(counts)), counts).tolist()]
    return (repeated == torch.tensor(np.concatenate(values)).float()).float()


def _actions(network: Network, outputs: Tensor) -> Tensor:
    """What `spaces.greedy_actions` does, in PyTorch."""
    space = network.action_space
    steps = [network.chunk] if network.chunk > 1 else []
    x = outputs.reshape(outputs.shape[0], *steps, -1) if steps else outputs
    if isinstance(space, Box):
        x = _bounded(space, x, network.squash)
        x = x.long() if network.origin.outputs == "choices" else x
    elif isinstance(space, MultiBinary):
        x = (x > 0).long()
    else:
        best = [part.argmax(-1, keepdim=True) for part in torch.split(x, choices(space), -1)]
        x = torch.cat(best, -1) + torch.tensor(np.ravel(space.start))
    return x if len(shape_of(space)) == 1 else x.reshape(x.shape[0], *steps, *shape_of(space))


def _bounded(space: Box, x: Tensor, squash: bool) -> Tensor:
    sides = (np.clip(side.ravel(), -_FLOAT32_MAX, _FLOAT32_MAX) for side in (space.low, space.high))
    low, high = (torch.tensor(side, dtype=torch.float32) for side in sides)
    if squash:
        return x.tanh() * ((high - low) / 2) + (high + low) / 2
    if not (space.bounded_below | space.bounded_above).any():
        return x
    return torch.minimum(torch.maximum(x, low), high)
