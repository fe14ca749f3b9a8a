"""Size limits for trajectory files. Each is checked before the memory is allocated."""

from pathlib import Path

from rlaudit.core.errors import InputError

MAX_BYTES = 8 * 2**30
MAX_EPISODES = 1_000_000
MAX_EXPANSION = 500
"""The largest ratio of decoded size to file size, which stops decompression bombs."""
MAX_NESTING = 8
ALWAYS_ALLOWED = 64 * 2**20
"""Data of up to this many bytes is exempt from `MAX_EXPANSION`."""


class MemoryBudget:
    """Counts the bytes that reading `files` will allocate, and raises an error past a limit."""

    def __init__(self, name: object, *files: Path) -> None:
        self.name = name
        self.stored = sum(file.stat().st_size for file in files)
        self.spent = 0

    def spend(self, size: int) -> None:
        self.spent += max(size, 0)
        if self.spent > MAX_BYTES:
            raise InputError(
                f"{self.name} expands past the limit of {MAX_BYTES // 2**30} GB. "
                "Audit a sample of it."
            )
        if self.spent > max(ALWAYS_ALLOWED, MAX_EXPANSION * self.stored):
            raise InputError(
                f"{self.name} expands past the limit of {MAX_EXPANSION} times its size. "
                "If it is not damaged, save it without compression."
            )


def check_size(name: object, *files: Path) -> None:
    """Apply the limit to files that are read into memory whole."""
    budget = MemoryBudget(name, *files)
    budget.spend(budget.stored)


def check_episodes(count: int, name: object) -> None:
    if count > MAX_EPISODES:
        raise InputError(
            f"{name} has {count:,} episodes, past the limit of {MAX_EPISODES:,}. "
            "Check where they end, or audit a sample."
        )


def check_nesting(depth: int, name: object) -> None:
    if depth > MAX_NESTING:
        raise InputError(
            f"{name} nests its values past the limit of {MAX_NESTING} levels. Flatten them."
        )
