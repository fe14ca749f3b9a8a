"""Members and holdout as one pool, in an order that says nothing about who is which."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
from gymnasium.spaces import Box, Discrete

from rlaudit.core.errors import InputError
from rlaudit.core.results import Input
from rlaudit.policies.live import with_spaces
from rlaudit.policies.loading import as_policy
from rlaudit.policies.policy import TIME_FEATURE, Policy, respond
from rlaudit.policies.spaces import Array, Space, as_vectors, describe, indices, shape_of
from rlaudit.privacy.duplicates import repeated_episodes
from rlaudit.storage.files import StrPath
from rlaudit.training.experience import Experience
from rlaudit.trajectories.loading import as_trajectories
from rlaudit.trajectories.trajectories import Trajectories, Trajectory
from rlaudit.worlds.environment import Environment, EnvLike, environment_for
from rlaudit.worlds.wrappers import time_left


@dataclass(frozen=True, eq=False)
class Labels:
    """Each unit's name and membership. No score is computed from them."""

    ids: list[str]
    member: Array
    duplicates: list[tuple[str, str]]

    @property
    def sizes(self) -> tuple[int, int]:
        return int(self.member.sum()), int((~self.member).sum())


@dataclass(frozen=True, eq=False)
class Case:
    """The user's policy and data, checked against each other."""

    policy: Policy
    pool: Experience
    labels: Labels
    environment: Environment | None
    warnings: list[str]
    inputs: list[Input]
    random_split: bool = False
    audited: Literal["policy", "recipe"] = "policy"

    @property
    def env(self) -> Environment:
        """Only for a case that was opened with `plays`."""
        assert self.environment is not None
        return self.environment


def open_case(
    policy: object,
    members: Trajectories | StrPath,
    holdout: Trajectories | StrPath | None,
    env: EnvLike | None,
    env_kwargs: Mapping[str, Any] | None,
    group: str | None,
    *,
    plays: bool,
) -> Case:
    target, inside = as_policy(policy), as_trajectories(members, group)
    sets = [inside] if holdout is None else [inside, as_trajectories(holdout, group)]
    environment, origin = None, target.origin
    if plays or env is not None or (TIME_FEATURE in origin.wrappers and origin.env):
        named = env or (None if origin.env or ":" in (inside.env or "") else inside.env)
        environment = environment_for(target, named, env_kwargs)
        spaces = target.observation_space or environment.observation_space, environment.action_space
    else:
        spaces = _spaces_of(target, sets)
    target = with_spaces(target, *spaces)
    horizon = environment.horizon if environment else None
    reshaped = [_reshaped(data, target, spaces, horizon) for data in sets]
    misfit = _check_units(target, spaces[1], reshaped[0])
    pool, labels, left_out = _pool(reshaped, spaces, group, [data.name for data in sets])
    warnings = [*origin.warnings, *(w for data in sets for w in data.warnings), *left_out, *misfit]
    inputs = [data.as_input(role) for data, role in zip(sets, ("members", "holdout"), strict=False)]
    return Case(target, pool, labels, environment, warnings, origin.as_inputs("policy") + inputs)


def _spaces_of(policy: Policy, sets: list[Trajectories]) -> tuple[Space, Space]:
    """The policy's spaces; for code that declares none, the narrowest that the data allow."""
    observations, actions, data = policy.observation_space, policy.action_space, sets[0]
    if observations is None:
        observations = Box(-np.inf, np.inf, data[0].observations.shape[1:])
    if actions is None:
        answer = policy.act(data[0].observations[:1])
        logged = np.concatenate([episode.actions for episode in data])
        if logged[0].size == 1 and (
            answer.size > 1 or {logged.dtype.kind, answer.dtype.kind} != {"f"}
        ):
            highest = max(int(episode.actions.max()) for each in sets for episode in each)
            actions = Discrete(max(highest + 1, answer.size, 2))
        else:
            actions = Box(-np.inf, np.inf, logged.shape[1:])
    return observations, actions


