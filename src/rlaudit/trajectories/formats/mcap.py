"""MCAP recordings, such as ROS 2 bags, as a table in which each numeric field is a column.

There is one row for each message of the first action column or, without actions, of the first
observation column. Every other column holds its latest value at that time (a zero-order hold).
"""

import re
from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path

import numpy as np
import pyarrow as pa

from rlaudit.core.errors import InputError, one_line
from rlaudit.settings.tables import ReadOptions
from rlaudit.trajectories.formats.mcap_messages import Topic, decoder_for, messages
from rlaudit.trajectories.limits import MemoryBudget
from rlaudit.trajectories.tables.cells import RawTable
from rlaudit.trajectories.tables.columns import Header
from rlaudit.trajectories.tables.episodes import table_episodes
from rlaudit.trajectories.trajectories import Array, Contents

MAX_FIELDS = 2000
MAX_NAME_CHARACTERS = 200
_MAX_AGE_IN_PERIODS = 10
"""A value that is held for longer than this many of its topic's usual intervals is out of date."""
_TIME = "time"


@dataclass(frozen=True)
class _Series:
    """One field's values, and the times in nanoseconds at which they were logged."""

    times: "array[int]" = field(default_factory=lambda: array("Q"))
    values: "array[float]" = field(default_factory=lambda: array("d"))

    def sorted(self) -> tuple[Array, Array]:
        order = np.argsort(self.times, kind="stable")
        return np.array(self.times, np.int64)[order], np.array(self.values)[order]


def read_mcap(path: Path, files: list[Path], options: ReadOptions) -> Contents:
    """The table in `path` or, if that is a bag's folder, in all its `files` together."""
    if options.preprocess is not None:
        raise InputError(f"{path} is MCAP, which cannot be preprocessed. Leave out --preprocess.")
    observed, acted = _listed(options.observation_columns), _listed(options.action_columns)
    step = None if options.step_column in (None, "none", _TIME) else options.step_column
    others = [
        *_listed(options.episode_column),
        *_listed(step),
        *_listed(options.reward_column),
        *options.labels,
    ]
    budget = MemoryBudget(path, *files)
    series, topics = _read_series(files, [*observed, *acted, *others], budget)
    listed = one_line(", ".join(topics[:60]) or "none", limit=300)
    if not observed or not (acted or options.observations_only):
        flag = "--action-columns" if observed else "--observation-columns"
        raise InputError(
            f"{path} is an MCAP recording, with the topics {listed}. Name the fields to read, as "
            f"in {flag} /joint_states.position."
        )

    def expand(selectors: Sequence[str]) -> list[str]:
        return [name for each in selectors for name in _fields(each, list(series), listed, path)]

    observations, actions = expand(observed), expand(acted)
    clock = (actions or observations)[0]
    # A field that is named for two roles is one column, which the table's checks then refuse.
    columns, warnings = _aligned(
        {name: series[name] for name in [*observations, *actions, *expand(others)]}, clock, budget
    )
    if options.episode_column is None:
        columns["episode"] = np.zeros(len(columns[_TIME]), np.int64)
    table = RawTable(
        Header(list(columns), path),
        {i: pa.chunked_array([values]) for i, values in enumerate(columns.values())},
        budget,
    )
    named = replace(
        options,
        observation_columns=observations,
        action_columns=actions or None,
        step_column=step or _TIME,
    )
    found = table_episodes(table, named)
    return replace(found, warnings=[*warnings, *found.warnings], action_location=None)


def _listed(named: str | Sequence[str] | None) -> list[str]:
    if isinstance(named, str):
        return [name.strip() for name in named.split(",")]
    return list(named or ())


def _dotted(name: str) -> str:
    """Equal for `/imu.orientation`, `imu/orientation` and `IMU.orientation`, with a final dot."""
    return "".join(f"{word}." for word in re.findall(r"[^\s./\[\]]+", name.casefold()))


def _read_series(
    files: list[Path], selectors: list[str], budget: MemoryBudget
) -> tuple[dict[str, _Series], list[str]]:
    """The fields of every topic that a selector may name, and the names of all topics."""
    prefixes = [_dotted(selector).partition("*") for selector in selectors]

    @cache
    def decoder(topic: Topic) -> Callable[[bytes], dict[str, float]] | None:
        topics[topic.name] = None
        name = _dotted(topic.name)
        for prefix, wildcard, _ in prefixes:
            if prefix.startswith(name) or (wildcard and name.startswith(prefix)):
                return decoder_for(topic, budget)
        return None

    series: dict[str, _Series] = {}
    topics: dict[str, None] = {}
    for file in files:
        for topic, message in messages(file, budget):
            if (decode := decoder(topic)) is None:
                continue
            for name, value in decode(message.data).items():
                if name not in series:
                    _check_new_field(name, len(series), budget.name)
                    series[name] = _Series()
                series[name].times.append(message.log_time)
                series[name].values.append(value)
    return series, list(topics)


def _check_new_field(name: str, count: int, path: object) -> None:
    if count >= MAX_FIELDS or len(name) > MAX_NAME_CHARACTERS:
        raise InputError(
            f"The chosen topics of {path} are past the limit of {MAX_FIELDS:,} fields, or of "
            f"{MAX_NAME_CHARACTERS} characters in a name. Choose fewer topics."
        )


def _fields(selector: str, names: list[str], topics: str, path: Path) -> list[str]:
    """The fields that a name, a prefix or a pattern selects, in the order of their message."""
    pattern = _dotted(selector)
    found = [name for name in names if fnmatchcase(_dotted(name), f"{pattern}*")]
    if "header." not in pattern:  # Its timestamp is no observation.
        found = [name for name in found if ".header." not in name]
    if not found:
        fields = one_line(", ".join(names[:60]), limit=400)
        known = f"the chosen topics have {fields}" if names else f"its topics are {topics}"
        raise InputError(f"{path} has no numeric field '{selector}'; {known}. Choose from those.")
    return found


def _aligned(
    series: dict[str, _Series], clock: str, budget: MemoryBudget
) -> tuple[dict[str, Array], list[str]]:
    """The columns at the times of `clock`, from when all have a value, and warnings."""
    rows = np.unique(series[clock].sorted()[0])
    last_to_start = max(series, key=lambda name: min(series[name].times))
    rows = rows[rows >= min(series[last_to_start].times)]
    if not len(rows):
        raise InputError(
            f"'{last_to_start}' in {budget.name} starts after the last '{clock}'. Choose topics "
            "that were recorded together."
        )
    budget.spend(8 * len(rows) * len(series))
    columns = {_TIME: (rows - rows[0]) / 1e9}
    stale = []
    for name, each in series.items():
        times, values = each.sorted()
        latest = np.searchsorted(times, rows, side="right") - 1
        columns[name] = values[latest]
        period = np.median(np.diff(times)) if len(times) > 1 else np.inf
        if (rows - times[latest]).max() > _MAX_AGE_IN_PERIODS * period:
            stale.append(name)
    if not stale:
        return columns, []
    return columns, [
        f"'{stale[0]}' in {budget.name} is silent for over {_MAX_AGE_IN_PERIODS} of its usual "
        "intervals, and its last value was repeated there. Check that no messages were lost."
    ]
