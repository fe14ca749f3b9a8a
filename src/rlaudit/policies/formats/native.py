"""rlaudit's own policy format. `docs/formats.md` describes it."""

from pathlib import Path

import numpy as np
import torch

from rlaudit.policies.graph.nodes import FIRST_KINDS, Node
from rlaudit.policies.network import Network, Normalizer
from rlaudit.policies.policy import Origin
from rlaudit.policies.spaces import Joined, space_from_arrays, space_to_arrays
from rlaudit.storage.files import sha256
from rlaudit.storage.pickles import PastLimitError
from rlaudit.storage.store import Record, open_record

MAX_LAYERS = 1000


def read_native(path: Path) -> Network:
    with open_record(path, "policy") as record:
        return from_record(record, name=str(path), files={str(path): sha256(path)})


def to_record(policy: Network) -> Record:
    arrays = space_to_arrays(policy.observation_space, "observation_space")
    arrays |= space_to_arrays(policy.action_space, "action_space")
    networks = {"layers": policy.nodes, "critic": policy.critic}
    arrays |= {
        f"{network}.{i}.{name}": tensor.numpy()
        for network, layers in networks.items()
        for i, layer in enumerate(layers)
        for name, tensor in layer.tensors.items()
    }
    if scale := policy.normalizer:
        arrays |= {
            "normalizer.mean": scale.mean,
            "normalizer.std": scale.std,
            "normalizer.clip": np.array([scale.clip], dtype=np.float64),
        }
    header = {
        **{
            network: [{"kind": x.op, "options": dict(x.options)} for x in layers]
            for network, layers in networks.items()
        },
        "frames": policy.frames,
        "squash": policy.squash,
        "origin": policy.origin.model_dump(mode="json", exclude={"name", "files"}),
    }
    later = (
        {layer.op for layer in (*policy.nodes, *policy.critic)} - FIRST_KINDS
        or isinstance(policy.observation_space, Joined)
        or policy.origin.outputs
    )
    return Record(header, arrays, 2 if later else 1)


def from_record(record: Record, name: str, files: dict[str, str]) -> Network:
    header, arrays = record.header, record.arrays
    normalizer = None
    if "normalizer.mean" in arrays:
        mean, std, clip = (arrays[f"normalizer.{part}"] for part in ("mean", "std", "clip"))
        normalizer = Normalizer(mean, std, clip.item())
    return Network(
        space_from_arrays(arrays, "observation_space"),
        space_from_arrays(arrays, "action_space"),
        _layers(record, "layers"),
        normalizer,
        frames=int(header["frames"]),
        squash=bool(header["squash"]),
        origin=Origin.model_validate(
            header["origin"] | {"name": name, "files": files, "local_files": ()}
        ),
        critic=_layers(record, "critic"),
    ).checked()


def _layers(record: Record, network: str) -> tuple[Node, ...]:
    layers, listed = [], record.header.get(network, ())
    if len(listed) > MAX_LAYERS:
        raise PastLimitError(f"it is over the limit of {MAX_LAYERS:,} layers")
    for i, layer in enumerate(listed):
        prefix = f"{network}.{i}."
        tensors = {
            key.removeprefix(prefix): torch.tensor(array)
            for key, array in record.arrays.items()
            if key.startswith(prefix)
        }
        layers.append(Node(layer["kind"], tensors, dict(layer["options"])))
    return tuple(layers)
