"""rlaudit's own policy format. `docs/formats.md` describes it."""

import json
from collections import defaultdict
from collections.abc import Mapping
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

_SIMPLE_OPS = {
    *ACTIVATIONS,
    *("linear", "affine", "prelu", "mean", "image", "conv", "flatten", "bcq", "lstm", "gru"),
}
_NESTED_OPS = ("graph", "branches", "best")
"""Format 2 had these layers, which contain other layers. They are flattened on reading."""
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
    shared = {} if _is_simple_chain(policy) else _shared_tensors(tensors)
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
    return Record(header, arrays)


def spaces_to_arrays(policy: Network) -> dict[str, Array]:
    arrays = space_to_arrays(policy.observation_space, "observation_space")
    return arrays | space_to_arrays(policy.action_space, "action_space")


def origin_to_header(origin: Origin) -> dict[str, Any]:
    # Published digests cover headers that have no such keys.
    unused = {key for key in ("open_questions", "defence") if not getattr(origin, key)}
    return origin.model_dump(mode="json", exclude={"name", "files", *unused})


def origin_from_header(header: dict[str, Any], name: str, files: dict[str, str]) -> Origin:
    """The stored origin, except for the fields that name files, which a file must not control."""
    overrides = {"name": name, "files": files, "local_files": (), "source": None, "rejection": None}
    origin = Origin.model_validate(header | overrides)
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


def _shared_tensors(tensors: dict[str, Tensor]) -> dict[str, str]:
    """For each repeated tensor, as in an unrolled loop, the key of its first use."""
    first = {id(tensor): key for key, tensor in reversed(tensors.items())}
    return {key: first[id(tensor)] for key, tensor in tensors.items() if first[id(tensor)] != key}


def _is_simple_chain(policy: Network) -> bool:
    """Whether the policy's digest covers every use of a shared tensor, and not only the first.

    Such digests have been published, so this rule cannot change.
    """
    nodes = (*policy.nodes, *policy.critic)
    return (
        is_chain(nodes)
        and all(node.op in _SIMPLE_OPS for node in nodes)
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
    if any(entry["kind"] in _NESTED_OPS for entry in header["layers"]):
        policy.stored = Record(header, arrays)
    return policy


def _nodes(record: Record, network: str) -> tuple[Node, ...]:
    listed = record.header.get(network, ())
    check_count(len(listed))
    tensors: dict[str, dict[str, Tensor]] = defaultdict(dict)
    shared = record.header.get("shared", {})
    loaded: dict[str, Tensor] = {}
    for key in sorted({*record.arrays, *shared}):
        if key.startswith(f"{network}."):
            _, index, name = key.split(".", 2)
            if (stored := shared.get(key, key)) not in loaded:
                values = np.require(record.arrays[stored], requirements=["C", "A", "W"])
                loaded[stored] = torch.from_numpy(values)
            tensors[index][name] = loaded[stored]
    nodes: list[Node] = []
    for i, entry in enumerate(listed):
        inputs = tuple(map(int, entry.get("inputs", [1])))
        nodes += _flattened(Node(entry["kind"], tensors[str(i)], dict(entry["options"]), inputs))
        check_count(len(nodes))
    return tuple(nodes)


def _flattened(node: Node) -> list[Node]:
    if node.op == "graph":
        return Plan.model_validate(json.loads(node.options["plan"])).traced(node.tensors)
    if node.op not in _NESTED_OPS:
        return [node]
    chains = _chains(json.loads(node.options["chains"]), node.tensors)
    return branches(*chains) if node.op == "branches" else best_of(node.tensors["latents"], *chains)


def _chains(listed: list[list[Any]], tensors: Mapping[str, Tensor]) -> list[list[Node]]:
    """The chains of a nested layer. The tensor "weight.1.0" is the weight of layer 0 in chain 1."""
    by_layer: dict[tuple[str, ...], dict[str, Tensor]] = defaultdict(dict)
    for key, tensor in tensors.items():
        name, *index = key.rsplit(".", 2)
        by_layer[tuple(index)][name] = tensor
    chains: list[list[Node]] = []
    for i, chain in enumerate(listed):
        chains.append([])
        for j, (op, options) in enumerate(chain):
            chains[i] += _flattened(Node(op, by_layer[str(i), str(j)], options))
            check_count(sum(map(len, chains)) + len(chains))
    return chains
