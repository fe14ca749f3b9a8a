"""What the pickles in a file would call, if its own library loaded it."""

import base64
import io
import mmap
import re
import zipfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from rlaudit.core.errors import InputError
from rlaudit.policies.formats.d3rlpy import is_bundle
from rlaudit.policies.formats.tensors import (
    MAX_BYTES,
    OLD_MAGIC,
    OLD_PICKLES,
    open_zip,
    read_entry,
)
from rlaudit.storage.pickles import Names, PastLimitError, parse_json, survey, unpickle

BYTECODE = "cloudpickle (a function stored as bytecode)"
UNSEARCHED = "(perhaps more, past the limits of the search)"
_MOST_OPERATIONS = 100_000
_MOST_BYTES = 2**27
_TEXT_PICKLE = re.compile(rb"c[\w.]+\n|\([dlci]")


def foreign_callables(paths: Iterable[Path]) -> list[str]:
    """The dotted names, as far as the files can be read. A damaged part hides no other part."""
    search = _Search()
    for path in paths:
        with (
            suppress(OSError, ValueError),
            path.open("rb") as file,
            mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content,
        ):
            search.look(file if content[:2] == b"PK" else content, levels=3)
    foreign = search.names.foreign
    # Stable-Baselines3 stores schedules as bytecode, which takes a dozen of cloudpickle's helpers.
    code = [name for name in foreign if name.startswith("cloudpickle.")]
    named = sorted({*foreign} - {*code})
    return named + [BYTECODE] * bool(code) + [UNSEARCHED] * search.cut_short


class _Search:
    def __init__(self) -> None:
        self.names, self.cut_short, self._bytes = Names(), False, 0

    def look(self, stream: Any, levels: int) -> None:
        start = stream.read(32)
        stream.seek(0)
        with self._going_on():
            if start.startswith(b"PK"):
                self._in_zip(stream, levels)
            elif start.startswith(b"\x80") or _TEXT_PICKLE.match(start):
                for _ in range(OLD_PICKLES if OLD_MAGIC in start else 1):
                    self._survey(stream)
                if is_bundle(start) and levels and stream.tell() < MAX_BYTES:
                    stream.seek(0)
                    self.look(io.BytesIO(unpickle(stream.read())["torch"]), levels - 1)

    @contextmanager
    def _going_on(self) -> Iterator[None]:
        """Damage would stop the file's own library too, and the readers report it."""
        try:
            yield
        except Exception as error:
            self.cut_short |= isinstance(error, PastLimitError | InputError)

    def _survey(self, stream: Any) -> None:
        if self.names.operations > _MOST_OPERATIONS:
            raise PastLimitError
        survey(stream, self.names)

    def _in_zip(self, stream: Any, levels: int) -> None:
        archive = open_zip(stream, "")
        for entry in archive.infolist() if levels else ():
            name = entry.filename.rpartition("/")[2]
            if name != "data" and not name.endswith((".pth", ".pkl")):
                continue
            readable = entry.compress_type in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)
            if not readable or self._bytes + entry.file_size > _MOST_BYTES:
                self.cut_short = True
                continue
            self._bytes += entry.file_size
            with self._going_on():
                content = read_entry(archive, entry.filename)
                if name != "data":
                    self.look(io.BytesIO(content), levels - 1)
                    continue
                for value in parse_json(content).values():
                    if isinstance(value, dict) and ":serialized:" in value:
                        with self._going_on():
                            self._survey(io.BytesIO(base64.b64decode(value[":serialized:"])))