def _pool(
    sets: list[list[Trajectory]], spaces: tuple[Space, Space], group: str | None, files: list[str]
) -> tuple[Experience, Labels, list[str]]:
    """The pool, its labels, and warnings about what was left out."""
    episodes = [episode for data in sets for episode in data]
    kept, duplicates, repeats = [], [], 0
    # Ordering by content makes each score independent of the labels and of the files' order.
    for copies in repeated_episodes(episodes):
        inside, outside = (
            [episodes[i] for i in copies if (i < len(sets[0])) == side] for side in (True, False)
        )
        if inside and outside:
            duplicates += [(inside[0].id, other.id) for other in outside]
            duplicates += [(other.id, outside[0].id) for other in inside[1:]]
        else:
            kept.append((bool(inside), episodes[copies[0]]))
            repeats += len(copies) - 1

    warnings = []
    if duplicates:
        warnings.append(
            f"Trajectories that are in both sets were left out ({len(duplicates)} in all, such as "
            "member {} and holdout {}).".format(*min(duplicates))
        )
    if repeats:
        warnings.append(f"{repeats} trajectories repeat others in their set, and were left out.")
    if len({side for side, _ in kept}) < len(sets):
        raise InputError(
            f"One of {' and '.join(files)} lies wholly within the other. "
            "Give a holdout that the policy was never trained on."
        )

    names = [(side, _unit_name(episode, group)) for side, episode in kept]
    if group and (both := {n for s, n in names if s} & {n for s, n in names if not s}):
        raise InputError(
            f"{group} '{min(both)}' has trajectories in both sets. Split by {group}, or leave "
            "out --group if trajectories were assigned one by one."
        )
    spellings = {name.casefold(): name for _, name in sorted(names)} if group else {}
    if odd := [name for _, name in names if spellings.get(name.casefold(), name) != name]:
        warnings.append(
            f"{group} '{min(odd)}' and '{spellings[min(odd).casefold()]}' were counted apart. "
            "If they are one, spell them alike."
        )
    keys = names if group else [(side, f"{i}") for i, (side, _) in enumerate(names)]
    unit_by_key = {key: unit for unit, key in enumerate(dict.fromkeys(keys))}
    unit_of = np.array([unit_by_key[key] for key in keys])
    units = [names[i] for i in np.unique(unit_of, return_index=True)[1]]
    labels = Labels(
        [name for _, name in units], np.array([side for side, _ in units]), sorted(duplicates)
    )
    if len(units) < 2:
        raise InputError(f"{files[0]} cannot be split in two. Give more trajectories or groups.")
    return Experience(*spaces, [episode for _, episode in kept], unit_of), labels, warnings


def _check_units(policy: Policy, actions: Space, members: list[Trajectory]) -> list[str]:
    """Warn of data in other units than the policy's, which would hide any leak."""
    sample = members[:: 1 + len(members) // 10]
    answers = [respond(policy, episode.observations[:100, None])[:, 0] for episode in sample]
    logged = [episode.actions[:100] for episode in sample]
    predicted, data = (as_vectors(actions, np.concatenate(x)) for x in (answers, logged))
    if isinstance(actions, Box) and actions.is_bounded() and np.median(np.abs(data)) > 5:
        raise InputError(
            f"The members' actions lie far outside the bounds of {policy.origin.name}. "
            "Store them in the environment's units."
        )
    if not isinstance(actions, Box):
        guess = np.roll(predicted, len(predicted) // 2, axis=0)  # its answers to other states
    else:
        guess = data.mean(axis=0)
    if np.square(predicted - data).mean() <= np.square(guess - data).mean():
        return []
    return [
        "The policy predicts the members' actions no better than a guess. If it was trained on "
        "them, check that observations are stored as the environment gave them, unnormalised."
    ]


def _unit_name(episode: Trajectory, group: str | None) -> str:
    if group is None:
        return episode.id
    if group not in episode.labels:
        raise InputError(
            f"Episode {episode.id} has no '{group}'. Load the data with group='{group}'."
        )
    return episode.labels[group]


def _reshaped(
    data: Trajectories, policy: Policy, spaces: tuple[Space, Space], horizon: int | None
) -> list[Trajectory]:
    """The episodes in the shapes that the policy takes and gives."""
    name, episodes = policy.origin.name, list(data)
    inputs, outputs = shape_of(spaces[0]), shape_of(spaces[1])
    logged = data[0].observations.shape[1:]
    if horizon and TIME_FEATURE in policy.origin.wrappers and logged == (inputs[0] - 1,):
        episodes = [
            replace(e, observations=np.c_[e.observations, time_left(np.arange(len(e)), horizon)])
            for e in episodes
        ]
    elif logged != inputs and policy.observation_space is not None and policy.takes(logged):
        episodes = [replace(e, observations=np.moveaxis(e.observations, -1, 1)) for e in episodes]

    for what, space, shape in (
        ("observations", spaces[0], episodes[0].observations.shape[1:]),
        ("actions", spaces[1], episodes[0].actions.shape[1:]),
    ):
        if [n for n in shape if n != 1] != [n for n in shape_of(space) if n != 1]:
            raise InputError(
                f"{data.name} has {what} of shape {shape}, but those of {name} are "
                f"{describe(space)}. Check that both come from one environment, and name it "
                "with --env."
            )
        if not isinstance(space, Box):
            values = np.concatenate([getattr(episode, what) for episode in episodes])
            indices(space, values, f"The {what} in {data.name}")
    return [
        replace(
            e,
            observations=e.observations.reshape(len(e), *inputs),
            actions=e.actions.reshape(len(e), *outputs),
        )
        for e in episodes
    ]
