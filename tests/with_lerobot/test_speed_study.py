import lerobot_support  # noqa: F401  (skips without LeRobot)

from rlaudit.core.seeds import Seed
from rlaudit_studies.speed.lerobot import race_act


def test_act_at_its_default_size_gives_the_librarys_actions(tmp_path):
    race = race_act(tmp_path, Seed(0), frame=(48, 64), repeats=1)
    assert race.equal_quality and "52M weights" in race.work
