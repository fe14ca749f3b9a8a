"""Behaviour clones of the owner, which show what any policy with its behaviour would share.

They also learn the owner's actions at some distance from the visited states, because the owner's
training data covered more than the states that it now visits.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise

import numpy as np
from gymnasium.spaces import Box

from rlaudit.core.seeds import Seed
from rlaudit.ownership.fingerprint.common_seed import common_seed_imitators
from rlaudit.ownership.fingerprint.queries import Queries, has_memory, query
from rlaudit.ownership.fingerprint.sampling import (
    add_clipped,
    is_large,
    perturb,
    training_coverage,
    uses_boundary_probes,
)
from rlaudit.ownership.fingerprint.wrapper_code import has_only_layers
from rlaudit.policies.network import Network
from rlaudit.policies.policy import Policy
from rlaudit.policies.population import Population
from rlaudit.policies.spaces import Array, Space, unbounded, width
from rlaudit.training.imitation import (
    Demonstrations,
    ImitationSettings,
    Members,
    imitate,
    imitate_in_groups,
)
from rlaudit.worlds.states import States

TRAINING_STATES = 10_000
_IMAGE_IMITATORS = 12
_MAX_WEIGHTS = 300_000
"""An imitator with the owner's architecture is narrowed to about this size."""
_FAR_NOISE = 4.0
"""In standard deviations: how far out some imitators learn an owner that may contain code."""
_CLIP_LIMITS = (1.5, 3, 5, 10)
"""In standard deviations: where an owner may clip its observations."""
_COVERAGE_TOLERANCE = 0.1
_STUDENT_RATES = (3e-3, 1e-2)
_STUDENT_STEP_FACTOR = 5
"""Students train for this many times the imitators' steps."""
_VECTOR_RECIPE = ImitationSettings(hidden=(64, 64), steps=400, batch=128)
_IMAGE_RECIPE = ImitationSettings(hidden=(64,), steps=400, batch=32, learning_rate=2e-3)


@dataclass(frozen=True)
class Group:
    settings: ImitationSettings
    noise: tuple[float, ...]
    """For each imitator, how far its training states lie from the visited ones."""


@dataclass(frozen=True, eq=False)
class Imitators:
    populations: list[Population]
    uses_context: bool
    """Whether they see each query's context, as the owner does."""
    others: Sequence[Callable[[Array], Array]] = ()
    """Each gives the actions of one more imitator."""

    def answers(self, queries: Queries) -> Array:
        """Shape (imitators, queries, ...)."""
        inputs = queries.flat() if self.uses_context else queries.observations
        answers = [act(inputs)[None] for act in self.others]
        return np.concatenate(answers + [population.act(inputs) for population in self.populations])


