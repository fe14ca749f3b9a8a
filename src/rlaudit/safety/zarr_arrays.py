"""Zarr arrays: the codecs that their metadata names, and the files that hold their chunks."""

import posixpath
import re
from typing import Any

from rlaudit.safety.problems import ProblemLog

METADATA_NAMES = (".zarray", "zarr.json")
_CHUNK_NAME = re.compile(r"(c[./])?\d+([./]\d+)*|c")
_MAX_DIMENSIONS = 8
"""A chunk's path can have a folder for each dimension."""
_NUMERIC_CODECS = re.compile(
    r"""blosc|bytes|bz2|crc32c?|delta|fixedscaleoffset|gzip|lz4|lzma|packbits|quantize|shuffle|zlib
    |sharding_indexed|transpose|vlen-(array|bytes|utf8)|zstd|imagecodecs_(jpeg(2k|xl)?|png)""",
    re.VERBOSE,
)


def check_zarr_object(settings: dict[Any, Any], log: ProblemLog) -> None:
    """Check one mapping of a settings file, if it lists the codecs of a Zarr array."""
    codecs = []
    if "zarr_format" in settings:
        codecs += [settings.get("compressor"), *(settings.get("filters") or ())]
    if settings.keys() & {"zarr_format", "chunk_shape"}:  # a shard has codecs of its own
        codecs += [*(settings.get("codecs") or ()), *(settings.get("index_codecs") or ())]
    for codec in filter(None, codecs):
        names = [codec]
        if isinstance(codec, dict):
            names = [codec[key] for key in ("id", "name") if key in codec]
        for name in map(str, names):
            if name.endswith("pickle"):
                log.finding("has Zarr unpickle the chunks of an array", name)
            elif not _NUMERIC_CODECS.fullmatch(name):
                log.inconclusive(f"has the Zarr codec {name}, which rlaudit does not know", name)


def is_chunk(path: str, described: set[str]) -> bool:
    """Whether `path` is a chunk of an array whose metadata file is among the `described` paths."""
    parts = path.split("/")
    for depth in range(1, min(len(parts), _MAX_DIMENSIONS + 1) + 1):
        if _CHUNK_NAME.fullmatch("/".join(parts[-depth:])):
            folder = "/".join(parts[:-depth])
            if any(posixpath.join(folder, name) in described for name in METADATA_NAMES):
                return True
    return False
