"""Getting `Weights` from whatever the user has, with no load options and no other library."""

import io
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from rlaudit.core.errors import InputError, as_input_error
from rlaudit.policies.formats import hub
from rlaudit.policies.formats.onnx_file import Weights as OnnxTensors
from rlaudit.policies.formats.onnx_file import is_onnx, read_model
from rlaudit.policies.formats.parameter_trees import is_brax, is_flax_msgpack, read_tree
from rlaudit.policies.formats.tensors import (
    MAX_BYTES,
    SCRIPT,
    ScriptObject,
    is_torch_file,
    load_pickle,
    load_saved,
    open_zip,
    program_kind,
    read_entry,
)
from rlaudit.policies.live import traced_if_possible
from rlaudit.policies.loading import as_policy, large_model_files
from rlaudit.policies.network import Network
from rlaudit.policies.policy import Origin, Policy
from rlaudit.policies.served.model import names_url
from rlaudit.policies.weights import Role, StoredTensor, Weights
from rlaudit.safety.loaded import file_warnings
from rlaudit.storage import lerobot_folders
from rlaudit.storage.files import StrPath, existing, expanded, first_bytes, read_limited, sha256
from rlaudit.storage.hub import names_hub
from rlaudit.storage.store import is_ours, is_safetensors
from rlaudit.storage.tensor_files import list_tensors

LEROBOT = "LeRobot policy"
_NETWORK = "network"
_WRAPPER_PREFIX = re.compile(r"(?<![^.])(_orig_mod|module)\.")
"""Added to names by `torch.compile` and by DataParallel."""
_OPTIMIZER_STATE = re.compile(r"optim|opt_state|(^|\.)(exp_avg(_sq)?|square_avg)$", re.IGNORECASE)


def load_weights(source: object) -> Weights:
    """The named tensors of a file, a folder, an `hf://` name, a loaded policy or a module.

    A file that names its tensors gives all of them but its optimizer's, so critics and target
    networks are included. A graph gives the tensors that its action depends on, in the order of
    the forward pass, named as "<node>.<tensor>". Safetensors files are not read until a tensor is.
    """
    if isinstance(source, Weights):
        return source
    if names_hub(source):
        path, downloaded = hub.fetch(str(source))
        with downloaded.addresses_in_errors():
            weights = _with_warnings(read_weights(path))
        return replace(weights, origin=hub.hub_origin(weights.origin, downloaded))
    if isinstance(source, str | os.PathLike) and not names_url(source):
        if os.path.exists(expanded(source)):
            return _with_warnings(read_weights(source))
    elif isinstance(source, nn.Module) and not isinstance(source, Policy):
        return _of_module(source, Origin(name=type(source).__name__))
    return _of_policy(as_policy(source))


def is_weights_only(source: object) -> bool:
    """Whether a path or `hf://` name holds tensors of which rlaudit builds no `Network`."""
    if names_hub(source):
        source = hub.fetch(str(source))[0]
    if not isinstance(source, str | os.PathLike) or not os.path.exists(path := expanded(source)):
        return False
    return bool(lerobot_folders.find_folder(path) or large_model_files(path))


def read_weights(source: StrPath) -> Weights:
    """`load_weights` of a path, for a caller that checks the safety of its files itself."""
    path = existing(source)
    if folder := lerobot_folders.find_folder(path):
        return _of_lerobot(lerobot_folders.read_folder(folder))
    files = large_model_files(path)
    if not files and is_safetensors(path) and not is_ours(path):
        files = [path]
    if files:
        tensors = {name: StoredTensor.on_disk(name, x) for name, x in list_tensors(*files).items()}
        return _checked(Weights(_origin(path, files), "safetensors", tensors))
    with as_input_error(f"{path} is damaged or cut short", "Save or download it again."):
        is_checkpoint = path.is_file() and not is_safetensors(path)
        checkpoint = _read_checkpoint(path) if is_checkpoint else None
    if checkpoint is not None:
        return _of_checkpoint(path, *checkpoint)
    try:
        return _of_policy(as_policy(path))
    except InputError:
        if path.is_dir() or not is_onnx(path):
            raise
    # Its graph needs load options, or has an operator that rlaudit does not run.
    with as_input_error(f"{path} is damaged or cut short", "Export or download it again."):
        reader = OnnxTensors(path)
        weights = _of_checkpoint(path, "ONNX", _onnx_initializers(path, reader))
    return replace(weights, origin=_origin(path, [path, *sorted(reader.files)]))


def _of_lerobot(folder: lerobot_folders.LeRobotFolder) -> Weights:
    entries = list_tensors(*folder.weight_files)
    tensors = {name: StoredTensor.on_disk(name, entry) for name, entry in entries.items()}
    for file, steps in folder.processors.items():
        for step in steps:
            for feature, entries in folder.statistics(step).items():
                for name, entry in entries.items():
                    full_name = f"{Path(file).stem}.{feature}.{name}"
                    tensors[full_name] = StoredTensor.on_disk(name, entry, "statistic")
    origin = _origin(folder.path, folder.files).model_copy(update={"algorithm": folder.config.type})
    return _checked(Weights(origin, LEROBOT, tensors))


