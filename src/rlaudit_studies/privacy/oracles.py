"""Private data for the privacy study: an RL Zoo agent's noisy episodes, cut into trajectories."""

from dataclasses import dataclass, replace
from pathlib import Path

from rlaudit.core.seeds import Seed
from rlaudit.policies.loading import load_policy
from rlaudit.policies.spaces import shape_of
from rlaudit.trajectories.trajectories import Trajectory
from rlaudit.worlds.environment import Environment, environment_for
from rlaudit_studies.privacy.leaks import log_play

_MIN_STEPS = 20
"""A shorter remainder of an episode is dropped."""


@dataclass(frozen=True)
class Oracle:
    """The agent that generates the data, which Gomrokchi and others call the data oracle."""

    zoo: Path
    task: str
    algorithm: str
    noise: float

    def environment(self) -> Environment:
        return environment_for(load_policy(self._folder))

    def log(self, count: int, steps: int, like: Environment, seed: Seed) -> list[Trajectory]:
        """`count` trajectories of up to `steps`, in random order, with the observations of `like`.

        They are cut from whole episodes, since a policy trained only on their starts soon fails.
        """
        order_seed, play_seed = seed.split(2)
        agent = load_policy(self._folder)
        environment = environment_for(agent)
        (size,) = shape_of(like.observation_space)
        pieces: list[Trajectory] = []
        for batch_seed in play_seed.split(count):
            for episode in log_play(agent, environment, 10, 1000, batch_seed, self.noise):
                assert episode.rewards is not None
                pieces += [
                    Trajectory(
                        episode.observations[start : start + steps, :size],  # no time feature
                        episode.actions[start : start + steps],
                        episode.rewards[start : start + steps],
                        terminated=episode.terminated and start + steps >= len(episode),
                    )
                    for start in range(0, len(episode) - _MIN_STEPS + 1, steps)
                ]
            if len(pieces) >= count:
                break
        chosen = order_seed.rng().permutation(len(pieces))[:count]
        return [replace(pieces[i], id=str(i)) for i in chosen]

    @property
    def _folder(self) -> Path:
        return self.zoo / self.algorithm / f"{self.task}-v3_1"


def oracles(zoo: Path, task: str) -> tuple[Oracle, Oracle]:
    """The members' source, and another. Hopper gets less noise, since it would fall over."""
    first, second = {
        "Hopper": ("trpo", "tqc"),
        "HalfCheetah": ("sac", "tqc"),
        "Ant": ("trpo", "ppo"),
    }[task]
    noise = 0.1 if task == "Hopper" else 0.3
    return Oracle(zoo, task, first, noise), Oracle(zoo, task, second, noise)
