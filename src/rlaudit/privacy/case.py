"""The user's policy and data, checked against each other."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
from gymnasium.spaces import Box, Discrete

from rlaudit.core.errors import InputError
from rlaudit.core.results import Input
from rlaudit.policies.live import with_spaces
from rlaudit.policies.policy import TIME_FEATURE, Policy, respond
from rlaudit.policies.spaces import Space, as_vectors, describe, indices, shape_of, width
from rlaudit.privacy.attacks.asking import samples
from rlaudit.privacy.pool import Labels, pooled
from rlaudit.privacy.result import SplitKind
from rlaudit.privacy.splits import Sets
from rlaudit.training.experience import Experience
from rlaudit.trajectories.trajectories import Trajectories, Trajectory
from rlaudit.worlds.environment import Environment, EnvLike
from rlaudit.worlds.logged import environment_with_log, logged_observations
from rlaudit.worlds.wrappers import time_left

_LONGEST_CHUNK = 16


@dataclass(frozen=True, eq=False)
class Case:
    policy: Policy
    pool: Experience
    labels: Labels
    group: str | None
    split: SplitKind
    holdout_share: float | None
    environment: Environment | None
    warnings: list[str]
    warnings_with_ids: list[str]
    inputs: list[Input]
    audited: Literal["policy", "recipe"] = "policy"

    @property
    def env(self) -> Environment:
        """Only for a case that was opened with `plays`."""
        assert self.environment is not None
        return self.environment

    @property
    def units(self) -> str:
        return "trajectories" if self.group is None else "groups"


def open_case(
    policy: Policy,
    sets: Sets,
    env: EnvLike | None,
    env_kwargs: Mapping[str, Any] | None,
    *,
    plays: bool,
) -> Case:
    """An environment is opened only if it is to be played in, or if the user named it."""
    parts = [sets.members] if sets.holdout is None else [sets.members, sets.holdout]
    environment, origin = None, policy.origin
    if plays or env is not None or (TIME_FEATURE in origin.wrappers and origin.env):
        named = env or logged_env(policy, sets)
        environment = environment_with_log(policy, named, env_kwargs, sets.members)
        spaces = policy.observation_space or environment.observation_space, environment.action_space
    else:
        spaces = _spaces_of(policy, parts)
    policy = with_spaces(policy, *spaces)
    horizon = environment.horizon if environment else None
    reshaped = [_reshaped(data, policy, spaces, horizon) for data in parts]
    misfit = _check_units(policy, spaces[1], reshaped[0])
    names, drawn = [data.name for data in parts], sets.kind == "drawn"
    pool, labels, left_out = pooled(reshaped, spaces, sets.group, names, keep_copies=drawn)
    if misfit and samples(policy, pool):  # one sample of it may well be worse than a guess
        misfit = []
    if not plays and isinstance(pool.action_space, Box):
        pool = replace(pool, chunk=min(chunk_length(policy, pool), _LONGEST_CHUNK))
    read = dict.fromkeys(text for data in parts for text in data.warnings)
    of_data = [*read, *sets.warnings, *left_out]
    return Case(
        policy,
        pool,
        labels,
        sets.group,
        sets.kind,
        sets.holdout_share,
        environment,
        warnings=[*policy.origin.warnings, *of_data, *misfit],
        warnings_with_ids=_with_ids(of_data, parts, sets.group),
        inputs=origin.as_inputs("policy") + sets.inputs,
    )


def logged_env(policy: Policy, sets: Sets) -> str | None:
    """The environment that the data names, unless the policy names one or it would import code."""
    return None if policy.origin.env or ":" in (sets.members.env or "") else sets.members.env


def chunk_length(policy: Policy, pool: Experience) -> int:
    """For how many steps one answer of the policy holds actions."""
    return int(policy.plan(pool.trajectories[0].observations[:1])[0].shape[1])


def _spaces_of(policy: Policy, parts: list[Trajectories]) -> tuple[Space, Space]:
    """The policy's spaces; where it does not know them, the narrowest that the data allow."""
    observations, actions, first = policy.observation_space, policy.action_space, parts[0][0]
    if observations is None:
        observations = Box(-np.inf, np.inf, first.observations.shape[1:])
    logged = np.concatenate([episode.actions for data in parts for episode in data])
    whole = logged[0].size == 1 and bool((logged == np.round(logged)).all())
    if actions is None:
        answer = policy.act(first.observations[:1])
        if whole and (answer.size > 1 or answer.dtype.kind != "f" or _all_whole(policy, first)):
            return observations, Discrete(max(int(logged.max()) + 1, answer.size, 2))
        return observations, Box(-np.inf, np.inf, logged.shape[1:])
    # A file such as an ONNX model does not say whether its outputs are actions or logits.
    if isinstance(actions, Box) and whole:
        if policy.origin.outputs == "choices":
            return observations, Discrete(max(int(logged.max()) + 1, 2))
        if policy.origin.outputs in ("values", "unit") and width(actions) > 1:
            return observations, Discrete(width(actions))
    return observations, actions


def _all_whole(policy: Policy, episode: Trajectory) -> bool:
    answers = policy.act(episode.observations[:50])
    return bool((answers == np.round(answers)).all())


def _with_ids(warnings: list[str], parts: list[Trajectories], group: str | None) -> list[str]:
    """The warnings that may name an episode or a group. A bare number is taken for a count."""
    names = {x for data in parts for e in data for x in (e.id, e.labels.get(group or "", ""))}
    words = {word for name in names for word in re.findall(r"\w+", name)}

    def names_one(text: str) -> bool:
        tokens = re.findall(r"\w+", text)
        introduced = re.findall(r"(?i)(?:\bepisode |\bmember |\bholdout |')(\w+)", text)
        return any(x in words for x in [*introduced, *(x for x in tokens if not x.isdigit())])

    return list(filter(names_one, warnings))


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


def _reshaped(
    data: Trajectories, policy: Policy, spaces: tuple[Space, Space], horizon: int | None
) -> list[Trajectory]:
    """The episodes in the shapes that the policy takes and gives."""
    name, episodes = policy.origin.name, list(data)
    if data[0].layout_guessed:
        episodes = [replace(e, observations=logged_observations(e, spaces[0])) for e in data]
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
                f"{describe(space)}. Check the columns, or name their environment with --env."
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
