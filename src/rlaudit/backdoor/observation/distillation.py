"""Policy distillation with DAgger (Ross and others, 2011), trying ever larger students."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from rlaudit.backdoor.observation.input_filter import InputFilter, fit_filters, range_filter
from rlaudit.backdoor.observation.repair_result import TARGET_RETURN_SHARE
from rlaudit.backdoor.observation.student import Student, TeacherLabels, disagreement, labelled
from rlaudit.core.seeds import Seed
from rlaudit.policies.network import Network
from rlaudit.policies.policy import Policy
from rlaudit.worlds.policy_outputs import Episode, outputs_along, spaces_of

_HELD_OUT_EVERY = 5
"""One episode in this many is held out."""
_MAX_FILTER_COST = 0.02
"""The share of the return that an input filter may cost."""
_MIN_IMPROVEMENT = 0.1
"""Without a simulator, the search ends when a larger student lowers the error by less."""
_MAX_VALUES = 2**30
"""Values in the training set. Beyond this, as with images, a round's states replace older ones."""


@dataclass(frozen=True, eq=False)
class DaggerRound:
    """A student's own episodes in one round of DAgger."""

    episodes: list[Episode]
    kept: float
    """The student's performance as a share of the teacher's."""
    error: float = 0.0
    """The standard error of that share."""
    demonstrations: list[Episode] = field(default_factory=list)
    """The teacher's episodes, if any were played for the comparison."""


Evaluate = Callable[[Network, Seed], DaggerRound]


@dataclass(frozen=True)
class DistilSettings:
    sizes: tuple[tuple[int, int, int], ...] = ((64, 600, 2), (128, 1500, 2), (256, 2500, 3))
    """The students to try in turn: layer width, training steps per round, and rounds of DAgger."""
    enough_return: float = 0.98
    enough_disagreement: float = 0.02
    """The search ends when a student keeps that share of the return, or disagrees this little."""
    models_states: bool = True
    """Whether the filter models the joint distribution of the values, or only clips each one."""


@dataclass(frozen=True, eq=False)
class _Candidate:
    network: Network
    """Without an input filter."""
    units: int
    score: float
    error: float = 0.0
    played: tuple[Seed, float] | None = None
    """The seed of its trial, and the share of the performance that it kept there."""


@dataclass(frozen=True, eq=False)
class Distilled:
    policy: Network
    input_filter: InputFilter
    units: int
    rounds: int
    states: int
    """The number of states that it learned from."""
    held_out: list[Episode]
    """Some of the episodes that were given, which it was not trained on."""


def distil(
    teacher: Policy,
    episodes: Sequence[Episode],
    seed: Seed,
    evaluate: Evaluate | None = None,
    settings: DistilSettings = DistilSettings(),
) -> Distilled:
    """A new network that imitates `teacher` in normal play. No weight of the teacher is in it.

    Args:
        teacher: Any policy that knows its spaces.
        episodes: Normal play, without a trigger.
        seed: Determines every random draw.
        evaluate: Lets a student play. If given, the teacher labels the states that the student
            reaches, and it is trained again (DAgger).
        settings: The sizes to try, and when to stop.
    """
    learned, held_out = _split(episodes)
    student_seed, filter_seed = seed.split(2)
    search = _Search(teacher, labelled(teacher, learned), held_out, settings)
    for size, own in zip(settings.sizes, student_seed.split(len(settings.sizes)), strict=True):
        if search.try_size(*size, evaluate, own):
            break
    best = _best(search.candidates)
    if settings.models_states:
        filters = fit_filters(search.data.inputs, search.test.inputs, filter_seed)
        input_filter = _strictest_harmless_filter(filters, best, evaluate)
    else:
        input_filter = range_filter(search.data.inputs)
    policy = _with_filter(input_filter, best.network)
    return Distilled(policy, input_filter, best.units, search.rounds, len(search.data), held_out)


def _best(candidates: list[_Candidate]) -> _Candidate:
    """The latest student that is not clearly worse than the best, since it has the most data."""
    top = max(candidates, key=lambda each: each.score)
    close = [x for x in candidates if x.score + 2 * np.hypot(x.error, top.error) > top.score]
    return close[-1] if close else top


