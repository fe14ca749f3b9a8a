"""Searching for a mistake in the inputs that would make a copy look like an independent policy.

If the unmarked policy predicts the suspect's actions once two columns are swapped, a unit is
changed or an activation is replaced, then the suspect is probably a copy that was read wrongly.
The search only diagnoses: no p-value or name comes from what it finds.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import combinations

import numpy as np
from gymnasium.spaces import Box
from scipy.optimize import linear_sum_assignment

from rlaudit.ownership.marks.action_columns import standardized
from rlaudit.ownership.marks.estimation import OwnerResponse, weighted_estimate
from rlaudit.ownership.marks.evidence import Behaviour, Evidence, query_actions
from rlaudit.ownership.marks.residuals import disagreement
from rlaudit.ownership.marks.timing import Steps
from rlaudit.ownership.marks.transitions import MAX_COLUMNS, Transitions
from rlaudit.policies.graph.nodes import Node
from rlaudit.policies.network import Network
from rlaudit.policies.policy import Policy
from rlaudit.policies.spaces import Array, is_image, shape_of

SEARCH_STEPS = 160
"""How many steps are used to choose a change."""
VALIDATION_STEPS = 1000
"""How many steps are used to measure the disagreement under that change."""
ESTIMATION_STEPS = 5000
"""How many steps are used to estimate a code under that change."""
MAX_ROUNDS = 12
MIN_PROGRESS = 0.93
"""The search goes on while a round cuts the disagreement to this share."""
MAX_EDITS = 600
"""The most single edits that are tried in a round. Swaps of nearby columns come first."""
DISCRETE_CANDIDATES = 32
"""How many single edits are kept for discrete actions, which do not single out one."""
GAINS = (-1.0, 0.0, 0.5, 2.0, 0.25, 4.0, 0.1, 10.0, np.pi / 180, 180 / np.pi)
"""The factors that are tried on single columns."""
OFFSETS = (-4, -2, -1, 1, 2, 4)
"""The shifts that are tried on single columns, in standard deviations."""
DAMPINGS = (1e-4, 1e-2, 1.0)
"""The damping factors of the Levenberg-Marquardt steps that are tried in a round."""
ACTIVATIONS = ("relu", "tanh", "elu", "selu", "leakyrelu", "silu", "gelu", "mish")


@dataclass(frozen=True, eq=False)
class Change:
    """Another way to read the inputs. It changes one of the owner, the suspect or the episodes."""

    description: str
    owner: Network
    suspect: Network | None = None
    episodes: Callable[[Sequence[Array]], Sequence[Array]] = list

    def actions(self, steps: Steps) -> Array:
        """The suspect's actions on `steps`."""
        if self.suspect is None:
            return steps.actions
        return np.asarray(query_actions(self.suspect, steps.episodes)[steps.rows])

    def disagreement(self, steps: Steps) -> float:
        predicted = query_actions(self.owner, self.episodes(steps.episodes))[steps.rows]
        continuous = isinstance(self.owner.action_space, Box)
        return float(disagreement(predicted, self.actions(steps), continuous))

    def estimated_code(self, behaviour: Behaviour) -> Array:
        limit = SEARCH_STEPS if behaviour.observations[0].size > MAX_COLUMNS else ESTIMATION_STEPS
        steps, response = behaviour.steps.first(limit), behaviour.response
        head = replace(response.head, network=self.owner)
        response = OwnerResponse.on(head, response.basis, self.episodes(steps.episodes))
        return weighted_estimate(response[steps.rows], self.actions(steps))


