"""The Atari agents that the authors of FLARE published: state dicts of two known networks."""

from pathlib import Path
from typing import Any

import numpy as np
from gymnasium.spaces import Box, Discrete

from rlaudit.policies.formats.bare import annotate_origin, origin_of
from rlaudit.policies.formats.layers import ATARI_SHAPE, nature_cnn
from rlaudit.policies.formats.load_options import LoadOptionError, LoadOptions
from rlaudit.policies.formats.tensors import tensors_in
from rlaudit.policies.graph.nodes import Node, image_layer
from rlaudit.policies.network import PIXEL_SCALE, Network

_KERNEL_SHAPES = [(32, 4, 8, 8), (64, 32, 4, 4), (32, 64, 3, 3)]
# The dueling network's state value adds a constant to all Q-values, so it is left out.
_NETWORKS = {
    "A2C or PPO": ("main.0", "main.2", "main.4", "main.7", "dist.linear"),
    "DQN": ("cnn_layer.conv1", "cnn_layer.conv2", "cnn_layer.conv3", "action_fc", "action_value"),
}


def read_flare(saved: Any, path: Path, options: LoadOptions) -> Network | None:
    """The policy, or None if `saved` does not have the tensors of one of those networks."""
    tensors = tensors_in(saved)
    for algorithm, names in _NETWORKS.items():
        if not all(f"{name}.weight" in tensors for name in names):
            continue
        *kernels, hidden, head = (
            {part: tensors[f"{name}.{part}"].float() for part in ("weight", "bias")}
            for name in names
        )
        recurrent = any(key.startswith("gru.") for key in tensors)
        if recurrent or [tuple(kernel["weight"].shape) for kernel in kernels] != _KERNEL_SHAPES:
            continue
        if options.normalize is not None:
            raise LoadOptionError(f"{path} scales its own observations. Leave out --normalize.")
        options.only("one of FLARE's networks")
        layers = [image_layer(ATARI_SHAPE), *nature_cnn(kernels, Node("relu"))]
        layers += [Node("linear", hidden), Node("relu"), Node("linear", head)]
        note = f"{path} was read as one of FLARE's Atari networks, from the names of its tensors."
        return Network(
            Box(0, 255, ATARI_SHAPE, np.uint8),
            Discrete(len(head["bias"])),
            tuple(layers),
            PIXEL_SCALE,
            origin=annotate_origin(origin_of(path, options, algorithm), note),
        ).checked()
    return None
