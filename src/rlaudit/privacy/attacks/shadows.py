"""Shadow models (Shokri and others): reference policies whose training sets are known."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from rlaudit.core.seeds import Seed
from rlaudit.policies.policy import Policy
from rlaudit.policies.spaces import Array
from rlaudit.training.experience import Experience, Trainer


@dataclass(frozen=True, eq=False)
class Shadows:
    """Shadows 2i and 2i + 1 were trained on complementary random halves of the pool."""

    policies: Sequence[Policy]
    trained_on: Array
    """Shape (shadows, units)."""


def random_half(pool: Experience, seed: Seed) -> Array:
    return np.asarray(seed.rng().permutation(pool.units) < pool.units // 2)


def train_shadows(pool: Experience, trainer: Trainer, count: int, seed: Seed) -> Shadows:
    split_seed, training_seed = seed.split(2)
    halves = [random_half(pool, half_seed) for half_seed in split_seed.split(count // 2)]
    trained_on = np.array([side for half in halves for side in (half, ~half)])
    return Shadows(trainer(pool, trained_on, training_seed.split(count)), trained_on)
