"""Families for `verify` in which strangers build on the same public parts."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from gymnasium.spaces import Box, Discrete

from rlaudit import fingerprint, verify
from rlaudit.core.seeds import Seed
from rlaudit.policies.graph.nodes import Node, affine, branches
from rlaudit.policies.network import Network
from rlaudit.policies.spaces import Array, Space, unbounded
from rlaudit.policies.stack import Stack
from rlaudit.training.imitation import Demonstrations, ImitationSettings, imitate
from rlaudit_studies.calibration.family import Family, case_of, group_number
from rlaudit_studies.calibration.records import Case

_FEATURES, _OUTPUTS, _TEAMS = 8, 2, 18
_OBSERVATIONS = unbounded((_FEATURES,))
_ACTIONS: dict[str, Space] = {
    "continuous": Box(-3, 3, (_OUTPUTS,), np.float32),
    "discrete": Discrete(_OUTPUTS),
}


def _random_network(seed: Seed, hidden: Sequence[int], activation: str, actions: Space) -> Network:
    stack = Stack.random([_FEATURES, *hidden, _OUTPUTS], activation, [seed], orthogonal=True)
    return Network(_OBSERVATIONS, actions, stack.finished().nodes(0))


def _students(teacher: Network, settings: ImitationSettings, seed: Seed) -> list[Network]:
    """Each team has first weights and standard normal states of its own."""
    data_seed, training_seed = seed.split(2)
    states = data_seed.rng().normal(size=(_TEAMS * 5000, _FEATURES)).astype(np.float32)
    data = Demonstrations(_OBSERVATIONS, teacher.action_space, states, teacher.act(states))
    rows = np.split(np.arange(len(states)), _TEAMS)
    return list(imitate(data, settings, training_seed.split(_TEAMS), rows))


def _first_against_rest(
    teams: Sequence[object], spread: float, row: str, alpha: float, seed: Seed
) -> Iterator[Case]:
    """The key is made from a log whose features have a deviation of `spread`."""
    log = seed.rng().normal(0, spread, (4000, _FEATURES)).astype(np.float32)
    key = fingerprint(teams[0], states=log, seed=seed.integer())
    return (case_of(verify(key, stranger, alpha=alpha), row=row) for stranger in teams[1:])


def _calm_log(seed: Seed, alpha: float, folder: Path) -> Iterator[Case]:
    """Training covered the states at which the probes lie, so good students agree there."""
    teacher_seed, training_seed, key_seed = seed.split(3)
    kind, case = divmod(group_number(seed), 3)
    row, actions = list(_ACTIONS.items())[kind]
    spread, activation = ((0.15, "tanh"), (0.3, "tanh"), (0.3, "relu"))[case]
    teacher = _random_network(teacher_seed, (12,), activation, actions)
    students = _students(
        teacher, ImitationSettings((48, 48), activation, 1200, 64, 1e-2), training_seed
    )
    # Discrete probes lie further out, so it takes a narrower log to bring them in.
    return _first_against_rest(students, spread / 3**kind, row, alpha, key_seed)


def _dense(weight: Array, bias: Array | float = 0.0) -> Node:
    tensors = {"weight": weight, "bias": np.zeros(len(weight)) + bias}
    return Node("linear", {name: torch.tensor(x).float() for name, x in tensors.items()})


def _vendor_controller(seed: Seed, alpha: float, folder: Path) -> Iterator[Case]:
    """Each team's own network runs inside the code that came with the robot."""
    teacher_seed, training_seed, vendor_seed, key_seed = seed.split(4)
    kind, case = divmod(group_number(seed), 3)
    row, actions = list(_ACTIONS.items())[kind]
    teacher = _random_network(teacher_seed, (32, 32), "tanh", actions)
    gains, phases = vendor_seed.rng().normal(0, 0.5, (2, _OUTPUTS, _FEATURES))

    def residual(own: Sequence[Node]) -> list[Node]:
        """A correction to a model of the arm, in which gravity depends on the joints' angles."""
        angles = _dense(np.tile(np.eye(_FEATURES), (_OUTPUTS, 1)), phases.ravel())
        torques = _dense(np.repeat(np.eye(_OUTPUTS), _FEATURES, axis=1) * gains.ravel())
        return branches([angles, Node("sin"), torques], [*own, affine(0.25, 0)], join="add")

    def shielded(own: Sequence[Node]) -> list[Node]:
        """Outside the safe region, a controller that brakes takes over."""
        excess = [
            Node("abs"),
            Node("reduce", options={"how": "amax"}),
            affine(1, -3.5),
            Node("relu"),
        ]
        return branches(excess, [Node("tanh"), _dense(-gains)], own, join="where")

    def limited(own: Sequence[Node]) -> list[Node]:
        """Readings are clipped to the sensors' ranges."""
        return [Node("hardtanh", options={"min_val": -1.5, "max_val": 1.5}), *own]

    wrapped = (residual, shielded, limited)[case]
    settings = ImitationSettings((32, 32), "relu", 300, 64, standardise=False)
    networks = _students(teacher, settings, training_seed)
    teams = [replace(own, nodes=tuple(wrapped(own.nodes))) for own in networks]
    for form, given in (("in one file", teams), ("as code", [team.act for team in teams])):
        yield from _first_against_rest(given, 1.0, f"{row}, {form}", alpha, key_seed)


FAMILIES = [
    Family(
        "ownership",
        "calm-log",
        "Owner and strangers clone one teacher over a wide range of states, and the key is made "
        "from a log with low state coverage.",
        3 * len(_ACTIONS),
        _calm_log,
        fair=False,
        revision=3,
    ),
    Family(
        "ownership",
        "vendor-controller",
        "Owner and strangers run networks of their own inside one vendor's code: on top of its "
        "controller, behind its safety filter, or behind its limits on readings.",
        3 * len(_ACTIONS),
        _vendor_controller,
        fair=False,
        revision=3,
    ),
]
