"""References that need only the owner's policy: networks that learn its actions afresh."""

import math
from dataclasses import dataclass

import numpy as np
from gymnasium.spaces import Box

from rlaudit.core.errors import InputError
from rlaudit.core.seeds import Seed
from rlaudit.ownership.fingerprint.probes import freedom
from rlaudit.ownership.fingerprint.queries import Queries, ask, has_memory
from rlaudit.ownership.fingerprint.sampling import scatter
from rlaudit.policies.policy import Policy
from rlaudit.policies.population import Population
from rlaudit.policies.spaces import Array, Space
from rlaudit.stats.tests import references_needed
from rlaudit.training.imitation import Demonstrations, ImitationSettings, imitate
from rlaudit.worlds.states import States

_MOST = 1999
_FOR_IMAGES = 12
_VECTOR_RECIPE = ImitationSettings(hidden=(64, 64), steps=500, batch=128)
_IMAGE_RECIPE = ImitationSettings(hidden=(64,), steps=400, batch=32, learning_rate=2e-3)


@dataclass(frozen=True, eq=False)
class Imitators:
    population: Population
    remember: bool
    """Whether they see each query's context, as the owner does."""

    def answers(self, queries: Queries) -> Array:
        """Shape (imitators, queries, ...)."""
        return self.population.act(queries.flat() if self.remember else queries.observations)


def train_imitators(
    owner: Policy, states: States, actions: Space, alpha: float, seed: Seed
) -> Imitators:
    """Enough imitators for a rank to reach `alpha`; for images, the few that can be afforded."""
    count = _FOR_IMAGES if states.pixels else references_needed(alpha)
    if count > _MOST:
        raise InputError(f"alpha {alpha:g} would take {count} imitators. Use 0.0005 or more.")
    sampling_seed, training_seed = seed.split(2)
    rng = sampling_seed.rng()
    # Imitators that also see states near the owner's path set a higher bar. That is needed most
    # with few features, where independent policies resemble each other.
    noise = min(0.6, 1.2 / math.sqrt(freedom(states, actions)))
    noise = 0.01 if states.pixels or states.space.dtype == bool else noise
    queries = scatter(states, 5000 if states.pixels else 20_000, noise, rng)
    remember = queries.context.size > 0 and has_memory(owner, queries)
    inputs = queries.flat() if remember else queries.observations
    space = Box(-np.inf, np.inf, inputs.shape[1:]) if remember else states.space
    data = Demonstrations(space, actions, inputs, ask(owner, queries, actions))
    recipe = _IMAGE_RECIPE if states.pixels else _VECTOR_RECIPE
    return Imitators(imitate(data, recipe, training_seed.split(max(count, _FOR_IMAGES))), remember)
