import numpy as np
import pytest
from scipy import stats

from rlaudit.stats.intervals import clustered_interval, mean_interval, proportion_interval


@pytest.mark.parametrize("rate", [0.01, 0.3])
def test_a_proportion_interval_covers_at_least_95_percent(rate):
    covering = [k for k in range(101) if (i := proportion_interval(k, 100))[0] <= rate <= i[1]]
    assert 0.95 <= stats.binom.pmf(covering, 100, rate).sum() < 0.995


def test_a_mean_interval_covers_95_percent():
    samples = np.random.default_rng(0).normal(5, 3, (3000, 6))
    assert 0.935 < np.mean([low < 5 < high for low, high in map(mean_interval, samples)]) < 0.965


def test_a_clustered_interval_covers_when_outcomes_come_in_clusters():
    rng = np.random.default_rng(0)
    hits = rng.binomial(20, rng.beta(0.4, 1.6, (1000, 30)))  # the true rate is 0.2
    clustered = [clustered_interval(row, [20] * 30) for row in hits]
    naive = [proportion_interval(int(row.sum()), 600) for row in hits]
    assert np.mean([low < 0.2 < high for low, high in clustered]) > 0.92
    assert np.mean([low < 0.2 < high for low, high in naive]) < 0.6


def test_without_any_event_only_the_clusters_count():
    assert clustered_interval([0] * 30, [20] * 30) == pytest.approx(proportion_interval(0, 30))
