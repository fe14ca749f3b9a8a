"""Finding the environment that a policy runs in, and checking that the two fit."""

import difflib
import importlib
import re
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict

from rlaudit.core.errors import InputError, as_input_error
from rlaudit.core.shell import quote
from rlaudit.core.user_code import import_from_here, import_named, names_code
from rlaudit.policies.fitting import fit_to_spaces
from rlaudit.policies.network import Network
from rlaudit.policies.policy import (
    ATARI_FIRE_RESET,
    KNOWN_WRAPPERS,
    TIME_FEATURE,
    ZERO_CONTACT_FORCES,
    Origin,
    Policy,
)
from rlaudit.policies.spaces import (
    Joined,
    Space,
    describe,
    same_kind_and_shape,
    shape_of,
    supported,
)
from rlaudit.worlds.arcade import (
    ATARI_SETTINGS,
    frame_skip_notices,
    is_atari,
    preprocessed,
    register_arcade,
)
from rlaudit.worlds.batches import mark_untouched
from rlaudit.worlds.masks import space_for
from rlaudit.worlds.wrappers import Env, JoinParts, TimeFeature, ZeroPadObservation, horizon

EnvLike = str | Callable[..., Env]

_VERSIONED = re.compile(r"(.+)-v(\d+)")
# For these tasks v5 changed the observations or the physics, which v4 shares with the retired ids.
_CHANGED_IN_V5 = (
    "Ant",
    "Humanoid",
    "HumanoidStandup",
    "InvertedDoublePendulum",
    "Reacher",
    "Walker2d",
)
# How many values come before the contact forces, and how many there are with them.
_CONTACT_FORCES = {"Ant-v4": (27, 111), "Humanoid-v4": (292, 376), "HumanoidStandup-v4": (292, 376)}
_EXTRAS = {"gymnasium.envs.mujoco": "mujoco", "gymnasium.envs.box2d": "box2d"}


class GameGivenError(InputError):
    """A PettingZoo game was named where a Gymnasium environment was expected."""


@dataclass(frozen=True)
class Environment:
    """A factory for copies of one environment, with its spaces and episode limit."""

    name: str
    make: Callable[[], Env]
    observation_space: Space
    action_space: Space
    horizon: int
    registered: bool
    """Whether its name is a Gymnasium id, and so names no code."""
    notices: tuple[str, ...] = ()


def environment_for(
    policy: Policy, env: EnvLike | None = None, kwargs: Mapping[str, Any] | None = None
) -> Environment:
    """The environment that the user named, or else the one in the policy's files, wrapped."""
    origin = policy.origin
    if env is None:
        if origin.env is None:
            raise InputError(f"{origin.name} does not name its environment. Pass --env.")
        if ":" in origin.env:  # Gymnasium would import the module before the colon
            raise InputError(
                f"{origin.name} names code, '{origin.env}', as its environment. "
                "If you trust that code, name it yourself with --env."
            )
        env = origin.env
    shape = () if policy.observation_space is None else shape_of(policy.observation_space)
    frames = shape[0] if shape[1:] == (84, 84) else None if shape else 4
    environment = open_environment(env, kwargs, origin, frames, policy)
    check_fit(policy, environment.observation_space, environment.action_space, environment.name)
    return environment


