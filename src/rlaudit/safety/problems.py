"""Collecting the problems of one file as its parts are read, within limits on the work."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Literal

from rlaudit.core.errors import one_line
from rlaudit.safety.result import Problem
from rlaudit.storage.pickles import LimitExceededError

LIMITS = {
    "pickle operations": 5_000_000,
    "settings values": 1_000_000,
    "unpacked bytes": 2**31,
    "entries": 50_000,
}
"""The most work that one file may need, including all that is nested in it."""
MAX_NESTING = 8
MAX_PROBLEMS = 100
"""The limit for each verdict, so that many inconclusive problems cannot crowd out a finding."""


@dataclass(frozen=True)
class ProblemLog:
    """Records problems at one location in a file. `inside` gives a log for a nested entry."""

    location: tuple[str, ...] = ()
    problems: list[Problem] = field(default_factory=list)
    bytecode_entries: list[str] = field(default_factory=list)
    """The entries that hold bytecode, whether or not it passes."""
    truncated_entries: list[str] = field(default_factory=list)
    """The entries whose check stopped at a limit."""
    described_files: set[str] = field(default_factory=set)
    """The paths of ONNX models' raw weights, and of the metadata of Zarr arrays."""
    limits: dict[str, int] = field(default_factory=LIMITS.copy)
    spent: dict[str, int] = field(default_factory=lambda: dict.fromkeys(LIMITS, 0))

    def inside(self, entry: object) -> "ProblemLog":
        if len(self.location) >= MAX_NESTING:
            raise LimitExceededError(f"it nests past the limit of {MAX_NESTING} levels")
        return replace(self, location=(*self.location, one_line(entry, limit=100)))

    def trial(self) -> "ProblemLog":
        """A log for a speculative check, whose problems may be discarded. Its work still counts."""
        return replace(self, problems=[], bytecode_entries=[], truncated_entries=[])

    def finding(self, reason: str, name: str | None = None) -> None:
        self._add("finding", reason, name)

    def inconclusive(self, reason: str, name: str | None = None) -> None:
        self._add("inconclusive", reason, name)

    def spend(self, resource: str, amount: int) -> None:
        if self.spent[resource] + amount > self.limits[resource]:
            raise LimitExceededError(
                f"it is over the limit of {self.limits[resource]:,} {resource}"
            )
        self.spent[resource] += amount

    @contextmanager
    def reading(self, kind: str) -> Iterator[None]:
        """Record a failure and continue, so that a damaged part neither passes nor hides others."""
        try:
            yield
        except LimitExceededError as error:
            self.truncated_entries.append(" > ".join(self.location))
            self.inconclusive(f"is too large to search: {error}")
        except Exception as error:  # damaged bytes can make a parser raise anything
            cause = one_line(str(error) or type(error).__name__, limit=120)
            self.inconclusive(f"cannot be read as {kind} ({cause})")

    def _add(
        self, verdict: Literal["finding", "inconclusive"], reason: str, name: str | None
    ) -> None:
        earlier = [problem for problem in self.problems if problem.verdict == verdict]
        if len(earlier) >= MAX_PROBLEMS:
            return
        problem = Problem(
            verdict=verdict,
            entry=" > ".join(self.location),
            reason=one_line(reason, limit=400),
            name=name and one_line(name, limit=200),
        )
        # Several rules may object to one name, and the first reason is enough.
        subjects = {(other.entry, other.name or other.reason) for other in earlier}
        if (problem.entry, problem.name or problem.reason) not in subjects:
            self.problems.append(problem)
