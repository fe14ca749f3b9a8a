"""Saving a policy in the format that its file's suffix names.

A policy is either written into a copy of the file that it was loaded from, or exported to a new
file. In both cases the result is read back from disk, and must act as the policy does.
"""

import os
import re
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from copy import copy
from pathlib import Path

import numpy as np
from gymnasium.spaces import Box

from rlaudit.core.errors import InputError, ReadBackError, as_input_error
from rlaudit.policies.fitting import sample_observations
from rlaudit.policies.formats.exporting import onnx_bytes, torchscript_bytes
from rlaudit.policies.formats.native import to_record
from rlaudit.policies.formats.onnx_file import import_onnx, is_onnx
from rlaudit.policies.formats.tensors import is_torchscript
from rlaudit.policies.graph.operations import IndexOutOfRangeError
from rlaudit.policies.live import traced_if_possible
from rlaudit.policies.loading import as_policy, load_policy
from rlaudit.policies.network import Network
from rlaudit.policies.policy import Origin, Policy, Source
from rlaudit.policies.source_format import (
    Files,
    SourceFormat,
    check_unchanged,
    is_native,
    is_sb3_zip,
    main_file,
    read_copy,
    read_like,
    same_but_for_weights,
)
from rlaudit.policies.spaces import Array
from rlaudit.storage.files import StrPath
from rlaudit.storage.outputs import check_writable, make_folder, write_atomically
from rlaudit.storage.store import record_bytes

_EXPORTERS = {".onnx": onnx_bytes, ".pt": torchscript_bytes}
_RECOGNISERS = {".onnx": is_onnx, ".pt": is_torchscript, ".zip": is_sb3_zip}
_OTHER_LIBRARIES_FORMATS = {
    "a Stable-Baselines3 model": (".zip",),
    "a d3rlpy model": (".d3",),
    "a PyTorch checkpoint": (".pth", ".ckpt", ".bin", ".th", ".torch", ".cleanrl_model"),
    "a PyTorch program": (".pt2", ".pte", ".ptl", ".jit", ".ts", ".torchscript", ".mar"),
    "a pickle": (".pkl", ".pickle", ".p", ".joblib", ".dill", ".sav"),
    "a Keras or TensorFlow model": (".h5", ".hdf5", ".keras", ".pb", ".pbtxt", ".tf", ".tflite"),
    "a Flax checkpoint": (".msgpack", ".flax", ".orbax"),
    "a model for another inference runtime": (
        *(".ort", ".engine", ".trt", ".plan", ".mlmodel", ".mlpackage", ".gguf", ".rknn", ".hef"),
        *(".nn", ".sentis", ".mnn", ".dlc", ".blob", ".param", ".pdparams", ".pdmodel"),
    ),
    "a data file": (".npz", ".npy", ".mat", ".csv", ".parquet", ".data"),
    "a text file": (".json", ".yaml", ".yml", ".toml", ".xml", ".txt", ".html", ".py"),
    "an archive": (".tar", ".gz", ".tgz", ".bz2", ".xz", ".zst", ".7z"),
}
"""Suffixes that promise a format which rlaudit can write only as a copy of the source file."""
_FORMAT_BY_SUFFIX = {
    suffix: name for name, group in _OTHER_LIBRARIES_FORMATS.items() for suffix in group
}
_USE_ANOTHER_SUFFIX = "Name a file that ends in .onnx, .pt or .safetensors."

_TEST_STEPS = 12
"""The length of the episode on which a written file must act as the policy does."""
_TOLERANCE = 1e-3
"""The largest difference allowed on that episode, relative to 1 plus the largest output."""


def save_policy(policy: object, path: StrPath, *, force: bool = False) -> None:
    """Write a policy as ONNX (.onnx), TorchScript (.pt), a copy of its file, or in our format.

    If the policy was loaded from the format that the suffix names, and only its weights have
    changed, it is written into a copy of its file. The copy has the same inputs and outputs, and
    is read with the same keywords. Any other file holds all that the policy needs, such as its
    observation statistics.

    Args:
        policy: A loaded policy, a path, a Stable-Baselines3 model or a `torch.nn.Module`.
        path: The file to write. A suffix of another library's format, such as .zip, .d3 or .pth,
            is refused unless a copy can be written. Any other unknown suffix picks our format.
        force: Whether to replace a file that exists. A key, or a file that `policy` was loaded
            from, is never replaced.
    """
    write_policy(policy, path, force=force)


