"""What a log says about its environment and its layout, fitted to a policy."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import gymnasium as gym
import numpy as np

from rlaudit.policies.policy import Policy
from rlaudit.policies.spaces import Array, Joined, Space, is_image, shape_of
from rlaudit.trajectories.trajectories import Trajectories, Trajectory
from rlaudit.worlds.arcade import register_arcade
from rlaudit.worlds.environment import Environment, EnvLike, environment_for, settings_from_file

_HARMLESS_WRAPPERS = {"RecordEpisodeStatistics", "RecordVideo", "RecordEpisodes", "Monitor"}


def environment_with_log(
    policy: Policy, env: EnvLike | None, kwargs: Mapping[str, Any] | None, log: Trajectories
) -> Environment:
    """`environment_for`, with the log's settings if that is the environment that the log names.

    The user's settings come first, and then those in the policy's own files.
    """
    name = env or policy.origin.env
    if not isinstance(name, str) or name != log.env or ":" in name:
        return environment_for(policy, env, kwargs)
    if kwargs is None and not policy.origin.env_kwargs:
        register_arcade(name)
        usual = gym.registry[name].kwargs if name in gym.registry else {}
        changed = {k: v for k, v in log.env_kwargs.items() if k not in usual or v != usual[k]}
        kwargs = settings_from_file(changed, log.name) or None
    environment = environment_for(policy, env, kwargs)
    if wrappers := [each for each in log.env_wrappers if each not in _HARMLESS_WRAPPERS]:
        notice = (
            f"{log.name} was recorded inside {', '.join(wrappers)[:200]}, which rlaudit does not "
            "apply. To play as it was recorded, pass a function as --env module:attribute."
        )
        return replace(environment, notices=(*environment.notices, notice))
    return environment


def logged_observations(episode: Trajectory, space: Space) -> Array:
    """The episode's observations, with any grid that its reader took for an image put back."""
    observations = episode.observations
    if not (episode.layout_guessed and isinstance(space, Joined)):
        return observations
    for key, part in space.parts.items():
        shape = shape_of(part)
        was_moved = part.dtype == np.uint8 and len(shape) == 3 and shape[2] < shape[0]
        if was_moved and not is_image(part) and observations.shape[1:] == space.shape:
            observations = observations.copy()
            grids = observations[:, space.columns[key]].reshape(-1, shape[2], *shape[:2])
            observations[:, space.columns[key]] = np.moveaxis(grids, 1, -1).reshape(len(grids), -1)
    return observations
