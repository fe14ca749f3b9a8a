"""Dependencies that installing another package may have downgraded."""

import re
from functools import cache
from importlib import metadata

from rlaudit.core.errors import InputError

MIN_GYMNASIUM = "1.2.2"

# The check runs on every use of a public name, and each lookup reads files.
version = cache(metadata.version)


def check_gymnasium() -> None:
    installed = version("gymnasium")
    if _release(installed) < _release(MIN_GYMNASIUM):
        raise InputError(
            f"rlaudit needs Gymnasium {MIN_GYMNASIUM} or later, but {installed} is installed, as "
            f"happens with d3rlpy. Run: pip install 'gymnasium>={MIN_GYMNASIUM}', or give rlaudit "
            "a virtual environment of its own."
        )


def _release(text: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", text)[:3]]
