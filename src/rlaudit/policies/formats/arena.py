"""The agents published with "Emergent Complexity via Multi-Agent Competition" (Bansal and others).

A file is one pickled flat array, whose length identifies the network. It holds three scalars, the
running sums of the observation statistics, the value network, the policy network, and the log
standard deviation of the actions.
"""

from itertools import pairwise
from pathlib import Path

import numpy as np
import torch
from gymnasium.spaces import Box

from rlaudit.core.errors import InputError, as_input_error
from rlaudit.policies.graph.nodes import Node
from rlaudit.policies.network import Network, Normalizer
from rlaudit.policies.policy import Origin
from rlaudit.policies.spaces import Array
from rlaudit.storage.files import first_bytes, read_limited, sha256
from rlaudit.storage.inert_pickle import as_array
from rlaudit.storage.pickles import unpickle

# By the array's length: the observation size, the action size, the action bound, and whether the
# network has an LSTM.
_ARCHITECTURES = {
    24_905: (122, 8, 1.0, False),
    59_039: (380, 17, 0.4, False),
    299_943: (137, 8, 1.0, True),
}
_PICKLE_START = b"cnumpy.core.multiarray\n_reconstruct\n"


def is_arena_file(path: Path) -> bool:
    return path.is_file() and first_bytes(path, 2 + len(_PICKLE_START))[2:] == _PICKLE_START


def read_arena(path: Path) -> tuple[Network, Array]:
    """The policy, and the standard deviation with which it sampled each action in training."""
    with as_input_error(f"{path} is damaged or cut short", "Copy it again from its source."):
        values = as_array(unpickle(read_limited(path, 2**21))).astype(np.float32)
    if values.ndim != 1 or len(values) not in _ARCHITECTURES:
        raise InputError(
            f"{path} is an array of {values.size} numbers, whose network is unknown. "
            "Name a function that builds the policy, as module:attribute."
        )
    observation_size, actions, bound, recurrent = _ARCHITECTURES[len(values)]
    unread = [values[3:]]

    def take(*shape: int) -> Array:
        part, unread[0] = np.split(unread[0], [np.prod(shape)])
        return part.reshape(shape)

    def linear(inputs: int, outputs: int) -> Node:
        weight, bias = torch.tensor(take(inputs, outputs).T.copy()), torch.tensor(take(outputs))
        return Node("linear", {"weight": weight, "bias": bias})

    def network(outputs: int) -> tuple[Node, ...]:
        if recurrent:
            return (
                linear(observation_size, 128),
                Node("relu"),
                _lstm(linear(256, 512)),
                linear(128, outputs),
            )
        sizes = pairwise((observation_size, 64, 64, outputs))
        return tuple(x for size in sizes for x in (linear(*size), Node("tanh")))[:-1]

    with np.errstate(all="ignore"):  # `checked` refuses what is not finite
        total, squares, count = take(observation_size), take(observation_size), take(1)
        std = np.sqrt(np.maximum(squares / count - (total / count) ** 2, 0.01))
        normalizer = Normalizer(total / count, std, 5.0)
        network(1)  # skips the value network
        layers = network(actions)
        action_std = np.exp(take(actions))
    spaces = (
        Box(-np.inf, np.inf, (observation_size,), np.float32),
        Box(-bound, bound, (actions,), np.float32),
    )
    origin = Origin(name=str(path), files={str(path): sha256(path)}, algorithm="ppo")
    return Network(*spaces, layers, normalizer, origin=origin).checked(), action_std


def _lstm(gates: Node) -> Node:
    """Convert a TensorFlow LSTM, which has another gate order and a forget-gate bias of 1."""
    order = [0, 2, 1, 3]
    weight = torch.stack(gates.tensors["weight"].chunk(4))[order].flatten(0, 1)
    bias = torch.stack(gates.tensors["bias"].chunk(4))[order]
    bias[1] += 1
    from_input, from_hidden = (half.contiguous() for half in weight.chunk(2, dim=1))
    tensors = {"weight_ih": from_input, "weight_hh": from_hidden, "bias_ih": bias.flatten()}
    return Node("lstm", tensors | {"bias_hh": torch.zeros(bias.numel())})
