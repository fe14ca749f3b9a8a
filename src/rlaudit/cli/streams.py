"""Standard output and error that survive a broken pipe, as with `| head`."""

import io
import os
import sys
from typing import Any, Literal


class Pipe(io.FileIO):
    """Drops what is written once nobody reads, so that the command still writes its files."""

    is_broken = False

    def write(self, content: Any) -> int:
        try:
            return super().write(content)
        except BrokenPipeError:
            self.is_broken = True
            with open(os.devnull, "wb") as nowhere:  # noqa: PTH123
                os.dup2(nowhere.fileno(), self.fileno())
            return super().write(content)


def ignore_broken_pipe(name: Literal["stdout", "stderr"]) -> Pipe | None:
    """Replace a standard stream with a `Pipe`, unless it is a terminal or was closed."""
    stream = getattr(sys, name)
    if stream is None or stream.isatty():
        return None
    pipe = Pipe(stream.fileno(), "w", closefd=False)
    text = io.TextIOWrapper(
        io.BufferedWriter(pipe), stream.encoding, stream.errors, line_buffering=True
    )
    setattr(sys, name, text)
    return pipe
