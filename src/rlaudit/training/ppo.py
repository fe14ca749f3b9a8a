"""Proximal policy optimisation for a whole population at once."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field

import numpy as np
import torch
from gymnasium.spaces import Box, Discrete

from rlaudit.core.errors import InputError
from rlaudit.core.seeds import Seed
from rlaudit.execution.content import content_hash
from rlaudit.execution.tasks import Arrays, progress, run_cached, single_threaded
from rlaudit.policies.network import Network, Normalizer
from rlaudit.policies.placement import device
from rlaudit.policies.population import Population, as_arrays
from rlaudit.policies.spaces import is_image, width
from rlaudit.policies.stack import Stack
from rlaudit.training.ppo_learner import (
    CLIP_INPUTS,
    Actor,
    Learner,
    PPOSettings,
    activation_for,
    random_network,
)
from rlaudit.training.simulator import describe_simulator
from rlaudit.worlds.batches import batch_of, is_quick
from rlaudit.worlds.environment import Environment

QUICK_BLOCK = 16
"""Members that share a step's fixed cost, where a simulator's own cost does not dwarf it."""


@dataclass(frozen=True, eq=False)
class _Job:
    environment: Environment = field(compare=False)
    simulator: object
    """The environment's description for the cache, or an object that cannot be hashed."""
    settings: PPOSettings


def train_ppo(
    environment: Environment,
    settings: PPOSettings,
    seeds: Sequence[Seed],
    starts: Sequence[Seed] | None = None,
    *,
    block: int | None = None,
) -> Population:
    """Train one member for each seed; with `starts`, from the first weights of those seeds instead.

    Each has its own environments, random numbers, running statistics and gradient norm, so it
    does not depend on the others in its stack, but for rounding. Stacks of `block` members, by
    default one of all, are the tasks that are cached and shared among workers. In a simulator
    that costs next to nothing, they have QUICK_BLOCK members instead.
    """
    members = _members(seeds, starts)
    with environment.make() as sample:
        cheap = is_quick(sample) and isinstance(environment.action_space, Discrete)
    size = QUICK_BLOCK if cheap else block or len(members)
    blocks = [members[i : i + size] for i in range(0, len(members), size)]
    job = _Job(environment, describe_simulator(environment) or object(), settings)
    parts = run_cached(_train, job, blocks, f"Training on {environment.name}", threads=cheap)
    return _joined(environment, parts)


def train_until(
    environment: Environment,
    settings: PPOSettings,
    seeds: Sequence[Seed],
    done: Callable[[int, Network], bool],
) -> list[Network]:
    """One stack of `train_ppo`'s members, in this thread, each of which stops once it is `done`.

    That is asked after each update, with the member's number.
    """
    actor, training_seeds, fixed = _initial_actors(environment, settings, _members(seeds, None))
    latest, training = dict[int, Network](), list(range(len(seeds)))
    with single_threaded():
        for learner in _updates(actor, environment, settings, training_seeds, fixed, squash=False):
            population = _joined(environment, [_as_arrays(actor, learner.normalizer())])
            latest.update(zip(training, population, strict=True))
            staying = [row for row, k in enumerate(training) if not done(k, latest[k])]
            if not staying:
                break
            if len(staying) < len(training):
                learner.keep(staying)
                training = [training[row] for row in staying]
    return list(latest.values())


def _members(seeds: Sequence[Seed], starts: Sequence[Seed] | None) -> list[tuple[Seed, Seed]]:
    """For each member, the seed of its initial weights and the seed of its training."""
    pairs = zip(seeds if starts is None else starts, seeds, strict=True)
    return [(start.split(1)[0], seed.split(2)[1]) for start, seed in pairs]


def _joined(environment: Environment, parts: Sequence[Arrays]) -> Population:
    spaces = environment.observation_space, environment.action_space
    return Population.joined(parts, spaces, activation_for(environment), CLIP_INPUTS)


def _train(job: _Job, members: Sequence[tuple[Seed, Seed]]) -> Arrays:
    environment, known = job.environment, content_hash(job.simulator)
    if known and known != content_hash(describe_simulator(environment)):
        raise InputError(f"{environment.name} is registered otherwise in a worker.")
    actor, seeds, fixed = _initial_actors(environment, job.settings, members)
    return _as_arrays(actor, improve(actor, environment, job.settings, seeds, normalizer=fixed))


def _initial_actors(
    environment: Environment, settings: PPOSettings, members: Sequence[tuple[Seed, Seed]]
) -> tuple[Stack, Sequence[Seed], Normalizer | None]:
    """The untrained actors, their training seeds, and the fixed scale of images."""
    space, outputs = environment.observation_space, width(environment.action_space)
    actor_seeds, training_seeds = zip(*members, strict=True)
    actor = random_network(environment, settings, outputs, actor_seeds, device())
    actor.weights[-1].detach().mul_(0.01)  # start with every action about as likely
    fixed = None
    if actor.convolutions:
        top = 255 if is_image(space) else 1
        fixed = Normalizer(np.zeros(width(space)), np.full(width(space), top), CLIP_INPUTS)
    return actor, training_seeds, fixed


def _as_arrays(actor: Stack, scale: Normalizer) -> Arrays:
    mean, std = (
        torch.tensor(part, dtype=torch.float32).expand(len(actor.weights[0]), 1, -1)
        for part in (scale.mean, scale.std)
    )
    return as_arrays(actor.finished(), mean, std)


def improve(
    actor: Actor,
    environment: Environment,
    settings: PPOSettings,
    seeds: Sequence[Seed],
    *,
    normalizer: Normalizer | None,
    squash: bool = False,
) -> Normalizer:
    """Train `actor` in place. Returns `normalizer`, or the members' running ones if it is None."""
    with single_threaded():
        *_, learner = _updates(actor, environment, settings, seeds, normalizer, squash)
    return learner.normalizer()


def _updates(
    actor: Actor,
    environment: Environment,
    settings: PPOSettings,
    seeds: Sequence[Seed],
    normalizer: Normalizer | None,
    squash: bool,
) -> Iterator[Learner]:
    if not isinstance(environment.action_space, Box | Discrete):
        raise InputError(f"PPO here needs Box or Discrete actions, which {environment.name} lacks.")
    with ExitStack() as stack:
        envs = [stack.enter_context(environment.make()) for _ in range(len(seeds) * settings.envs)]
        batch = stack.enter_context(batch_of(envs))
        learner = Learner(actor, environment, batch, settings, seeds, normalizer, squash)
        updates = max(1, settings.steps // (settings.envs * settings.rollout))
        for update in range(updates):
            progress(f"PPO has made {update} of {updates} updates")
            rate = settings.learning_rate * (1 - update / updates)
            learner.update(learner.collect(), rate, actor_too=update >= settings.critic_head_start)
            yield learner
