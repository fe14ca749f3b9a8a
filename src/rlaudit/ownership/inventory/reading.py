"""The two tasks that open policies. Both are cached by content, and a bad file fails neither."""

import hashlib
import json
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from rlaudit.core.errors import InputError, one_line
from rlaudit.execution.serialization import describe_error
from rlaudit.execution.tasks import Arrays, run_cached
from rlaudit.ownership.inventory.families import Related
from rlaudit.ownership.inventory.signatures import SignatureKind, signatures_of
from rlaudit.ownership.lineage.relations import relate
from rlaudit.ownership.lineage.tensor_layers import TensorLayer, tensor_layers
from rlaudit.policies.spaces import Array
from rlaudit.policies.weight_loading import read_weights
from rlaudit.policies.weights import Weights

MAX_TENSORS = 10_000
MAX_TENSOR_SIZE = 2**30
MAX_TENSOR_SIDE = 2**19
"""Past these limits, one file could take the memory or the time of the whole run."""


@dataclass(frozen=True)
class StoredPolicy:
    """A policy on disk. The cache identifies it by its hashes alone, so it may be renamed."""

    path: Path = field(compare=False)
    hashes: tuple[str, ...]


@dataclass(frozen=True)
class Description:
    """What the inventory keeps of a policy's weights."""

    format: str = ""
    parameters: int | None = None
    hashes: Sequence[str] = ()
    """Of the files that the weights were read from."""
    extra_files: Sequence[str] = ()
    """Those that were not known beforehand, such as the external weights of an ONNX model."""
    signatures: Sequence[tuple[SignatureKind, Array]] = ()
    error: str | None = None


def describe_all(policies: Sequence[StoredPolicy]) -> list[Description]:
    descriptions = []
    for arrays in _run(_describe, policies, "Reading policies"):
        kinds = map(SignatureKind._make, np.asarray(arrays.get("kinds", [])).tolist())
        signatures = list(zip(kinds, arrays.get("vectors", []), strict=True))
        descriptions.append(Description(**_decoded(arrays), signatures=signatures))
    return descriptions


def relate_all(pairs: Sequence[tuple[StoredPolicy, StoredPolicy]]) -> list[Related | str | None]:
    """For each pair: its relation, None if it has none, or the reason that it was not compared."""
    outcomes: list[Related | str | None] = []
    for facts in map(_decoded, _run(_relate, pairs, "Comparing similar policies")):
        is_related = facts.get("relation", "unrelated") != "unrelated"
        outcomes.append(Related(**facts) if is_related else facts.get("error"))
    return outcomes


def combined_hash(hashes: Iterable[str]) -> str:
    return hashlib.sha256("".join(hashes).encode()).hexdigest()


def _run(work: Callable[[Any], Arrays], tasks: Sequence[Any], label: str) -> list[Arrays]:
    return run_cached(_guarded, work, tasks, label, threads=False, keep_if=_is_reusable)


def _guarded(work: Callable[[Any], Arrays], task: object) -> Arrays:
    try:
        with warnings.catch_warnings(action="ignore"):
            return work(task)
    except InputError as error:
        return _encoded(error=one_line(error, limit=400))
    except Exception as error:  # What damaged weights can raise cannot be listed.
        return _encoded(error=f"Its weights could not be processed ({describe_error(error)}).")


def _is_reusable(outcome: Arrays) -> bool:
    """An error may come from a missing package, and the cache's key lacks any extra file."""
    facts = _decoded(outcome)
    return not (facts.get("error") or facts.get("extra_files"))


def _describe(policy: StoredPolicy) -> Arrays:
    weights = read_weights(policy.path)
    signatures = signatures_of(_layers_within_limits(weights))
    files = weights.origin.files
    facts = _encoded(
        format=weights.format,
        parameters=weights.size,
        hashes=sorted(files.values()),
        extra_files=[name for name, digest in files.items() if digest not in policy.hashes],
    )
    return facts | {
        "kinds": np.array([kind for kind, _ in signatures], dtype=np.int64),
        "vectors": np.array([vector for _, vector in signatures], dtype=np.float16),
    }


def _relate(pair: tuple[StoredPolicy, StoredPolicy]) -> Arrays:
    layers = []
    for policy in pair:
        weights = read_weights(policy.path)
        if sorted(weights.origin.files.values()) != list(policy.hashes):
            raise InputError(f"{policy.path} changed during the inventory. Run it again.")
        layers.append(tensor_layers(weights))
    found = relate(*layers)
    return _encoded(relation=found.relation, similarity=float(found.similarity))


def _layers_within_limits(weights: Weights) -> list[TensorLayer]:
    tensors = weights.parameters.values()
    matrices = [tensor for tensor in tensors if len(tensor.shape) > 1]
    if len(tensors) > MAX_TENSORS:
        problem = f"over {MAX_TENSORS:,} tensors"
    elif any(x.size > MAX_TENSOR_SIZE or max(x.shape) > MAX_TENSOR_SIDE for x in matrices):
        problem = f"a tensor of over {MAX_TENSOR_SIZE:,} values, or {MAX_TENSOR_SIDE:,} on a side"
    else:
        return tensor_layers(weights)
    raise InputError(f"{weights.origin.name} is too large to compare: it has {problem}.")


def _encoded(**facts: object) -> Arrays:
    """The cache holds only arrays, so other values are stored as the bytes of their JSON."""
    return {"facts": np.frombuffer(json.dumps(facts).encode(), dtype=np.uint8)}


def _decoded(arrays: Mapping[str, Array]) -> Any:
    return json.loads(arrays["facts"].tobytes())
