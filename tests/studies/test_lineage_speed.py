import pytest

from rlaudit.core.seeds import Seed
from rlaudit_studies.speed.lineage import lineage_costs


@pytest.mark.slow
def test_the_timed_commands_find_the_copies_and_clear_the_strangers(tmp_path):
    costs = lineage_costs(tmp_path, Seed(0), sizes=(100_000, 20_000_000))
    assert [cost.outcome for cost in costs] == ["finding", "no finding"] * 2
