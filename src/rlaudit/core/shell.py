"""Quoting for the commands and flags that rlaudit prints for the user to paste."""

import os
import shlex


def quote(argument: object) -> str:
    """`argument` as one word for the shell, in a form that survives being shown on one line.

    Terminals and pages merge runs of spaces and hide control characters. Text that has either is
    written with the escapes of `$'...'`, which Bash, Zsh and POSIX.1-2024 shells read.
    """
    text = str(argument)
    if text.isprintable() and "  " not in text:
        return shlex.quote(text)
    return "$'" + "".join(map(_escape, text)) + "'"


def _escape(character: str) -> str:
    if character.isprintable() and character not in " '\\":
        return character
    return "".join(f"\\{byte:03o}" for byte in os.fsencode(character))