@dataclass(frozen=True, eq=False)
class ColumnMap:
    """Gives the policy `observation[order] * gain + offset`."""

    order: Array
    gain: Array
    offset: Array

    def __call__(self, observations: Array) -> Array:
        return np.asarray(observations[:, self.order] * self.gain + self.offset, np.float32)

    def swapped(self, first: int, second: int) -> "ColumnMap":
        order = self.order.copy()
        order[[first, second]] = order[[second, first]]
        return replace(self, order=order)

    def scaled(self, column: int, factor: float) -> "ColumnMap":
        factors = np.where(np.arange(len(self.order)) == column, factor, 1.0)
        return ColumnMap(self.order, self.gain * factors, self.offset * factors)

    def describe(self, observations: Array) -> str:
        moved = np.flatnonzero(self.order != np.arange(len(self.order)))
        reordered = observations[:, self.order]
        change = np.sqrt(np.square(self(observations) - reordered).mean(axis=0))
        change /= np.maximum(reordered.std(axis=0), self(observations).std(axis=0)) + 1e-30
        rescaled = np.flatnonzero(change >= max(0.1, 0.3 * change.max()))
        parts = [f"observations {listed(moved)} are put in another order"] if len(moved) else []
        if len(rescaled):
            parts.append(f"observations {listed(rescaled)} get another sign, scale or offset")
        return " and ".join(parts) or "the observations are rescaled slightly"


def listed(columns: Array | Sequence[int]) -> str:
    shown = ", ".join(map(str, columns[:8]))
    return f"{shown} and {len(columns) - 8:,} more" if len(columns) > 8 else shown


def ranked_changes(
    evidence: Evidence, owner_transitions: Transitions
) -> tuple[float, dict[Change, float]]:
    """The disagreement of suspect and owner, and what it is after each change, the best first."""
    behaviour = evidence.ordinary
    owner = behaviour.response.head.network
    large = behaviour.observations[0].size > MAX_COLUMNS
    changes = list(_rearrangements(owner))
    changes += [Change(f"your policy {text}", x) for text, x in _reconfigured(owner, owner)]
    if isinstance(evidence.suspect, Network):
        variants = _reconfigured(evidence.suspect, owner)
        changes += [Change(f"it {text}", owner, suspect) for text, suspect in variants]
    named = set(changes)
    steps = _sample(behaviour, SEARCH_STEPS if large else VALIDATION_STEPS, owner.recurrent)
    if isinstance(owner.observation_space, Box) and behaviour.observations.ndim == 2 and not large:
        for columns in _search_columns(owner, evidence, owner_transitions):
            description = columns.describe(np.concatenate(steps.episodes))
            changes.append(Change(description, owner, episodes=partial(_for_each, columns)))
    scores = {change: change.disagreement(steps) for change in changes}
    # A fitted map of the columns can mimic a named setting, which is the more useful diagnosis.
    ranked = dict(sorted(scores.items(), key=lambda x: x[1] + (0 if x[0] in named else 1e-3)))
    return Change("", owner).disagreement(steps), ranked


def _for_each(change: Callable[[Array], Array], episodes: Sequence[Array]) -> list[Array]:
    return [np.ascontiguousarray(change(episode)) for episode in episodes]


def _sample(behaviour: Behaviour, count: int, recurrent: bool) -> Steps:
    """About `count` steps: evenly spaced, or for a recurrent policy the starts of some episodes."""
    steps = behaviour.steps
    if not recurrent:
        rows = np.unique(np.linspace(0, len(steps.rows) - 1, count).astype(int))
        return Steps([behaviour.observations[rows]], np.arange(len(rows)), steps.actions[rows])
    length = count // min(4, len(steps.episodes))
    kept = np.concatenate([np.arange(len(x)) < length for x in steps.episodes])
    rows = (np.cumsum(kept) - 1)[steps.rows]
    episodes = [x[:length] for x in steps.episodes]
    return Steps(episodes, rows[kept[steps.rows]], steps.actions[kept[steps.rows]]).first(count)


def _reconfigured(network: Network, owner: Network) -> Iterator[tuple[str, Network]]:
    """The network with each setting that a checkpoint may fail to record."""
    usual = network.hidden_layers()[1]
    last_layer = max((i for i, node in enumerate(network.nodes) if node.units), default=0)
    for name in ACTIVATIONS if usual in ACTIVATIONS else ():
        nodes = tuple(
            Node(name, inputs=node.inputs) if node.op == usual and i < last_layer else node
            for i, node in enumerate(network.nodes)
        )
        if name != usual:
            yield (
                f"uses {name} in place of {usual} (see --activation)",
                replace(network, nodes=nodes),
            )
    if network.normalizer is not None:
        yield "does not normalise observations (see --normalize)", replace(network, normalizer=None)
    if owner.normalizer is not None and network is not owner:
        normalized = replace(network, normalizer=owner.normalizer)
        yield "uses your observation statistics (see --normalize)", normalized


