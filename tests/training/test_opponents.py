import numpy as np
from games import Chase

from rlaudit.core.seeds import Seed
from rlaudit.policies.loading import as_policy
from rlaudit.training.opponents import Opponents
from rlaudit.training.ppo_learner import PPOSettings
from rlaudit.worlds.seating import seat_players


def test_discrete_prey_learn_to_run_from_a_hunter_that_stands_still():
    table = seat_players(Chase, as_policy(lambda seen: np.zeros(len(seen), int)))
    prey = Opponents(table, 12, PPOSettings(learning_rate=3e-3, minibatches=2), Seed(0).split(2))
    returns = []
    for _ in range(12):
        outcome, moves = prey.play(np.arange(64).reshape(2, 32))
        prey.learn(-outcome.rewards, outcome.valid)
        returns.append(outcome.returns.reshape(2, -1).mean(axis=1))
    best = -sum(0.35 + 0.1 * step for step in range(1, 13))
    assert (returns[0] > 0.5 * best).all() and (returns[-1] < 0.85 * best).all()
    assert moves.shape == (64, 12, 2)
