"""Choosing the files of one policy in a Hugging Face repository, and fetching only those."""

import re
from pathlib import Path, PurePosixPath

from rlaudit.core.errors import InputError
from rlaudit.policies.formats.settings import SETTINGS_FILES
from rlaudit.policies.formats.skrl import preprocessor_names
from rlaudit.policies.formats.tensors import MAX_BYTES, too_large
from rlaudit.policies.formats.zoo import COMPANIONS, NOT_A_MODEL, is_snapshot, own_statistics
from rlaudit.policies.policy import Origin
from rlaudit.storage.hub import Download, Listing, download, list_files
from rlaudit.storage.lerobot_folders import CONFIG
from rlaudit.storage.tensor_files import SHARD_INDEX, SINGLE_FILE

# A Zoo repository also holds the tensors from inside its zip, so whole policies come first.
_SUFFIXES = (
    (".zip", ".onnx", ".d3", ".cleanrl_model"),
    (".safetensors", ".pt", ".pth", ".bin", ".ckpt", ".msgpack"),
)
_MODEL_FOLDER_FILE = re.compile(
    r"(train_)?config\.json|model\.safetensors\.index\.json|model(-\d+-of-\d+)?\.safetensors"
    r"|policy_(pre|post)processor.*\.(json|safetensors)"
)
"""The files that Hugging Face's `save_pretrained` writes, and LeRobot's processors."""


def fetch(address: str) -> tuple[Path, Download]:
    """The local file or folder to load, and the download that holds it."""
    listing = list_files(address)
    chosen = _chosen_file(listing)
    files = [PurePosixPath(name) for name in listing.sizes]
    is_model_folder = chosen.name in (SINGLE_FILE, SHARD_INDEX)
    if is_model_folder:
        beside = [file for file in files if file.parent == chosen.parent]
        names = [str(file) for file in beside if _MODEL_FOLDER_FILE.fullmatch(file.name)]
    else:
        names = [str(chosen), *(str(file) for file in files if _is_companion(file, chosen))]
    # Safetensors files are read one tensor at a time, so their size needs no limit.
    if sum(listing.sizes[name] for name in names if not name.endswith(".safetensors")) > MAX_BYTES:
        raise too_large(address)
    downloaded = download(listing, names, label=str(chosen))
    file = downloaded.folder / chosen
    return file.parent if chosen.suffix == ".zip" else file, downloaded


def hub_origin(origin: Origin, downloaded: Download) -> Origin:
    """`origin`, with the hub's addresses in place of the paths of the local copy."""
    rename = downloaded.with_addresses
    update = {
        "name": downloaded.listing.address,
        "files": {rename(name): digest for name, digest in origin.files.items()},
        "warnings": tuple(type(text)(rename(text)) for text in origin.warnings),
        "local_files": tuple(origin.files),
    }
    return origin.model_copy(update=update)


def _chosen_file(listing: Listing) -> PurePosixPath:
    if listing.requested in listing.sizes:
        return PurePosixPath(listing.requested or "")
    folder = PurePosixPath(listing.requested or "")
    for model in (folder / SINGLE_FILE, folder / SHARD_INDEX):
        if {str(model), str(folder / CONFIG)} <= listing.sizes.keys():
            return model
    if listing.requested:
        raise InputError(f"{listing.repository} has no file {listing.requested}. Check the name.")
    return PurePosixPath(_only_policy(list(listing.sizes), listing.address))


def _only_policy(names: list[str], address: str) -> str:
    # macOS leaves a file whose name starts with "._" beside each real one.
    names = [x for x in names if not PurePosixPath(x).name.startswith((".", NOT_A_MODEL))]
    names = [x for x in names if not PurePosixPath(x).match("policy_*processor_step_*")]
    for suffixes in _SUFFIXES:
        found = [x for x in names if x.endswith(suffixes)]
        if len(found) == 1:
            return found[0]
        if found:
            raise InputError(
                f"{address} holds {', '.join(found[:5])}. Name one, as {address}/{found[0]}."
            )
    raise InputError(f"{address} holds no policy file that rlaudit knows. Check the name.")


def _is_companion(file: PurePosixPath, policy: PurePosixPath) -> bool:
    """Whether `file` holds settings, statistics or external weights of `policy`."""
    if policy.suffix == ".zip":
        is_near = file.parent in (policy.parent, policy.with_suffix(""))
        is_near |= is_snapshot(policy) and file.parent.parent == policy.parent
        is_own = file.parent == policy.parent and file.name == own_statistics(policy)
        return is_own or (is_near and file.name in COMPANIONS)
    if policy.suffix in (".pt", ".pth", ".pkl"):
        settings = (folder / name for folder in policy.parents[:2] for name in SETTINGS_FILES)
        return file in (*settings, *map(policy.with_name, preprocessor_names(policy.name).values()))
    is_weights = file.parent == policy.parent and file.name.endswith((".data", "_data"))
    return policy.suffix == ".onnx" and is_weights and file.name.startswith(policy.stem)
