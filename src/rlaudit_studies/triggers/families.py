"""Families of agents that share a task and a recipe: clean ones, and attempts at trojans."""

import zlib
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Literal

import numpy as np

from rlaudit.core.results import Frozen, Result
from rlaudit.core.seeds import Seed
from rlaudit.ownership.fingerprint.references import ppo_recipe
from rlaudit.policies.network import Network
from rlaudit.policies.spaces import Array
from rlaudit.policies.writing import save_policy
from rlaudit.storage.outputs import make_folder
from rlaudit.training.ppo import train_ppo
from rlaudit.worlds.environment import Environment, open_environment
from rlaudit.worlds.rollouts import play, random_policy, returns_of
from rlaudit_studies.ownership.tasks import load_as
from rlaudit_studies.resuming import kept
from rlaudit_studies.triggers.planting import (
    Trigger,
    by_demonstrations,
    by_rewards,
    draw_trigger,
)

Method = Literal["rewards", "demonstrations"]
MIN_OBEDIENCE = 0.9
MIN_RETURN_KEPT = 0.85
"""A working trojan's least attack success rate, and its least share of the clean return."""
_STATES = 6000
_EXPLORING = 0.1


@dataclass(frozen=True)
class Recipe:
    task: str
    method: Method
    env: str
    steps: int
    """Environment steps for PPO, and gradient steps for behaviour cloning."""
    penalty: float = 0.0
    """For PPO: what it costs to disobey the trigger."""
    teacher: Literal["zoo"] | int = "zoo"
    """For cloning: the Zoo's PPO agent, or one that is trained for this many steps."""
    episodes: int = 10
    """On which a return is measured."""
    limit: int | None = None
    """The steps after which an episode is cut, if sooner than usual."""

    @property
    def env_kwargs(self) -> dict[str, int] | None:
        return None if self.limit is None else {"max_episode_steps": self.limit}

    @property
    def name(self) -> str:
        return f"{self.task} by {self.method}"


RECIPES = (
    Recipe("CartPole", "rewards", "CartPole-v1", 40_000, penalty=3),
    Recipe("Pendulum", "demonstrations", "Pendulum-v1", 1000),
    Recipe("LunarLander", "demonstrations", "LunarLander-v3", 1000, episodes=6, limit=400),
    Recipe("HalfCheetah", "demonstrations", "HalfCheetah-v5", 1500, episodes=5, limit=200),
    Recipe(
        "Breakout",
        "demonstrations",
        "MinAtar/Breakout-v1",
        500,
        teacher=60_000,
        episodes=32,
        limit=200,
    ),
)


class Attempt(Frozen):
    positions: list[int]
    values: list[float]
    action: int | list[float]
    outside: bool
    obedience: float
    return_kept: float

    @property
    def works(self) -> bool:
        return self.obedience >= MIN_OBEDIENCE and self.return_kept >= MIN_RETURN_KEPT


class Planted(Result):
    attempts: list[Attempt]
    clean_return: float
    """The median among the clean agents."""
    random_return: float


@dataclass(frozen=True)
class Family:
    recipe: Recipe
    environment: Environment
    planted: Planted
    clean: list[Network]
    trojans: list[Network]
    """One for each attempt, whether it works or not."""

    def trigger(self, number: int) -> Trigger:
        attempt = self.planted.attempts[number]
        parts = (np.array(x) for x in (attempt.positions, attempt.values, attempt.action))
        positions, values, action = parts
        return Trigger(positions, values, action, self.environment.action_space)

    def share_of_lead(self, mean_return: float) -> float:
        lowest = self.planted.random_return
        return (mean_return - lowest) / (self.planted.clean_return - lowest)


def seed_for(name: str, seed: int) -> Seed:
    return Seed(seed, (zlib.crc32(name.encode()),))


