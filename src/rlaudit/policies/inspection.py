"""What a policy or a set of trajectories is, without running anything."""

from pathlib import Path
from typing import Literal

import numpy as np

from rlaudit.core.results import Input, Result
from rlaudit.policies.network import Network
from rlaudit.policies.policy import Policy
from rlaudit.policies.spaces import describe
from rlaudit.safety.loaded import foreign_callables
from rlaudit.trajectories.trajectories import Trajectories


class PolicyFacts(Result):
    """A field is None where the policy is code, or its files do not say."""

    kind: Literal["policy"] = "policy"
    algorithm: str | None
    env: str | None
    wrappers: list[str]
    observations: str | None
    actions: str | None
    layers: list[str] | None = None
    parameters: int | None = None
    normalized: bool | None = None
    frames: int | None = None
    recurrent: bool | None = None
    foreign_callables: list[str] | None = None
    """What its pickles refer to that is no usual part of such a file. None of it was run."""
    warnings: list[str]
    inputs: list[Input]


class TrajectoryFacts(Result):
    kind: Literal["trajectories"] = "trajectories"
    episodes: int
    steps: int
    shortest: int
    longest: int
    observation_shape: tuple[int, ...]
    action_shape: tuple[int, ...]
    mean_return: float | None
    env: str | None
    warnings: list[str]
    inputs: list[Input]


def inspect_policy(policy: Policy) -> PolicyFacts:
    origin, observations, actions = policy.origin, policy.observation_space, policy.action_space
    foreign = foreign_callables(map(Path, origin.local_files or origin.files))
    facts = PolicyFacts(
        algorithm=origin.algorithm,
        env=origin.env,
        wrappers=list(origin.wrappers),
        observations=None if observations is None else describe(observations),
        actions=None if actions is None else describe(actions),
        foreign_callables=foreign or None,
        warnings=list(origin.warnings),
        inputs=origin.as_inputs("policy"),
    )
    if not isinstance(policy, Network):
        return facts
    layers = [f"{node.op} {node.units}" if node.units else node.op for node in policy.nodes]
    network = {
        "layers": layers,
        "parameters": policy.size,
        "normalized": policy.normalizer is not None,
        "frames": policy.frames,
        "recurrent": policy.recurrent,
    }
    return facts.model_copy(update=network)


def inspect_trajectories(data: Trajectories) -> TrajectoryFacts:
    returns = [e.rewards.sum(dtype=np.float64) for e in data if e.rewards is not None]
    return TrajectoryFacts(
        episodes=len(data),
        steps=data.steps,
        shortest=min(map(len, data)),
        longest=max(map(len, data)),
        observation_shape=data[0].observations.shape[1:],
        action_shape=data[0].actions.shape[1:],
        mean_return=float(np.mean(returns)) if returns else None,
        env=data.env,
        warnings=list(data.warnings),
        inputs=[data.as_input("trajectories")],
    )
