"""The observations that a policy normally receives, from play or from a log."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from gymnasium.spaces import Box, Discrete, MultiDiscrete

from rlaudit.core.errors import InputError
from rlaudit.core.results import Input
from rlaudit.core.seeds import Seed
from rlaudit.policies.fitting import logged_space
from rlaudit.policies.live import with_spaces
from rlaudit.policies.policy import TIME_FEATURE, Policy
from rlaudit.policies.spaces import Array, Space, describe, is_image, shape_of, unbounded
from rlaudit.storage.files import StrPath
from rlaudit.trajectories.loading import as_log
from rlaudit.trajectories.trajectories import Trajectories, Trajectory
from rlaudit.worlds.environment import Environment, EnvLike, environment_for
from rlaudit.worlds.logged import has_inputs_by_name, joined_by_name, logged_observations
from rlaudit.worlds.rollouts import play
from rlaudit.worlds.wrappers import time_left

StatesLike = Trajectories | StrPath | Array
"""A log: loaded, a path, or one episode's observations with the steps first."""
LONGEST_EPISODE = 5000
"""Episodes are truncated after this many steps."""
ENOUGH_STEPS = 5000
"""About how many states are played to sample a policy's normal observations."""
MAX_CAMERA_VALUES = 2**26
"""The most observed values that are decoded from a dataset with video: 256 MB as floats."""


@dataclass(frozen=True, eq=False)
class States:
    space: Space
    observations: Array
    """Concatenated episodes, in the layout that the policy takes."""
    lengths: Array
    """The steps in each episode. A log that marks no episodes is one episode."""
    returns: Array | None = None
    """Each episode's return, if the policy played them."""
    environment: Environment | None = None
    """Where more can be played, if anywhere."""
    log: Input | None = None
    warnings: tuple[str, ...] = ()
    least_deviation: Array | float = 0.0
    """A floor on each feature's standard deviation, if the policy is known to see a wider range."""
    actions: Array | None = None
    """The logged actions, if there are any, shape (steps, values)."""

    @property
    def episodes(self) -> list[Array]:
        return np.split(self.observations, np.cumsum(self.lengths)[:-1])

    @property
    def pixels(self) -> bool:
        return len(shape_of(self.space)) == 3

    @cached_property
    def deviation(self) -> Array:
        """The standard deviation of each feature."""
        deviation = self.observations.std(axis=0, dtype=np.float64)
        return np.asarray(np.maximum(deviation, self.least_deviation))

    @cached_property
    def span(self) -> Array:
        """The range of pixel values, or of each feature as it was seen."""
        if not self.pixels:
            return np.asarray(np.ptp(self.observations.astype(np.float32), axis=0))
        top = 255 if self.space.dtype == np.uint8 else self.observations.max()
        return np.array(float(top) - min(0.0, float(self.observations.min())), dtype=np.float32)


def states_for(
    policy: Policy,
    seed: Seed,
    *,
    env: EnvLike | None = None,
    env_kwargs: Mapping[str, Any] | None = None,
    states: StatesLike | None = None,
) -> tuple[Policy, States]:
    """`policy` with both of its spaces known, and the states that it normally sees.

    They are read from the log `states`, or else played from `seed` in `env` or in the environment
    that the policy's file names. Given both, the environment supplies the spaces and later play.
    """
    if states is None and env is None and policy.origin.env is None:
        raise InputError(
            f"{policy.origin.name} does not name its environment. Pass --env, or a log of its "
            "observations as --states."
        )
    environment = None
    if states is None or env is not None:
        environment = environment_for(policy, env, env_kwargs)
        policy = with_spaces(policy, environment.observation_space, environment.action_space)
        if states is None:
            return policy, played_states(policy, environment, seed)
    if isinstance(states, np.ndarray):
        episode = Trajectory(states, np.zeros((len(np.atleast_1d(states)), 0)))
        states = Trajectories([episode], name="the array of states", observations_only=True)
    data = as_log(states)
    if has_inputs_by_name(policy.observation_space, data):
        has_cameras = any(map(is_image, policy.observation_space.parts.values()))
        data = joined_by_name(
            policy.observation_space, data, MAX_CAMERA_VALUES if has_cameras else None
        )
    space = logged_space(policy, data[0].observations)
    episodes = [logged_observations(episode, space) for episode in data]
    if (
        environment
        and TIME_FEATURE in policy.origin.wrappers
        and _lacks_time_feature(episodes[0], space)
    ):
        episodes = [np.c_[x, time_left(np.arange(len(x)), environment.horizon)] for x in episodes]
    logged = _in_layout(policy, space, episodes, data.name)
    if environment is None:
        policy = with_spaces(policy, space, _action_space(policy, logged.observations, data))
    warnings = (*data.warnings, *(environment.notices if environment else ()))
    log = data.as_input("states")
    if data.has_actions:
        actions = np.concatenate([episode.actions.reshape(len(episode), -1) for episode in data])
        logged = replace(logged, actions=actions)
    return policy, replace(logged, environment=environment, log=log, warnings=warnings)


