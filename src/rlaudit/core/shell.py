"""Quoting for the commands and flags that rlaudit prints for the user to paste."""

import os
import re
import shlex


def quote(argument: object) -> str:
    """`argument` as one word for the shell, in a form that survives being shown on one line.

    Terminals and pages merge runs of spaces, so those are separated by empty quotes. They also hide
    control characters, which get the escapes of `$'...'` that Bash and Zsh read.
    """
    text = str(argument)
    if text.isprintable():
        return re.sub(r" (?= )", " ''", shlex.quote(text))
    return "$'" + "".join(map(_escape, text)) + "'"


def _escape(character: str) -> str:
    if character.isprintable() and character not in " '\\":
        return character
    return "".join(f"\\{byte:03o}" for byte in os.fsencode(character))