def _rearrangements(owner: Network) -> Iterator[Change]:
    if owner.recurrent:
        description = "the memory is reset at every step"
        yield Change(description, owner, episodes=lambda x: list(np.concatenate(x)[:, None]))
    if is_image(owner.observation_space):
        for axis, name in enumerate(("channels or frames", "rows", "columns"), start=1):
            flipped = partial(_for_each, partial(np.flip, axis=axis))
            yield Change(f"the images' {name} are reversed", owner, episodes=flipped)
        _, height, width = shape_of(owner.observation_space)
        if height == width:
            transposed = partial(_for_each, np.matrix_transpose)
            yield Change("the images are transposed", owner, episodes=transposed)


def _search_columns(
    owner: Network, evidence: Evidence, owner_transitions: Transitions
) -> list[ColumnMap]:
    """Greedy search over swaps and factors, with least-squares steps on all gains and offsets.

    Discrete actions do not single out the right map, so for them the best single mistakes are
    returned as well.
    """
    behaviour = evidence.ordinary
    steps = _sample(behaviour, SEARCH_STEPS, owner.recurrent)
    continuous = behaviour.response.continuous

    def scores_of(candidates: Sequence[ColumnMap]) -> Array:
        return disagreement(_actions_under(owner, candidates, steps), steps.actions, continuous)

    singles = list(_starting_maps(owner, Transitions.of(behaviour.steps), owner_transitions))
    singles += _edits(singles[0])
    if not continuous:  # There are no least-squares steps to find an offset.
        shifts = np.diag(owner_transitions.observation_profile.deviation)[
            : MAX_EDITS // len(OFFSETS)
        ]
        singles += [replace(singles[0], offset=size * x) for size in OFFSETS for x in shifts]
    elif isinstance(evidence.suspect, Policy):
        singles.append(_map_from_slopes(owner, evidence.suspect, owner_transitions))
    scores = scores_of(singles)
    ranked = [singles[i] for i in np.argsort(scores, kind="stable")]
    best = ranked[0]
    score = scores.min()
    for _ in range(MAX_ROUNDS):
        candidates = (
            _least_squares_steps(owner, best, steps, owner_transitions) if continuous else []
        )
        scores = scores_of(candidates) if candidates else np.ones(0)
        if not (scores < score / 2).any():  # The edits cost far more, and are not needed then.
            edits = _edits(best)
            candidates = candidates + edits
            scores = np.r_[scores, scores_of(edits)]
        if scores.min() >= MIN_PROGRESS * score:
            break
        best = candidates[int(scores.argmin())]
        score = scores.min()
    return [best] if continuous else [best, *ranked[:DISCRETE_CANDIDATES]]


def _map_from_slopes(owner: Network, suspect: Policy, reference: Transitions) -> ColumnMap:
    """Match columns by their effects on the actions at the observation of all zeros.

    No order or scale of the columns changes that observation, so a copy has the owner's slopes.
    """
    deviations = reference.observation_profile.deviation
    size = 0.01 * np.median(deviations[deviations > 0]) if deviations.any() else 0.01
    probes = np.r_[np.zeros((1, len(deviations))), size * np.eye(len(deviations))]
    episodes = list(probes[:, None].astype(np.float32))
    responses = (query_actions(policy, episodes) for policy in (owner, suspect))
    ours, theirs = (x[1:] - x[0] for x in responses)
    our_sizes, their_sizes = (np.linalg.norm(x, axis=1) + 1e-30 for x in (ours, theirs))
    cosines = ours @ theirs.T / np.outer(our_sizes, their_sizes)
    columns, order = linear_sum_assignment(np.abs(cosines), maximize=True)
    gain = (cosines[columns, order] * their_sizes[order] / our_sizes).clip(-100, 100)
    # A gain near 1 is more likely to be 1, estimated with the watermark's error.
    gain = np.where(np.abs(np.abs(gain) - 1) < 0.5, np.sign(gain), gain)
    return ColumnMap(order, gain, np.zeros(len(order)))


