"""Discrete offline learners that another library trained. See `d3rlpy_targets/write.py`."""

from pathlib import Path

import pytest

import rlaudit

FOLDER = Path(__file__).parent / "d3rlpy_targets"


@pytest.mark.parametrize("name", ["bcq", "cql"])
def test_its_members_are_found_by_its_own_recipe_and_other_episodes_are_not(name):
    episodes = list(rlaudit.load_trajectories(FOLDER / "episodes.npz"))
    used, unused = (
        rlaudit.audit_privacy(
            FOLDER / f"{name}.d3", members, episodes[60:], random_split=True, recipe_steps=60
        )
        for members in (episodes[:30], episodes[30:60])
    )
    assert used.settings["recipe"] == {"name": f"discrete-{name}", "hidden": [32, 32], "steps": 60}
    assert (used.verdict, used.threat, unused.verdict) == ("finding", "weights", "no_finding")
    assert used.auc > 0.95
