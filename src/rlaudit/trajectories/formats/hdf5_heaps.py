"""Guards for the global heaps in which HDF5 stores strings, which the library does not validate."""

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

_SIGNATURE = b"GCOL\x01"
_BLOCK_BYTES = 2**22
_MAX_SEARCHED_BYTES = 2**30
_MEMORY_USAGE_FILE = Path("/proc/self/statm")
_LIMIT_LOCK = threading.Lock()


@contextmanager
def bounded_memory(stored: int) -> Iterator[None]:
    """Let the block take only as much memory as reading `stored` bytes can need.

    HDF5 allocates a string's stated length, up to 4 GB, before it sees that the length is wrong,
    and it offers no way to look at the length first. Only Linux can impose the bound.
    """
    if sys.platform != "linux" or not _MEMORY_USAGE_FILE.exists():
        yield
        return
    import resource

    with _LIMIT_LOCK:
        before = resource.getrlimit(resource.RLIMIT_DATA)
        in_use = int(_MEMORY_USAGE_FILE.read_text().split()[5]) * resource.getpagesize()
        bound = min([in_use + 2**28 + 4 * stored, *(limit for limit in before if limit >= 0)])
        resource.setrlimit(resource.RLIMIT_DATA, (bound, before[1]))
        try:
            yield
        finally:
            resource.setrlimit(resource.RLIMIT_DATA, before)


def check_heaps(path: Path, length_size: int) -> None:
    """Raises ValueError if walking a global heap, object by object, would never end.

    `length_size` is the number of bytes in which this file writes a length.
    """
    header = _aligned(8 + length_size)
    file_size = path.stat().st_size
    objects_left = file_size // header
    with path.open("rb") as file:
        for start in _signatures(file):
            _, size = _heap_object(file, start, length_size)
            at, end = start + header, start + size
            while at + header <= end <= file_size:
                index, size = _heap_object(file, at, length_size)
                stride = header + _aligned(size) if index else size
                objects_left -= 1
                if not 0 < stride < 2**64 - _BLOCK_BYTES or objects_left < 0:
                    raise ValueError("a global heap has no end")
                at += stride


def _signatures(file: BinaryIO) -> Iterator[int]:
    for offset in range(0, _MAX_SEARCHED_BYTES, _BLOCK_BYTES):
        file.seek(offset)
        if not (block := file.read(_BLOCK_BYTES + len(_SIGNATURE) - 1)):
            return
        at = -1
        while (at := block.find(_SIGNATURE, at + 1)) >= 0:
            yield offset + at


def _heap_object(file: BinaryIO, at: int, length_size: int) -> tuple[int, int]:
    """An object's index, which is 0 for free space, and its size."""
    file.seek(at)
    raw = file.read(8 + length_size)
    return int.from_bytes(raw[:2], "little"), int.from_bytes(raw[8:], "little")


def _aligned(size: int) -> int:
    return -(-size // 8) * 8
