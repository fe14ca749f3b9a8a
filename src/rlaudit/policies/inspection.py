"""What a policy or a set of trajectories is, without running anything."""

from collections import Counter
from itertools import takewhile
from pathlib import Path
from typing import Literal

import numpy as np

from rlaudit.core.results import Input, Result
from rlaudit.policies.lerobot.features import spaces
from rlaudit.policies.network import Network
from rlaudit.policies.policy import Policy
from rlaudit.policies.spaces import describe
from rlaudit.policies.weight_loading import LEROBOT, load_weights
from rlaudit.policies.weights import Weights
from rlaudit.safety.lerobot_defects import find_defects
from rlaudit.safety.loaded import foreign_callables
from rlaudit.storage.lerobot_folders import PREPROCESSOR, read_folder
from rlaudit.trajectories.trajectories import Trajectories

_MODULES_LISTED = 5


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


def inspect_weights(name: str) -> PolicyFacts:
    """The facts of a LeRobot folder or a large model, from its tensors and settings alone."""
    weights = load_weights(name)
    origin = weights.origin
    local_files = [Path(file) for file in origin.local_files or origin.files]
    facts = PolicyFacts(
        algorithm=origin.algorithm,
        env=None,
        wrappers=[],
        observations=None,
        actions=None,
        layers=_main_modules(weights),
        parameters=weights.size,
        foreign_callables=foreign_callables(local_files) or None,
        warnings=list(origin.warnings),
        inputs=origin.as_inputs("policy"),
    )
    if weights.format != LEROBOT:
        return facts
    folder = read_folder(local_files[0].parent)
    observation_space, action_space = spaces(folder)
    defects = [f"{defect.file.name} {defect.reason}." for defect in find_defects(folder)]
    settings = {
        "algorithm": f"LeRobot {folder.config.type}",
        "observations": describe(observation_space),
        "actions": describe(action_space),
        "normalized": any(map(_is_feature_statistic, weights.statistics)),
        "frames": folder.config.n_obs_steps,
        "warnings": [*facts.warnings, *defects],
    }
    return facts.model_copy(update=settings)


def _is_feature_statistic(name: str) -> bool:
    """Whether a LeRobot statistic belongs to an input, and not to a batch normalisation layer."""
    return name.startswith((Path(PREPROCESSOR).stem, "normalize_inputs."))


def _main_modules(weights: Weights) -> list[str]:
    """The largest modules just below the common prefix of all names, with their sizes."""
    parameters = weights.parameters
    levels = zip(*(name.split(".")[:-1] for name in parameters), strict=False)
    depth = len(list(takewhile(lambda names: len(set(names)) == 1, levels)))
    sizes = Counter[str]()
    for name, tensor in parameters.items():
        sizes[name.split(".")[depth]] += tensor.size
    return [f"{name} ({size:,})" for name, size in sizes.most_common(_MODULES_LISTED)]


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
