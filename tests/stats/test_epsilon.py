import numpy as np
import pytest

from rlaudit.stats.epsilon import epsilon_lower_bound


@pytest.mark.parametrize("prior", [0.5, 0.15])
@pytest.mark.parametrize("epsilon", [0, 2])
def test_the_bound_is_valid_and_close_for_randomised_response(epsilon, prior):
    rng, bounds = np.random.default_rng(0), []
    for _ in range(60):
        member = rng.random(1000) < prior
        told = member ^ (rng.random(1000) < 1 / (1 + np.exp(epsilon)))
        scores = told + 0.1 * rng.random(1000)
        bounds.append(epsilon_lower_bound(scores[member], scores[~member], 1e-5))
    assert np.mean(np.array(bounds) > epsilon) <= 0.05
    assert np.median(bounds) >= 0.7 * epsilon


def test_equal_scores_show_nothing():
    assert epsilon_lower_bound(np.ones(200), np.ones(200), 1e-5) == 0
