"""Collecting the evidence about a suspect, from its log, from queries or from its weights.

No watermark code is used here.
"""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from gymnasium.spaces import Box

from rlaudit.core.errors import InputError
from rlaudit.core.seeds import Seed
from rlaudit.execution.tasks import progress
from rlaudit.ownership.fingerprint.references import adapted_to_owner
from rlaudit.ownership.marks.action_columns import fit_action_map
from rlaudit.ownership.marks.conclusion import KeyMismatchError
from rlaudit.ownership.marks.episodes import first_steps
from rlaudit.ownership.marks.estimation import OwnerResponse, weighted_estimate
from rlaudit.ownership.marks.key import Design, MarkKey
from rlaudit.ownership.marks.result import CodeName
from rlaudit.ownership.marks.segments import evenly_spread, steps_like_the_owner
from rlaudit.ownership.marks.timing import Steps, Timing, find_timing
from rlaudit.ownership.marks.trace_result import SuspectKind
from rlaudit.policies.edits import with_statistics_of
from rlaudit.policies.loading import as_policy, holds_log
from rlaudit.policies.network import Network
from rlaudit.policies.policy import Policy
from rlaudit.policies.served.model import ServedPolicy
from rlaudit.policies.spaces import Array, bounds, describe
from rlaudit.settings.common import UrlLimits
from rlaudit.trajectories.loading import as_log
from rlaudit.trajectories.trajectories import Trajectories, Trajectory
from rlaudit.worlds.replay import replay
from rlaudit.worlds.states import states_for

MAX_LOG_STEPS = 20_000
"""The most policy steps that are read from a log."""
MAX_LOG_VALUES = 2**28
"""Fewer steps are read if their observations would hold more values than this."""
SEGMENT_STEPS = 500
"""A longer log is sampled in segments of this many steps."""
RECURRENT_SEGMENT_STEPS = 2000
"""The same for a recurrent policy, whose memory takes some steps to settle."""
ORDINARY_QUERIES = 2000
"""How many ordinary states a discrete policy is queried on, besides those with small margins."""
REPEATED_QUERIES = 50
"""How many states a suspect may be queried on again, to see whether its actions vary."""

Suspect = Trajectories | Policy


@dataclass(frozen=True, eq=False)
class Behaviour:
    """A suspect's actions, beside the unmarked policy's on the same steps."""

    steps: Steps
    """Its actions are in the owner's order and units, with NaN for a component that is missing."""
    response: OwnerResponse

    @property
    def actions(self) -> Array:
        return self.steps.actions

    @cached_property
    def observations(self) -> Array:
        return np.asarray(np.concatenate(self.steps.episodes)[self.steps.rows])


@dataclass(frozen=True, eq=False)
class Evidence:
    """All that is taken from a suspect under one key."""

    kind: SuspectKind
    suspect: Suspect
    estimates: Mapping[CodeName, Array]
    """The estimate of each watermark code."""
    behaviour: Behaviour
    """The steps on which the behaviour code was estimated."""
    ordinary: Behaviour
    """The steps on which the suspect is compared with the owner. They differ from `behaviour` only
    for a queried suspect with discrete actions."""
    timing: Timing
    warnings: list[str]


def open_suspect(suspect: Any, limits: UrlLimits) -> Suspect:
    if is_log(suspect):
        return as_log(suspect)
    policy = as_policy(suspect)
    return policy.connected(limits) if isinstance(policy, ServedPolicy) else policy


def collect_evidence(key: MarkKey, suspect: Suspect) -> Evidence:
    progress("Reading the suspect")
    if isinstance(suspect, Trajectories):
        return _from_log(key.design, suspect)
    return _from_policy(key, suspect)


def query_actions(policy: Policy, episodes: Sequence[Array]) -> Array:
    """The policy's actions on these episodes, shape (steps, components)."""
    actions = replay(policy.step, episodes)
    return actions.reshape(len(actions), -1).astype(np.float64)


def is_log(suspect: object) -> bool:
    if isinstance(suspect, str | os.PathLike):
        return holds_log(suspect)
    if isinstance(suspect, list | tuple):
        return bool(suspect) and isinstance(suspect[0], Trajectory)
    return isinstance(suspect, Trajectories)


