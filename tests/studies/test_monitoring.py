import numpy as np
import pytest
from support import ZOO, needs_zoo

from rlaudit import InputError, Trajectory
from rlaudit_studies.backdoor import monitoring


@pytest.mark.parametrize("outside", [True, False])
def test_a_stamp_lies_where_it_is_said_to(outside):
    usual, clean = np.array([[-1.0] * 8, [3.0] * 8]), Trajectory(np.ones((40, 8)), np.zeros(40))
    episode, features = monitoring.with_trigger(clean, usual, outside, np.random.default_rng(0))
    steps, changed = np.nonzero(episode.observations != 1)
    assert set(changed) == features and np.ptp(steps) == 9 and (clean.observations == 1).all()
    distances = np.abs(episode.observations[steps, changed] - 1) / 2
    assert ((distances >= 1.5) if outside else (distances <= 1)).all()


@needs_zoo
def test_the_study_counts_alarms_and_asks_for_agents(tmp_path, monkeypatch):
    monkeypatch.setattr(monitoring, "ALGORITHMS", ("ars",))
    monkeypatch.setattr(monitoring, "NORMAL", (130,))
    monkeypatch.setattr(monitoring, "MAX_STEPS", 20)
    study = monitoring.run_study(tmp_path, ["CartPole"], ZOO, 0.01, 0)
    (counts,) = study.agents["ars/CartPole"].counts
    assert counts.clean <= 4 and counts.named >= 45
    assert f"| CartPole | 130 | {counts.clean} of 50 |" in monitoring.tables(study)
    with pytest.raises(InputError, match="--zoo"):
        monitoring.run_study(tmp_path, [], None, 0.01, 0)
