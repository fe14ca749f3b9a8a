"""rlaudit's own policy format. `docs/formats.md` describes it."""

import json
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlaudit.policies.formats.onnx_plan import Plan
from rlaudit.policies.graph.budget import check_count
from rlaudit.policies.graph.nodes import Node, best_of, branches, is_chain
from rlaudit.policies.graph.operations import ACTIVATIONS
from rlaudit.policies.network import Network, Normalizer
from rlaudit.policies.policy import Origin
from rlaudit.policies.spaces import Array, Joined, space_from_arrays, space_to_arrays
from rlaudit.storage.files import sha256
from rlaudit.storage.store import Record, open_record

_FORMAT_1_OPS = {
    *ACTIVATIONS,
    *("linear", "affine", "prelu", "mean", "image", "conv", "flatten", "bcq", "lstm", "gru"),
}
_NESTED = ("graph", "branches", "best")
"""Format 2 had these layers, which held other layers inside them."""
_QUESTIONS_STORED_AS_WARNINGS = {
    "action_kind": "does not say whether its actions are continuous or discrete.",
    "rescale": "gives values in [-1, 1], and does not say whether they were rescaled",
}
"""Earlier releases recorded these open questions only by the words of their warnings."""


def read_native(path: Path) -> Network:
    with open_record(path, "policy") as record:
        return from_record(record, name=str(path), files={str(path): sha256(path)})


def to_record(policy: Network) -> Record:
    if policy.stored is not None:
        return policy.stored
    arrays = spaces_to_arrays(policy)
    networks = {"layers": policy.nodes, "critic": policy.critic}
    tensors = {
        f"{network}.{i}.{name}": tensor
        for network, nodes in networks.items()
        for i, node in enumerate(nodes)
        for name, tensor in node.tensors.items()
    }
    version = 1 if _fits_format_1(policy) else 3
    # An unrolled loop uses the same weights at every turn.
    first = {id(tensor): key for key, tensor in reversed(tensors.items())}
    shared = {k: first[id(t)] for k, t in tensors.items() if first[id(t)] != k and version > 1}
    arrays |= {key: tensor.numpy() for key, tensor in tensors.items() if key not in shared}
    if scale := policy.normalizer:
        arrays |= {
            "normalizer.mean": scale.mean,
            "normalizer.std": scale.std,
            "normalizer.clip": np.array([scale.clip], dtype=np.float64),
        }
    header = {
        **{network: [_entry(node) for node in nodes] for network, nodes in networks.items()},
        "frames": policy.frames,
        "squash": policy.squash,
        "origin": origin_to_header(policy.origin),
        **({"chunk": policy.chunk} if policy.chunk > 1 else {}),
        **({"shared": shared} if shared else {}),
    }
    return Record(header, arrays, version)


def spaces_to_arrays(policy: Network) -> dict[str, Array]:
    arrays = space_to_arrays(policy.observation_space, "observation_space")
    return arrays | space_to_arrays(policy.action_space, "action_space")


def origin_to_header(origin: Origin) -> dict[str, Any]:
    # Published digests cover headers that have no such keys.
    unused = {key for key in ("open_questions", "defence") if not getattr(origin, key)}
    return origin.model_dump(mode="json", exclude={"name", "files", *unused})


def origin_from_header(header: dict[str, Any], name: str, files: dict[str, str]) -> Origin:
    """A stored origin has no say in which files are read."""
    own = {"name": name, "files": files, "local_files": (), "source": None, "rejection": None}
    origin = Origin.model_validate(header | own)
    migrated = {
        question: warning[warning.index(words) :]
        for question, words in _QUESTIONS_STORED_AS_WARNINGS.items()
        for warning in origin.warnings
        if words in warning
    }
    return origin.model_copy(update={"open_questions": migrated | origin.open_questions})


def _entry(node: Node) -> dict[str, Any]:
    inputs = {} if is_chain([node]) else {"inputs": list(node.inputs)}
    return {"kind": node.op, "options": dict(node.options), **inputs}


def _fits_format_1(policy: Network) -> bool:
    nodes = (*policy.nodes, *policy.critic)
    return (
        is_chain(nodes)
        and all(node.op in _FORMAT_1_OPS for node in nodes)
        and all(
            list(x.options) == ["stride"] and "bias" in x.tensors for x in nodes if x.op == "conv"
        )
        and not isinstance(policy.observation_space, Joined)
        and not policy.origin.outputs
        and policy.chunk == 1
    )


def from_record(record: Record, name: str, files: dict[str, str]) -> Network:
    header, arrays = record.header, record.arrays
    normalizer = None
    if "normalizer.mean" in arrays:
        mean, std, clip = (arrays[f"normalizer.{part}"] for part in ("mean", "std", "clip"))
        normalizer = Normalizer(mean, std, clip.item())
    policy = Network(
        space_from_arrays(arrays, "observation_space"),
        space_from_arrays(arrays, "action_space"),
        _nodes(record, "layers"),
        normalizer,
        frames=int(header["frames"]),
        squash=bool(header["squash"]),
        origin=origin_from_header(header["origin"], name, files),
        critic=_nodes(record, "critic"),
        chunk=int(header.get("chunk", 1)),
    ).checked()
    if any(entry["kind"] in _NESTED for entry in header["layers"]):
        policy.stored = replace(record, format=2)
    return policy


def _nodes(record: Record, network: str) -> tuple[Node, ...]:
    listed = record.header.get(network, ())
    check_count(len(listed))
    tensors: dict[str, dict[str, Tensor]] = defaultdict(dict)
    shared, made = record.header.get("shared", {}), dict[str, Tensor]()
    for key in sorted({*record.arrays, *shared}):
        if key.startswith(f"{network}."):
            _, place, name = key.split(".", 2)
            if (stored := shared.get(key, key)) not in made:
                made[stored] = torch.tensor(record.arrays[stored])
            tensors[place][name] = made[stored]
    nodes: list[Node] = []
    for i, entry in enumerate(listed):
        inputs = tuple(map(int, entry.get("inputs", [1])))
        nodes += _unnested(Node(entry["kind"], tensors[str(i)], dict(entry["options"]), inputs))
        check_count(len(nodes))
    return tuple(nodes)


def _unnested(node: Node) -> list[Node]:
    if node.op == "graph":
        return Plan.model_validate(json.loads(node.options["plan"])).traced(node.tensors)
    if node.op not in _NESTED:
        return [node]
    chains = _chains(json.loads(node.options["chains"]), node.tensors)
    return branches(*chains) if node.op == "branches" else best_of(node.tensors["latents"], *chains)


def _chains(listed: list[list[Any]], tensors: Mapping[str, Tensor]) -> list[list[Node]]:
    """Tensor "weight.1.0" is "weight" of chain 1's layer 0."""
    inside: dict[tuple[str, ...], dict[str, Tensor]] = defaultdict(dict)
    for key, tensor in tensors.items():
        name, *place = key.rsplit(".", 2)
        inside[tuple(place)][name] = tensor
    chains: list[list[Node]] = []
    for i, chain in enumerate(listed):
        chains.append([])
        for j, (op, options) in enumerate(chain):
            chains[i] += _unnested(Node(op, inside[str(i), str(j)], options))
            check_count(sum(map(len, chains)) + len(chains))
    return chains
