import lerobot_support  # noqa: F401  (skips without LeRobot)
import pytest

from rlaudit.core.seeds import Seed
from rlaudit_studies.marks import lerobot as study
from rlaudit_studies.speed.marking import marking_costs


@pytest.mark.slow
def test_the_study_names_thieves_and_no_innocent(tmp_path, monkeypatch):
    small = {
        "STRENGTHS": (0.05,),
        "LICENSEES": ("acme",),
        "RECORDINGS": {"lossless": (study.LOSSLESS, (10,))},
        "_POLICIES": {"quick": 1},
        "_TRAINING_EPISODES": 10,
        "_THIEF_EPISODES": 2,
        "_TRAINING_STEPS": 10,
        "_FINE_TUNING_STEPS": 2,
    }
    for name, value in small.items():
        monkeypatch.setattr(study, name, value)
    text = study.tables(study.run_study(tmp_path, [study.TASK], None, "quick", 0.01, 0))
    assert "| 300 steps, lossless | 1 / 0 / 0 |" in text and "| files, int8 | 1 / 0 / 0 |" in text
    assert "named in 0 of" in text


@pytest.mark.slow
def test_the_timed_commands_write_and_trace_their_copies(tmp_path):
    costs = marking_costs(tmp_path, Seed(0), (10_000,), (100_000,), frame=(48, 64))
    assert [cost.outcome for cost in costs] == ["written", "written", "finding", "written"]
