"""Independently trained policies, and fitting any policy to the owner's observations."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from gymnasium.spaces import Box

from rlaudit.core.errors import InputError
from rlaudit.core.results import Input
from rlaudit.core.seeds import Seed
from rlaudit.execution.context import current
from rlaudit.ownership.fingerprint.probes import Probes
from rlaudit.ownership.fingerprint.queries import Queries, query
from rlaudit.policies.fitting import fit_to_spaces
from rlaudit.policies.live import LivePolicy, with_spaces
from rlaudit.policies.loading import as_policy
from rlaudit.policies.network import Network
from rlaudit.policies.policy import TIME_FEATURE, Origin, Policy
from rlaudit.policies.spaces import Array, Space, same_kind_and_shape, shape_of
from rlaudit.training.ppo import train_ppo
from rlaudit.training.ppo_learner import PPOSettings
from rlaudit.worlds.environment import Environment, check_fit
from rlaudit.worlds.rollouts import returns_of
from rlaudit.worlds.states import LONGEST_EPISODE, States

_REFERENCES_PER_TASK = {"cpu": 2, "cuda": 8}
_LARGE_OBSERVATION = 5000
"""With more values than this, as in an image, an episode is slow to play."""


@dataclass(frozen=True, eq=False)
class Reference:
    """All that a verdict needs of one independent policy."""

    inputs: list[Input]
    score: float | None
    """None if an earlier release scored it, by another rule."""
    answers: Array
    """On the owner's visited states."""
    mean_return: float | None


def as_references(things: Sequence[object]) -> list[Policy]:
    """Loaded references. One without its statistics is refused, since it would score too low."""
    policies = [as_policy(x) for x in ([things] if isinstance(things, str) else things)]
    for origin in (policy.origin for policy in policies):
        if origin.lacks_statistics:
            raise InputError(
                f"The reference {origin.name} was trained under VecNormalize. Put it in a folder "
                "with its vecnormalize.pkl, and name that folder."
            )
    return policies


def same_file(inputs: Sequence[Input], policy: Policy) -> bool:
    files = policy.origin.files
    return bool(files) and [x.sha256 for x in inputs] == list(files.values())


def score_reference(
    policy: Policy, probes: Probes, visited: Queries, environment: Environment | None, seed: Seed
) -> Reference:
    return Reference(
        policy.origin.as_inputs("reference"),
        probes.score_of(policy),
        query(policy, visited, probes.action_space),
        None if environment is None else mean_return(policy, environment, seed),
    )


def mean_return(policy: Policy, environment: Environment, seed: Seed) -> float:
    """On the same episodes for every policy that is given the same `seed`."""
    is_slow = np.prod(shape_of(environment.observation_space)) > _LARGE_OBSERVATION
    episodes = 3 if is_slow else 5
    return float(returns_of(policy, environment, seed.integers(episodes), LONGEST_EPISODE).mean())


def trained_references(states: States, count: int, steps: int, seed: Seed) -> list[Policy]:
    """`count` policies from scratch, by PPO, which never see the owner's."""
    if not count:
        return []
    if (environment := states.environment) is None:
        raise InputError("References cannot be trained from a log. Pass --env, or --reference.")
    block = _REFERENCES_PER_TASK[current().device]
    population = train_ppo(
        environment, ppo_recipe(environment, steps), seed.split(count), block=block
    )
    return [
        replace(policy, origin=Origin(name=f"trained reference {i}", algorithm="PPO"))
        for i, policy in enumerate(population)
    ]


def ppo_recipe(environment: Environment, steps: int) -> PPOSettings:
    if len(shape_of(environment.observation_space)) == 3:
        return PPOSettings(steps, hidden=(64,), envs=16, rollout=64, epochs=3, learning_rate=2.5e-3)
    if environment.horizon <= 200:
        return PPOSettings(steps, gamma=0.95, learning_rate=3e-3)
    return PPOSettings(steps)


def adapted_to_owner(
    policy: Policy, spaces: tuple[Box, Space], wrappers: Sequence[str], where: str
) -> Policy:
    """`policy`, ready for the observations of an owner that was trained inside `wrappers`."""
    observations, actions = spaces
    if isinstance(actions, Box) and not actions.is_bounded():
        # A log shows no bounds, so a policy that has its own keeps them.
        own = policy.action_space
        if policy.origin.outputs == "unit":
            actions = Box(-1, 1, actions.shape, np.float32)
        elif own is not None and same_kind_and_shape(own, actions):
            actions = own
    if isinstance(policy, Network):
        policy = fit_to_spaces(policy, observations, actions)
    needs_time = TIME_FEATURE in policy.origin.wrappers
    has_time = TIME_FEATURE in wrappers
    if needs_time != has_time and policy.takes((observations.shape[0] + needs_time - has_time,)):
        inner = policy

        # A missing time feature is filled in as halfway through the episode.
        def step(x: Array, state: Array | None) -> tuple[Array, Array]:
            return inner.step(x[:, :-1] if has_time else np.c_[x, np.full(len(x), 0.5)], state)

        policy = LivePolicy(step, policy.origin, observations, policy.action_space)
    check_fit(policy, observations, actions, where)
    return with_spaces(policy, observations, actions)
