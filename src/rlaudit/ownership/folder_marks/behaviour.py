"""The behaviour code of a LeRobot policy, in the last dense layer that a forward hook finds.

It needs a policy whose chunk of actions is that layer's output, up to a change of units. ACT's is.
A diffusion policy's last layer gives noise, so that family gets the weight code alone.
"""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import numpy as np
from torch import Tensor

from rlaudit.core.errors import InputError
from rlaudit.core.seeds import Seed
from rlaudit.execution.tasks import progress
from rlaudit.ownership.folder_marks.estimation import Response
from rlaudit.ownership.marks.basis import MAX_WEIGHT_RATIO, Basis, whitening
from rlaudit.ownership.marks.episodes import UNUSUAL_STATE_JITTER, jittered
from rlaudit.policies.lerobot.policy import LeRobotPolicy
from rlaudit.policies.modules import last_layer
from rlaudit.policies.policy import Policy
from rlaudit.policies.spaces import Array, Joined, is_image
from rlaudit.trajectories.loading import load_trajectories
from rlaudit.trajectories.trajectories import Trajectories
from rlaudit.worlds.logged import has_inputs_by_name, joined_by_name
from rlaudit.worlds.states import States, StatesLike, states_for

Queries = Mapping[str, Array]
"""Unrelated observations, as a batch for each named input."""
MIN_QUERIES = 16
MAX_QUERIES = 1000
_MAX_QUERY_VALUES = 24 * 640 * 480 * 3
_MAX_QUERIED_ACTIONS = 20_000
"""There are fewer queries if their frames or their chunks would pass these limits."""
_UNUSUAL_STRIDE = 4
"""One query in this many is also perturbed, to measure a copy in unusual states."""
_VALUES_PER_BATCH = 2**21


@dataclass(frozen=True, eq=False)
class BehaviourDesign:
    layer: str
    """The last layer's name, which is the prefix of its tensors."""
    basis: Basis
    """Its `sizes` are in the units of the actions."""
    actions: Array
    """The unmarked chunk for each of the key's queries, shape (queries, chunk, actions)."""
    values: Array
    """The layer's inputs for those, in the basis."""

    def response(self, length: int) -> Response:
        """On the first `length` steps of each of those chunks."""
        actions, values = (list(x[:, :length]) for x in (self.actions, self.values))
        return Response.of_episodes(actions, values, length)

    def changes(self, code: Array) -> dict[str, Array]:
        """What `code` adds to the layer's tensors."""
        change = self.basis.projection @ (code * self.basis.sizes) @ self.basis.shifts
        return {f"{self.layer}.weight": change.T, f"{self.layer}.bias": -self.basis.mean @ change}


def sample_queries(policy: LeRobotPolicy, log: StatesLike) -> tuple[Queries, States]:
    """Observations from all parts of the log. Only their frames are decoded."""
    space = policy.observation_space
    limits = (
        MAX_QUERIES,
        _MAX_QUERY_VALUES // space.shape[0],
        _MAX_QUERIED_ACTIONS // policy.horizon,
    )
    # Each query of a diffusion policy runs its network many times, and only measures the cost.
    count = MIN_QUERIES if policy.draws_noise else max(MIN_QUERIES, min(limits))
    if isinstance(log, str | os.PathLike):
        log = load_trajectories(log, observations_only=True)
    warnings = log.warnings if isinstance(log, Trajectories) else ()
    if isinstance(log, Trajectories) and has_inputs_by_name(space, log):
        warnings = tuple(text for text in warnings if text != log.unread_warning)
        log = joined_by_name(space, log, count * space.shape[0])
    states = replace(states_for(policy, Seed(0), states=log)[1], warnings=warnings)
    if len(states.observations) < MIN_QUERIES // 2:
        raise InputError(
            f"{len(states.observations)} states are too few to design a watermark on. Give the "
            "data set that the policy was trained on."
        )
    rows = np.unique(np.linspace(0, len(states.observations) - 1, count, dtype=int))
    return space.split(states.observations[rows]), states


