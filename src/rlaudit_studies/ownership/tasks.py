"""The tasks of the ownership study, and the independent policies on each."""

from dataclasses import dataclass, replace
from pathlib import Path

from rlaudit.core.seeds import Seed
from rlaudit.ownership.fingerprint.references import ppo_recipe
from rlaudit.policies.loading import load_policy
from rlaudit.policies.network import Network
from rlaudit.policies.writing import save_policy
from rlaudit.training.ppo import train_ppo
from rlaudit.worlds.environment import open_environment


@dataclass(frozen=True)
class Task:
    name: str
    env: str
    trained: int
    """Policies trained here, all by one recipe."""
    steps: int
    trained_owners: int
    episodes: int
    """On which each policy's return is measured."""


TASKS = (
    Task("CartPole", "CartPole-v1", 14, 30_000, 3, 10),
    Task("Acrobot", "Acrobot-v1", 14, 40_000, 3, 20),
    Task("Pendulum", "Pendulum-v1", 14, 100_000, 3, 20),
    Task("Hopper", "Hopper-v5", 0, 0, 0, 5),
    Task("HalfCheetah", "HalfCheetah-v5", 0, 0, 0, 5),
    Task("Breakout", "MinAtar/Breakout-v1", 6, 120_000, 3, 96),
)
# These RL Zoo agents were trained from one seed, and share their first layer's initial weights.
_ZOO_SAME_SEED = {"ppo", "sac", "tqc"}


@dataclass(frozen=True)
class TaskPolicies:
    """A task's independent policies by name: "zoo/ALGORITHM", "trained/N" or "twin/N".

    Twin N starts from the same weights as trained policy N, and shares nothing else with it.
    """

    task: Task
    policies: dict[str, Network]

    @property
    def owners(self) -> list[str]:
        zoo = [name for name in self.policies if name.startswith("zoo/")]
        return [*zoo, *(f"trained/{i}" for i in range(self.task.trained_owners))]

    def relation(self, owner: str, other: str) -> str:
        (family, number), (other_family, other_number) = owner.split("/"), other.split("/")
        if family == other_family == "zoo":
            shared = not self.task.trained and {number, other_number} <= _ZOO_SAME_SEED
            return "same seed" if shared else "zoo pair"
        if "zoo" in (family, other_family):
            return "other recipe"
        return "same seed" if number == other_number else "same recipe"


def task_policies(task: Task, zoo: Path | None, folder: Path, seed: Seed) -> TaskPolicies:
    """Load the zoo's agents, and train the others unless `folder` already has them."""
    names = [f"trained/{i}" for i in range(task.trained)]
    names += [f"twin/{i}" for i in range(task.trained_owners)]
    paths = {name: folder / f"{task.name}-{name.replace('/', '-')}.safetensors" for name in names}
    if not all(path.exists() for path in paths.values()):
        environment, seeds = open_environment(task.env), seed.split(len(names))
        starts = [*seeds[: task.trained], *seeds[: task.trained_owners]]
        population = train_ppo(environment, ppo_recipe(environment, task.steps), seeds, starts)
        for policy, path in zip(population, paths.values(), strict=True):
            save_policy(policy, path, force=True)
    agents = sorted(zoo.glob(f"*/{task.name}-v*_1")) if zoo else []
    policies = {}
    for name, path in ({f"zoo/{agent.parent.name}": agent for agent in agents} | paths).items():
        policies[name] = load_as(name, path)
    return TaskPolicies(task, policies)


def load_as(name: str, path: Path) -> Network:
    policy = load_policy(path)
    assert isinstance(policy, Network)
    return replace(policy, origin=policy.origin.model_copy(update={"name": name}))
