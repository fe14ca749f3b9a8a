"""The errors that users are meant to see."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager

OUT_OF_MEMORY = (
    "rlaudit ran out of memory. Free some, raise the memory limit, use fewer --workers, "
    "or audit a sample of the data."
)


class InputError(ValueError):
    """Bad input. The message is one line that names the cause and the fix."""


class ReadBackError(InputError):
    """A file was not written, because it failed its check when read back. The exit status is 3."""


def one_line(text: object, limit: int | None = None) -> str:
    """`text` without line breaks or control characters, which a terminal would obey."""
    line = " ".join(str(text).split())
    line = "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in line)
    return line if limit is None or len(line) <= limit else line[: limit - 3] + "..."


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, OSError):
        return error.errno == errno.ENOMEM
    if isinstance(error, RuntimeError):
        # PyTorch has no exception type for a failed allocation on the CPU.
        return "DefaultCPUAllocator" in str(error) or type(error).__name__ == "OutOfMemoryError"
    return isinstance(error, MemoryError)


@contextmanager
def as_input_error(what: str, fix: str) -> Iterator[None]:
    """Report any exception inside the block as an `InputError` that names `what` and the `fix`.

    This is for parsing untrusted bytes and for calling the user's code, where the possible
    exceptions cannot be listed.
    """
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        if is_out_of_memory(error):
            raise InputError(OUT_OF_MEMORY) from error
        reason = one_line(f"{type(error).__name__}: {error}", limit=160)
        raise InputError(f"{what} ({reason}). {fix}") from error
