"""A cache key for a registered environment: everything that determines how it behaves."""

import os

import gymnasium as gym

from rlaudit.worlds.environment import Environment

_LIBRARIES = ("gymnasium", "ale_py", "minatar", "rlaudit")


def describe_simulator(environment: Environment) -> tuple[object, ...] | None:
    """Each wrapper and the environment within, with their settings, as plain data.

    None if any of it is the user's code, or if a setting names a file, whose content may change.
    """
    if not environment.registered:
        return None
    with environment.make() as env:
        layers = [env]
        spec = env.unwrapped.spec
        while isinstance(layers[-1], gym.Wrapper):
            layers.append(layers[-1].env)
        wrappers = [
            {name: value for name, value in vars(layer).items() if _is_plain(value)}
            for layer in layers[:-1]
        ]
    kinds = [f"{type(layer).__module__}.{type(layer).__qualname__}" for layer in layers]
    if spec is None or not all(map(_is_plain, spec.kwargs.values())):
        return None
    if any(str(name).partition(".")[0] not in _LIBRARIES for name in (spec.entry_point, *kinds)):
        return None
    return spec.entry_point, spec.kwargs, kinds, wrappers


def _is_plain(value: object) -> bool:
    if isinstance(value, list | tuple):
        return all(map(_is_plain, value))
    if isinstance(value, str):
        return not (value.endswith(".xml") or os.path.isfile(value))
    return value is None or isinstance(value, int | float)
