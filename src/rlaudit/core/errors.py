"""The one error that users are meant to see."""

from collections.abc import Iterator
from contextlib import contextmanager


class InputError(ValueError):
    """Bad input. The message is one line that names the cause and the cure."""


def one_line(text: object, limit: int | None = None) -> str:
    """`text` without line breaks or control characters, which a terminal would obey."""
    line = " ".join(str(text).split())
    line = "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in line)
    return line if limit is None or len(line) <= limit else line[: limit - 3] + "..."


@contextmanager
def blaming(what: str, cure: str) -> Iterator[None]:
    """Report any failure inside the block as the input's fault.

    For parsing untrusted bytes and for calling the user's code, where the possible exceptions
    cannot be listed.
    """
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        reason = one_line(f"{type(error).__name__}: {error}", limit=160)
        raise InputError(f"{what} ({reason}). {cure}") from error
