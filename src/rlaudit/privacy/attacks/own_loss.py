"""The loss attack (Yeom and others) on a policy that exposes its own training loss."""

import numpy as np

from rlaudit.core.errors import as_input_error
from rlaudit.core.seeds import Seed
from rlaudit.execution.tasks import progress
from rlaudit.policies.modules import seeded_noise
from rlaudit.policies.policy import Policy
from rlaudit.policies.spaces import Array
from rlaudit.privacy.attacks.queries import action_chunks
from rlaudit.training.experience import Experience

MIN_DRAWS = 4
MIN_DRAWN_STEPS = 1000
"""A stochastic loss is averaged over at least this many draws and steps for each episode."""
_FIX = "It must take (observations, actions) for one episode, and return a loss or one a step."


def own_loss(policy: Policy, pool: Experience, seed: Seed) -> Array:
    """Each unit's log loss, or its plain loss if any is not positive. Chunks are not cut."""
    assert policy.loss is not None
    progress("Computing the policy's own loss")
    chunk = policy.plan(pool.observations[:1])[0].shape[1]
    means = []
    with (
        as_input_error(f"The loss of {policy.origin.name} was not used, since it failed", _FIX),
        seeded_noise(seed.integer()),
    ):
        for trajectory in pool.trajectories:
            actions = trajectory.actions
            if chunk > 1:
                actions = action_chunks(actions, chunk)
            # A denoising loss samples new noise and a new timestep at each call.
            draws = [policy.loss(trajectory.observations, actions).mean() for _ in range(2)]
            if draws[0] != draws[1]:
                more = max(MIN_DRAWS, MIN_DRAWN_STEPS // len(trajectory))
                draws += [policy.loss(trajectory.observations, actions).mean() for _ in range(more)]
            means.append(np.mean(draws))
        losses = np.asarray_chkfinite(means)
    return pool.by_unit(np.log(losses) if (losses > 0).all() else losses)
