"""Licensees' names, which are the user's text, and the files that are named after them."""

import re
import unicodedata
from collections.abc import Sequence

from rlaudit.core.errors import InputError, one_line

_MAX_NAME_CHARACTERS = 120
_MAX_FILE_NAME_BYTES = 240
# Characters and names that some file system forbids or reserves, and the escape character itself.
_UNSAFE = re.compile(
    r"""[/\\:*?"<>|%]|^[.\-~ ]|[. ]$|^(?=(?:con|prn|aux|nul|com\d|lpt\d)(?:\.|$))\w""", re.I
)


def file_name(licensee: str, suffix: str) -> str:
    """The name, with whatever could leave the folder or is unsafe in a file name written as %XX."""
    if not (isinstance(licensee, str) and licensee.strip()):
        raise InputError("A licensee's name is empty, or is not text. Give each one a name.")
    if any(unicodedata.category(character) in ("Cc", "Cs") for character in licensee):
        raise InputError(f"The name {licensee[:40]!r} holds a control character. Retype it.")
    name = _UNSAFE.sub(lambda found: f"%{ord(found[0]):02X}", licensee) + suffix
    if len(licensee) > _MAX_NAME_CHARACTERS or len(name.encode()) > _MAX_FILE_NAME_BYTES:
        raise InputError(f"'{one_line(licensee, limit=40)}' is too long for a file. Shorten it.")
    return name


def normalized_name(name: str) -> str:
    """Some file systems treat names as equal if they differ in case or in Unicode form."""
    return unicodedata.normalize("NFKC", name).casefold().strip()


def check_distinct(licensees: Sequence[str]) -> None:
    seen: dict[str, str] = {}
    for name in licensees:
        if normalized_name(name) in seen:
            raise InputError(
                f"'{seen[normalized_name(name)]}' and '{name}' are too alike to name two copies. "
                "Give each licensee a name of its own."
            )
        seen[normalized_name(name)] = name
