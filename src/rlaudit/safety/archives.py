"""Reading zip archives, tar archives and compressed streams, within limits."""

import bz2
import gzip
import io
import lzma
import re
import stat
import struct
import tarfile
import zipfile
import zlib
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from pathlib import PureWindowsPath
from typing import Any

from rlaudit.safety.problems import ProblemLog
from rlaudit.storage.pickles import LimitExceededError

ZIP_MAGIC = b"PK\x03\x04"
MAX_ENTRY_BYTES = 2**29
_MAX_DIRECTORY_BYTES = 2**23
# The sizes of a zip's end-of-central-directory record, its ZIP64 locator and its ZIP64 record.
_END_BYTES = 22
_LOCATOR_BYTES = 20
_END64_BYTES = 56
_CHUNK_BYTES = 2**16
# joblib recognises a compressed file by these first bytes, whatever its name.
_COMPRESSIONS = {
    "gzip": rb"\x1f\x8b",
    "bz2": rb"BZh",
    "xz": rb"\xfd7zXZ",
    "lzma": rb"\x5d\x00",
    "zlib": rb"\x78[\x01\x5e\x9c\xda]",
    "lz4": rb"\x04\x22\x4d\x18",
    "zstd": rb"\x28\xb5\x2f\xfd",
}


def as_stream(content: Any) -> Any:
    """`content`, which is bytes or a memory map, as a file at its start."""
    stream = io.BytesIO(content) if isinstance(content, bytes) else content
    stream.seek(0)
    return stream


def compression_of(start: bytes) -> str | None:
    return next((name for name, magic in _COMPRESSIONS.items() if re.match(magic, start)), None)


def decompress(content: Any, compression: str, log: ProblemLog) -> tuple[bytes, bool]:
    """All that can be decompressed, and whether the stream was intact.

    A loader would run the start of a stream before it met any damage, so that part is returned too.
    """
    output = io.BytesIO()
    try:
        for chunk in _chunks(content, compression):
            log.spend("unpacked bytes", output.write(chunk))
            check_entry_size(output.tell())
    except LimitExceededError:
        raise
    except (OSError, EOFError, ValueError, lzma.LZMAError, zlib.error):
        return output.getvalue(), False
    return output.getvalue(), True


def _chunks(content: Any, compression: str) -> Iterator[bytes]:
    stream = as_stream(content)
    if compression == "zlib":
        decompressor = zlib.decompressobj()
        while not decompressor.eof:
            if not (compressed := stream.read(2**10)):  # which expands to about 1 MB at most
                raise EOFError
            yield decompressor.decompress(compressed)
    elif compression in ("lz4", "zstd"):
        import pyarrow

        with pyarrow.CompressedInputStream(pyarrow.BufferReader(content[:]), compression) as file:
            yield from iter(lambda: file.read(_CHUNK_BYTES), b"")
    else:
        module: Any = {"gzip": gzip, "bz2": bz2}.get(compression, lzma)
        with module.open(stream) as file:
            yield from iter(lambda: file.read1(_CHUNK_BYTES), b"")


def is_tar(start: bytes) -> bool:
    with suppress(tarfile.HeaderError):
        return bool(tarfile.TarInfo.frombuf(start[:512], "utf-8", "surrogateescape"))
    return False


def open_tar(content: Any, log: ProblemLog) -> tuple[tarfile.TarFile, list[tarfile.TarInfo]]:
    """The archive, and its files and links."""
    # Some extractors continue past an end marker or a damaged header, so this one does too.
    archive = tarfile.TarFile(fileobj=as_stream(content), ignore_zeros=True)
    members = []
    for member in archive:
        log.spend("entries", 1)
        _check_entry_name(member.name, log)
        if member.isdev():
            log.inconclusive(f"has an entry that is a device or a pipe, {member.name}")
        elif not member.isdir():
            members.append(member)
    return archive, members


