import numpy as np
import pytest
from scipy import stats

from rlaudit.stats.roc import (
    auc,
    auc_interval,
    decision_metrics,
    detectable_auc,
    roc_curve,
    tpr_at_fpr,
    tpr_interval,
)
from rlaudit.stats.tests import rank_sum_p_value


def shift_for(area):
    return np.sqrt(2) * stats.norm.ppf(area)


def test_auc_is_the_mann_whitney_share_and_the_area_under_the_curve():
    rng = np.random.default_rng(0)
    a, b = rng.integers(2, 9, 40), rng.integers(0, 7, 70)
    false, true = roc_curve(a, b)
    assert auc(a, b) == pytest.approx(stats.mannwhitneyu(a, b).statistic / (40 * 70))
    assert auc(a, b) == pytest.approx(np.trapezoid(true, false))


def test_equal_scores_give_chance_and_find_nobody():
    assert auc(np.ones(5), np.ones(9)) == 0.5
    assert tpr_at_fpr(np.ones(5), np.ones(9), 0.01) == 0


def test_true_positives_at_one_percent_allow_one_false_in_a_hundred():
    assert tpr_at_fpr([200, 98.5, 97.5, 0], np.arange(100), 0.01) == 0.5


@pytest.mark.parametrize("area", [0.5, 0.8, 0.97])
def test_the_auc_interval_covers(area):
    rng = np.random.default_rng(0)
    areas = [auc(rng.normal(shift_for(area), size=40), rng.normal(size=60)) for _ in range(400)]
    assert np.mean([(i := auc_interval(a, 40, 60))[0] <= area <= i[1] for a in areas]) > 0.92


def test_perfect_separation_keeps_a_width():
    low, high = auc_interval(1.0, 20, 20)
    assert 0.8 < low < 0.99
    assert high == 1


def test_the_detectable_auc_is_found_four_times_in_five():
    rng, shift = np.random.default_rng(0), shift_for(detectable_auc(60, 100, 0.01))
    found = [
        rank_sum_p_value(rng.normal(shift, size=60), rng.normal(size=100)) <= 0.01
        for _ in range(600)
    ]
    assert 0.74 < np.mean(found) < 0.86


@pytest.mark.parametrize("negatives", [299, 1000])
def test_the_interval_of_a_true_positive_rate_covers(negatives):
    rng, true = np.random.default_rng(0), stats.norm.sf(stats.norm.isf(0.01) - 2)
    intervals = [
        tpr_interval(rng.normal(2, 1, 200), rng.normal(size=negatives), 0.01) for _ in range(200)
    ]
    assert np.mean([low <= true <= high for low, high in intervals]) >= 0.95
    assert np.mean([high - low for low, high in intervals]) < 0.55
    assert tpr_interval([1], np.zeros(298), 0.01) is None


def test_decision_metrics():
    metrics = decision_metrics([1, 1, 1, 0], [1, 1, 0, 0, 0, 0], 0.5)
    truth, called = [1] * 4 + [0] * 6, [1, 1, 1, 0, 1, 1, 0, 0, 0, 0]
    assert metrics["mcc"] == pytest.approx(np.corrcoef(truth, called)[0, 1])
    assert [metrics[k] for k in ("accuracy", "precision", "recall", "f1")] == [
        0.7,
        0.6,
        0.75,
        2 / 3,
    ]
