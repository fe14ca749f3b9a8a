"""The inputs of a privacy audit: the user's policy and data, checked against each other."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
from gymnasium.spaces import Box, Discrete

from rlaudit.core.errors import InputError
from rlaudit.core.results import Input
from rlaudit.policies.fitting import logged_space
from rlaudit.policies.live import with_spaces
from rlaudit.policies.policy import TIME_FEATURE, Policy
from rlaudit.policies.spaces import Space, as_vectors, describe, indices, shape_of, unbounded, width
from rlaudit.privacy.cameras import PredictionTable
from rlaudit.privacy.pool import Labels, pool_sets
from rlaudit.privacy.result import SplitKind
from rlaudit.privacy.splits import Sets
from rlaudit.privacy.training_record import episodes_off_record
from rlaudit.training.experience import Experience
from rlaudit.trajectories.trajectories import Trajectories, Trajectory
from rlaudit.worlds.environment import Environment, EnvLike
from rlaudit.worlds.logged import (
    environment_with_log,
    has_inputs_by_name,
    joined_by_name,
    logged_observations,
)
from rlaudit.worlds.wrappers import time_left

MAX_CHUNK = 16
"""The most steps of a chunk of actions that are scored."""
MAX_HALF_RANGES = 5
"""How far the median logged action may lie from the centre of the bounds, in half-ranges."""

ReadFromLog = Literal["nothing", "count", "kind"]
"""What had to be inferred from the log because the policy does not declare it: the number of
discrete actions ("count"), or also that the actions are discrete ("kind")."""


@dataclass(frozen=True, eq=False)
class Case:
    """A policy, the pool of members and holdout in the policy's shapes, and their labels."""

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
    observation_names: Sequence[str]
    draw_mismatch: str | None
    person_column: str | None
    """See `Sets` for both."""
    members: Sequence[Trajectory]
    """The members as they were given. The pool omits those that duplicate another trajectory."""
    read_from_log: ReadFromLog
    unread_warning: str | None
    """Set if the data has observations that the policy was not given."""
    episodes_off_record: tuple[int, int] | None
    """See the function of that name."""
    audited: Literal["policy", "recipe"] = "policy"

    @property
    def table(self) -> PredictionTable | None:
        return self.policy if isinstance(self.policy, PredictionTable) else None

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
    """An environment is opened only if the audit `plays` episodes, or if the user named one."""
    parts = [sets.members] if sets.holdout is None else [sets.members, sets.holdout]
    if has_inputs_by_name(policy.observation_space, sets.members):
        parts = [joined_by_name(policy.observation_space, data) for data in parts]
    environment = None
    origin = policy.origin
    read_from_log: ReadFromLog = "nothing"
    observations = None
    if policy.observation_space is not None:
        observations = logged_space(policy, parts[0][0].observations)
    if plays or env is not None or (TIME_FEATURE in origin.wrappers and origin.env):
        named = env or logged_env(policy, sets)
        environment = environment_with_log(policy, named, env_kwargs, sets.members)
        spaces = observations or environment.observation_space, environment.action_space
    else:
        actions, read_from_log = _action_space(policy, parts)
        logged_shape = sets.members[0].observations.shape[1:]
        spaces = observations or Box(-np.inf, np.inf, logged_shape), actions
    policy = with_spaces(policy, *spaces)
    horizon = environment.horizon if environment else None
    reshaped = [_reshaped(data, policy, spaces, horizon) for data in parts]
    _check_bounds(policy, spaces[1], reshaped[0])
    case = _case(policy, sets, parts, reshaped, spaces)
    pool = case.pool
    if not plays and isinstance(pool.action_space, Box):
        pool = replace(pool, chunk=min(chunk_length(policy, pool), MAX_CHUNK))
    return replace(case, pool=pool, environment=environment, read_from_log=read_from_log)


def open_table_case(policy: Policy, sets: Sets, scored_steps: int | None) -> Case:
    """The case of a policy that is too costly to query freely. See `cameras.py`."""
    if sets.holdout is None:
        raise InputError(
            f"Auditing {policy.origin.name} needs a holdout, since rlaudit cannot retrain it. Give "
            "--holdout, or draw a split with `rlaudit split` before training."
        )
    parts = [sets.members, sets.holdout]
    first = sets.members[0]
    spaces = unbounded(first.observations.shape[1:]), unbounded(first.actions.shape[1:])
    case = _case(policy, sets, parts, [list(data) for data in parts], spaces)
    table = PredictionTable(policy, case.pool, sets.inputs[0].name, MAX_CHUNK, scored_steps)
    # Every feature that the policy names is read, so the others do not matter.
    unread = {data.unread_warning for data in parts}
    return replace(
        case,
        policy=table,
        pool=table.pool,
        observation_names=(),
        warnings=[text for text in case.warnings if text not in unread],
        warnings_with_ids=[text for text in case.warnings_with_ids if text not in unread],
        unread_warning=None,
    )