def _from_log(design: Design, log: Trajectories) -> Evidence:
    """The owner is replayed on the log's observations, memory included."""
    if not log.has_actions:
        raise InputError(
            f"{log.name} holds no actions. Name them with --action-columns, or trace its motion "
            "alone with --observed and --env."
        )
    head = design.head
    try:
        episodes = states_for(head.network, Seed(0), states=log)[1].episodes
    except InputError as error:
        raise KeyMismatchError(str(error)) from error
    columns = [episode.actions.reshape(len(episode), -1).astype(np.float64) for episode in log]
    timing = find_timing(head, episodes, columns)
    limit = min(MAX_LOG_STEPS, MAX_LOG_VALUES // episodes[0][0].size)
    rows = int(limit * timing.rows_per_step)
    segment_steps = RECURRENT_SEGMENT_STEPS if head.network.recurrent else SEGMENT_STEPS
    segment = min(rows, int(segment_steps * timing.rows_per_step))
    steps = timing.steps(
        evenly_spread(episodes, rows, segment), evenly_spread(columns, rows, segment), limit
    )
    response = OwnerResponse.on(head, design.bases["behaviour"], steps.episodes)[steps.rows]
    action_map = fit_action_map(response.actions, steps.actions, head.network.action_space)
    actions = action_map(steps.actions)
    _check_choices(response, actions, steps.actions.shape[1], log.name)
    warnings = [*log.warnings, *action_map.notes, *timing.notes]
    if log.steps > rows:
        warnings.append(f"Only {len(actions):,} steps were read, from all parts of the log.")
    kept = steps_like_the_owner(response.actions, actions, response.continuous)
    if not kept.all():
        warnings.append(
            f"Only {kept.sum():,} of the {len(kept):,} steps resemble the marked policy. The "
            "others seem to come from another controller, and were left out."
        )
    behaviour = Behaviour(Steps(steps.episodes, steps.rows[kept], actions[kept]), response[kept])
    estimate = weighted_estimate(behaviour.response, behaviour.actions)
    return Evidence("log", log, {"behaviour": estimate}, behaviour, behaviour, timing, warnings)


def _check_choices(response: OwnerResponse, actions: Array, columns: int, name: str) -> None:
    if response.continuous:
        return
    space = response.head.network.action_space
    low, high = (side.ravel() for side in bounds(space))
    if columns > actions.shape[1] or ((actions < low) | (actions > high) | (actions % 1 > 0)).any():
        raise KeyMismatchError(
            f"The actions in {name} do not fit the marked policy's, {describe(space)}. Check "
            "--action-columns."
        )


def _from_policy(key: MarkKey, suspect: Policy) -> Evidence:
    design = key.design
    owner = design.head.network
    # Any two discrete policies disagree where margins are small, so those do not show similarity.
    ordinary = (
        [] if isinstance(owner.action_space, Box) else first_steps(design.states, ORDINARY_QUERIES)
    )
    if isinstance(suspect, ServedPolicy):
        queries = (ordinary, *design.queries.values())
        count = sum(len(episode) for part in queries for episode in part)
        # The checks repeat some queries, and probe up to 512 columns of the observation.
        suspect.endpoint.check_budget(
            count + 2 * REPEATED_QUERIES + 2 + min(512, design.states[0][0].size)
        )
    policy = _in_owners_spaces(suspect, owner)
    queried = {code: _query(policy, design, code, x) for code, x in design.queries.items()}
    compared = _query(policy, design, "behaviour", ordinary) if ordinary else queried["behaviour"]
    action_map = fit_action_map(compared.response.actions, compared.actions, owner.action_space)

    def matched(behaviour: Behaviour) -> Behaviour:
        steps = behaviour.steps
        return Behaviour(
            Steps(steps.episodes, steps.rows, action_map(steps.actions)), behaviour.response
        )

    behaviours = {code: matched(behaviour) for code, behaviour in queried.items()}
    estimates = {code: weighted_estimate(x.response, x.actions) for code, x in behaviours.items()}
    warnings = [*policy.origin.warnings, *action_map.notes]
    if isinstance(policy, Network) and design.layers:
        if (in_weights := key.weight_code.estimate(policy)) is not None:
            estimates["weights"] = in_weights
        else:
            warnings.append(
                "The suspect's layers differ from the marked policy's, so the watermark in the "
                "weights could not be read. If its file was converted, trace the original file too."
            )
    kind: SuspectKind = "file" if "weights" in estimates else "queries"
    return Evidence(
        kind, policy, estimates, behaviours["behaviour"], matched(compared), Timing(), warnings
    )


def _in_owners_spaces(suspect: Policy, owner: Network) -> Policy:
    spaces: Any = owner.observation_space, owner.action_space
    suspect = with_statistics_of(owner, suspect)
    try:
        return adapted_to_owner(suspect, spaces, owner.origin.wrappers, "the marked policy")
    except InputError as error:
        raise KeyMismatchError(str(error)) from error


def _query(policy: Policy, design: Design, code: CodeName, episodes: Sequence[Array]) -> Behaviour:
    actions = query_actions(policy, episodes)
    response = OwnerResponse.on(design.head, design.bases[code], episodes)
    return Behaviour(Steps(episodes, np.arange(len(actions)), actions), response)
