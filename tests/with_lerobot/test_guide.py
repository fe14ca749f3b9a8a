import lerobot_support  # noqa: F401  (skips without LeRobot)
from manual import LEROBOT_GUIDE, run_page


def test_the_walk_through_gives_the_verdicts_that_it_states(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("rlaudit.execution.scheduling.cores", lambda: 1)
    statuses = run_page(LEROBOT_GUIDE, cli)
    audits = {"check": 0, "privacy": 1, "lineage": 1, "trace": 1}
    assert statuses == {"split": 0, "inspect": 0, "mark": 0, **audits}
