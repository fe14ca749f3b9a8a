"""PPO in this thread, with early stopping for each member of the population."""

from collections.abc import Callable, Sequence

import numpy as np

from rlaudit.core.seeds import Seed
from rlaudit.execution.tasks import single_threaded
from rlaudit.policies.network import Network
from rlaudit.training.passes import with_fast_passes
from rlaudit.training.ppo import (
    actor_arrays,
    as_population,
    initial_actors,
    member_seeds,
    run_updates,
)
from rlaudit.training.ppo_learner import PPOSettings
from rlaudit.training.ppo_rollouts import Learner
from rlaudit.worlds.environment import Environment


def train_until(
    environment: Environment,
    settings: PPOSettings,
    seeds: Sequence[Seed],
    done: Callable[[int, Network], bool],
) -> list[Network]:
    """Like `train_ppo`, but after every update `done` gets each member's index and policy."""
    actor, training_seeds, fixed = initial_actors(environment, settings, member_seeds(seeds, None))
    latest: dict[int, Network] = {}
    training = list(range(len(seeds)))
    with single_threaded():
        for learner in run_updates(actor, environment, settings, training_seeds, fixed, False):
            population = as_population(environment, [actor_arrays(actor, learner.normalizer())])
            latest.update(zip(training, population, strict=True))
            unfinished = [row for row, k in enumerate(training) if not done(k, latest[k])]
            if not unfinished:
                break
            if len(unfinished) < len(training):
                _keep(learner, unfinished)
                training = [training[row] for row in unfinished]
    return list(latest.values())


def _keep(learner: Learner, members: list[int]) -> None:
    """Continue with these `members` alone. The actor's parameters shrink in place."""
    learner.optimizer.zero_grad()
    for parameter in (p for group in learner.optimizer.param_groups for p in group["params"]):
        parameter.data = parameter.data[members]
        state = learner.optimizer.state[parameter]
        state.update({name: value[members] for name, value in state.items() if value.ndim})
    learner.actor, learner.critic = map(with_fast_passes, learner.networks)
    for moments in (learner.input_moments, learner.return_moments):
        moments.mean, moments.variance = moments.mean[members], moments.variance[members]
    kept = np.arange(len(learner.rows)).reshape(learner.returns.shape)[members].ravel()
    learner.rows = learner.rows[kept]
    learner.observations = learner.observations[kept]
    learner.returns = learner.returns[members]
    learner.rngs = [learner.rngs[k] for k in members]
