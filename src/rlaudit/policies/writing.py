"""Saving a policy, in the format that its file's suffix names."""

import tempfile
from pathlib import Path

import numpy as np
from gymnasium.spaces import Box

from rlaudit.core.errors import InputError, blaming
from rlaudit.policies.fitting import ordinary_observations
from rlaudit.policies.formats.exporting import onnx_bytes, torchscript_bytes
from rlaudit.policies.formats.native import to_record
from rlaudit.policies.formats.onnx_file import import_onnx, is_onnx
from rlaudit.policies.formats.tensors import is_torchscript
from rlaudit.policies.live import traced_if_possible
from rlaudit.policies.loading import as_policy, load_policy
from rlaudit.policies.network import Network
from rlaudit.policies.policy import Policy, Source
from rlaudit.policies.source_format import (
    Files,
    SourceFormat,
    check_unchanged,
    is_sb3_zip,
    main_file,
    read_like,
    same_but_for_weights,
)
from rlaudit.storage.files import StrPath
from rlaudit.storage.outputs import check_writable, make_folder, write_atomically
from rlaudit.storage.store import record_bytes

_EXPORTERS = {".onnx": onnx_bytes, ".pt": torchscript_bytes}
_HOLDS = {".onnx": is_onnx, ".pt": is_torchscript, ".zip": is_sb3_zip}
_OTHER_NAME = "Name a file that ends in .onnx, .pt or .safetensors."


def save_policy(policy: object, path: StrPath, *, force: bool = False) -> None:
    """Write a policy as ONNX (.onnx), TorchScript (.pt), its own zip (.zip), or in our format.

    A policy that was loaded from that very format, and in which only weights have changed, is
    written into a copy of its file. That has the same inputs and outputs, and is read with the same
    keywords. Any other file holds all that the policy needs, such as its observation statistics.

    Args:
        policy: A loaded policy, a path, a Stable-Baselines3 model or a `torch.nn.Module`.
        path: The file to write. Its suffix picks the format, and any unknown one picks ours.
        force: Whether to replace a file that exists.
    """
    write_policy(policy, path, force=force)


def write_policy(policy: object, path: StrPath, *, force: bool) -> list[Path]:
    """`save_policy`, which also gives the files that it wrote."""
    destination = check_writable(path, force=force)
    network = traced_if_possible(as_policy(policy))
    if not isinstance(network, Network):
        raise InputError(
            f"{network.origin.name} is code, which a file cannot hold. "
            "Save a loaded policy, a Stable-Baselines3 model, or a module that can be traced."
        )
    check_destination(network, destination)
    files = _written_back(network, destination) or _written_anew(network, destination)
    write_files(destination.parent, files, force=force)
    return [destination.parent / name for name in files]


def check_destination(policy: Policy | None, path: Path) -> None:
    """Refuse a format that `policy`, or a new network, cannot have, before any long work."""
    source, suffix = policy and policy.origin.source, path.suffix.lower()
    if suffix == ".onnx":
        import_onnx(str(path))
    if suffix == ".zip" and not (source and _has_format(source, suffix)):
        raise InputError(
            f"{path} would be a Stable-Baselines3 model, which rlaudit writes only as a copy of "
            f"the zip that a policy was loaded from. {_OTHER_NAME}"
        )


def write_files(folder: Path, files: Files, *, force: bool) -> None:
    """None is written unless all may be, and the policy's own file comes last."""
    paths = {folder / name: content for name, content in files.items()}
    for path in paths:
        if path.parent.exists():
            check_writable(path, force=force)
    for path, content in reversed(paths.items()):
        make_folder(path.parent)
        write_atomically(path, content, force=force)


def _has_format(source: Source, suffix: str) -> bool:
    """Whether `suffix` names the format of the source's file."""
    if not (main := main_file(source)).is_file():
        return False
    if suffix in _HOLDS:
        return _HOLDS[suffix](main)
    # Such a suffix promises a file that opens by itself, as one of ours does.
    alone = len(source.files) == 1 and not source.answers
    return alone and suffix == main.suffix.lower() and suffix not in ("", ".safetensors")


def _written_back(network: Network, path: Path) -> Files | None:
    """None if the source's file cannot hold `network`, and a new file of that format can."""
    source, suffix = network.origin.source, path.suffix.lower()
    if source is None or not _has_format(source, suffix):
        return None
    try:
        check_unchanged(source)
        original = read_like(Path(source.path), source, network)
        if not same_but_for_weights(network, original):
            raise InputError(
                f"{network.origin.name} differs from {source.path} in more than its weights, so "
                f"that file cannot hold it. {_OTHER_NAME}"
            )
        return SourceFormat(original).files(network, path.stem, path.suffix)
    except InputError:
        if suffix == ".zip":
            raise
        return None


def _written_anew(network: Network, path: Path) -> Files:
    if (export := _EXPORTERS.get(path.suffix.lower())) is None:
        return {path.name: record_bytes("policy", to_record(network))}
    observations = ordinary_observations(network)[:6]
    network.act(observations)  # its own refusals are clearer than an exporter's
    with (
        blaming(f"{network.origin.name} cannot be written as {path.suffix}", "Try .safetensors."),
        tempfile.TemporaryDirectory() as folder,
    ):
        (trial := Path(folder, "export")).write_bytes(content := export(network))
        try:
            again = load_policy(trial)
        except InputError as error:
            raise ValueError(str(error).removeprefix(str(trial)).split(". ")[0].strip()) from error
        assert isinstance(again, Network)
        for ours, theirs in zip(
            *(_replies(x, observations) for x in (network, again)), strict=True
        ):
            if not np.allclose(ours, theirs, atol=1e-3 * (1 + np.abs(ours).max())):
                raise ValueError("the export acts otherwise")
    return {path.name: content}


def _replies(network: Network, observations: np.ndarray) -> list[np.ndarray]:
    """Along one short episode: its actions if they are continuous, and else their logits."""
    replies, state = [], None
    for seen in observations[:, None]:
        if isinstance(network.action_space, Box):
            reply, state = network.plan(seen, state)
        else:
            logits, state = network.outputs(seen, state)
            reply = logits.numpy()
        replies.append(reply)
    return replies
