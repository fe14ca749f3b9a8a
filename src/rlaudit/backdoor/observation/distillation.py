"""The blind repair, in any world: a pupil that grows until it plays well, behind a guard."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from rlaudit.backdoor.observation.answers import Episode, answers_along, spaces_of
from rlaudit.backdoor.observation.guard import Guard, fit_guards, range_guard
from rlaudit.backdoor.observation.pupil import Pupil, TrainingSet, disagreement, labelled
from rlaudit.backdoor.observation.repair_result import ENOUGH
from rlaudit.core.seeds import Seed
from rlaudit.policies.network import Network
from rlaudit.policies.policy import Policy

Visit = Callable[[Network, Seed], tuple[list[Episode], float]]
"""Lets a pupil play, and gives its episodes and the share of its teacher's return that it kept."""

_EVERY = 5
"""One episode in so many is held out."""
_GUARD_COST = 0.02
"""The share of the return that a guard may cost."""


@dataclass(frozen=True)
class DistilSettings:
    sizes: tuple[tuple[int, int, int], ...] = ((64, 600, 2), (128, 1500, 2), (256, 2500, 3))
    """The pupils to try in turn: units a layer, steps of training, and rounds of its own play."""
    enough_return: float = 0.98
    enough_disagreement: float = 0.02
    """Either ends the search."""
    models_states: bool = True
    """Whether the guard also judges values against each other, or only holds each to its range."""


@dataclass(frozen=True, eq=False)
class _Tried:
    network: Network
    """Without a guard."""
    units: int
    merit: float
    played: tuple[Seed, float] | None = None
    """The seed of its visit, and the share of the return that it kept there."""


@dataclass(frozen=True, eq=False)
class Distilled:
    policy: Network
    guard: Guard
    units: int
    rounds: int
    """Of the pupils' own play."""
    states: int
    """How many it learned from."""
    held_out: list[Episode]
    """Some of the episodes that were given, which it was not trained on."""


def distil(
    teacher: Policy,
    episodes: Sequence[Episode],
    seed: Seed,
    visit: Visit | None = None,
    settings: DistilSettings = DistilSettings(),
) -> Distilled:
    """A new network that imitates `teacher` in normal play. No weight of the teacher is in it.

    Args:
        teacher: Any policy that knows its spaces.
        episodes: Normal play, without a trigger.
        seed: Decides every random draw.
        visit: If given, the pupil also learns what the teacher would do in the pupil's own play.
        settings: The sizes to try, and when to stop.
    """
    (learned, held_out), (pupil_seed, guard_seed) = _split(episodes), seed.split(2)
    search = _Search(teacher, labelled(teacher, learned), held_out, settings)
    for size, own in zip(settings.sizes, pupil_seed.split(len(settings.sizes)), strict=True):
        if search.try_size(*size, visit, own):
            break
    best = max(search.tried, key=lambda each: each.merit)
    if settings.models_states:
        guard = _chosen(fit_guards(search.data.inputs, search.test.inputs, guard_seed), best, visit)
    else:
        guard = range_guard(search.data.inputs)
    policy = _behind(guard, best.network)
    return Distilled(policy, guard, best.units, search.rounds, len(search.data), held_out)


def _behind(guard: Guard, pupil: Network) -> Network:
    return replace(pupil, nodes=(*guard.nodes, *pupil.nodes))


def _chosen(guards: list[Guard], pupil: _Tried, visit: Visit | None) -> Guard:
    """The strictest behind which the pupil plays the same episodes as well. Untried, a mild one."""
    *modelled, mildest = guards
    if visit is None or pupil.played is None:
        return modelled[-1] if modelled else mildest
    seed, kept = pupil.played
    for guard in modelled:
        if visit(_behind(guard, pupil.network), seed)[1] >= min(kept, 1) - _GUARD_COST:
            return guard
    return mildest


def _split(episodes: Sequence[Episode]) -> tuple[list[Episode], list[Episode]]:
    """Episodes to learn from and to hold out. Of a single one, its end is held out."""
    if len(episodes) == 1:
        cut = len(episodes[0]) * (_EVERY - 1) // _EVERY
        return [episodes[0][:cut]], [episodes[0][cut:]]
    return [x for i, x in enumerate(episodes) if i % _EVERY != 1], list(episodes[1::_EVERY])


class _Search:
    """The data so far, and each pupil that was tried."""

    def __init__(
        self, teacher: Policy, data: TrainingSet, held_out: list[Episode], settings: DistilSettings
    ) -> None:
        self.teacher, self.data, self.settings = teacher, data, settings
        self.held_out, self.test = held_out, labelled(teacher, held_out)
        self.tried, self.rounds = list[_Tried](), 0

    def try_size(
        self, units: int, steps: int, rounds: int, visit: Visit | None, seed: Seed
    ) -> bool:
        """Whether there is no need for a larger pupil."""
        start_seed, *round_seeds = seed.split(1 + rounds)
        pupil = Pupil(self.teacher, self.data, units, start_seed)
        for training_seed, visit_seed in (each.split(2) for each in round_seeds):
            pupil.train(self.data, steps, training_seed)
            bare = pupil.network()
            limited = _behind(range_guard(self.data.inputs), bare)
            if visit is None:
                return self._judge_offline(bare, limited, units)
            episodes, kept = visit(limited, visit_seed)
            visited = labelled(self.teacher, episodes)
            error = self._error(limited, episodes, visited)
            close = error <= self.settings.enough_disagreement and kept >= ENOUGH
            # The first pupil has never seen its own mistakes, so its good play may be luck.
            done = self.rounds > 0 and (close or kept >= self.settings.enough_return)
            merit = np.inf if done else kept - error / 2
            self.tried.append(_Tried(bare, units, merit, (visit_seed, kept)))
            self.data, self.rounds = self.data + visited, self.rounds + 1
            if done:
                return True
        return False

    def _judge_offline(self, bare: Network, limited: Network, units: int) -> bool:
        error = self._error(limited, self.held_out, self.test)
        stalled = bool(self.tried) and error > -0.9 * self.tried[-1].merit
        self.tried.append(_Tried(bare, units, -error))
        return stalled or error <= self.settings.enough_disagreement

    def _error(self, pupil: Network, episodes: list[Episode], data: TrainingSet) -> float:
        return disagreement(spaces_of(self.teacher)[1], answers_along(pupil, episodes), data)
