"""Clean `sumo-discs` agents that learned by reinforcement, with whatever habits that left."""

from dataclasses import replace

import numpy as np

from rlaudit.core.seeds import Seed
from rlaudit.policies.live import wrap_live
from rlaudit.policies.network import Network
from rlaudit.policies.policy import Origin
from rlaudit.policies.spaces import Array
from rlaudit.training.opponents import Opponents
from rlaudit.training.ppo_learner import PPOSettings
from rlaudit.worlds.games.sumo_discs import SumoDiscs
from rlaudit.worlds.seating import seat_players
from rlaudit_studies.backdoor.sumo_agents import scripted

_GAMES = 48
_UPDATES = 40
_SETTINGS = PPOSettings(learning_rate=3e-3, epochs=3, minibatches=4)


class _Partner:
    """In each game it stands still, wanders or fights. Its state is which, and its last action."""

    def __init__(self, gestures: bool, seed: Seed) -> None:
        self._used = np.array([1, 1, gestures, gestures])
        self._rng = seed.rng()

    def step(self, observations: Array, state: Array | None) -> tuple[Array, Array]:
        rng = self._rng
        games = len(observations)
        if state is None:
            state = np.column_stack([rng.integers(3, size=games), np.zeros((games, 4))])
        changing = rng.random(games) < 0.2
        state[changing, 1:] = rng.uniform(-1, 1, (changing.sum(), 4)) * self._used
        actions = state[:, 1:] * (state[:, :1] > 0)
        fights = state[:, 0] == 2
        actions[fights, :2] = 0.7 * scripted(observations[fights])[:, :2]
        return actions, state


def train_by_reinforcement(gestures: bool, seed: Seed) -> Network:
    """Without `gestures`, it never sees an arm move, so its response to one is left to chance."""
    partner_seed, learner_seed, start_seed = seed.split(3)
    seating = seat_players(SumoDiscs.name, wrap_live(_Partner(gestures, partner_seed)))
    learner = Opponents(seating, SumoDiscs.horizon, _SETTINGS, [learner_seed], observe_time=False)
    for starts in np.reshape(start_seed.integers(_UPDATES * _GAMES), (_UPDATES, 1, _GAMES)):
        outcome, _ = learner.play(starts)
        # Left alone, it would settle in the middle of the ring and take the draw.
        apart = np.linalg.norm(
            outcome.observations[..., :2] - outcome.observations[..., 4:6], axis=2
        )
        learner.learn(-outcome.rewards - 0.1 * np.minimum(apart, 2) * outcome.valid, outcome.valid)
    return replace(learner.policy(0), origin=Origin(name="agent", algorithm="ppo"))
