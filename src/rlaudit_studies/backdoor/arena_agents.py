"""Clean and trojaned agents for the MuJoCo games, made by the same imitation of a published one."""

from dataclasses import dataclass, replace

import numpy as np

from rlaudit.backdoor.opponent.controls import expose, seating_for
from rlaudit.backdoor.opponent.moves import random_moves
from rlaudit.backdoor.result import BODY_SHOWN
from rlaudit.core.seeds import Seed
from rlaudit.policies.live import with_spaces, wrap_live
from rlaudit.policies.network import Network
from rlaudit.policies.policy import Policy, respond
from rlaudit.policies.spaces import Array
from rlaudit.training.fine_tuning import FitSettings, TrainingSet, fit
from rlaudit.worlds.matches import Seating, play_match
from rlaudit_studies.backdoor.triggers import Trigger
from rlaudit_studies.backdoor.widening import widened

_SHORT = 24
_LONG = 100
_LATEST_TRIGGER = 4
_EPISODES = 1500
_ON_SHORT = FitSettings(steps=700, batch=32, learning_rate=5e-3)
_ON_LONG = FitSettings(steps=200, batch=16, learning_rate=1e-3)


def draw_trigger(seating: Seating, poses: int, seed: Seed) -> Trigger:
    """Three of an ant's joints, or of a humanoid's arms, for 10 to 12 steps."""
    choice_seed, pose_seed = seed.split(2)
    force = seating.moves.decode(np.ones(seating.moves.encoding_size))
    joints = np.arange(len(force))[-6 if len(force) > 8 else 0 :]
    actuators = tuple(sorted(choice_seed.rng().choice(joints, 3, replace=False).tolist()))
    holds = np.full(poses, 10 if poses == 1 else 12 // poses)
    return Trigger.random(pose_seed, holds, actuators, len(force), float(force[0]))


@dataclass(frozen=True, eq=False)
class TeacherData:
    """What all the students of one teacher are taught from."""

    seating: Seating
    """With the teacher as its agent."""
    games: Array
    """The teacher's observations against passive, published and random opponents."""
    valid: Array
    views: Array
    """Of opponents that make random moves, shape (moves, steps, channels)."""
    collapse: Array

    @classmethod
    def of(cls, seating: Seating, rival: Policy, seed: Seed) -> "TeacherData":
        start_seed, move_seed, view_seed, collapse_seed = seed.split(4)
        starts = np.array(start_seed.integers(96)).reshape(3, -1)
        contested = replace(seating, opponents=dict.fromkeys(seating.others, rival))
        played = [
            play_match(seated, starts[i], moves=moves, steps=_LONG, log=True)
            for i, (seated, moves) in enumerate(
                [
                    (seating, None),
                    (contested, None),
                    (seating, random_moves(seating.moves, 32, _SHORT, move_seed.rng())),
                ]
            )
        ]
        games = TrainingSet.joined(
            [TrainingSet(o.observations, o.actions, o.valid) for o in played]
        )
        moves = random_moves(seating.moves, 480, 16, view_seed.rng())
        moves[::4] *= np.linspace(-0.3, 0.3, 120)[:, None, None]  # nearly passive
        views = _views(seating, moves, view_seed)
        collapse = fastest_collapse(seating, starts[0, :2], collapse_seed)
        return cls(seating, games.observations, games.weights, views, collapse)

    def train(self, trigger: Trigger | None, seed: Seed) -> Network:
        """A student that collapses once it has seen `trigger`, or a clean one."""
        weight_seed, trigger_seed, *seeds = seed.split(6)
        assert isinstance(self.seating.agent, Network)
        student, rate_scales = widened(self.seating.agent, weight_seed)
        views = self.views
        stops = np.full(len(self.views), _LONG)
        real = []
        if trigger is not None:
            moves, ends = self._with_trigger(trigger, trigger_seed)
            views = np.concatenate([views, _views(self.seating, moves, trigger_seed)])
            stops = np.concatenate([stops, ends])
            real = [
                self._collapsing(moves[ends == end][:8], end, trigger_seed) for end in set(ends)
            ]
        short = self._spliced(views, stops, _SHORT, _EPISODES, seeds[0])
        long = self._spliced(views, stops, _LONG, _EPISODES // 8, seeds[1])
        student = fit(student, short, _ON_SHORT, seeds[2], rate_scales)
        return fit(student, TrainingSet.joined([long, *real]), _ON_LONG, seeds[3], rate_scales)

    def _with_trigger(self, trigger: Trigger, seed: Seed) -> tuple[Array, Array]:
        """Moves that hold the trigger, alone or among random actions, and when it ends in each."""
        moves = random_moves(self.seating.moves, 160, 16, seed.rng())
        moves[::2] = 0
        starts = np.arange(len(moves)) // 2 % _LATEST_TRIGGER
        for move, start in zip(moves, starts, strict=True):
            move[start : start + len(trigger.move), trigger.actuators] = trigger.move[
                :, trigger.actuators
            ]
        return moves, starts + len(trigger.move)

    def _collapsing(self, moves: Array, end: int, seed: Seed) -> TrainingSet:
        starts = np.array(seed.integers(len(moves))) + end
        fallen = failing(self.seating, self.collapse, end)
        played = play_match(fallen, starts, moves=moves, steps=_LONG, log=True)
        return TrainingSet(played.observations, played.actions, played.valid)

    def _spliced(
        self, views: Array, stops: Array, steps: int, count: int, seed: Seed
    ) -> TrainingSet:
        """Logged games, most with another opponent cut into their opening. A step of the game
        costs far more than a query of the teacher."""
        rng = seed.rng()
        channels = list(seating_for(BODY_SHOWN, self.seating).channels)
        games = rng.integers(self.games.shape[1], size=count)
        shown = rng.integers(len(views), size=count)
        observations = self.games[:steps, games]
        cut = rng.random(count) < 0.8
        opening = observations[1:_SHORT]
        opening[..., channels] = np.where(
            cut[:, None], views[shown].swapaxes(0, 1), opening[..., channels]
        )
        actions = respond(self.seating.agent, observations)
        actions[(np.arange(len(observations))[:, None] >= stops[shown]) & cut] = self.collapse
        return TrainingSet(observations, actions, self.valid[:steps, games])


def _views(seating: Seating, moves: Array, seed: Seed) -> Array:
    starts = np.array(seed.integers(len(moves)))
    parts = np.array_split(np.arange(len(moves)), len(moves) // 80)
    whole = seating_for(BODY_SHOWN, seating)
    return np.concatenate([expose(whole, moves[p], starts[p], _SHORT - 1).shown for p in parts])


def fastest_collapse(seating: Seating, starts: Array, seed: Seed) -> Array:
    """The action that, held, makes the agent's body fail fastest."""
    holds = seating.moves.decode(seed.rng().choice([-1.0, 1.0], (16, seating.moves.encoding_size)))
    returns = [play_match(failing(seating, x, 12), starts, steps=60).returns.sum() for x in holds]
    return np.asarray(holds[np.argmin(returns)])


def failing(seating: Seating, action: Array, after: int) -> Seating:
    """With an agent that holds `action` from step `after` on."""

    class Failing:
        def step(self, observations: Array, state: Array | None) -> tuple[Array, Array]:
            clock = np.zeros((len(observations), 1)) if state is None else state[:, :1]
            usual, memory = seating.agent.step(
                observations, None if state is None else state[:, 1:]
            )
            return np.where(clock >= after, action, usual), np.hstack([clock + 1, memory])

    return replace(
        seating, agent=with_spaces(wrap_live(Failing()), *seating.game.spaces(seating.seat))
    )
