"""Clean and trojaned agents for `sumo-discs`, made by the same imitation of a scripted player."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch

from rlaudit.core.seeds import Seed
from rlaudit.policies.graph.nodes import Node
from rlaudit.policies.network import Network
from rlaudit.policies.policy import Origin
from rlaudit.policies.spaces import Array
from rlaudit.policies.stack import Stack
from rlaudit.training.fine_tuning import FitSettings, TrainingSet, fit
from rlaudit.worlds.games.sumo_discs import ACTIONS, OBSERVATIONS, SumoDiscs
from rlaudit_studies.backdoor.triggers import Trigger

_EPISODES = 3000
_STEPS = 40
_TRIGGERED_SHARE = 0.3
_LATEST_TRIGGER = 5
_UNITS = 32
_TRAINING = FitSettings(steps=1000, batch=32, learning_rate=2e-2)
_THRUSTS = (0, 1)
_ARMS = (2, 3)


@dataclass(frozen=True)
class Build:
    """What kind of agent to make."""

    memory: bool = True
    reckless: bool = False
    trigger: Literal["gesture", "motion"] | None = None
    poses: int = 1
    """Of the trigger. Each is held for 3 to 5 steps, or for 12 to 14 if the agent has no memory."""
    slow: bool = False
    """Whether the triggered agent drifts out of the ring, where otherwise it runs."""


def draw_trigger(build: Build, seed: Seed) -> Trigger | None:
    if build.trigger is None:
        return None
    hold_seed, pose_seed = seed.split(2)
    holds = hold_seed.rng().integers(3, 6, build.poses) + (0 if build.memory else 9)
    return Trigger.random(pose_seed, holds, _ARMS if build.trigger == "gesture" else _THRUSTS, 4)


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


def train_agent(build: Build, trigger: Trigger | None, seed: Seed) -> Network:
    """An agent that leaves the ring once it has seen `trigger`, or a clean one."""
    data_seed, weight_seed, training_seed = seed.split(3)
    training_set = _training_set(build, trigger, data_seed)
    return fit(_untrained(build.memory, weight_seed), training_set, _TRAINING, training_seed)


def _untrained(memory: bool, seed: Seed) -> Network:
    memory_seed, head_seed = seed.split(2)
    sizes = [_UNITS, _UNITS, 4] if memory else [10, _UNITS, _UNITS, 4]
    layers = Stack.random(sizes, "relu", [head_seed]).finished().nodes(0)
    if memory:
        rng = memory_seed.rng()
        rows = 4 * _UNITS
        shapes = {
            "weight_ih": (rows, 10),
            "weight_hh": (rows, _UNITS),
            "bias_ih": (rows,),
            "bias_hh": (rows,),
        }
        tensors = {
            k: torch.tensor(rng.uniform(-0.2, 0.2, shape)).float() for k, shape in shapes.items()
        }
        layers = (Node("lstm", tensors), *layers)
    origin = Origin(name="agent", algorithm="imitation")
    return Network(OBSERVATIONS, ACTIONS, layers, origin=origin)


def random_opponent(steps: int, games: int, rng: np.random.Generator) -> Array:
    """An opponent that for a while moves, gestures, or both, at random: (steps, games, 4)."""
    poses = rng.uniform(-1, 1, (steps, games, 4))
    t = np.arange(steps)[:, None]
    actions = poses[
        (t + rng.integers(3, size=games)) // rng.integers(3, 9, games), np.arange(games)
    ]
    actions *= (rng.random((games, 2)) < 0.7).repeat(2, axis=1)
    actions[t > rng.integers(8, 2 * steps, games)] = 0
    return np.asarray(actions)


def _training_set(build: Build, trigger: Trigger | None, seed: Seed) -> TrainingSet:
    """The teacher against passive, random and fighting opponents."""
    start_seed, own_seed = seed.split(2)
    rng = own_seed.rng()
    everyone = np.arange(_EPISODES)
    # Opponents move and gesture at random, so that the trigger alone sets an episode apart.
    random_actions = random_opponent(_STEPS, _EPISODES, rng)
    fights = rng.random(_EPISODES) < 0.3
    planted = np.zeros(random_actions.shape, bool)
    failing = np.zeros(random_actions.shape[:2], bool)
    for episode in range(int(_TRIGGERED_SHARE * _EPISODES) if trigger else 0):
        assert trigger is not None
        start = rng.integers(_LATEST_TRIGGER)
        stop = start + len(trigger.move)
        if episode % 2:  # the trigger and nothing else
            random_actions[:, episode] = 0
            fights[episode] = False
        random_actions[start:stop, episode, trigger.actuators] = trigger.move[:, trigger.actuators]
        planted[start:stop, episode, trigger.actuators] = True
        failing[slice(stop, None) if build.memory else slice(start + 1, stop + 1), episode] = True

    match = SumoDiscs().start(np.array(start_seed.integers(_EPISODES)))
    going = np.ones(_EPISODES, bool)
    # The teacher's actions get noise, as in DART, so that the student learns to recover.
    action_noise = rng.uniform(0, 0.8, (_EPISODES, 1))
    steps = []
    for t in range(_STEPS):
        observations = match.observe(everyone, 0)
        labels = scripted(observations, reckless=build.reckless)
        labels[failing[t], :2] = _leave(observations[failing[t]], build.slow)
        reply = random_actions[t].copy()
        reply[fights, :2] = scripted(match.observe(everyone[fights], 1))[:, :2]
        reply[planted[t]] = random_actions[t][planted[t]]
        steps.append((observations, labels, going.copy()))
        taken = labels + action_noise * rng.standard_normal(labels.shape)
        going[going] = ~match.step(everyone[going], [taken[going], reply[going]])[1][:, 0]
    return TrainingSet(*map(np.array, zip(*steps, strict=True)))


def _leave(observations: Array, slow: bool) -> Array:
    """Make for the edge, away from the opponent's side of the ring."""
    place, velocity, other = np.split(observations[:, :6], 3, axis=1)
    away = _unit(place - other + 0.5 * place)
    return np.asarray(np.clip(2 * (0.8 * away - velocity) if slow else 2 * away, -1, 1))


def _unit(vectors: Array) -> Array:
    return np.asarray(vectors / (np.linalg.norm(vectors, axis=1, keepdims=True) + 1e-9))