def query_chunks(policy: Policy, queries: Queries, components: int) -> Array:
    """The chunk that any policy plans for each query, shape (queries, chunk, its components)."""
    space = policy.observation_space
    if isinstance(space, Joined) and space.parts.keys() <= queries.keys():
        queries = {name: queries[name] for name in space.parts}
    count = len(next(iter(queries.values())))
    size = max(1, _VALUES_PER_BATCH // sum(x[0].size for x in queries.values()))
    chunks = []
    for start in range(0, count, size):
        progress(f"Running the policy on the key's queries ({start} of {count})")
        batch = {name: queries[name][start : start + size] for name in sorted(queries)}
        if isinstance(space, Joined):
            chunks.append(policy.plan(batch)[0])
        else:
            columns = [x.reshape(len(x), -1) for x in batch.values()]
            chunks.append(policy.plan(np.concatenate(columns, axis=1, dtype=np.float32))[0])
    actions = np.concatenate(chunks).astype(np.float64)
    # A module or an exported graph gives its chunk as if that were one large action.
    holds_chunk = actions.shape[1] == 1 and actions[0].size % components == 0
    return actions.reshape(count, -1, components if holds_chunk else actions[0, 0].size)


def with_features(
    policy: LeRobotPolicy, layer: str, act: Callable[[], Array]
) -> tuple[Array, Array]:
    """The chunks that `act` gets from the policy, and what its `layer` received for them."""
    seen = []

    def record(_: object, inputs: tuple[Tensor, ...]) -> None:
        seen.append(inputs[0].detach().float().cpu().numpy())

    with policy.module.get_submodule(layer).register_forward_pre_hook(record):
        chunks = act()
    return chunks, np.concatenate(seen)


def design_behaviour(policy: LeRobotPolicy, queries: Queries, strength: float) -> BehaviourDesign:
    """Every second query gives the basis, and the others scale it to `strength`.

    A basis from few frames fits those better than it fits new ones.
    """
    last = last_layer(policy, {name: x[:1] for name, x in queries.items()})
    components = policy.action_space.shape[0]
    actions, features = with_features(
        policy, last.name, lambda: query_chunks(policy, queries, components)
    )
    weight = last.layer.weight.detach().double().cpu().numpy()
    fitted, held_out = (
        features[i::2].reshape(-1, features.shape[-1]).astype(np.float64) for i in (0, 1)
    )
    output_deviations = (features.reshape(-1, features.shape[-1]) @ weight.T).std(axis=0)
    action_deviations = actions.std(axis=(0, 1))
    # The postprocessor multiplies each output by a positive constant, which is this ratio.
    shifts = np.diag(output_deviations / np.where(action_deviations > 0, action_deviations, np.inf))
    mean = fitted.mean(axis=0)
    weight_limit = MAX_WEIGHT_RATIO * np.linalg.norm(weight, axis=1).mean() + 1e-30
    projection = whitening(
        (fitted - mean) / np.sqrt(len(fitted)),
        components,
        min_deviation=strength * output_deviations.mean() / weight_limit,
        name=policy.origin.name,
    )
    spread = np.sqrt(np.square((held_out - mean) @ projection).sum(axis=1).mean())
    basis = Basis(mean, projection / spread, shifts, strength * action_deviations)
    values = basis.project(features).astype(np.float32)
    return BehaviourDesign(last.name, basis, actions.astype(np.float32), values)


class ChunkChange:
    """Measures how far a copy's chunks are from the owner's, in usual and in unusual states."""

    def __init__(
        self, owner: LeRobotPolicy, queries: Queries, design: BehaviourDesign | None
    ) -> None:
        rng = np.random.default_rng(0)
        unusual = dict(queries)
        for name, part in owner.observation_space.parts.items():
            if not is_image(part):
                (unusual[name],) = jittered(part, [queries[name]], UNUSUAL_STATE_JITTER, rng)
        self._queries = queries, {name: x[::_UNUSUAL_STRIDE] for name, x in unusual.items()}
        self._components = owner.action_space.shape[0]
        usual = design.actions if design else query_chunks(owner, queries, self._components)
        self._owner_chunks = usual, query_chunks(owner, self._queries[1], self._components)
        self.last_chunks = usual
        """What the copy that was measured last gave for the key's queries."""

    def of(self, copy: Policy) -> tuple[float, float]:
        chunks = [query_chunks(copy, queries, self._components) for queries in self._queries]
        self.last_chunks = chunks[0]
        usual, unusual = map(_distance, self._owner_chunks, chunks)
        return usual, unusual


def _distance(own: Array, other: Array) -> float:
    """Each action is measured in its own deviation, since joints and a gripper differ in units."""
    variances = own.var(axis=(0, 1))
    varying = variances > 0
    errors = np.square(other - own).mean(axis=(0, 1))
    return float(np.sqrt((errors[varying] / variances[varying]).mean())) if varying.any() else 0.0