def write_policy(
    policy: object, path: StrPath, *, force: bool, inputs: Iterable[StrPath] = ()
) -> list[Path]:
    """`save_policy` that also protects `inputs`, and returns the files that it wrote."""
    network = _network(policy)
    protected = [*inputs, *source_files(network)]
    destination = check_writable(path, force=force, inputs=protected)
    files = _files_for(network, destination)
    write_files(destination.parent, files, force=force, inputs=protected)
    return [destination.parent / name for name in files]


def source_files(policy: Policy) -> list[str]:
    """The files that `policy` was loaded from, including its statistics and settings."""
    return [] if policy.origin.source is None else list(policy.origin.source.files)


def needs_copy(path: Path) -> bool:
    """Whether `path` names a format that can be written only as a copy of a policy's own file."""
    return path.suffix.lower() in _FORMAT_BY_SUFFIX


def check_destination(policy: Policy | None, path: Path, *, inputs: Iterable[StrPath] = ()) -> None:
    """Before any long work, refuse a destination that could not be written afterwards.

    Args:
        policy: The policy of which only the weights will change, or None for a new network.
        path: The file to write.
        inputs: Files that must not be replaced, besides those that `policy` was loaded from.
    """
    protected = [*inputs, *([] if policy is None else source_files(policy))]
    path = check_writable(path, force=True, inputs=protected)
    _check_format(None if policy is None else policy.origin.source, path)
    if policy is not None and needs_copy(path):
        _check_files(
            path.parent, _copy_of_source(_network(policy), path), force=True, inputs=protected
        )


def write_files(folder: Path, files: Files, *, force: bool, inputs: Iterable[StrPath] = ()) -> None:
    """Write no file unless all may be written. The policy's own file is written last."""
    _check_files(folder, files, force=force, inputs=list(inputs))
    for name, content in reversed(files.items()):
        make_folder((folder / name).parent)
        write_atomically(folder / name, content, force=force)


def _check_files(folder: Path, files: Files, *, force: bool, inputs: list[StrPath]) -> None:
    for name in files:
        if (folder / name).parent.exists():
            check_writable(folder / name, force=force, inputs=inputs)


def _network(policy: object) -> Network:
    network = traced_if_possible(as_policy(policy))
    if not isinstance(network, Network):
        raise InputError(
            f"{network.origin.name} is code, which a file cannot hold. "
            "Save a loaded policy, a Stable-Baselines3 model, or a module that can be traced."
        )
    if network.origin.rejection:
        raise InputError(f"{network.origin.name} is not saved. {network.origin.rejection}")
    return network


def _check_format(source: Source | None, path: Path) -> None:
    suffix = path.suffix.lower()
    if suffix == ".onnx":
        import_onnx(str(path))
    if needs_copy(path) and not _has_format(source, suffix):
        raise InputError(
            f"{path} would be {_FORMAT_BY_SUFFIX[suffix]}. rlaudit writes one only as a copy of "
            f"the {suffix} file that a policy was loaded from, where nothing but the weights has "
            f"changed. {_USE_ANOTHER_SUFFIX}"
        )


def _has_format(source: Source | None, suffix: str) -> bool:
    """Whether `suffix` names the format of the source's file, and that is not our own format."""
    if source is None or not (main := main_file(source)).is_file():
        return False
    if suffix in _RECOGNISERS:
        return _RECOGNISERS[suffix](main)
    if suffix != main.suffix.lower() or is_native(main):
        return False
    # An unknown suffix promises a file that opens by itself, as one in our format does.
    opens_alone = len(source.files) == 1 and not source.load_options
    return suffix in _FORMAT_BY_SUFFIX or (opens_alone and suffix not in ("", ".safetensors"))


def _files_for(network: Network, path: Path) -> Files:
    source = network.origin.source
    _check_format(source, path)
    if _has_format(source, path.suffix.lower()):
        try:
            return _copy_of_source(network, path)
        except InputError:
            if needs_copy(path):
                raise
    return _export(network, path)


def _copy_of_source(network: Network, path: Path) -> Files:
    """The source's files with the weights of `network`."""
    source = network.origin.source
    assert source is not None
    check_unchanged(source)
    original = read_like(Path(source.path), source, network)
    if not same_but_for_weights(network, original):
        raise InputError(
            f"{network.origin.name} differs from {source.path} in more than its weights, so "
            f"that file cannot hold it. {_USE_ANOTHER_SUFFIX}"
        )
    # `SourceFormat` reads the copy back from disk, but among the source's other files.
    files = SourceFormat(original).files(network, path.stem, path.suffix)
    if is_sb3_zip(main_file(source)):
        # A zip must also act correctly with only the statistics and settings written beside it.
        with _on_disk(files) as temporary, _as_write_error(network, path):
            read_back = read_copy(temporary, source, network)
            _check_acts_alike(network, read_back, path, raw=False)
    return files