def open_environment(
    env: EnvLike,
    kwargs: Mapping[str, Any] | None = None,
    origin: Origin | None = None,
    atari_frames: int | None = 4,
    policy: Policy | None = None,
) -> Environment:
    """`env` is a Gymnasium id, `module:attribute`, or a function that makes the environment.

    An Atari id is preprocessed into stacks of `atari_frames`, unless that is None. Observations
    keep their action mask unless `policy` was trained without it.
    """
    origin = origin or Origin()
    notices = []
    settings = dict(kwargs or {})
    build: Callable[..., Env]
    if isinstance(env, gym.Env):
        raise InputError("Several copies of the environment are needed. Pass its id or a function.")
    if callable(env):
        name = getattr(env, "__name__", "the environment")
        build = env
    elif names_code(env):
        name = env
        build = import_named(env)
    else:
        register_arcade(env)
        if ":" in env:  # Gymnasium imports the module before the colon
            import_from_here()
        name = env if ":" in env else _current_id(env)
        if name != env:
            # Pusher-v4 does not run on MuJoCo 3, and v5 has a denser object.
            differs = " Its physics differs." if name.startswith("Pusher-") else ""
            notices.append(f"{env} is retired, so {name} was used.{differs}")
        build = _registered(name)
        _refuse_unknown_wrappers(origin)
        if kwargs is None and origin.env and _unversioned(origin.env) == _unversioned(name):
            settings = settings_from_file(origin.env_kwargs, origin.name)
        if dropped := sorted(origin.env_kwargs.keys() - {*settings, "render_mode"}):
            notices.append(
                f"{origin.name} records the settings {', '.join(dropped)[:200]}, which were not "
                "used. Add them to --env-kwargs if they apply."
            )
    atari_frames = atari_frames if is_atari(name) else None
    if atari_frames and not (origin.env == name and ATARI_FIRE_RESET in origin.wrappers):
        if ATARI_FIRE_RESET in origin.wrappers and not origin.env and "frameskip" not in settings:
            notices += frame_skip_notices(name)
        settings = ATARI_SETTINGS | settings

    def make() -> Env:
        with as_input_error(f"{name} could not be made", "Check --env and --env-kwargs."):
            made = build(**settings)
            if not isinstance(made, gym.Env):
                if hasattr(made, "possible_agents"):
                    raise GameGivenError(
                        f"{name} is a PettingZoo game. Only evaluate and scan play those."
                    )
                raise TypeError(f"it gave a {type(made).__name__}, not a Gymnasium environment")
            if atari_frames:
                made = preprocessed(made, atari_frames, origin.wrappers)
        space = made.observation_space
        if ZERO_CONTACT_FORCES in origin.wrappers and name in _CONTACT_FORCES:
            made = ZeroPadObservation(made, *_CONTACT_FORCES[name])
        if TIME_FEATURE in origin.wrappers and isinstance(space, Box) and len(space.shape) == 1:
            made = made if _has_time_feature(made) else TimeFeature(made)
        if isinstance(space, Dict):
            joined = supported(space, f"The observation space of {name}", dictionary=True)
            made = JoinParts(made, space_for(policy, joined))
        return made

    with make() as sample:
        observations = supported(sample.observation_space, f"The observation space of {name}")
        actions = supported(sample.action_space, f"The action space of {name}")
        steps = horizon(sample)
    return Environment(
        name, make, observations, actions, steps, name in gym.registry, tuple(notices)
    )


def check_fit(policy: Policy, observations: Space, actions: Space, where: str) -> None:
    """Refuse a policy whose spaces are not those of `where`."""
    if isinstance(policy, Network):
        policy = fit_to_spaces(policy, observations, actions)
    elif policy.origin.outputs == "continuous":
        policy = policy.with_spaces(observations, actions)
    name = policy.origin.name
    own_observations = policy.observation_space
    own_actions = policy.action_space
    if own_observations is not None and not (
        same_kind_and_shape(own_observations, observations)
        or (
            isinstance(own_observations, Box)
            and not any(isinstance(x, Joined) for x in (own_observations, observations))
            and policy.takes(shape_of(observations))
        )
    ):
        problem = (
            f"observes {describe(own_observations)}, but {where} gives {describe(observations)}"
        )
    elif own_actions is not None and not same_kind_and_shape(own_actions, actions):
        problem = f"acts with {describe(own_actions)}, but {where} takes {describe(actions)}"
    elif (
        isinstance(own_actions, Box)
        and isinstance(actions, Box)
        and not np.allclose([own_actions.low, own_actions.high], [actions.low, actions.high])
    ):
        problem = (
            f"acts between {own_actions.low.min():g} and {own_actions.high.max():g}, but {where} "
            f"takes actions between {actions.low.min():g} and {actions.high.max():g}"
        )
    else:
        return
    trained_on = policy.origin.env
    fix = "Check that it is meant for this environment, with the same wrappers."
    if trained_on and ":" not in trained_on and _successor(trained_on) != where:
        fix = f"Its files say that it was trained on {trained_on}"
        fix += f": try --env {quote(_successor(trained_on))}." if where in gym.registry else "."
    raise InputError(f"{name} {problem}. {fix}")


