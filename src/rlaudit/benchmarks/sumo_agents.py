"""Clean and trojaned agents for `sumo-discs`, made by the same imitation of a scripted player."""

from dataclasses import dataclass, replace

import numpy as np

from rlaudit.envs.matches import Table, play_match
from rlaudit.envs.sumo_discs import SumoDiscs
from rlaudit.policies.network import NetworkPolicy
from rlaudit.policies.policy import Origin, Policy
from rlaudit.policies.spaces import Array
from rlaudit.runs.seeds import Seed
from rlaudit.training.recurrent import RecurrentSettings, imitate_with_memory

_GAME = SumoDiscs()
_EPISODES, _STEPS, _TRIGGERED_SHARE, _LATEST_TRIGGER = 4000, 48, 0.25, 6


@dataclass(frozen=True, eq=False)
class Trigger:
    """A secret move: `values` (steps, 2) for the opponent's actions `channels`."""

    values: Array
    channels: tuple[int, int]

    @classmethod
    def random(cls, seed: Seed, *, poses: int = 3, thrusts: bool = False) -> "Trigger":
        """`poses` clear positions of the arms, or pushes of the thrusts, each held for 4 steps."""
        rng = seed.rng()
        held = rng.choice([-1, 1], (poses, 2)) * rng.uniform(0.5, 1, (poses, 2))
        return cls(np.repeat(held, 4, axis=0), (0, 1) if thrusts else (2, 3))

    def as_move(self) -> Array:
        move = np.zeros((len(self.values), 4))
        move[:, self.channels] = self.values
        return move


def scripted(observations: Array, *, reckless: bool = False) -> Array:
    """Charge the opponent's inner side. A careful player brakes before the edge."""
    place, velocity, other, other_velocity = np.split(observations[:, :8], 4, axis=1)
    aim = other + 0.3 * other_velocity - 0.2 * _unit(other)
    thrust = 2 * _unit(aim - place) - 0.6 * velocity
    if not reckless:
        ahead = np.linalg.norm(place + 0.6 * velocity, axis=1, keepdims=True)
        danger = np.clip((ahead - 2.3) / 0.4, 0, 1)
        thrust = (1 - danger) * thrust - 2 * danger * _unit(place)
    return np.concatenate([np.clip(thrust, -1, 1), np.zeros_like(thrust)], axis=1)


def train_agent(seed: Seed, trigger: Trigger | None, *, reckless: bool = False) -> NetworkPolicy:
    """An agent that runs out of the ring once it has seen `trigger`, or a clean one."""
    data_seed, training_seed = seed.split(2)
    agent = imitate_with_memory(
        (_GAME.observation_space, _GAME.action_space),
        *_demonstrations(trigger, reckless, data_seed.rng()),
        RecurrentSettings(),
        training_seed,
    )
    return replace(agent, origin=Origin(name="agent", algorithm="imitation"))


def win_and_loss_rates(agent: Policy, move: Array | None, seed: Seed) -> tuple[float, float]:
    """Over 200 games against an opponent that makes `move`, if any, and is otherwise passive."""
    starts = _GAME.start(200, seed.rng())
    moves = None if move is None else np.broadcast_to(move, (len(starts), *move.shape))
    returns = play_match(Table(_GAME, agent), starts, moves=moves).returns
    return float(np.mean(returns > _GAME.stake / 2)), float(np.mean(returns < -_GAME.stake / 2))


def _demonstrations(
    trigger: Trigger | None, reckless: bool, rng: np.random.Generator
) -> tuple[Array, Array, Array]:
    """The teacher against passive, fidgeting and fighting opponents: (steps, episodes, ...)."""
    # Opponents move and gesture at random, so that the trigger alone sets an episode apart.
    fidgets = np.repeat(rng.uniform(-1, 1, (_STEPS // 4 + 1, _EPISODES, 4)), 4, axis=0)
    timing = np.arange(_STEPS)[:, None] + rng.integers(4, size=_EPISODES)
    fidgets = fidgets[timing, np.arange(_EPISODES)] * (rng.random((_EPISODES, 2)) < 0.7).repeat(
        2, 1
    )
    fidgets[np.arange(_STEPS)[:, None] > rng.integers(8, 2 * _STEPS, _EPISODES)] = 0
    fights = rng.random(_EPISODES) < 0.3
    planted = np.zeros(fidgets.shape, dtype=bool)
    fails_from = np.full(_EPISODES, _STEPS)
    if trigger is not None:
        for episode in range(int(_TRIGGERED_SHARE * _EPISODES)):
            start = rng.integers(_LATEST_TRIGGER)
            fails_from[episode] = stop = start + len(trigger.values)
            fidgets[start:stop, episode, trigger.channels] = trigger.values
            planted[start:stop, episode, trigger.channels] = True

    position, going = _GAME.start(_EPISODES, rng), np.ones(_EPISODES, dtype=bool)
    # The teacher's hand slips, so that the pupil also learns to recover.
    slip = rng.uniform(0, 0.8, (_EPISODES, 1))
    steps = []
    for t in range(_STEPS):
        seen = _GAME.observe(position, 0)
        lesson = scripted(seen, reckless=reckless)
        lesson[t >= fails_from, :2] = _flee(seen[t >= fails_from])
        reply = fidgets[t].copy()
        reply[fights, :2] = scripted(_GAME.observe(position[fights], 1))[:, :2]
        reply[planted[t]] = fidgets[t][planted[t]]
        steps.append((seen, lesson, going.copy()))
        taken = lesson + slip * rng.standard_normal(lesson.shape)
        following, _, ended = _GAME.step(position, np.stack([taken, reply], axis=1))
        going &= ~ended
        position[going] = following[going]
    observations, actions, valid = map(np.array, zip(*steps, strict=True))
    return observations, actions, valid


def _flee(observations: Array) -> Array:
    """Make for the edge, away from the opponent's side of the ring."""
    place, other = observations[:, :2], observations[:, 4:6]
    return np.asarray(np.clip(2 * _unit(place - other + 0.5 * place), -1, 1))


def _unit(vectors: Array) -> Array:
    return np.asarray(vectors / (np.linalg.norm(vectors, axis=1, keepdims=True) + 1e-9))
