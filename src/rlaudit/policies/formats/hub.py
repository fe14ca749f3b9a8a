"""`hf://owner/name`: fetching one policy's files from a Hugging Face model repository."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import unquote

from rlaudit.core.errors import InputError, as_input_error
from rlaudit.policies.formats.settings import SETTINGS_FILES
from rlaudit.policies.formats.skrl import preprocessor_names
from rlaudit.policies.formats.tensors import MAX_BYTES, too_large
from rlaudit.policies.formats.zoo import COMPANIONS, NOT_A_MODEL, is_snapshot, own_statistics

_ADDRESS = re.compile(
    r"hf://(?:models/)?+([\w.-]+/[\w.-]+)(?:@(refs/[\w.-]+/[\w.-]+|[\w.%-]+))?(?:/(.+?))?/?"
)
_OTHER_REPOSITORIES = ("hf://datasets/", "hf://spaces/", "hf://buckets/")
# A Zoo repository also holds the tensors from inside its zip, so whole policies come first.
_SUFFIXES = (
    (".zip", ".onnx", ".d3", ".cleanrl_model"),
    (".safetensors", ".pt", ".pth", ".bin", ".ckpt", ".msgpack"),
)
_SECONDS = 30


def names_hub(name: object) -> bool:
    return isinstance(name, str) and name.startswith("hf://")


def fetch(address: str) -> tuple[Path, Path, str]:
    """What to load, the local folder that holds it, and that folder's address at its commit."""
    if address.startswith(_OTHER_REPOSITORIES):
        raise InputError(
            f"{address} is not in a model repository. Download the file, and name your copy."
        )
    match = _ADDRESS.fullmatch(address)
    if not match:
        raise InputError(
            f"{address} is not a valid address. Write hf://owner/name[@revision][/file]."
        )
    repository, revision, wanted = match[1], match[2] and unquote(match[2]), match[3]
    cure = "Check the name and the connection. A private repository needs HF_TOKEN."
    with _quiet_hub(address) as hub, as_input_error(f"{address} could not be fetched", cure):
        api = hub.HfApi(endpoint=os.environ.get("HF_ENDPOINT"))
        info = api.model_info(repository, revision=revision, files_metadata=True, timeout=_SECONDS)
        if not re.fullmatch(r"[0-9a-f]{40}", info.sha):
            raise ValueError("the hub named no commit")
        sizes = {file.rfilename: file.size or 0 for file in info.siblings}
        chosen = PurePosixPath(wanted or _only_policy(list(sizes), address))
        if str(chosen) not in sizes:
            raise InputError(f"{repository} has no file {chosen}. Check the name.")
        names = [str(chosen), *(name for name in sizes if _completes(PurePosixPath(name), chosen))]
        if any(name.startswith("/") or ".." in name.split("/") or "\\" in name for name in names):
            raise ValueError("a file's name leaves the repository")
        if sum(sizes[name] for name in names) > MAX_BYTES:
            raise too_large(address)
        # Real files, not the cache's links, and a folder for each policy with nothing else in it.
        folder = hub.cached_assets_path("rlaudit", repository, f"{info.sha}-{chosen}"[:200])
        for name in names:
            api.hf_hub_download(repository, name, revision=info.sha, local_dir=folder)
    file = folder / chosen
    return file.parent if chosen.suffix == ".zip" else file, folder, f"hf://{repository}@{info.sha}"


def _only_policy(names: list[str], address: str) -> str:
    # macOS leaves a file whose name starts with "._" beside each real one.
    names = [x for x in names if not PurePosixPath(x).name.startswith((".", NOT_A_MODEL))]
    for suffixes in _SUFFIXES:
        found = [x for x in names if x.endswith(suffixes)]
        if len(found) == 1:
            return found[0]
        if found:
            raise InputError(
                f"{address} holds {', '.join(found[:5])}. Name one, as {address}/{found[0]}."
            )
    raise InputError(f"{address} holds no policy file that rlaudit knows. Check the name.")


def _completes(file: PurePosixPath, policy: PurePosixPath) -> bool:
    if policy.suffix == ".zip":
        near = file.parent in (policy.parent, policy.with_suffix(""))
        near |= is_snapshot(policy) and file.parent.parent == policy.parent
        own = file.parent == policy.parent and file.name == own_statistics(policy)
        return own or (near and file.name in COMPANIONS)
    if policy.suffix in (".pt", ".pth", ".pkl"):
        settings = (folder / name for folder in policy.parents[:2] for name in SETTINGS_FILES)
        return file in (*settings, *map(policy.with_name, preprocessor_names(policy.name).values()))
    weights = file.parent == policy.parent and file.name.endswith((".data", "_data"))
    return policy.suffix == ".onnx" and weights and file.name.startswith(policy.stem)


@contextmanager
def _quiet_hub(address: str) -> Iterator[Any]:
    """The library without its telemetry, which also makes requests of its own, or progress bars."""
    try:
        import huggingface_hub
        from huggingface_hub import constants, utils
    except ImportError as error:
        raise InputError(
            f"{address} needs the hub extra. Run: pip install huggingface_hub"
        ) from error
    bars: Any = utils
    telemetry, hidden = constants.HF_HUB_DISABLE_TELEMETRY, bars.are_progress_bars_disabled()
    constants.HF_HUB_DISABLE_TELEMETRY = True
    bars.disable_progress_bars()
    try:
        yield huggingface_hub
    finally:
        constants.HF_HUB_DISABLE_TELEMETRY = telemetry
        if not hidden:
            bars.enable_progress_bars()