def _case(
    policy: Policy,
    sets: Sets,
    parts: list[Trajectories],
    episodes: list[list[Trajectory]],
    spaces: tuple[Space, Space],
) -> Case:
    """`parts` are the members and any holdout, and `episodes` the same in the policy's shapes."""
    names = [data.name for data in parts]
    drawn = sets.kind == "drawn"
    pool, labels, left_out = pool_sets(episodes, spaces, sets.group, names, keep_copies=drawn)
    # A reader's warning may quote any cell or id, so all of them are kept off shared pages.
    read = dict.fromkeys(text for data in parts for text in data.warnings)
    with_ids = [*read, *left_out]
    return Case(
        policy,
        pool,
        labels,
        sets.group,
        sets.kind,
        sets.holdout_share,
        environment=None,
        warnings=[*policy.origin.warnings, *sets.warnings, *with_ids],
        warnings_with_ids=with_ids,
        inputs=policy.origin.as_inputs("policy") + sets.inputs,
        observation_names=parts[0].observation_names,
        draw_mismatch=sets.draw_mismatch,
        person_column=sets.person_column,
        members=episodes[0],
        read_from_log="nothing",
        unread_warning=parts[0].unread_warning,
        episodes_off_record=episodes_off_record(policy, sets),
    )


def open_case_with_any_simulator(
    policy: Policy, sets: Sets, env: EnvLike | None, env_kwargs: Mapping[str, Any] | None
) -> Case:
    """Use the environment that a file names if it can be made, and otherwise go on without it."""
    if env is not None or not (policy.origin.env or logged_env(policy, sets)):
        return open_case(policy, sets, env, env_kwargs, plays=env is not None)
    try:
        return open_case(policy, sets, env, env_kwargs, plays=True)
    except InputError as error:
        case = open_case(policy, sets, env, env_kwargs, plays=False)
        return replace(case, warnings=[*case.warnings, f"No simulator was used. {error}"])


def logged_env(policy: Policy, sets: Sets) -> str | None:
    """The environment that the data names, unless the policy names one or it would import code."""
    return None if policy.origin.env or ":" in (sets.members.env or "") else sets.members.env


def chunk_length(policy: Policy, pool: Experience) -> int:
    """How many consecutive actions the policy predicts from one observation."""
    return int(policy.plan(pool.trajectories[0].observations[:1])[0].shape[1])


def _action_space(policy: Policy, parts: list[Trajectories]) -> tuple[Space, ReadFromLog]:
    """The policy's action space; if it declares none, the narrowest that the data allows."""
    actions = policy.action_space
    first = parts[0][0]
    logged = np.concatenate([episode.actions for data in parts for episode in data])
    integers = logged[0].size == 1 and bool((logged == np.round(logged)).all())
    logged_choices = max(int(logged.max()) + 1, 2) if integers else 0
    if actions is None:
        output = policy.act(first.observations[:1])
        if integers and output.size > 1:
            return Discrete(output.size), "nothing"
        if integers and output.dtype.kind != "f":
            return Discrete(logged_choices), "count"
        if integers and _gives_integers(policy, first):
            return Discrete(logged_choices), "kind"
        return Box(-np.inf, np.inf, logged.shape[1:]), "nothing"
    # A file such as an ONNX model does not say whether its outputs are actions or logits.
    if isinstance(actions, Box) and integers:
        if policy.origin.outputs == "choices":
            return Discrete(logged_choices), "count"
        if policy.origin.outputs in ("values", "unit") and width(actions) > 1:
            return Discrete(width(actions)), "nothing"
    return actions, "nothing"


def _gives_integers(policy: Policy, episode: Trajectory) -> bool:
    outputs = policy.act(episode.observations[:50])
    return bool((outputs == np.round(outputs)).all())


def _check_bounds(policy: Policy, actions: Space, members: list[Trajectory]) -> None:
    """Refuse actions that are plainly in other units, before any shadow model is trained."""
    if not (isinstance(actions, Box) and actions.is_bounded()):
        return
    logged = as_vectors(actions, np.concatenate([episode.actions[:100] for episode in members]))
    if np.median(np.abs(logged)) > MAX_HALF_RANGES:
        raise InputError(
            f"The members' actions lie far outside the bounds of {policy.origin.name}. "
            "Store them in the environment's units."
        )


def _reshaped(
    data: Trajectories, policy: Policy, spaces: tuple[Space, Space], horizon: int | None
) -> list[Trajectory]:
    """The episodes in the shapes that the policy takes and gives."""
    name = policy.origin.name
    episodes = list(data)
    if data[0].layout_guessed:
        episodes = [replace(e, observations=logged_observations(e, spaces[0])) for e in data]
    inputs = shape_of(spaces[0])
    outputs = shape_of(spaces[1])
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
            features={},
        )
        for e in episodes
    ]