def _read_checkpoint(path: Path) -> tuple[str, Any] | None:
    """The format and the nested tensors of a file that names them; None for any other file."""
    start = first_bytes(path, 64)
    if is_torch_file(path):
        content = read_limited(path, MAX_BYTES)
        archive = open_zip(io.BytesIO(content), str(path)) if start.startswith(b"PK") else None
        kind = archive and program_kind(archive)
        if archive and kind == SCRIPT:
            module = load_pickle(archive, "data", str(path))
            # Freezing a module moves its weights among the constants.
            constants = load_pickle(archive, "constants", str(path))
            return "TorchScript", {"": module, "constants": constants}
        if kind:
            return None
        return "PyTorch checkpoint", load_saved(content, str(path), any_objects=True)
    if start.startswith(b"PK"):
        with open_zip(path, str(path)) as archive:
            entries = [name for name in archive.namelist() if Path(name).name == "policy.pth"]
            if len(entries) == 1:
                saved = load_saved(read_entry(archive, entries[0]), str(path))
                return "Stable-Baselines3 zip", saved
    if is_brax(start) or is_flax_msgpack(start) or start.startswith(b"\x80"):
        content = read_limited(path, MAX_BYTES)
        if b"kernel" in content or (b".weight" in content and b"torch" not in start):
            return "parameter tree", read_tree(content)
    return None


def _onnx_initializers(path: Path, reader: OnnxTensors) -> dict[str, Tensor]:
    """In the order in which the nodes use them."""
    graph = read_model(path).graph
    stored = {proto.name: proto for proto in graph.initializer}
    tensors = {}
    for node in graph.node:
        is_transposed = any(x.name == "transB" and x.i for x in node.attribute)
        has_inputs_first = node.op_type in ("MatMul", "Gemm") and not is_transposed
        for name in node.input:
            if name in stored and name not in tensors:
                tensor = reader.read(stored[name])
                tensors[name] = tensor.T if has_inputs_first and tensor.ndim == 2 else tensor
    return tensors


def _of_checkpoint(path: Path, kind: str, saved: Any) -> Weights:
    tensors = {}
    for full_name, tensor in _without_aliases(_named_tensors(saved, "", set())):
        name = _WRAPPER_PREFIX.sub("", full_name)
        if _OPTIMIZER_STATE.search(name):
            continue
        if name.rpartition(".")[2] == "kernel" and tensor.ndim >= 2:
            # Flax keeps the inputs and the outputs last, in that order.
            tensor = tensor.movedim((-1, -2), (0, 1))
        tensors[full_name if name in tensors else name] = StoredTensor.in_memory(name, tensor)
    return _checked(Weights(_origin(path, [path]), kind, tensors))


def _named_tensors(value: Any, name: str, seen: set[int]) -> Iterator[tuple[str, Tensor]]:
    if isinstance(value, Tensor):
        yield name, value
    elif isinstance(value, ScriptObject) and id(value) not in seen:
        seen.add(id(value))
        yield from _named_tensors(value.attributes, name, seen)
    elif isinstance(value, Mapping | list):
        for key, child in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _named_tensors(child, f"{name}.{key}".strip("."), seen)


def _without_aliases(named: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
    """A tensor that several modules share keeps only its first name."""
    first: dict[object, tuple[str, Tensor]] = {}
    for name, tensor in named:
        first.setdefault((tensor.data_ptr(), tensor.shape, tensor.stride()), (name, tensor))
    return iter(first.values())


def _of_policy(policy: Policy) -> Weights:
    policy = traced_if_possible(policy)
    if isinstance(policy, Network):
        return _of_network(policy)
    if policy.module is not None:
        return _of_module(policy.module, policy.origin)
    raise InputError(
        f"{policy.origin.name} is code, and shows no weights. Give its file, or compare actions "
        "with `rlaudit verify`."
    )


def _of_network(network: Network) -> Weights:
    tensors = {}
    for index, node in enumerate(network.nodes):
        learned = {id(tensor) for tensor in node.learned}
        for name, tensor in node.tensors.items():
            role: Role = "parameter" if id(tensor) in learned else "constant"
            tensors[f"{index}.{name}"] = StoredTensor.in_memory(name, tensor, role)
    if normalizer := network.normalizer:
        for name, values in (("mean", normalizer.mean), ("std", normalizer.std)):
            tensor = Tensor(values.tolist())
            tensors[f"normalizer.{name}"] = StoredTensor.in_memory(name, tensor, "statistic")
    return Weights(network.origin, _NETWORK, tensors)


def _of_module(module: nn.Module, origin: Origin) -> Weights:
    named = _without_aliases(_named_tensors(module.state_dict(), "", set()))
    tensors = {name: StoredTensor.in_memory(name, tensor) for name, tensor in named}
    return _checked(Weights(origin, "PyTorch module", tensors))


def _origin(path: Path, files: Iterable[Path]) -> Origin:
    return Origin(name=str(path), files={str(file): sha256(file) for file in files})


def _with_warnings(weights: Weights) -> Weights:
    if weights.format == _NETWORK:  # Loading it as a policy has already checked its files.
        return weights
    warnings = tuple(file_warnings(map(Path, weights.origin.files)))
    return replace(weights, origin=weights.origin.model_copy(update={"warnings": warnings}))


def _checked(weights: Weights) -> Weights:
    if not weights.parameters:
        raise InputError(
            f"{weights.origin.name} holds no weights that rlaudit can read without running code. "
            "Save the network's state_dict(), or export ONNX."
        )
    return weights
