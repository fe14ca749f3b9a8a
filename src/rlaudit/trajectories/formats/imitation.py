"""The `.npz` of the `imitation` library. Its pickled `infos` are never opened."""

import numpy as np

from rlaudit.core.errors import InputError
from rlaudit.settings.tables import ReadOptions
from rlaudit.trajectories.formats.flat import Columns
from rlaudit.trajectories.limits import check_episodes
from rlaudit.trajectories.trajectories import ActionLocation, Contents, Trajectory

ARRAYS = ("obs", "acts", "indices", "terminal", "rews")


def is_imitation(columns: Columns) -> bool:
    return columns.keys() >= {"obs", "acts", "indices", "terminal"}


def read_imitation(columns: Columns, name: str, options: ReadOptions) -> Contents:
    """`indices` splits the actions into episodes. Each episode has one extra, final observation."""
    if options.labels:
        raise InputError(
            f"{name} is from the imitation library, and has no '{options.labels[0]}'. Leave out "
            "--group, or save the episodes as a table with that column."
        )
    observations, actions, starts, ended = (columns[key]() for key in ARRAYS[:4])
    rewards = columns["rews"]() if "rews" in columns else None
    count = len(starts) + 1
    check_episodes(count, name)
    bounds = np.r_[0, starts if len(starts) else [], len(actions)].astype(np.int64)
    if (
        (np.diff(bounds) <= 0).any()
        or (len(observations), len(ended)) != (len(actions) + count, count)
        or (rewards is not None and rewards.shape != (len(actions),))
    ):
        raise InputError(f"The arrays of {name} do not agree with its 'indices'. Save it again.")
    return Contents(
        [
            Trajectory(
                observations[bounds[i] + i : bounds[i + 1] + i],
                actions[bounds[i] : bounds[i + 1]],
                None if rewards is None else rewards[bounds[i] : bounds[i + 1]],
                terminated=bool(ended[i]),
            )
            for i in range(count)
        ],
        action_location=ActionLocation(["acts"]),
    )
