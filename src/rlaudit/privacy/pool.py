"""Members and holdout as one pool, in an order that says nothing about who is which."""

from collections import defaultdict
from dataclasses import dataclass, replace

import numpy as np
from gymnasium.spaces import Box, Discrete

from rlaudit.envs.wrappers import time_left
from rlaudit.errors import InputError
from rlaudit.policies.policy import TIME_FEATURE, Policy
from rlaudit.policies.spaces import Array, Space, describe, indices, shape_of
from rlaudit.trajectories.trajectories import Trajectories, Trajectory


@dataclass(frozen=True, eq=False)
class Pool:
    """All that scoring may see. A unit is a trajectory, or a group of them with one maker."""

    observation_space: Space
    action_space: Space
    trajectories: list[Trajectory]
    unit_of: Array
    """For each trajectory, the index of its unit."""

    @property
    def units(self) -> int:
        return int(self.unit_of.max()) + 1

    @property
    def lengths(self) -> Array:
        return np.array([len(trajectory) for trajectory in self.trajectories])

    def by_trajectory(self, per_step: Array) -> Array:
        """Means over each trajectory's steps, along the first axis."""
        lengths = self.lengths
        sums = np.add.reduceat(per_step, np.cumsum(lengths) - lengths, dtype=np.float64)
        return np.asarray((sums.T / lengths).T)

    def by_unit(self, per_trajectory: Array) -> Array:
        """Means over each unit's trajectories, along the first axis."""
        sums = np.zeros((self.units, *per_trajectory.shape[1:]))
        np.add.at(sums, self.unit_of, per_trajectory)
        return np.asarray((sums.T / np.bincount(self.unit_of)).T)


@dataclass(frozen=True, eq=False)
class Answers:
    """Each unit's name and membership, kept from the scoring."""

    ids: list[str]
    member: Array


def spaces_of(policy: Policy, data: Trajectories) -> tuple[Space, Space]:
    """The policy's spaces; for code that declares none, the narrowest that the data allow."""
    observations, actions = policy.observation_space, policy.action_space
    if observations is None:
        observations = Box(-np.inf, np.inf, data[0].observations.shape[1:])
    if actions is None:
        answer = policy.act(data[0].observations[:1])
        logged = np.concatenate([episode.actions for episode in data])
        if logged[0].size == 1 and (logged.dtype.kind != "f" or answer.dtype.kind != "f"):
            actions = Discrete(max(int(logged.max()) + 1, answer.size, 2))
        else:
            actions = Box(-np.inf, np.inf, logged.shape[1:])
    return observations, actions


def build_pool(
    policy: Policy,
    members: Trajectories,
    holdout: Trajectories,
    spaces: tuple[Space, Space],
    group: str | None,
    horizon: int | None,
) -> tuple[Pool, Answers, list[str]]:
    """The pool, its labels, and warnings about what was left out."""
    copies: dict[bytes, list[tuple[bool, Trajectory]]] = defaultdict(list)
    for is_member, data in ((True, members), (False, holdout)):
        for episode in _fitted(data, policy, spaces, horizon):
            copies[episode.digest()].append((is_member, episode))
    shared = {key for key, found in copies.items() if len({side for side, _ in found}) == 2}
    # Sorting by content makes each score independent of the labels and of the files' order.
    kept = [min(copies[key], key=lambda c: c[1].id) for key in sorted(copies.keys() - shared)]

    warnings = []
    if shared:
        warnings.append(f"{len(shared)} trajectories are in both sets, and were left out.")
    if repeats := sum(len(copies[key]) - 1 for key in copies.keys() - shared):
        warnings.append(f"{repeats} trajectories repeat others in their set, and were left out.")
    if len({side for side, _ in kept}) < 2:
        raise InputError(
            f"One of {members.name} and {holdout.name} lies wholly within the other. "
            "Give a holdout that the policy was never trained on."
        )

    names = [(side, _unit_name(episode, group)) for side, episode in kept]
    if group and (both := {n for s, n in names if s} & {n for s, n in names if not s}):
        raise InputError(
            f"{group} '{min(both)}' has trajectories in both sets. Split by {group}, or leave "
            "out --group if trajectories were assigned one by one."
        )
    keys = names if group else [(side, f"{i}") for i, (side, _) in enumerate(names)]
    unit_by_key = {key: unit for unit, key in enumerate(dict.fromkeys(keys))}
    unit_of = np.array([unit_by_key[key] for key in keys])
    firsts = [names[i] for i in np.unique(unit_of, return_index=True)[1]]
    answers = Answers([name for _, name in firsts], np.array([side for side, _ in firsts]))
    return Pool(*spaces, [episode for _, episode in kept], unit_of), answers, warnings


def _unit_name(episode: Trajectory, group: str | None) -> str:
    if group is None:
        return episode.id
    if group not in episode.labels:
        raise InputError(
            f"Episode {episode.id} has no '{group}'. Load the data with group='{group}'."
        )
    return episode.labels[group]


def _fitted(
    data: Trajectories, policy: Policy, spaces: tuple[Space, Space], horizon: int | None
) -> list[Trajectory]:
    """The episodes in the shapes that the policy takes and gives."""
    name, episodes = policy.origin.name, list(data)
    seen, taken = shape_of(spaces[0]), shape_of(spaces[1])
    logged = data[0].observations.shape[1:]
    if horizon and TIME_FEATURE in policy.origin.wrappers and logged == (seen[0] - 1,):
        episodes = [
            replace(e, observations=np.c_[e.observations, time_left(np.arange(len(e)), horizon)])
            for e in episodes
        ]
    elif logged != seen and policy.observation_space is not None and policy.takes(logged):
        episodes = [replace(e, observations=np.moveaxis(e.observations, -1, 1)) for e in episodes]

    for what, space, shape in (
        ("observations", spaces[0], episodes[0].observations.shape[1:]),
        ("actions", spaces[1], episodes[0].actions.shape[1:]),
    ):
        if [n for n in shape if n != 1] != [n for n in shape_of(space) if n != 1]:
            raise InputError(
                f"{data.name} has {what} of shape {shape}, but those of {name} are "
                f"{describe(space)}. Check that both come from one environment."
            )
        if not isinstance(space, Box):
            values = np.concatenate([getattr(episode, what) for episode in episodes])
            indices(space, values, f"The {what} in {data.name}")
    return [
        replace(
            e,
            observations=e.observations.reshape(len(e), *seen),
            actions=e.actions.reshape(len(e), *taken),
        )
        for e in episodes
    ]