def played_states(policy: Policy, environment: Environment, seed: Seed) -> States:
    """About `ENOUGH_STEPS` states, in whole episodes."""
    space = environment.observation_space
    seeds = seed.integers(200)
    first = 3 if math.prod(shape_of(space)) > 5000 else 10
    episodes = list(play(policy, environment, seeds[:first], max_steps=LONGEST_EPISODE))
    wanted = first * ENOUGH_STEPS // sum(map(len, episodes))
    if wanted > first:
        episodes += play(policy, environment, seeds[first:wanted], max_steps=LONGEST_EPISODE)
    if policy.observation_space is not None and policy.observation_space.shape != space.shape:
        space = policy.observation_space
    states = _in_layout(policy, space, [e.observations for e in episodes], environment.name)
    returns = np.array([np.sum(e.rewards) for e in episodes if e.rewards is not None])
    return replace(states, returns=returns, environment=environment, warnings=environment.notices)


def _lacks_time_feature(observations: Array, space: Space) -> bool:
    return observations.shape[1:] == (shape_of(space)[0] - 1,)


def _in_layout(policy: Policy, space: Space, episodes: list[Array], source: str) -> States:
    observations = np.concatenate(episodes)
    shape = shape_of(space)
    given = observations.shape[1:]
    if len(given) == 3 and given != shape and policy.takes(given):
        observations = np.moveaxis(observations, -1, 1)
    elif math.prod(given) != math.prod(shape) or (len(given) == len(shape) and given != shape):
        raise InputError(
            f"{policy.origin.name} observes {describe(space)}, but {source} holds observations of "
            f"shape {given}. Check that they are the policy's own inputs; in a table, name them "
            "with --observation-columns."
        )
    kind = np.float32 if np.dtype(space.dtype).kind == "f" else space.dtype
    values = np.ascontiguousarray(observations.reshape(-1, *shape), dtype=kind)
    if kind != np.float32 and not np.array_equal(values.ravel(), observations.ravel()):
        raise InputError(
            f"{policy.origin.name} observes whole numbers of type {space.dtype}, but {source} "
            "holds other values. Log the observations before they are scaled."
        )
    return States(space, values, np.array([len(episode) for episode in episodes]))


def _action_space(policy: Policy, observations: Array, data: Trajectories) -> Space:
    """The policy's own, or where its file leaves that open, what its outputs and the log show."""
    declared = policy.action_space
    outputs = policy.origin.outputs
    if declared is not None and not (isinstance(declared, Box) and outputs):
        return declared
    actions = policy.act(observations[:: 1 + len(observations) // 1000])
    logged = np.concatenate([episode.actions.reshape(len(episode), -1) for episode in data])
    looks_discrete = (
        logged.size > 0 and logged.min() >= 0 and bool((logged == logged.round()).all())
    )
    if actions.dtype.kind != "f":
        highest = np.maximum(actions.reshape(len(actions), -1).max(axis=0), 1)
        if looks_discrete and logged.shape[1] == len(highest):
            highest = np.maximum(highest, logged.max(axis=0).astype(int))
        if actions.min() >= 0:
            return (
                Discrete(int(highest[0]) + 1) if len(highest) == 1 else MultiDiscrete(highest + 1)
            )
    if looks_discrete and logged.shape[1] == 1 and max(1, logged.max()) < actions[0].size:  # logits
        return Discrete(actions[0].size)
    shape = actions.shape[1:] or (1,)
    return Box(-1, 1, shape, np.float32) if outputs == "unit" else declared or unbounded(shape)
