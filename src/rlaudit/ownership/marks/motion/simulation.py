"""Playing copies of the unmarked policy that carry trial codes, in the owner's simulator."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from rlaudit.core.seeds import Seed
from rlaudit.execution.content import content_hash
from rlaudit.execution.tasks import Arrays
from rlaudit.ownership.marks.key import Design, MarkKey
from rlaudit.policies.live import LivePolicy, Step
from rlaudit.policies.network import Network
from rlaudit.policies.policy import Origin
from rlaudit.policies.spaces import Array
from rlaudit.trajectories.trajectories import Trajectory
from rlaudit.worlds.environment import Environment
from rlaudit.worlds.players import Interventions
from rlaudit.worlds.rollouts import play

MAX_EPISODE_STEPS = 1000
"""Longer episodes are cut, since many starts and robots teach more than one long episode does."""
CODE_STEPS = 100
"""In a training episode the trial code is redrawn this often, which gives many more codes."""
_FIRST_EPISODES = 8
"""These show how many more episodes give the steps that are wanted."""
_PROBE_STEPS = 30
"""The length of the episode that identifies an environment."""


@dataclass(frozen=True, eq=False)
class Simulator:
    """A key's policy in an environment. The fields that are compared are the key of the cache."""

    commitment: str
    identity: str | None
    """A hash of the environment's name, settings and code, and of what it does in a short probe."""
    columns: tuple[int, ...]
    """The entries of the observation that a recording holds."""
    key_strength: float
    is_reproducible: bool
    """Whether the environment gives the same episode for the same seed."""
    time_step: float | None
    """The seconds that one step lasts, if the environment states that."""
    design: Design = field(compare=False)
    environment: Environment = field(compare=False)

    @classmethod
    def of(
        cls, key: MarkKey, environment: Environment, columns: Sequence[int], description: str
    ) -> "Simulator":
        """`description` holds the environment's name and settings, and the hash of its code."""
        # A probe notices changes that the code's hash cannot, such as those to a model file.
        owner = key.design.head.network
        policy = _bounded(owner.step, owner, environment)
        first, again = (
            next(play(policy, environment, [0], max_steps=_PROBE_STEPS)).observations
            for _ in range(2)
        )
        is_reproducible = np.array_equal(first, again)
        with environment.make() as env:
            time_step = getattr(env.unwrapped, "dt", None)
        return cls(
            key.commitment,
            content_hash(description, first if is_reproducible else None),
            tuple(columns),
            key.terms.strength,
            is_reproducible,
            float(time_step) if isinstance(time_step, float) and time_step > 0 else None,
            key.design,
            environment,
        )

    @property
    def seed(self) -> Seed:
        """It comes from the commitment, so that nobody can try seeds until a slot matches."""
        return Seed(int(self.commitment, 16))


@dataclass(frozen=True)
class Trial:
    """One task of simulation."""

    strength: float
    steps: int
    seed: Seed
    for_training: bool = False
    """If so, the code keeps changing and labels are returned. Otherwise there is one `code`."""


def simulate(simulator: Simulator, trial: Trial) -> Arrays:
    """At least `trial.steps` steps, in whole episodes.

    Returns:
        The episodes' `lengths`, `returns` and `motion`, which is the observed columns. For training
        also the `labels` of each step: the features in the basis, and the shift of each action.
    """
    head = simulator.design.head
    basis = simulator.design.bases["behaviour"]
    rng = trial.seed.rng()
    code = rng.standard_normal(basis.shape)
    episodes: list[Array] = []
    returns = []
    labels = []
    while (done := sum(map(len, episodes))) < trial.steps:
        count = math.ceil((trial.steps - done) * len(episodes) / done) if done else _FIRST_EPISODES
        shape = count, MAX_EPISODE_STEPS // CODE_STEPS, *basis.shape
        codes = rng.standard_normal(shape) if trial.for_training else np.broadcast_to(code, shape)
        starts = rng.integers(2**31, size=count).tolist()
        trajectories = _TrialCopies(simulator, trial.strength, codes).play(starts)
        returns += [x.rewards.sum() for x in trajectories if x.rewards is not None]
        played = [trajectory.observations for trajectory in trajectories]
        episodes += played
        if trial.for_training:
            features = basis.project(head.scores_and_features(played)[1])
            ends = np.cumsum([len(episode) for episode in played])
            for own_features, own_codes in zip(np.split(features, ends[:-1]), codes, strict=True):
                at_each_step = own_codes[np.arange(len(own_features)) // CODE_STEPS]
                shifts = np.einsum("tk,tka->ta", own_features, at_each_step)
                labels.append(np.c_[own_features * math.sqrt(len(code)), shifts].astype(np.float32))
    arrays = {
        "motion": np.concatenate(episodes)[:, simulator.columns].astype(np.float32),
        "lengths": np.array([len(episode) for episode in episodes]),
        "returns": np.array(returns),
    }
    return arrays | ({"labels": np.concatenate(labels)} if labels else {"code": code})


def episodes_in(simulated: Arrays) -> list[Array]:
    """The motion of each episode that `simulate` played."""
    return np.split(simulated["motion"], np.cumsum(simulated["lengths"])[:-1])


def _bounded(step: Step, owner: Network, environment: Environment) -> LivePolicy:
    """The policy with its actions clipped to the environment's bounds, which a key may not know."""
    spaces = environment.observation_space, environment.action_space
    return LivePolicy(step, Origin(name=owner.origin.name), *spaces)


class _TrialCopies:
    """Plays one episode for each row of `codes`, as a copy with those codes would."""

    def __init__(self, simulator: Simulator, strength: float, codes: Array) -> None:
        self._simulator = simulator
        self._basis = simulator.design.bases["behaviour"]
        self._sizes = self._basis.sizes * strength / simulator.key_strength
        self._codes = codes
        self._batch = np.arange(0)
        self._running = np.arange(0)
        self._time = 0

    def play(self, starts: Sequence[int]) -> list[Trajectory]:
        owner = self._simulator.design.head.network
        episodes = play(
            _bounded(self._step, owner, self._simulator.environment),
            self._simulator.environment,
            starts,
            max_steps=MAX_EPISODE_STEPS,
            interventions=Interventions(observations=self._note_running_episodes),
        )
        return list(episodes)

    def _note_running_episodes(self, steps: Array, rows: Array, observations: Array) -> Array:
        self._time = int(steps[0])
        if self._time == 0:  # `play` has started its next batch of episodes.
            self._batch = self._batch.max(initial=-1) + 1 + rows
        self._running = self._batch[rows]
        return observations

    def _step(self, observations: Array, memory: Array | None) -> tuple[Array, Array]:
        head = self._simulator.design.head
        scores, features, memory = head.step(observations, memory)
        codes = self._codes[self._running, self._time // CODE_STEPS]
        shifts = np.einsum("nk,nka->na", self._basis.project(features), codes)
        return head.actions(scores + self._sizes * shifts), memory
