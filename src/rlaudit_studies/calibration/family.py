"""A family: cases of one kind, which are innocent or guilty by construction."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Protocol

from rlaudit.core.results import Verdict
from rlaudit.core.seeds import Seed
from rlaudit_studies.calibration.records import Case


@dataclass(frozen=True)
class Family:
    audit: Literal["ownership", "trace", "privacy", "backdoor", "monitor"]
    name: str
    """Unique in the study. `--task` takes it, and it decides the family's seeds."""
    description: str
    """One sentence."""
    groups: int
    """How often `run` is called. Groups share no policy, and each is saved as it ends."""
    run: Callable[[Seed, float, Path], Iterable[Case]]
    """The cases of one group, from its seed, alpha and a scratch folder of its own."""
    fair: bool = True
    """Whether the audit is given enough to clear these cases, so that `no_finding` is expected."""
    guilty: bool = False
    """Guilty cases measure power, and are reported apart."""
    spoiled: bool = False
    """Guilty cases with a user's mistake in the inputs. They must not get `no_finding`."""
    revision: int = 1
    """Raise it when the family or its audit changes, so that saved groups are run again."""


class Outcome(Protocol):
    @property
    def verdict(self) -> Verdict: ...

    @property
    def p_value(self) -> float | None: ...


def case_of(
    result: Outcome,
    *,
    policy: object = "",
    row: str = "",
    guilty: bool = False,
    spoiled: bool = False,
) -> Case:
    """The case for an audit's result.

    Args:
        result: What the audit returned.
        policy: Tells independent policies within a group apart. By default the whole group is one
            cluster. Cases that share an owner, an agent or data must have the same value.
        row: Gives the case a row of its own under the family's name, so that policies that are
            costly to train can serve several tests.
        guilty: Marks a guilty case in a family that also has innocent ones.
        spoiled: Likewise, for a guilty case with a mistake in its inputs.
    """
    return Case(
        test=row,
        cluster=str(policy),
        verdict=result.verdict,
        p_value=result.p_value,
        guilty=guilty,
        spoiled=spoiled,
    )


def group_number(seed: Seed) -> int:
    """Which of a family's groups got `seed`, from 0, for a family whose groups differ."""
    return seed.path[1]