def _with_filter(input_filter: InputFilter, student: Network) -> Network:
    return replace(student, nodes=(*input_filter.nodes, *student.nodes))


def _strictest_harmless_filter(
    filters: list[InputFilter], student: _Candidate, evaluate: Evaluate | None
) -> InputFilter:
    """The strictest filter that does not lower the student's return, or else a mild one."""
    *modelled, mildest = filters
    if evaluate is None or student.played is None:
        return modelled[-1] if modelled else mildest
    seed, kept = student.played
    for input_filter in modelled:
        if (
            evaluate(_with_filter(input_filter, student.network), seed).kept
            >= min(kept, 1) - _MAX_FILTER_COST
        ):
            return input_filter
    return mildest


def _split(episodes: Sequence[Episode]) -> tuple[list[Episode], list[Episode]]:
    """Episodes to learn from and to hold out. Of a single episode, the end is held out."""
    if len(episodes) == 1:
        cut = len(episodes[0]) * (_HELD_OUT_EVERY - 1) // _HELD_OUT_EVERY
        return [episodes[0][:cut]], [episodes[0][cut:]]
    learned = [x for i, x in enumerate(episodes) if i % _HELD_OUT_EVERY != 1]
    return learned, list(episodes[1::_HELD_OUT_EVERY])


class _Search:
    """The training set so far, and each student that was tried."""

    def __init__(
        self,
        teacher: Policy,
        data: TeacherLabels,
        held_out: list[Episode],
        settings: DistilSettings,
    ) -> None:
        self.teacher = teacher
        self.data = data
        self.settings = settings
        self.held_out = held_out
        self.test = labelled(teacher, held_out)
        self.candidates: list[_Candidate] = []
        self.rounds = 0

    def try_size(
        self, units: int, steps: int, rounds: int, evaluate: Evaluate | None, seed: Seed
    ) -> bool:
        """Train a student of this size, and say whether there is no need for a larger one."""
        start_seed, *round_seeds = seed.split(1 + rounds)
        student = Student(self.teacher, self.data, units, start_seed)
        for training_seed, trial_seed in (each.split(2) for each in round_seeds):
            student.train(self.data, steps, training_seed)
            unfiltered = student.network()
            clipped = _with_filter(range_filter(self.data.inputs), unfiltered)
            if evaluate is None:
                return self._judge_offline(unfiltered, clipped, units)
            trial = evaluate(clipped, trial_seed)
            visited = labelled(self.teacher, trial.episodes)
            error = self._error(clipped, trial.episodes, visited)
            close = error <= self.settings.enough_disagreement and trial.kept >= TARGET_RETURN_SHARE
            plays_well = trial.kept - trial.error >= self.settings.enough_return
            # The first student has never seen its own mistakes, so its good play may be luck.
            done = self.rounds > 0 and (close or plays_well)
            score = np.inf if done else trial.kept - error / 2
            played = trial_seed, trial.kept
            self.candidates.append(_Candidate(unfiltered, units, score, trial.error, played))
            if trial.demonstrations:
                visited += labelled(self.teacher, trial.demonstrations)
            self._aggregate(visited, trial_seed)
            if done:
                return True
        return False

    def _aggregate(self, visited: TeacherLabels, seed: Seed) -> None:
        room = max(_MAX_VALUES // visited.inputs.shape[1] - len(visited), len(visited))
        if len(self.data) > room:
            self.data = self.data[seed.rng().permutation(len(self.data))[:room]]
        self.data += visited
        self.rounds += 1

    def _judge_offline(self, unfiltered: Network, clipped: Network, units: int) -> bool:
        error = self._error(clipped, self.held_out, self.test)
        previous_error = -self.candidates[-1].score if self.candidates else np.inf
        stalled = error > (1 - _MIN_IMPROVEMENT) * previous_error
        self.candidates.append(_Candidate(unfiltered, units, -error))
        return stalled or error <= self.settings.enough_disagreement

    def _error(self, student: Network, episodes: list[Episode], data: TeacherLabels) -> float:
        return disagreement(spaces_of(self.teacher)[1], outputs_along(student, episodes), data)
