"""A check on the heaps in which HDF5 keeps text: the library loops for ever on a zeroed one."""

from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

_SIGNATURE = b"GCOL\x01"
_BLOCK, _MOST_SEARCHED = 2**22, 2**30


def check_heaps(path: Path, length_size: int) -> None:
    """Raises ValueError if walking a global heap, object by object, would never end.

    `length_size` is the number of bytes in which this file writes a length.
    """
    header, file_size = _aligned(8 + length_size), path.stat().st_size
    objects_left = file_size // header
    with path.open("rb") as file:
        for start in _signatures(file):
            _, size = _entry(file, start, length_size)
            at, end = start + header, start + size
            while at + header <= end <= file_size:
                index, size = _entry(file, at, length_size)
                stride = header + _aligned(size) if index else size
                objects_left -= 1
                if not 0 < stride < 2**64 - _BLOCK or objects_left < 0:
                    raise ValueError("a heap of text has no end")
                at += stride


def _signatures(file: BinaryIO) -> Iterator[int]:
    for offset in range(0, _MOST_SEARCHED, _BLOCK):
        file.seek(offset)
        if not (block := file.read(_BLOCK + len(_SIGNATURE) - 1)):
            return
        at = -1
        while (at := block.find(_SIGNATURE, at + 1)) >= 0:
            yield offset + at


def _entry(file: BinaryIO, at: int, length_size: int) -> tuple[int, int]:
    """An object's index, which is 0 for free space, and its size."""
    file.seek(at)
    raw = file.read(8 + length_size)
    return int.from_bytes(raw[:2], "little"), int.from_bytes(raw[8:], "little")


def _aligned(size: int) -> int:
    return -(-size // 8) * 8