def _unversioned(env_id: str) -> str:
    match = _VERSIONED.fullmatch(env_id)
    return match[1] if match else env_id


def _successor(env_id: str) -> str:
    """The version that still runs and is nearest to a retired id, or the id itself."""
    match = _VERSIONED.fullmatch(env_id)
    spec = gym.registry.get(env_id)
    # Retired MuJoCo ids stay registered, with a function that only raises an error.
    is_retired_stub = spec and getattr(spec.entry_point, "__module__", "").startswith(
        "gymnasium.envs"
    )
    if not match or (spec and not is_retired_stub):
        return env_id
    newer = [
        (other.version, other.id)
        for other in gym.registry.values()
        if _unversioned(other.id) == match[1] and (other.version or 0) > int(match[2])
    ]
    if not newer:
        return env_id
    return f"{match[1]}-v4" if match[1] in _CHANGED_IN_V5 else max(newer)[1]


def _current_id(env_id: str) -> str:
    current = _successor(env_id)
    if current not in gym.registry:
        close = difflib.get_close_matches(env_id, gym.registry, n=1)
        fix = (
            f"Did you mean {_successor(close[0])}?" if close else "Name yours as module:attribute."
        )
        raise InputError(f"Gymnasium has no environment '{env_id}'. {fix}")
    return current


def _registered(env_id: str) -> Callable[..., Env]:
    def build(**settings: Any) -> Env:
        try:
            with (
                warnings.catch_warnings(action="ignore", category=DeprecationWarning),
                _mujoco_warnings_off(env_id),
            ):
                return mark_untouched(gym.make(env_id, **{"disable_env_checker": True, **settings}))
        except (gym.error.DependencyNotInstalled, ImportError) as error:
            entry = str(getattr(gym.registry.get(env_id), "entry_point", ""))
            for module, extra in _EXTRAS.items():
                if entry.startswith(module):
                    raise InputError(
                        f"{env_id} needs the {extra} extra. Run: pip install 'gymnasium[{extra}]'"
                    ) from error
            raise

    return build


@contextmanager
def _mujoco_warnings_off(env_id: str) -> Iterator[None]:
    """MuJoCo warns about Gymnasium's own models, on the terminal and in a file in this folder."""
    if "envs.mujoco" not in str(getattr(gym.registry.get(env_id), "entry_point", "")):
        yield
        return
    mujoco = importlib.import_module("mujoco")
    before = mujoco.get_mju_user_warning()
    mujoco.set_mju_user_warning(lambda message: None)
    try:
        yield
    finally:
        mujoco.set_mju_user_warning(before)


def _refuse_unknown_wrappers(origin: Origin) -> None:
    unknown = [name for name in origin.wrappers if name not in KNOWN_WRAPPERS]
    if unknown:
        raise InputError(
            f"{origin.name} was trained inside {', '.join(unknown)}, and rlaudit runs no code that "
            "a file names. Pass a function that makes the wrapped environment, as "
            "--env module:attribute."
        )


def settings_from_file(stored: Mapping[str, Any], name: str) -> dict[str, Any]:
    """Text could name a file to open or a window to show, so only the user may pass it."""
    settings = {key: value for key, value in stored.items() if key != "render_mode"}
    if text := [key for key, value in settings.items() if isinstance(value, str)]:
        raise InputError(
            f"{name} has the environment setting '{text[0]}', which is not "
            "taken from a file. Pass the settings yourself with --env-kwargs."
        )
    return settings


def _has_time_feature(env: Env) -> bool:
    while isinstance(env, gym.Wrapper):
        if type(env).__name__ == "TimeFeatureWrapper":
            return True
        env = env.env
    return False
