"""A PyTorch state dict, read without running its code."""

import io
import pickle
import warnings
import zipfile
from pathlib import Path

import torch

from rlaudit.errors import InputError
from rlaudit.runs.files import first_bytes

MAX_BYTES = 2**29
_OLD_MAGIC = bytes.fromhex("8a0a6cfc9c46f9206aa85019")


def is_torch_file(path: Path) -> bool:
    if path.is_dir():
        return False
    start = first_bytes(path, 256)
    return _OLD_MAGIC in start[:32] or (start.startswith(b"PK") and b"/data.pkl" in start)


def load_tensors(content: bytes, name: str) -> dict[str, torch.Tensor]:
    if content.startswith(b"PK"):
        check_expansion(zipfile.ZipFile(io.BytesIO(content)), name)
    try:
        with warnings.catch_warnings(action="ignore"):
            loaded = torch.load(io.BytesIO(content), map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError) as error:
        # PyTorch's own messages advise turning the protection off.
        raise InputError(
            f"The weights in {name} are damaged, or hold more than tensors and could run code. "
            "Get a fresh copy, or name a function that loads it, as module:attribute."
        ) from error
    items = loaded.items() if isinstance(loaded, dict) else ()
    tensors = {k.removeprefix("_orig_mod."): v.detach() for k, v in items if torch.is_tensor(v)}
    if sum(tensor.numel() for tensor in tensors.values()) > MAX_BYTES // 4:
        raise _too_large(name)
    return tensors


def check_expansion(archive: zipfile.ZipFile, name: str) -> None:
    entries = (e for e in archive.infolist() if not e.filename.endswith("optimizer.pth"))
    if sum(entry.file_size for entry in entries) > MAX_BYTES:
        raise _too_large(name)


def _too_large(name: str) -> InputError:
    return InputError(
        f"{name} expands past the limit of {MAX_BYTES // 2**20} MB. "
        "Name a function that loads it, as module:attribute."
    )