def groups_for(owner: Policy | None, states: States) -> tuple[list[Group], str]:
    """Which imitators to train, and their shapes in words. For vectors the last are linear."""
    if is_large(states) or states.space.dtype == bool:
        noise = (0.01, 0.05) if states.pixels or states.space.dtype == bool else (0.3, 1.0)
        shapes = "one small shape, since the observations are too large for more"
        return [Group(_IMAGE_RECIPE, noise * (_IMAGE_IMITATORS // 2))], shapes
    relu, tanh = _VECTOR_RECIPE, replace(_VECTOR_RECIPE, activation="tanh")
    wide, shapes = _owner_architecture(owner, width(states.space))
    # Discrete actions show no sign of a vendor's formula, so some imitators learn it further out.
    may_hide_code = owner and not has_only_layers(owner) and not isinstance(owner.action_space, Box)
    far = [Group(recipe, (_FAR_NOISE,) * 3) for recipe in (relu, tanh) if may_hide_code]
    return [
        Group(relu, (0.3, 1.0) * 6),
        Group(tanh, (0.3, 1.0) * 4),
        Group(replace(relu, standardise=False), (0.5,) * 4),
        Group(replace(tanh, standardise=False), (0.5,) * 4),
        Group(wide, (0.5,) * 4),
        Group(replace(wide, standardise=False), (0.5,) * 2),
        *far,
        Group(replace(relu, hidden=(), learning_rate=0.05), (1.0,) * 3),
    ], shapes


def _owner_architecture(owner: Policy | None, inputs: int) -> tuple[ImitationSettings, str]:
    hidden, activation = owner.hidden_layers() if isinstance(owner, Network) else ((), "")
    if not hidden:
        shapes = "several shapes, since the owner's own is not known"
        return replace(_VECTOR_RECIPE, hidden=(256, 256), batch=64), shapes
    weights = sum(a * b for a, b in pairwise((inputs, *hidden)))
    scale = min(1.0, math.sqrt(_MAX_WEIGHTS / weights))
    hidden = tuple(math.ceil(size * scale) for size in hidden)
    activation = "tanh" if activation == "identity" else activation
    which = "the owner's layer sizes" if scale == 1 else "a narrower form of the owner's layers"
    shapes = (
        f"several shapes, among them a plain network with {which} "
        f"({' x '.join(map(str, hidden))}, {activation})"
    )
    return replace(_VECTOR_RECIPE, hidden=hidden, activation=activation, batch=64), shapes


def train_imitators(
    owner: Policy, states: States, visited: Queries, groups: Sequence[Group], seed: Seed
) -> Imitators:
    """Imitators of what `owner` does around the `visited` states."""
    sampling_seed, training_seed, restart_seed = seed.split(3)
    rng, actions, examples = sampling_seed.rng(), owner.action_space, {}
    assert actions is not None
    for noise in sorted({noise for group in groups for noise in group.noise}):
        queries = visited.at(perturb(states, visited.observations, noise, rng))
        examples[noise] = queries, query(owner, queries, actions)
    uses_context = visited.context.size > 0 and has_memory(owner, visited)
    imitators = fit_imitators(
        examples, (states.space, actions), groups, uses_context, training_seed
    )
    restarted = common_seed_imitators(owner, [visited, examples[min(examples)][0]], restart_seed)
    others = [*imitators.others, *(x.act for x in restarted)]
    if uses_boundary_probes(states, actions) and not uses_context:
        others += _clipped_input_imitators(owner, states, imitators.populations)
    return replace(imitators, others=others)


def train_students(owner: Policy, states: States, visited: Queries, seed: Seed) -> list[Network]:
    """Imitators with the owner's architecture and long training, on the visited states alone.

    They show how close a careful student of the owner's teacher could come. That holds only if the
    states are like the owner's training data, so there are none unless its normaliser shows that.
    """
    if not isinstance(owner, Network) or owner.recurrent or is_large(states):
        return []
    is_fitted = owner.normalizer is not None and np.ptp(owner.normalizer.std) > 0
    if not is_fitted or abs(training_coverage(owner, states) - 1) > _COVERAGE_TOLERANCE:
        return []
    inputs = visited.observations
    data = Demonstrations(states.space, owner.action_space, inputs, owner.act(inputs))
    settings = _owner_architecture(owner, width(states.space))[0]
    settings = replace(settings, steps=_STUDENT_STEP_FACTOR * settings.steps)
    return [
        imitate(data, replace(settings, learning_rate=rate), [seed])[0] for rate in _STUDENT_RATES
    ]


def _clipped_input_imitators(
    owner: Policy, states: States, populations: Sequence[Population]
) -> list[Callable[[Array], Array]]:
    """Some of the imitators again, behind the limits on observations that the owner may have.

    Past such limits every policy that has them answers as it does at the limits.
    """
    limits, shape = [], states.deviation.shape
    if isinstance(owner, Network) and (scale := owner.normalizer) and np.isfinite(scale.clip):
        sides = (scale.mean + sign * scale.clip * scale.std for sign in (-1, 1))
        limits.append([np.resize(side, shape) for side in sides])
    if not has_only_layers(owner):
        mean = states.observations.mean(axis=0)
        limits += [[mean - x * states.deviation, mean + x * states.deviation] for x in _CLIP_LIMITS]

    def act(network: Network, low: Array, high: Array, inputs: Array) -> Array:
        return network.act(add_clipped(states.space, np.clip(inputs, low, high), np.zeros(1)))

    networks = [population[k] for population in populations[:2] for k in range(2)]
    return [partial(act, network, *sides) for sides in limits for network in networks]


def fit_imitators(
    examples: Mapping[float, tuple[Queries, Array]],
    spaces: tuple[Space, Space],
    groups: Sequence[Group],
    uses_context: bool,
    seed: Seed,
) -> Imitators:
    """`examples` are queries and the owner's answers, for each level of noise in `groups`."""
    parts = [
        queries.flat() if uses_context else queries.observations for queries, _ in examples.values()
    ]
    inputs = np.concatenate(parts)
    ends = np.cumsum([len(part) for part in parts])
    rows = dict(zip(examples, np.split(np.arange(len(inputs)), ends[:-1]), strict=True))
    space = Box(-np.inf, np.inf, inputs.shape[1:]) if uses_context else spaces[0]
    answers = np.concatenate([answers for _, answers in examples.values()])
    members = [
        (group.settings, own.split(len(group.noise)), [rows[noise] for noise in group.noise])
        for group, own in zip(groups, seed.split(len(groups)), strict=True)
    ]
    data = Demonstrations(space, spaces[1], inputs, answers)
    squashing = _tanh_output_imitators(data, members[0]) if isinstance(spaces[1], Box) else []
    return Imitators(imitate_in_groups(data, members), uses_context, squashing)


def _tanh_output_imitators(
    data: Demonstrations, members: Members
) -> list[Callable[[Array], Array]]:
    """Imitators that end in tanh, and learn what comes before it.

    Near a bound such a policy still changes a little, and in the same way for all who share its
    teacher. Imitators of the actions themselves overlook changes that small.
    """
    low, high = data.actions.min(axis=0), data.actions.max(axis=0)
    middle, half = (low + high) / 2, (high - low) / 2 + 1e-12
    targets = np.arctanh(np.clip((data.actions - middle) / half, -0.99999, 0.99999))
    before = replace(data, action_space=unbounded(targets.shape[1:]), actions=targets)
    settings, seeds, rows = members
    population = imitate(before, settings, seeds[0].split(6)[2:], rows[:4])

    def act(network: Network, inputs: Array) -> Array:
        return np.asarray(middle + half * np.tanh(network.act(inputs)))

    return [partial(act, network) for network in population]
