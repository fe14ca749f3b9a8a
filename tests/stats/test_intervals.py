import numpy as np
import pytest
from scipy import stats

from rlaudit.stats.intervals import mean_interval, proportion_interval


@pytest.mark.parametrize("rate", [0.01, 0.3])
def test_a_proportion_interval_covers_at_least_95_percent(rate):
    covering = [k for k in range(101) if (i := proportion_interval(k, 100))[0] <= rate <= i[1]]
    assert 0.95 <= stats.binom.pmf(covering, 100, rate).sum() < 0.995


def test_a_mean_interval_covers_95_percent():
    samples = np.random.default_rng(0).normal(5, 3, (3000, 6))
    assert 0.935 < np.mean([low < 5 < high for low, high in map(mean_interval, samples)]) < 0.965
