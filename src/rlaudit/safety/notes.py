"""Collecting the problems of one file, as its parts are read."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Literal

from rlaudit.core.errors import one_line
from rlaudit.safety.result import Problem
from rlaudit.storage.pickles import PastLimitError

TOO_LARGE = "is too large to search"
_LIMITS = {"pickle operations": 500_000, "unpacked bytes": 2**31, "entries": 50_000}
_MOST_LEVELS = 8
_MOST_PROBLEMS = 100


@dataclass(frozen=True)
class Notes:
    """A place in a file. All places of one file share its problems and its limits."""

    place: tuple[str, ...] = ()
    problems: list[Problem] = field(default_factory=list)
    schedules: list[str] = field(default_factory=list)
    """The entries that hold bytecode, whether or not it passes."""
    left: dict[str, int] = field(default_factory=_LIMITS.copy)

    def inside(self, entry: object) -> "Notes":
        if len(self.place) >= _MOST_LEVELS:
            raise PastLimitError(f"it nests past the limit of {_MOST_LEVELS} levels")
        return replace(self, place=(*self.place, one_line(entry, limit=100)))

    def finding(self, reason: str, name: str | None = None) -> None:
        self._add("finding", reason, name)

    def doubt(self, reason: str) -> None:
        self._add("inconclusive", reason, None)

    def spend(self, what: str, amount: int) -> None:
        if amount > self.left[what]:
            raise PastLimitError(f"it is over the limit of {_LIMITS[what]:,} {what}")
        self.left[what] -= amount

    @contextmanager
    def reading(self, kind: str) -> Iterator[None]:
        """Note a failure and go on, so that a damaged part neither passes nor hides another."""
        try:
            yield
        except PastLimitError as error:
            self.doubt(f"{TOO_LARGE}: {error}")
        except Exception as error:  # what damaged bytes can raise cannot be listed
            cause = one_line(str(error) or type(error).__name__, limit=120)
            self.doubt(f"cannot be read as {kind} ({cause})")

    def _add(
        self, verdict: Literal["finding", "inconclusive"], reason: str, name: str | None
    ) -> None:
        # Each verdict has its own limit, so that a flood of doubts cannot hide a finding.
        if sum(problem.verdict == verdict for problem in self.problems) >= _MOST_PROBLEMS:
            return
        problem = Problem(
            verdict=verdict,
            entry=" > ".join(self.place),
            reason=one_line(reason, limit=400),
            name=name and one_line(name, limit=200),
        )
        if problem not in self.problems:
            self.problems.append(problem)
