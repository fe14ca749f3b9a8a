from types import SimpleNamespace

import numpy as np

from rlaudit.core.errors import InputError
from rlaudit_studies.calibration.spoiling import forward_filled, spoiled_cases


def result(verdict):
    return SimpleNamespace(verdict=verdict, p_value=0.5)


def refuse():
    raise InputError("The log is empty. Give another.")


def test_a_refusal_is_not_counted_as_an_all_clear():
    mistakes = {"refused": refuse, "cleared": lambda: result("no_finding")}
    cases = list(spoiled_cases(result("finding"), mistakes))
    assert [(case.test, case.verdict, case.spoiled) for case in cases] == [
        ("refused", "inconclusive", True),
        ("cleared", "no_finding", True),
    ]


def test_mistakes_count_only_where_the_clean_inputs_give_a_finding():
    assert not list(spoiled_cases(result("inconclusive"), {"refused": refuse}))


def test_a_lost_cell_takes_the_last_value_of_its_column():
    values = np.arange(200.0).reshape(100, 2)
    filled = forward_filled(values, 0.5, np.random.default_rng(0))
    lost = filled != values
    assert 0.3 < lost.mean() < 0.7 and not lost[0].any()
    assert np.array_equal(filled[1:][lost[1:]], filled[:-1][lost[1:]])
