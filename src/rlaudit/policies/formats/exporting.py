"""Any network as an ONNX model or a TorchScript module that needs nothing else to act.

It takes observations in float32, with any batch size, and a state if the network has one. It gives
the actions, their logits if they are discrete, and the next state.
"""

import io
import warnings
import zipfile
from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Box, MultiBinary
from torch import Tensor, nn

from rlaudit.policies.formats.description import KEY, describing
from rlaudit.policies.formats.onnx_file import import_onnx
from rlaudit.policies.network import Network
from rlaudit.policies.spaces import Joined, Space, choices, network_shape, shape_of

_OPSET = 17
_HUGE = np.finfo(np.float32).max


def onnx_bytes(network: Network) -> bytes:
    onnx = import_onnx("Writing ONNX")
    observations, state = _examples(network)
    named = observations if isinstance(observations, dict) else {"obs": observations}
    inputs, outputs = [*named, *["state_in"] * len(state)], _output_names(network)
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            _module(network),
            (observations, *state, {}),  # a last dictionary would be taken for keywords
            content := io.BytesIO(),  # type: ignore[arg-type]
            dynamo=False,  # the newer exporter takes seconds to start, and needs another package
            opset_version=_OPSET,
            input_names=inputs,
            output_names=outputs,
            dynamic_axes={name: {0: "batch"} for name in (*inputs, *outputs)},
        )
    model, scores = onnx.load_from_string(content.getvalue()), outputs[-1 - len(state)]
    memory = "state_in=state_out" * len(state)
    model.metadata_props.add(key=KEY, value=describing(network, scores, memory))
    return bytes(model.SerializeToString())


def torchscript_bytes(network: Network) -> bytes:
    observations, state = _examples(network)
    last = len(_output_names(network)) - 1
    description = describing(network, str(last - len(state)), f"state={last}" * len(state))
    with warnings.catch_warnings(action="ignore"):
        traced = torch.jit.trace(_module(network), (observations, *state), check_trace=False)  # type: ignore[no-untyped-call]
        torch.jit.save(traced, content := io.BytesIO(), _extra_files={KEY: description})
    # PyTorch's notes for tracebacks hold paths of this machine, and it loads without them.
    with zipfile.ZipFile(content) as whole, zipfile.ZipFile(kept := io.BytesIO(), "w") as archive:
        for entry in whole.namelist():
            if not entry.endswith(".debug_pkl"):
                archive.writestr(zipfile.ZipInfo(entry), whole.read(entry))
    return kept.getvalue()


def _output_names(network: Network) -> list[str]:
    discrete = not isinstance(network.action_space, Box)
    return ["action", *["logits"] * discrete, *["state_out"] * network.recurrent]


def _examples(network: Network) -> tuple[Any, list[Tensor]]:
    """One observation, and the state if there is one."""
    space, state = network.observation_space, [torch.zeros(1, network.state_size)]
    observation: Any = torch.zeros(1, *shape_of(space))
    if isinstance(space, Joined):
        observation = {key: torch.zeros(1, *network_shape(x)) for key, x in space.parts.items()}
    return observation, state if network.recurrent else []


def _module(network: Network) -> nn.Module:
    def act(observations: Any, state: Tensor | None) -> Any:
        x = _features(network.observation_space, observations)
        outputs, state = network(x, state)
        discrete = not isinstance(network.action_space, Box)
        results = _actions(network, outputs), *[outputs] * discrete, *[state] * network.recurrent
        return results if len(results) > 1 else results[0]

    # TorchScript takes the names of the inputs from the method.
    class Policy(nn.Module):
        def forward(self, obs: Any) -> Any:
            return act(obs, None)

    class RecurrentPolicy(nn.Module):
        def forward(self, obs: Any, state: Tensor) -> Any:
            return act(obs, state)

    module = RecurrentPolicy() if network.recurrent else Policy()
    for i, parameter in enumerate(network.parameters()):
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
    space, steps = network.action_space, [network.chunk] * (network.chunk > 1)
    x = outputs.reshape(outputs.shape[0], *steps, -1) if steps else outputs
    if isinstance(space, Box):
        x = _within(space, x, network.squash)
        x = x.long() if network.origin.outputs == "choices" else x
    elif isinstance(space, MultiBinary):
        x = (x > 0).long()
    else:
        best = [part.argmax(-1, keepdim=True) for part in torch.split(x, choices(space), -1)]
        x = torch.cat(best, -1) + torch.tensor(np.ravel(space.start))
    return x if len(shape_of(space)) == 1 else x.reshape(x.shape[0], *steps, *shape_of(space))


def _within(space: Box, x: Tensor, squash: bool) -> Tensor:
    sides = (np.clip(side.ravel(), -_HUGE, _HUGE) for side in (space.low, space.high))
    low, high = (torch.tensor(side, dtype=torch.float32) for side in sides)
    if squash:
        return x.tanh() * ((high - low) / 2) + (high + low) / 2
    if not (space.bounded_below | space.bounded_above).any():
        return x
    return torch.minimum(torch.maximum(x, low), high)
