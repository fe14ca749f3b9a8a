"""What DP-SGD must know about its data before it starts, learned with differential privacy.

The accountant covers the gradients and the scale of the columns. The number of members sets the
sampling rate, and a policy that does not declare its actions leaves their number to the log. Both
are released here by the Laplace mechanism, and their cost is subtracted from epsilon (basic
composition).
"""

from dataclasses import replace

import numpy as np
from gymnasium.spaces import Discrete

from rlaudit.core.seeds import Seed
from rlaudit.policies.network import Network
from rlaudit.policies.spaces import Array
from rlaudit.training.experience import Experience
from rlaudit.training.private import PrivateSettings, imitate_privately

UNIT_COUNT_SHARE = 0.02
ACTION_COUNT_SHARE = 0.1
"""The shares of epsilon that are spent on the number of members and on the number of actions."""
MAX_ACTIONS = 256
HISTOGRAM_THRESHOLD = 16.0
"""In units of the noise's scale. Noise alone passes it in some bin once in 70,000 runs."""


def train_privately(
    members: Experience, epsilon: float, public: Array | None, seed: Seed, *, count_actions: bool
) -> Network:
    """A policy that is `epsilon`-differentially private for each unit of `members`.

    Args:
        members: The private data. Only its spaces and its chunk length are taken as public.
        epsilon: The whole budget.
        public: Observations that are independent of the data, used to normalise the inputs.
        seed: It determines all the noise, so it must stay secret.
        count_actions: Whether the size of the discrete action space came from the data.
    """
    plan_seed, training_seed = seed.split(2)
    rng = plan_seed.rng()
    units = round(members.units + rng.laplace(scale=1 / (UNIT_COUNT_SHARE * epsilon)))
    remaining_epsilon = (1 - UNIT_COUNT_SHARE) * epsilon
    if count_actions:
        count = private_action_count(members, ACTION_COUNT_SHARE * epsilon, rng)
        remaining_epsilon -= ACTION_COUNT_SHARE * epsilon
        episodes = [replace(x, actions=x.actions.clip(max=count - 1)) for x in members.trajectories]
        members = replace(members, action_space=Discrete(count), trajectories=episodes)
    everyone = np.ones((1, members.units), dtype=bool)
    settings = PrivateSettings.for_units(remaining_epsilon, units)
    return imitate_privately(members, everyone, [training_seed], settings, public)[0]


def private_action_count(members: Experience, epsilon: float, rng: np.random.Generator) -> int:
    """From a noisy histogram of each unit's highest action, to which a unit adds exactly one."""
    highest = np.zeros(members.units, dtype=int)
    np.maximum.at(highest, members.unit_of, [x.actions.max() for x in members.trajectories])
    histogram = np.bincount(highest.clip(max=MAX_ACTIONS - 1), minlength=MAX_ACTIONS)
    noisy = histogram + rng.laplace(scale=1 / epsilon, size=MAX_ACTIONS)
    return int(np.flatnonzero(noisy > HISTOGRAM_THRESHOLD / epsilon).max(initial=1)) + 1
