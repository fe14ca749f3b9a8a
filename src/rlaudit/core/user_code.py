"""Code that the user names as `module:attribute`. Never call this with text from a file."""

import importlib
import os
import re
import sys
from functools import reduce
from pathlib import Path
from typing import Any

from rlaudit.core.errors import as_input_error

_NAME = re.compile(r"[^\W\d][\w.]*:[^\W\d][\w.]*")


def names_code(text: str) -> bool:
    return _NAME.fullmatch(text) is not None and not os.path.exists(text)


def import_from_here() -> None:
    if str(Path.cwd()) not in sys.path:
        sys.path.insert(0, str(Path.cwd()))


def import_named(text: str) -> Any:
    module, attribute = text.split(":")
    import_from_here()
    with as_input_error(
        f"{text} could not be imported", "Check the name, and run from its folder."
    ):
        return reduce(getattr, attribute.split("."), importlib.import_module(module))