def read_member(archive: tarfile.TarFile, member: tarfile.TarInfo, log: ProblemLog) -> bytes:
    """A link is read as the file that it leads to, since a loader would see it under both names."""
    if (file := archive.extractfile(member)) is None or _is_outside(member.linkname):
        raise ValueError(f"it is a link to {member.linkname}")
    content = file.read(MAX_ENTRY_BYTES + 1 if member.linkname else check_entry_size(member.size))
    log.spend("unpacked bytes", check_entry_size(len(content)))
    return content


def check_entry_size(size: int) -> int:
    if size > MAX_ENTRY_BYTES:
        raise LimitExceededError(f"it expands past the limit of {MAX_ENTRY_BYTES // 2**20} MB")
    return size


def _check_entry_name(name: str, log: ProblemLog) -> None:
    if _is_outside(name):
        log.inconclusive(f"has an entry outside its own folder, {name}")


def _is_outside(name: str) -> bool:
    path = PureWindowsPath(name)  # which understands both kinds of separator
    return bool(path.anchor) or ".." in path.parts


def ends_as_zip(content: Any) -> bool:
    """Whether Python, which finds a zip from its end, could open one whatever comes before it."""
    stream = as_stream(content)
    if not zipfile.is_zipfile(stream):
        return False
    # A zip's end record can also be visible in the compressed stream or pickle that holds it.
    with suppress(zipfile.BadZipFile):
        _central_directory_offset(stream)
        return bool(zipfile.ZipFile(stream).infolist())
    return False


def open_zip(content: Any, log: ProblemLog) -> zipfile.ZipFile:
    """The archive, after making sure that PyTorch's reader would see the same entries."""
    stream = as_stream(content)
    offset = _central_directory_offset(stream)
    archive = zipfile.ZipFile(stream)
    names = [entry.orig_filename for entry in archive.infolist()]
    log.spend("entries", len(names))
    stream.seek(0)
    # Python reads the central directory before the end record, and PyTorch the one at `offset`.
    if stream.read(2) == b"PK" and offset != archive.start_dir:
        log.inconclusive("lists its entries in a place where two zip readers would disagree")
    for name, count in Counter(name.lower() for name in names).items():
        if count > 1:
            log.inconclusive(
                f"has {count} entries named {name}, and libraries differ on which they read"
            )
    for entry in archive.infolist():
        _check_entry_name(entry.orig_filename, log)
        if PureWindowsPath(entry.filename) != PureWindowsPath(entry.orig_filename):
            log.inconclusive(f"has an entry with two names, {entry.filename}")
        if stat.S_ISLNK(entry.external_attr >> 16):
            log.inconclusive(f"has an entry that is a link, {entry.filename}")
    return archive


def open_entry(archive: zipfile.ZipFile, entry: zipfile.ZipInfo) -> Any:
    """Open a stored or deflated entry. Python decompresses others with no memory limit."""
    if entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise ValueError("it is neither stored nor deflated")
    return archive.open(entry)


def read_entry(archive: zipfile.ZipFile, entry: zipfile.ZipInfo, log: ProblemLog) -> bytes:
    log.spend("unpacked bytes", check_entry_size(entry.file_size))
    with open_entry(archive, entry) as stream:
        return bytes(stream.read(entry.file_size + 1))


def _central_directory_offset(stream: Any) -> int | None:
    """The central directory's offset according to the end records, or None if they conflict."""
    stream.seek(0, 2)
    stream.seek(start := max(0, stream.tell() - 2**17))
    tail = stream.read()
    if (end := tail.rfind(b"PK\x05\x06", 0, len(tail) - _END_BYTES + 4)) < 0:
        raise ValueError("it is cut short, or is not a zip")
    size, offset = struct.unpack_from("<II", tail, end + 12)
    locator = end - _LOCATOR_BYTES
    if locator >= _END64_BYTES and tail.startswith(b"PK\x06\x07", locator):
        size, offset = struct.unpack_from("<QQ", tail, locator - _END64_BYTES + 40)
        if struct.unpack_from("<Q", tail, locator + 8)[0] != start + locator - _END64_BYTES:
            offset = None
    if size > _MAX_DIRECTORY_BYTES:
        raise LimitExceededError("its list of entries is over the limit of 8 MB")
    return offset  # type: ignore[no-any-return]
