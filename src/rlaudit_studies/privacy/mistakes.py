"""Policies that leak, and the mistakes with which a user might hand one to the audit."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

import rlaudit
from rlaudit.core.seeds import Seed
from rlaudit.policies.policy import Policy
from rlaudit.policies.spaces import Array
from rlaudit.privacy.result import PrivacyResult, Split
from rlaudit.training.recipes import Recipe
from rlaudit.trajectories.trajectories import Trajectories, Trajectory
from rlaudit_studies.privacy.leaks import train_policy
from rlaudit_studies.privacy.sources import Clinic, Controller

EPISODES = 100
OVERFITTED = Recipe(hidden=(48, 48), steps=800)
SHADOW_STEPS = 200


@dataclass(frozen=True, eq=False)
class Setup:
    """A log, the split that was drawn for it, and a policy that was trained on its members."""

    source: Clinic | Controller
    data: Trajectories
    split: Split
    policy: Any
    seed: Seed

    @property
    def discrete(self) -> bool:
        return isinstance(self.source, Clinic)

    @property
    def members(self) -> list[Trajectory]:
        return [episode for episode in self.data if episode.id in self.split.members]

    def train(self, episodes: Sequence[Trajectory], recipe: Recipe = OVERFITTED) -> Policy:
        choices = self.source.treatments if isinstance(self.source, Clinic) else None
        return train_policy(episodes, recipe, self.seed, choices)

    def with_data(self, episodes: Sequence[Trajectory]) -> "Setup":
        """Other data, for which the same coins were flipped."""
        assert self.split.draw is not None
        data = Trajectories(episodes)
        return replace(self, data=data, split=rlaudit.split(data, seed=self.split.draw.seed))

    def with_column(self, name: str, change: Callable[[Array], Array]) -> "Setup":
        """With `change` applied to each episode's "observations" or "actions"."""
        changes: list[dict[str, Any]] = [{name: change(getattr(x, name))} for x in self.data]
        return self.with_data([replace(x, **c) for x, c in zip(self.data, changes, strict=True)])

    def audit(self, alpha: float, **options: Any) -> PrivacyResult:
        options = {"recipe_steps": SHADOW_STEPS, "seed": self.seed.integer()} | options
        return rlaudit.audit_privacy(
            self.policy, data=self.data, split=self.split, alpha=alpha, **options
        )


def untrained_setup(seed: Seed, *, discrete: bool, episodes: int = EPISODES) -> Setup:
    """A setup with no policy yet: discrete treatments of patients, or continuous control."""
    data_seed, split_seed, training_seed = seed.split(3)
    rng = data_seed.rng()
    source = Clinic.random(rng) if discrete else Controller.random(rng, 8, 3)
    data = Trajectories([source.episode(rng) for _ in range(episodes)])
    return Setup(source, data, rlaudit.split(data, seed=split_seed.integer()), None, training_seed)


def leaky_setup(seed: Seed, *, discrete: bool) -> Setup:
    """With the right inputs, the audit finds this policy's leak."""
    setup = untrained_setup(seed, discrete=discrete)
    return replace(setup, policy=setup.train(setup.members))


Mistake = Callable[[Setup, np.random.Generator], Setup]


def _reordered(setup: Setup, order: Array) -> Setup:
    return setup.with_column("observations", lambda values: values[:, order])


def _width(setup: Setup) -> int:
    return int(setup.data[0].observations.shape[1])


def two_columns_swapped(setup: Setup, rng: np.random.Generator) -> Setup:
    order = np.arange(_width(setup))
    pair = rng.choice(order, 2, replace=False)
    order[pair] = pair[::-1]
    return _reordered(setup, order)


def columns_shuffled(setup: Setup, rng: np.random.Generator) -> Setup:
    return _reordered(setup, rng.permutation(_width(setup)))


def inputs_scaled_by_caller(setup: Setup, rng: np.random.Generator) -> Setup:
    level = rng.uniform(0, 60, _width(setup))
    spread = rng.uniform(0.5, 15, _width(setup))
    return setup.with_column("observations", lambda values: level + spread * values)


def inputs_scaled_twice(setup: Setup, rng: np.random.Generator) -> Setup:
    spread = rng.uniform(2, 6, _width(setup))
    return setup.with_column("observations", lambda values: values / spread)


def one_column_in_other_units(setup: Setup, rng: np.random.Generator) -> Setup:
    factors = np.ones(_width(setup))
    factors[rng.integers(len(factors))] = rng.choice([-1, 0.01, 2.2, 18, 57.3])
    return setup.with_column("observations", lambda values: values * factors)


def actions_encoded_otherwise(setup: Setup, rng: np.random.Generator) -> Setup:
    """Treatments are numbered in another order, or continuous actions are in other units."""
    if isinstance(setup.source, Clinic):
        numbers = np.roll(np.arange(setup.source.treatments), rng.integers(1, 3))
        return setup.with_column("actions", lambda values: numbers[values])
    factor = rng.choice([-1, 0.1, 0.4, 2, 57.3])
    return setup.with_column("actions", lambda values: values * factor)


def actions_shifted_by_a_row(setup: Setup, rng: np.random.Generator) -> Setup:
    shift = rng.choice([-1, 1])
    return setup.with_column("actions", lambda values: np.roll(values, shift, axis=0))


def split_drawn_again(setup: Setup, rng: np.random.Generator) -> Setup:
    return replace(setup, split=rlaudit.split(setup.data, seed=int(rng.integers(2**31))))


def split_drawn_after_training(setup: Setup, rng: np.random.Generator) -> Setup:
    longer = replace(OVERFITTED, steps=2 * OVERFITTED.steps)
    return replace(setup, policy=setup.train(setup.data, longer))


def sets_swapped(setup: Setup, rng: np.random.Generator) -> Setup:
    return replace(setup, split=Split(members=setup.split.holdout, holdout=setup.split.members))


def another_table(setup: Setup, rng: np.random.Generator) -> Setup:
    """A later export from the same source, with the same ids for other episodes."""
    return replace(setup, data=Trajectories([setup.source.episode(rng) for _ in setup.data]))


def another_task(setup: Setup, rng: np.random.Generator) -> Setup:
    """The data and its split belong to a policy for another task with the same shapes."""
    other = untrained_setup(Seed(int(rng.integers(2**31))), discrete=setup.discrete)
    return replace(other, policy=setup.policy)


MISTAKES: list[Mistake] = [
    two_columns_swapped,
    columns_shuffled,
    inputs_scaled_by_caller,
    inputs_scaled_twice,
    one_column_in_other_units,
    actions_encoded_otherwise,
    actions_shifted_by_a_row,
    split_drawn_again,
    split_drawn_after_training,
    sets_swapped,
    another_table,
    another_task,
]
