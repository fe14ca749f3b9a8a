import numpy as np
import pytest
from scipy import stats

from rlaudit.stats.tests import (
    bonferroni,
    bounded_mean_p_value,
    holm,
    permutation_p_value,
    rank_p_value,
    rank_sum_p_value,
    references_needed,
)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.mark.parametrize("alpha", [0.01, 0.05])
def test_a_rank_errs_at_alpha_when_the_suspect_is_one_more_reference(rng, alpha):
    scores = rng.exponential(size=(20_000, references_needed(alpha) + 1))
    rate = np.mean([rank_p_value(row[0], row[1:]) <= alpha for row in scores])
    assert rate == pytest.approx(alpha, rel=0.2)


@pytest.mark.parametrize("alpha", [0.05, 0.03, 0.01, 0.005, 0.001])
def test_references_needed_is_the_fewest_that_reach_alpha(alpha):
    count = references_needed(alpha)
    assert rank_p_value(1, np.zeros(count)) <= alpha < rank_p_value(1, np.zeros(count - 1))


def test_ties_are_no_evidence():
    assert rank_p_value(1.0, np.ones(99)) == 1
    assert rank_sum_p_value(np.ones(50), np.ones(50)) == 1


@pytest.mark.parametrize("bad", [[], [1.0, np.nan], [np.inf]])
def test_empty_or_nan_scores_never_become_a_p_value(bad):
    with pytest.raises(ValueError, match="finite"):
        rank_p_value(1.0, bad)
    with pytest.raises(ValueError, match="finite"):
        rank_sum_p_value(bad, [1.0])


@pytest.mark.parametrize("sizes", [(10, 12), (40, 200)])
def test_the_rank_sum_test_errs_at_alpha_and_sees_a_shift(rng, sizes):
    def rate(shift, trials):
        draws = (
            (rng.normal(shift, size=sizes[0]), rng.normal(size=sizes[1])) for _ in range(trials)
        )
        return np.mean([rank_sum_p_value(a, b) <= 0.05 for a, b in draws])

    assert 0.03 < rate(0, 2000) < 0.065
    assert rate(1.5, 100) > 0.85


def test_heavy_ties_do_not_shrink_the_rank_sum_p_value():
    # One raised score in 110 falls to the 10 members one time in 11; the normal limit says 0.001.
    assert rank_sum_p_value([1] + [0] * 9, [0] * 100) == pytest.approx(10 / 110, abs=0.01)


def test_permutations_agree_with_scipy(rng):
    values, labels = rng.normal(size=14), np.arange(14) < 6
    exact = stats.permutation_test(
        (values[:6], values[6:]), lambda a, b: a.sum(), alternative="greater", n_resamples=np.inf
    ).pvalue
    ours = permutation_p_value(lambda rows: rows @ values, labels, rng, 9999)
    assert ours == pytest.approx(exact, abs=0.02)


@pytest.mark.parametrize(
    "outcomes, chances", [([0, 1], [0.75, 0.25]), ([-1, 0.3], [1 / 26, 25 / 26])]
)
def test_the_bounded_mean_test_holds_its_level_at_the_edge_of_the_null(rng, outcomes, chances):
    assert np.dot(outcomes, chances) == pytest.approx(0.25)
    samples = rng.choice(outcomes, p=chances, size=(2000, 60))
    assert np.mean([bounded_mean_p_value(row, 0.25) <= 0.05 for row in samples]) <= 0.05


def test_the_bounded_mean_test_sees_a_mean_above_the_margin(rng):
    samples = rng.random((200, 400)) < 0.4
    assert np.mean([bounded_mean_p_value(row, 0.25) <= 0.005 for row in samples]) > 0.95


def test_bonferroni_holds_the_level_for_the_best_of_several(rng):
    best = rng.random((20_000, 3)).min(axis=1)
    assert 0.04 < np.mean([bonferroni(p, 3) <= 0.05 for p in best]) < 0.055


def test_holm_multiplies_each_p_value_by_the_tests_that_remain():
    np.testing.assert_allclose(holm([0.04, 0.01, 0.03, 0.9]), [0.09, 0.04, 0.09, 0.9])