def _export(network: Network, path: Path) -> Files:
    """A new file that holds all that `network` needs."""
    public = copy(network)
    public.origin = _without_private_details(network.origin)
    exporter = _EXPORTERS.get(path.suffix.lower())
    if exporter is not None:
        # The network's own refusals are clearer than an exporter's.
        _episode_outputs(network, _test_observations(network), raw=False)
    with _as_write_error(network, path):
        content = exporter(public) if exporter else record_bytes("policy", to_record(public))
        with _on_disk({"export": content}) as temporary:
            try:
                read_back = load_policy(temporary)
            except InputError as error:
                cause = str(error).replace(str(temporary), "it").split(". ")[0]
                raise ValueError(cause) from error
        assert isinstance(read_back, Network)
        _check_acts_alike(network, read_back, path, raw=exporter is None)
    return {path.name: content}


def _without_private_details(origin: Origin) -> Origin:
    """`origin` without local folders, text settings or a secret seed.

    No audit uses them. A text setting is never passed to an environment, and only a seed that
    someone else could have chosen too matters for a verdict.
    """
    files = [origin.name, *origin.files, *origin.local_files]
    folders = {str(folder) for file in files for folder in Path(file).parents if folder.name}
    known = [re.escape(folder + os.sep) for folder in sorted(folders, key=len, reverse=True)]
    absolute = r"(?:~|[A-Za-z]:)?[/\\](?:[^\s/\\]+[/\\])+"
    folder_pattern = re.compile(rf"(?<![^\s'\"(=])(?:{'|'.join([*known, absolute])})")
    settings = {key: "str" if isinstance(x, str) else x for key, x in origin.env_kwargs.items()}
    return origin.model_copy(
        update={
            "warnings": tuple(folder_pattern.sub("", warning) for warning in origin.warnings),
            "env_kwargs": settings,
            "seed": origin.seed if origin.repeatable else None,
        }
    )


@contextmanager
def _as_write_error(network: Network, path: Path) -> Iterator[None]:
    with as_input_error(f"{network.origin.name} cannot be written as {path.name}", _advice(path)):
        yield


def _advice(path: Path) -> str:
    return "Try .safetensors." if path.suffix.lower() in _RECOGNISERS else "Check the policy."


@contextmanager
def _on_disk(files: Files) -> Iterator[Path]:
    """Write `files` to a temporary folder, and yield the path of the policy's own file."""
    with tempfile.TemporaryDirectory() as folder:
        for name, content in files.items():
            Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
            Path(folder, name).write_bytes(content)
        yield Path(folder, next(iter(files)))


def _check_acts_alike(network: Network, written: Network, path: Path, *, raw: bool) -> None:
    observations = _test_observations(network)
    expected = _episode_outputs(network, observations, raw=raw)
    found = _episode_outputs(written, observations, raw=raw)
    tolerance = _TOLERANCE * (1 + np.abs(np.nan_to_num(expected)).max())
    if found.shape != expected.shape or not np.allclose(
        found, expected, rtol=0, atol=tolerance, equal_nan=True
    ):
        raise ReadBackError(
            f"{path} was not written, since it acts differently from {network.origin.name} when it "
            f"is read back. {_advice(path)}"
        )


def _test_observations(network: Network) -> Array:
    """Ordinary observations, or zeros where the network would use them as invalid indices."""
    observations = sample_observations(network)[:_TEST_STEPS].copy()
    for row in observations[:, None]:
        try:
            network.outputs(row)
        except IndexOutOfRangeError:
            row[:] = 0
    return observations


def _episode_outputs(network: Network, observations: Array, *, raw: bool) -> Array:
    """Along one episode: continuous actions, or the last node's outputs if `raw` or discrete."""
    results = []
    state = None
    for observation in observations[:, None]:
        if isinstance(network.action_space, Box) and not raw:
            actions, state = network.plan(observation, state)
            results.append(actions)
        else:
            outputs, state = network.outputs(observation, state)
            results.append(outputs.detach().numpy())
    return np.array(results)
