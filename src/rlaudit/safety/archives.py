"""Opening a zip, and making sure that PyTorch's reader would see the same entries as Python's."""

import struct
import zipfile
from collections import Counter
from pathlib import PureWindowsPath
from typing import Any

from rlaudit.safety.notes import Notes
from rlaudit.storage.pickles import PastLimitError

MOST_ENTRY_BYTES = 2**29
_MOST_LISTING_BYTES = 2**23
_END_BYTES, _LOCATOR_BYTES, _END64_BYTES = 22, 20, 56


def open_archive(stream: Any, notes: Notes) -> zipfile.ZipFile:
    offset = _listing_offset(stream)
    archive = zipfile.ZipFile(stream)
    names = [entry.orig_filename for entry in archive.infolist()]
    notes.spend("entries", len(names))
    stream.seek(0)
    # Python takes the listing that precedes the end of the file, and PyTorch the one at `offset`.
    if stream.read(2) == b"PK" and offset != archive.start_dir:
        notes.doubt("lists its entries in a place where two zip readers would disagree")
    for name, count in Counter(name.lower() for name in names).items():
        if count > 1:
            notes.doubt(
                f"has {count} entries named {name}, and libraries differ on which they read"
            )
    for entry in archive.infolist():
        named = PureWindowsPath(entry.orig_filename)
        if named.anchor or ".." in named.parts:
            notes.doubt(f"has an entry outside its own folder, {entry.orig_filename}")
        elif PureWindowsPath(entry.filename) != named:
            notes.doubt(f"has an entry with two names, {entry.filename}")
    return archive


def open_entry(archive: zipfile.ZipFile, entry: zipfile.ZipInfo) -> Any:
    """Python unpacks the other methods without a limit on memory."""
    if entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise ValueError("it is neither stored nor deflated")
    return archive.open(entry)


def read_entry(archive: zipfile.ZipFile, entry: zipfile.ZipInfo, notes: Notes) -> bytes:
    if entry.file_size > MOST_ENTRY_BYTES:
        raise PastLimitError(f"it expands past the limit of {MOST_ENTRY_BYTES // 2**20} MB")
    notes.spend("unpacked bytes", entry.file_size)
    with open_entry(archive, entry) as stream:
        return bytes(stream.read(entry.file_size + 1))


def _listing_offset(stream: Any) -> int | None:
    """Where the end of the archive says that its listing is, or None if it contradicts itself."""
    stream.seek(0, 2)
    stream.seek(start := max(0, stream.tell() - 2**17))
    tail = stream.read()
    if (end := tail.rfind(b"PK\x05\x06", 0, len(tail) - _END_BYTES + 4)) < 0:
        raise ValueError("it is cut short, or is no zip")
    size, offset = struct.unpack_from("<II", tail, end + 12)
    if (locator := end - _LOCATOR_BYTES) >= _END64_BYTES and tail.startswith(
        b"PK\x06\x07", locator
    ):
        size, offset = struct.unpack_from("<QQ", tail, locator - _END64_BYTES + 40)
        if struct.unpack_from("<Q", tail, locator + 8)[0] != start + locator - _END64_BYTES:
            offset = None
    if size > _MOST_LISTING_BYTES:
        raise PastLimitError("its list of entries is over the limit of 8 MB")
    return offset  # type: ignore[no-any-return]
