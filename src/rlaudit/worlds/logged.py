"""Applying a log's recorded environment settings and observation layout to a policy."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, TypeGuard

import gymnasium as gym
import numpy as np

from rlaudit.core.errors import InputError, one_line
from rlaudit.policies.policy import Policy
from rlaudit.policies.spaces import Array, Joined, Space, is_image, network_shape, shape_of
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


def has_inputs_by_name(space: Space | None, data: Trajectories) -> TypeGuard[Joined]:
    """Whether a policy's inputs are to be matched to the features of `data` by their names."""
    if not isinstance(space, Joined) or not data[0].features:
        return False
    if all(name in data[0].features for name in space.parts):
        return True
    # Other names are matched by position if the sizes agree. Otherwise `features_for` explains.
    return data[0].observations.shape[1:] != space.shape


def features_for(space: Joined, episode: Trajectory, source: str) -> dict[str, Any]:
    """The episode's feature for each input of `space`. Videos are not decoded yet."""
    features = {}
    for name, part in space.parts.items():
        label = one_line(name, limit=100)
        if name not in episode.features:
            raise InputError(
                f"The policy takes '{label}', but {source} has only "
                f"{one_line(', '.join(episode.features), limit=300)}. Give the dataset that it was "
                "trained on, with the same feature names."
            )
        values = episode.features[name]
        shapes = [shape_of(part)]
        if is_image(part):
            channels, height, width = network_shape(part)
            shapes = [(height, width, channels), (channels, height, width)]
        if values.shape not in [(len(episode), *shape) for shape in shapes]:
            raise InputError(
                f"'{label}' in episode {episode.id} of {source} has shape {values.shape}, but the "
                f"policy needs {(len(episode), *shapes[0])}. Give the dataset that it was "
                "trained on."
            )
        if isinstance(values, np.ndarray) and not np.isfinite(values).all():
            raise InputError(
                f"'{label}' in episode {episode.id} of {source} has NaN or infinite values. "
                "Repair or remove that episode."
            )
        features[name] = values
    return features


def joined_by_name(
    space: Joined, data: Trajectories, max_values: int | None = None
) -> Trajectories:
    """`data` with the observations that `space` names, subsampled to at most `max_values`."""
    stride = 1 if max_values is None else math.ceil(data.steps * space.shape[0] / max_values)
    episodes = []
    start = 0
    for episode in data:
        steps = np.arange(start, len(episode), stride)
        start = (start - len(episode)) % stride
        if len(steps):
            features = features_for(space, episode, data.name)
            episodes.append(
                replace(
                    episode,
                    observations=space.join({name: x[steps] for name, x in features.items()}),
                    actions=episode.actions[steps],
                    rewards=None if episode.rewards is None else episode.rewards[steps],
                    times=None if episode.times is None else episode.times[steps],
                    layout_guessed=False,
                    features={},
                )
            )
    warnings = [text for text in data.warnings if text != data.unread_warning]
    if stride > 1:
        warnings.append(f"To limit memory, one step in {stride:,} of {data.name} was used.")
    joined = data.subset(episodes, data.name)
    joined.sha256 = data.sha256
    joined.observation_names = ()
    joined.warnings = tuple(warnings)
    joined.unread_warning = None
    return joined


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
