"""`hf://owner/name`: listing and downloading the files of a Hugging Face model repository."""

import os
import re
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from rlaudit.core.errors import InputError, as_input_error

_ADDRESS = re.compile(
    r"hf://(?:models/)?+([\w.-]+/[\w.-]+)(?:@(refs/[\w.-]+/[\w.-]+|[\w.%-]+))?(?:/(.+?))?/?"
)
_OTHER_REPOSITORIES = ("hf://datasets/", "hf://spaces/", "hf://buckets/")
_TIMEOUT_SECONDS = 30


@dataclass(frozen=True)
class Listing:
    """A repository at one commit."""

    address: str
    """As the user typed it."""
    repository: str
    commit: str
    requested: str | None
    """The file or folder in the repository that the address names, if any."""
    sizes: Mapping[str, int]
    """The size of each file in bytes, by its path in the repository."""


@dataclass(frozen=True)
class Download:
    """A local copy of some of a repository's files."""

    listing: Listing
    folder: Path

    @property
    def requested(self) -> Path:
        """The local copy of what the address names."""
        return self.folder / (self.listing.requested or "")

    def with_addresses(self, text: str) -> str:
        """`text` with the hub's addresses, at their commit, in place of the local paths."""
        pinned = f"hf://{self.listing.repository}@{self.listing.commit}"
        text = text.replace(f"{self.folder}{os.sep}", f"{pinned}/")
        return text.replace(str(self.folder), self.listing.address)

    @contextmanager
    def addresses_in_errors(self) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            raise type(error)(self.with_addresses(str(error))) from error


def names_hub(name: object) -> bool:
    return isinstance(name, str) and name.startswith("hf://")


def list_files(address: str) -> Listing:
    if address.startswith(_OTHER_REPOSITORIES):
        raise InputError(
            f"{address} is not in a model repository. Download the file, and name your copy."
        )
    match = _ADDRESS.fullmatch(address)
    if not match:
        raise InputError(
            f"{address} is not a valid address. Write hf://owner/name[@revision][/file]."
        )
    repository = match[1]
    revision = match[2] and unquote(match[2])
    with _hub_library(address) as hub:
        info = _api(hub).model_info(
            repository, revision=revision, files_metadata=True, timeout=_TIMEOUT_SECONDS
        )
        if not re.fullmatch(r"[0-9a-f]{40}", info.sha):
            raise ValueError("the hub named no commit")
        sizes = {file.rfilename: file.size or 0 for file in info.siblings}
    return Listing(address, repository, info.sha, match[3], sizes)


def download(listing: Listing, names: Sequence[str], label: str) -> Download:
    """Copy `names` to a cached folder. Each `label` has a folder with no other files in it."""
    with _hub_library(listing.address) as hub:
        if any(name.startswith("/") or ".." in name.split("/") or "\\" in name for name in names):
            raise ValueError("a file's name leaves the repository")
        subfolder = f"{listing.commit}-{label}"[:200]
        folder = hub.cached_assets_path("rlaudit", listing.repository, subfolder)
        needed = sum(listing.sizes[name] for name in names if not (folder / name).exists())
        if needed > (free := shutil.disk_usage(folder).free):
            raise InputError(
                f"{listing.address} needs {needed / 1e9:,.1f} GB of disk, and {free / 1e9:,.1f} GB "
                "are free. Free some, or point HF_HOME at a larger disk."
            )
        # With `local_dir` the library writes real files, not links into its own cache.
        for name in names:
            _api(hub).hf_hub_download(
                listing.repository, name, revision=listing.commit, local_dir=folder
            )
    return Download(listing, folder)


def _api(hub: Any) -> Any:
    return hub.HfApi(endpoint=os.environ.get("HF_ENDPOINT"))


@contextmanager
def _hub_library(address: str) -> Iterator[Any]:
    """`huggingface_hub` without progress bars or telemetry, which makes requests of its own."""
    try:
        import huggingface_hub
        from huggingface_hub import constants, utils
    except ImportError as error:
        raise InputError(
            f"{address} needs the hub extra. Run: pip install huggingface_hub"
        ) from error
    bars: Any = utils
    telemetry_was_off = constants.HF_HUB_DISABLE_TELEMETRY
    bars_were_off = bars.are_progress_bars_disabled()
    constants.HF_HUB_DISABLE_TELEMETRY = True
    bars.disable_progress_bars()
    fix = "Check the name and the connection. A private repository needs HF_TOKEN."
    try:
        with as_input_error(f"{address} could not be fetched", fix):
            yield huggingface_hub
    finally:
        constants.HF_HUB_DISABLE_TELEMETRY = telemetry_was_off
        if not bars_were_off:
            bars.enable_progress_bars()
