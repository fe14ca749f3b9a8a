import numpy as np
import pytest

from rlaudit.stats.intervals import proportion_interval
from rlaudit_studies.clustered import clustered_interval


def test_a_clustered_interval_covers_when_outcomes_come_in_clusters():
    rng = np.random.default_rng(0)
    hits = rng.binomial(20, rng.beta(0.4, 1.6, (1000, 30)))  # the true rate is 0.2
    clustered = [clustered_interval(row, [20] * 30) for row in hits]
    naive = [proportion_interval(int(row.sum()), 600) for row in hits]
    assert np.mean([low < 0.2 < high for low, high in clustered]) > 0.92
    assert np.mean([low < 0.2 < high for low, high in naive]) < 0.6


def test_without_any_event_only_the_clusters_count():
    assert clustered_interval([0] * 30, [20] * 30) == pytest.approx(proportion_interval(0, 30))