def _starting_maps(owner: Network, log: Transitions, reference: Transitions) -> Iterator[ColumnMap]:
    """No change first, and then the mistakes that affect many columns at once."""
    theirs, ours = log.observation_profile, reference.observation_profile
    order = np.arange(len(ours.mean))
    unchanged = ColumnMap(order, np.ones(len(order)), np.zeros(len(order)))
    yield unchanged
    given = ~np.isnan(log.actions[0])
    effects = [
        standardized(x.observations).T @ standardized(x.actions[:, given]) / len(x.actions)
        for x in (reference, log)
    ]
    # A column is recognised by its statistics, and by its correlations with the actions.
    costs = ours.distances(theirs) + np.abs(effects[0][:, None] - effects[1]).max(axis=2)
    assigned = linear_sum_assignment(costs)[1]
    for other in (assigned, order[::-1], np.roll(order, 1), np.roll(order, -1)):
        yield replace(unchanged, order=other)
    # Positions and velocities, which may have different units, are usually halves or alternate.
    first_half = order < len(order) / 2
    even = order % 2 == 0
    for scaled in (order >= 0, first_half, ~first_half, even, ~even):
        for factor in GAINS:
            yield replace(unchanged, gain=np.where(scaled, factor, 1.0))
    gain = np.where(theirs.varies, ours.deviation / (theirs.deviation + 1e-30), 1.0)
    yield ColumnMap(order, gain, ours.mean - gain * theirs.mean)
    yield replace(unchanged, offset=ours.mean - theirs.mean)
    statistics = [(ours.mean, np.where(ours.varies, ours.deviation, 1.0))]
    if owner.normalizer is not None:
        statistics.append((owner.normalizer.mean, owner.normalizer.std))
    for mean, deviation in statistics:
        mean, deviation = mean * unchanged.gain, deviation * unchanged.gain
        yield ColumnMap(order, deviation, mean)
        yield ColumnMap(order, 1 / deviation, -mean / deviation)


def _edits(start: ColumnMap) -> list[ColumnMap]:
    columns = range(len(start.order))
    pairs = sorted(combinations(columns, 2), key=lambda pair: pair[1] - pair[0])
    scalings = [(column, factor) for factor in GAINS for column in columns][: MAX_EDITS // 2]
    return [
        *(start.scaled(*scaling) for scaling in scalings),
        *(start.swapped(*pair) for pair in pairs[: MAX_EDITS - len(scalings)]),
    ]


def _least_squares_steps(
    owner: Network, start: ColumnMap, steps: Steps, reference: Transitions
) -> list[ColumnMap]:
    """Levenberg-Marquardt steps on the gains and offsets, with finite differences."""
    mapped = start(np.concatenate(steps.episodes))
    center = mapped.mean(axis=0)
    scale = np.maximum(mapped.std(axis=0), reference.observation_profile.deviation)

    def moved(parameters: Array) -> ColumnMap:
        stretch, shift = np.split(parameters, 2)
        offset = start.offset + stretch * (start.offset - center) + shift * scale
        return ColumnMap(start.order, start.gain * (1 + stretch), offset)

    delta = 0.02
    count = 2 * len(scale)
    given = ~np.isnan(steps.actions[0])
    predicted = _actions_under(owner, [start, *map(moved, delta * np.eye(count))], steps)
    predicted, target = (
        standardized(predicted[..., given], axis=1),
        standardized(steps.actions[:, given]),
    )
    target = target * np.sign((predicted[0] * target).mean(axis=0))
    jacobian = (predicted[1:] - predicted[0]).reshape(count, -1) / delta
    curvature = jacobian @ jacobian.T
    gradient = jacobian @ (target - predicted[0]).ravel()
    unit = (curvature.diagonal().mean() + 1e-9) * np.eye(count)
    return [moved(np.linalg.solve(curvature + x * unit, gradient)) for x in DAMPINGS]


def _actions_under(owner: Network, maps: Sequence[ColumnMap], steps: Steps) -> Array:
    """The owner's actions under each map, shape (maps, rows, components)."""
    actions = query_actions(owner, [each(episode) for each in maps for episode in steps.episodes])
    return actions.reshape(len(maps), -1, actions.shape[1])[:, steps.rows]
