"""A suspect policy's actions on the observations of the unmarked data. No slot's code is used."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from rlaudit.core.errors import InputError
from rlaudit.core.seeds import Seed
from rlaudit.execution.tasks import progress
from rlaudit.ownership.data_marks.watermark import DataWatermark
from rlaudit.ownership.marks.action_columns import ActionMap, fit_action_map
from rlaudit.policies.lerobot.policy import LeRobotPolicy
from rlaudit.policies.modules import seeded_noise
from rlaudit.policies.policy import Policy
from rlaudit.policies.served.model import ServedPolicy
from rlaudit.policies.spaces import Array, Joined, is_image, unbounded
from rlaudit.trajectories.trajectories import Trajectories
from rlaudit.worlds.logged import features_for, has_inputs_by_name
from rlaudit.worlds.replay import replay
from rlaudit.worlds.states import states_for

MAX_QUERIES = 50_000
MAX_CAMERA_QUERIES = 4000
"""A larger data set is sampled by episodes."""
QUERIES_PER_CHUNK = 4
"""A LeRobot policy is slow, so it is queried only this often within each chunk of its actions."""
_MAX_OBSERVED_VALUES = 2**26
"""Episodes are queried in groups of at most this many observed values."""


@dataclass(frozen=True, eq=False)
class SuspectActions:
    """What a suspect gives for the steps of the unmarked data."""

    actions: Array
    """In the data's order and units, shape (steps, components). NaN where it gave nothing."""
    count: int
    """How many observations were queried, or how many steps of a copy were found in the data."""
    warnings: list[str]


@dataclass(frozen=True, eq=False)
class _Chunks:
    episode: int
    steps: Array
    actions: Array
    """Shape (steps, chunk, the suspect's components)."""


def query_policy(policy: Policy, data: Trajectories, watermark: DataWatermark) -> SuspectActions:
    """The commitment fixes the sample and any noise of the policy, so neither can be retried."""
    seed = Seed(int(watermark.key.commitment, 16))
    order = seed.rng().permutation(len(data)).tolist()
    with seeded_noise(seed.integer()):
        if isinstance(policy, LeRobotPolicy) and data[0].features:
            queried = list(_query_lerobot(policy, data, order, watermark.key.design.spacing, seed))
        else:
            queried = list(_query(policy, data, order))

    lengths = watermark.key.design.lengths
    starts = lengths.cumsum() - lengths
    rows = np.concatenate([starts[x.episode] + x.steps for x in queried])
    steps_left = np.concatenate([lengths[x.episode] - x.steps for x in queried])
    chunks = np.concatenate([x.actions for x in queried])
    unmarked = watermark.actions.astype(np.float64)
    space = unbounded(unmarked.shape[1:])
    action_map = fit_action_map(unmarked[rows], chunks[:, 0].astype(np.float64), space)
    warnings = [*policy.origin.warnings, *action_map.notes]
    if len(queried) < len(data):
        warnings.append(f"{len(queried):,} of the {len(data):,} episodes were sampled for queries.")
    actions = _weighted_mean(chunks, rows, steps_left, action_map, watermark)
    return SuspectActions(actions, len(rows), warnings)


def _query_lerobot(
    policy: LeRobotPolicy, data: Trajectories, order: list[int], spacing: int, seed: Seed
) -> Iterator[_Chunks]:
    left = MAX_CAMERA_QUERIES if policy.cameras else MAX_QUERIES
    stride = None
    for count, index in enumerate(order):
        progress(f"Querying the suspect (episode {count + 1} of at most {len(order)})")
        features = features_for(policy.observation_space, data[index], data.name)
        if stride is None:
            chunk = policy.episode_actions(features, np.arange(1)).shape[1]
            stride = max(1, min(chunk, spacing) // QUERIES_PER_CHUNK)
        steps = np.arange(0, len(data[index]), stride)[:left]
        noise = Seed(seed.root, (index,)).integer()
        yield _Chunks(index, steps, policy.episode_actions(features, steps, noise))
        left -= len(steps)
        if left == 0:
            return


def _query(policy: Policy, data: Trajectories, order: list[int]) -> Iterator[_Chunks]:
    progress("Querying the suspect")
    space = policy.observation_space
    has_cameras = isinstance(space, Joined) and any(map(is_image, space.parts.values()))
    by_name = has_inputs_by_name(space, data)
    limit = MAX_CAMERA_QUERIES if by_name and has_cameras else MAX_QUERIES
    lengths = np.array([len(data[index]) for index in order])
    chosen = np.array(order)[lengths.cumsum() - lengths < limit]
    lengths = lengths[: len(chosen)]
    if isinstance(policy, ServedPolicy):
        policy.endpoint.check_budget(int(lengths.sum()))
    width = space.shape[0] if by_name and space else data[0].observations[0].size  # type: ignore[index]
    groups = (lengths.cumsum() - 1) * width // _MAX_OBSERVED_VALUES
    for group in np.unique(groups):
        indices = chosen[groups == group].tolist()
        part = data.subset([data[index] for index in indices], data.name)
        if by_name:
            assert isinstance(space, Joined)
            named = (features_for(space, episode, data.name) for episode in part)
            episodes = [space.join({k: v[:] for k, v in each.items()}) for each in named]
        else:
            policy, states = states_for(policy, Seed(0), states=part)
            episodes = states.episodes
        chunks = replay(policy.plan, episodes)
        if chunks.dtype.kind != "f":
            raise InputError(
                f"{policy.origin.name} gives discrete actions, but those of {data.name} are "
                "continuous. Check that it is the right suspect."
            )
        # A module or an exported graph gives its chunk as if that were one large action.
        components = data[0].actions[0].size
        holds_chunk = chunks.shape[1] == 1 and chunks[0].size % components == 0
        chunks = chunks.reshape(len(chunks), -1, components if holds_chunk else chunks[0, 0].size)
        ends = np.cumsum([len(episode) for episode in episodes])
        for index, actions in zip(indices, np.split(chunks, ends[:-1]), strict=True):
            yield _Chunks(index, np.arange(len(actions)), actions)


def _weighted_mean(
    chunks: Array, rows: Array, steps_left: Array, action_map: ActionMap, watermark: DataWatermark
) -> Array:
    """Each step's mean over the chunks that cover it, with inverse-variance weights.

    Later positions in a chunk have larger errors, above all if the policy runs at another rate.
    """
    design = watermark.key.design
    totals = np.zeros(watermark.actions.shape)
    weights = np.zeros(len(totals))
    for position in range(chunks.shape[1]):
        within = position < steps_left
        if not within.any():
            break
        targets = rows[within] + position
        actions = action_map(chunks[within, position])
        errors = np.abs(actions - watermark.actions[targets])[:, design.marked]
        errors = (errors / watermark.deviations)[np.isfinite(errors)]
        weight = 1 / (np.median(errors) ** 2 + 1e-12) if errors.size else 1.0
        totals[targets] += weight * actions
        weights[targets] += weight
    return totals / np.where(weights > 0, weights, np.nan)[:, None]
