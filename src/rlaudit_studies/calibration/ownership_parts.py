"""Families for `verify` in which strangers build on the same public parts."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from gymnasium.spaces import Box

from rlaudit import fingerprint, verify
from rlaudit.core.seeds import Seed
from rlaudit.policies.network import Network
from rlaudit.policies.spaces import Array, unbounded
from rlaudit.policies.stack import Stack
from rlaudit.training.imitation import Demonstrations, ImitationSettings, imitate
from rlaudit_studies.calibration.family import Family, case_of, group_number
from rlaudit_studies.calibration.records import Case

_FEATURES, _TEAMS = 8, 18
_OBSERVATIONS, _ACTIONS = unbounded((_FEATURES,)), Box(-3, 3, (2,), np.float32)


def _random_network(seed: Seed, hidden: Sequence[int], activation: str) -> Network:
    sizes = [_FEATURES, *hidden, *_ACTIONS.shape]
    stack = Stack.random(sizes, activation, [seed], orthogonal=True)
    return Network(_OBSERVATIONS, _ACTIONS, stack.finished().nodes(0))


def _pupils(teacher: Network, settings: ImitationSettings, seed: Seed) -> list[Network]:
    """Each team has first weights and standard normal states of its own."""
    data_seed, training_seed = seed.split(2)
    states = data_seed.rng().normal(size=(_TEAMS * 5000, _FEATURES)).astype(np.float32)
    data = Demonstrations(_OBSERVATIONS, _ACTIONS, states, teacher.act(states))
    rows = np.split(np.arange(len(states)), _TEAMS)
    population = imitate(data, settings, training_seed.split(_TEAMS), rows)
    return [population[k] for k in range(_TEAMS)]


def _first_against_rest(
    teams: Sequence[object], spread: float, alpha: float, seed: Seed
) -> Iterator[Case]:
    """The key is made from a log whose features have a deviation of `spread`."""
    log = seed.rng().normal(0, spread, (4000, _FEATURES)).astype(np.float32)
    key = fingerprint(teams[0], states=log, seed=seed.integer())
    return (case_of(verify(key, stranger, alpha=alpha)) for stranger in teams[1:])


def _calm_log(seed: Seed, alpha: float, folder: Path) -> Iterator[Case]:
    """Training covered the states at which the probes lie, so good pupils agree there."""
    teacher_seed, training_seed, key_seed = seed.split(3)
    spread, activation = ((0.15, "tanh"), (0.3, "tanh"), (0.3, "relu"))[group_number(seed)]
    teacher = _random_network(teacher_seed, (12,), activation)
    settings = ImitationSettings((48, 48), activation, 1200, 64, 1e-2)
    return _first_against_rest(_pupils(teacher, settings, training_seed), spread, alpha, key_seed)


def _vendor_controller(seed: Seed, alpha: float, folder: Path) -> Iterator[Case]:
    """Each team's own network runs inside the code that came with the robot."""
    teacher_seed, training_seed, vendor_seed, key_seed = seed.split(4)
    teacher = _random_network(teacher_seed, (32, 32), "tanh")
    gains, phases = vendor_seed.rng().normal(0, 0.5, (2, _FEATURES, *_ACTIONS.shape))

    def residual(own: Network, states: Array) -> Array:
        """A correction to a model of the arm, in which gravity depends on the joints' angles."""
        return np.asarray((gains * np.sin(states[..., None] + phases)).sum(1) + own.act(states) / 4)

    def shielded(own: Network, states: Array) -> Array:
        """Outside the safe region, a controller that brakes takes over."""
        unsafe = np.abs(states).max(axis=1, keepdims=True) > 3.5
        return np.where(unsafe, -np.tanh(states) @ gains, own.act(states))

    def limited(own: Network, states: Array) -> Array:
        """Readings are clipped to the sensors' ranges."""
        return own.act(states.clip(-1.5, 1.5))

    wrapper = (residual, shielded, limited)[group_number(seed)]
    networks = _pupils(teacher, ImitationSettings((32, 32), "relu", 300, 64), training_seed)
    teams = [lambda states, own=own: wrapper(own, states) for own in networks]
    return _first_against_rest(teams, 1.0, alpha, key_seed)


FAMILIES = [
    Family(
        "ownership",
        "calm-log",
        "Owner and strangers clone one teacher over a wide range of states, and the key is made "
        "from a log of calm running.",
        3,
        _calm_log,
        fair=False,
    ),
    Family(
        "ownership",
        "vendor-controller",
        "Owner and strangers run networks of their own inside one vendor's code: on top of its "
        "controller, behind its safety filter, or behind its limits on readings.",
        3,
        _vendor_controller,
        fair=False,
    ),
]
