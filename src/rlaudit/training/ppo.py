"""Proximal policy optimisation for a whole population at once."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field

import numpy as np
import torch
from gymnasium.spaces import Box, Discrete

from rlaudit.core.errors import InputError
from rlaudit.core.seeds import Seed
from rlaudit.execution.content import content_hash
from rlaudit.execution.tasks import Arrays, progress, run_cached, single_threaded
from rlaudit.policies.network import Normalizer
from rlaudit.policies.placement import device
from rlaudit.policies.population import Population, as_arrays
from rlaudit.policies.spaces import is_image, width
from rlaudit.policies.stack import Stack
from rlaudit.training.ppo_learner import CLIP_INPUTS, OUTPUT_INIT_SCALE, PPOSettings
from rlaudit.training.ppo_rollouts import Actor, Learner, activation_for, random_network
from rlaudit.training.simulator import describe_simulator
from rlaudit.worlds.batches import batch_of, is_vectorised
from rlaudit.worlds.environment import Environment

VECTORISED_BLOCK = 16
"""How many networks one task trains in a vectorised simulator, where Python overhead dominates."""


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
    """Train one policy for each seed.

    Each member has its own environments, random numbers, running statistics and gradient norm,
    so apart from rounding it does not depend on the others.

    Args:
        environment: Where to train.
        settings: The hyperparameters.
        seeds: One for each member.
        starts: The seeds of the initial weights, if they should differ from `seeds`.
        block: How many members form one task, which is cached and given to one worker. By default
            all do. A vectorised environment with discrete actions uses `VECTORISED_BLOCK`.
    """
    members = member_seeds(seeds, starts)
    with environment.make() as sample:
        cheap = is_vectorised(sample) and isinstance(environment.action_space, Discrete)
    size = VECTORISED_BLOCK if cheap else block or len(members)
    blocks = [members[i : i + size] for i in range(0, len(members), size)]
    job = _Job(environment, describe_simulator(environment) or object(), settings)
    parts = run_cached(_train, job, blocks, f"Training on {environment.name}", threads=cheap)
    return as_population(environment, parts)


def member_seeds(seeds: Sequence[Seed], starts: Sequence[Seed] | None) -> list[tuple[Seed, Seed]]:
    """For each member, the seed of its initial weights and the seed of its training."""
    pairs = zip(seeds if starts is None else starts, seeds, strict=True)
    return [(start.split(1)[0], seed.split(2)[1]) for start, seed in pairs]


def as_population(environment: Environment, parts: Sequence[Arrays]) -> Population:
    spaces = environment.observation_space, environment.action_space
    return Population.joined(parts, spaces, activation_for(environment), CLIP_INPUTS)


def _train(job: _Job, members: Sequence[tuple[Seed, Seed]]) -> Arrays:
    environment = job.environment
    expected_hash = content_hash(job.simulator)
    if expected_hash and expected_hash != content_hash(describe_simulator(environment)):
        raise InputError(f"{environment.name} is registered differently in a worker process.")
    actor, seeds, fixed_normalizer = initial_actors(environment, job.settings, members)
    return actor_arrays(
        actor, improve(actor, environment, job.settings, seeds, normalizer=fixed_normalizer)
    )


def initial_actors(
    environment: Environment, settings: PPOSettings, members: Sequence[tuple[Seed, Seed]]
) -> tuple[Stack, Sequence[Seed], Normalizer | None]:
    """The untrained actors, their training seeds, and a fixed normaliser for images."""
    space = environment.observation_space
    outputs = width(environment.action_space)
    actor_seeds, training_seeds = zip(*members, strict=True)
    actor = random_network(environment, settings, outputs, actor_seeds, device())
    actor.weights[-1].detach().mul_(OUTPUT_INIT_SCALE)
    fixed_normalizer = None
    if actor.convolutions:
        max_pixel = 255 if is_image(space) else 1
        fixed_normalizer = Normalizer(
            np.zeros(width(space)), np.full(width(space), max_pixel), CLIP_INPUTS
        )
    return actor, training_seeds, fixed_normalizer


def actor_arrays(actor: Stack, scale: Normalizer) -> Arrays:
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
        *_, learner = run_updates(actor, environment, settings, seeds, normalizer, squash)
    return learner.normalizer()


def run_updates(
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
            learner.update(
                learner.collect(), rate, train_actor=update >= settings.critic_head_start
            )
            yield learner
