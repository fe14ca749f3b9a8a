"""Recognising a column or label that says which person made an episode."""

import re
from collections.abc import Sequence
from typing import TYPE_CHECKING

from rlaudit.trajectories.trajectories import Array, Trajectories

if TYPE_CHECKING:
    from rlaudit.trajectories.tables.cells import RawTable

_PERSON = (
    "patient|subject|subj|person|participant|individual|user|customer|client|student|learner|"
    "employee|worker|operator|teleoperator|demonstrator|driver"
)
_ID = "id|uid|uuid|guid|identifier|no|nr|num|number|key|code|name|hash|idx|index"
_NAME = re.compile(
    rf"(anon|anonymi[sz]ed|hashed|pseudo|study|unique)?"
    rf"(({_PERSON})({_ID})?|id({_PERSON})|(pat|pt|member|account|player)({_ID})|pid|mrn)"
    r"|medicalrecord(no|number)|nhs(no|number)"
)


def is_person_column(name: str) -> bool:
    """Whether `name` is like patient_id, SubjectID or MRN, whatever its case and punctuation."""
    return bool(_NAME.fullmatch(re.sub(r"[\W_]", "", name[:200].casefold())))


def person_column(table: "RawTable", rows: Array) -> str | None:
    """The first column that names people, if one of them made several of the episodes.

    Args:
        table: The table as it was read.
        rows: The index of one row of each episode.
    """
    for position, name in enumerate(table.header.names):
        if position in table.columns and is_person_column(name):
            codes, ids = table.ids(position)
            if _has_repeats([ids[code] for code in codes[rows]]):
                return name
    return None


def person_label(episodes: Trajectories) -> str | None:
    """The first label or source column that names people, some of whom have several episodes."""
    for name in filter(is_person_column, episodes[0].labels):
        if _has_repeats([episode.labels.get(name, "") for episode in episodes]):
            return name
    return episodes.person_column


def _has_repeats(people: Sequence[str]) -> bool:
    """The log of a single person cannot be split by person, so it does not count."""
    known = [person for person in people if person != ""]
    return 1 < len(set(known)) < len(known)
