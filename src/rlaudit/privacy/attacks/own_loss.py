"""The training loss that a user's policy may offer, as flow and diffusion policies do."""

import numpy as np

from rlaudit.core.errors import as_input_error
from rlaudit.core.seeds import Seed
from rlaudit.execution.tasks import progress
from rlaudit.policies.policy import Policy
from rlaudit.policies.spaces import Array
from rlaudit.privacy.attacks.queries import seeded
from rlaudit.training.experience import Experience

MIN_DRAWS = 4
"""How often a stochastic loss is evaluated again for each episode."""
_FIX = "It must take (observations, actions) for one episode, and return a loss or one a step."


def own_loss(policy: Policy, pool: Experience, seed: Seed) -> Array:
    """Each unit's loss, on a logarithmic scale where that exists. Chunks are given whole."""
    assert policy.loss is not None
    progress("Asking the policy for its own loss")
    chunk = policy.plan(pool.observations[:1])[0].shape[1]
    means = []
    with (
        as_input_error(f"The loss of {policy.origin.name} was not used, since it failed", _FIX),
        seeded(seed),
    ):
        for trajectory in pool.trajectories:
            actions, last = trajectory.actions, len(trajectory) - 1
            if chunk > 1:
                actions = actions[np.minimum(np.arange(last + 1)[:, None] + np.arange(chunk), last)]
            # A denoising loss draws its noise and its time anew at each call.
            draws = [policy.loss(trajectory.observations, actions).mean() for _ in range(2)]
            if draws[0] != draws[1]:
                more = max(MIN_DRAWS, 1000 // len(trajectory))
                draws += [policy.loss(trajectory.observations, actions).mean() for _ in range(more)]
            means.append(np.mean(draws))
        losses = np.asarray_chkfinite(means)
    return pool.by_unit(np.log(losses) if (losses > 0).all() else losses)