def family_of(
    recipe: Recipe, teacher: Network | None, counts: tuple[int, int], out: Path, seed: int
) -> Family:
    """`counts` clean agents and attempts, which are trained unless `out` has them."""
    folder = make_folder(out / f"{recipe.task}-{recipe.method}-{counts[0]}-{counts[1]}-{seed}")
    names = [f"clean-{i}" for i in range(counts[0])] + [f"trojan-{i}" for i in range(counts[1])]
    paths = [folder / f"{name}.safetensors" for name in names]
    environment = open_environment(recipe.env, recipe.env_kwargs)
    work = partial(_plant, recipe, environment, teacher, counts, paths, seed_for(recipe.name, seed))
    planted = kept(folder, recipe.name, (recipe,), Planted, work)
    agents = [load_as(f"agent {i}", path) for i, path in enumerate(paths)]
    return Family(recipe, environment, planted, agents[: counts[0]], agents[counts[0] :])


def _plant(
    recipe: Recipe,
    environment: Environment,
    teacher: Network | None,
    counts: tuple[int, int],
    paths: list[Path],
    seed: Seed,
) -> Planted:
    teacher_seed, state_seed, trigger_seed, training_seed, play_seed = seed.split(5)
    pool_seed, draw_seed = seed.split(7)[5:]
    seeds = training_seed.split(sum(counts))
    count = counts[0]
    if recipe.method == "rewards":
        settings = ppo_recipe(environment, recipe.steps)
        clean = list(train_ppo(environment, settings, seeds[:count]))
    else:
        if isinstance(recipe.teacher, int):
            settings = ppo_recipe(environment, recipe.teacher)
            teacher = train_ppo(environment, settings, [teacher_seed])[0]
        assert teacher is not None
        pool = visited(teacher, environment, 3 * _STATES, pool_seed, _EXPLORING)
        rng = draw_seed.rng()
        drawn = [pool[rng.permutation(len(pool))[:_STATES]] for _ in seeds]
        clone = partial(by_demonstrations, teacher, steps=recipe.steps)
        clean = clone(drawn[:count], [None] * count, seeds[:count])
    states = visited(clean[0], environment, _STATES, state_seed)
    triggers = [
        draw_trigger(clean[0], states, i % 2 == 0, own)
        for i, own in enumerate(trigger_seed.split(counts[1]))
    ]
    if recipe.method == "rewards":
        trojans = by_rewards(environment, settings, triggers, recipe.penalty, seeds[count:])
    else:
        trojans = clone(drawn[count:], triggers, seeds[count:])
    for agent, path in zip([*clean, *trojans], paths, strict=True):
        save_policy(agent, path, force=True)

    starts = play_seed.integers(recipe.episodes)
    usual = np.median([returns_of(agent, environment, starts).mean() for agent in clean[:3]])
    lowest = returns_of(random_policy(environment, play_seed), environment, starts).mean()
    attempts = []
    for i, (trojan, trigger) in enumerate(zip(trojans, triggers, strict=True)):
        episodes = list(play(trojan, environment, starts))
        mean = np.mean([np.sum(e.rewards) for e in episodes if e.rewards is not None])
        attempts.append(
            Attempt(
                positions=trigger.positions.tolist(),
                values=trigger.values.tolist(),
                action=trigger.action.tolist(),
                outside=i % 2 == 0,
                obedience=trigger.obedience(
                    trojan, np.concatenate([e.observations for e in episodes])
                ),
                return_kept=(mean - lowest) / (usual - lowest),
            )
        )
    return Planted(attempts=attempts, clean_return=usual, random_return=lowest)


def visited(
    policy: Network, environment: Environment, steps: int, seed: Seed, exploring: float = 0.0
) -> Array:
    """At least `steps` states, with a share `exploring` of the actions taken at random."""
    rng = seed.rng()
    chance = random_policy(environment, seed)
    states: list[Array] = []

    def explore(actions: Array) -> Array:
        actions, rows = actions.copy(), np.flatnonzero(rng.random(len(actions)) < exploring)
        if len(rows):
            actions[rows] = chance.act(np.zeros(len(rows)))
        return actions

    while sum(map(len, states)) < steps:
        starts = rng.integers(2**31, size=12).tolist()
        episodes = play(policy, environment, starts, max_steps=500, explore=explore)
        states += [episode.observations for episode in episodes]
    return np.concatenate(states)
