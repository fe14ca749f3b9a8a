import json
import sys

import numpy as np
import pytest
from gymnasium.spaces import Discrete
from support import box, random_network

from rlaudit.core.seeds import Seed
from rlaudit_studies.speed import clocks as speed_clocks
from rlaudit_studies.speed import graphs as speed_graphs
from rlaudit_studies.speed import imitation as speed_imitation
from rlaudit_studies.speed import study as speed_study
from rlaudit_studies.speed.audits import enlarged
from rlaudit_studies.speed.clocks import run_python
from rlaudit_studies.speed.imitation import race_loop, race_products
from rlaudit_studies.speed.ppo import race_ppo
from rlaudit_studies.speed.reading import race_csv
from rlaudit_studies.speed.records import Race, Time


@pytest.fixture(autouse=True)
def one_core(monkeypatch):
    """On a busy machine, PyTorch's threads spend their time waiting for each other."""
    for module in (speed_clocks, speed_graphs, speed_imitation):
        monkeypatch.setattr(module, "cores", lambda: 1)


def race(**changes):
    ours, theirs = Time(seconds=2, cpu_seconds=4), Time(seconds=8, cpu_seconds=8)
    fields = {"work": "w", "peer": "p", "target": 3, "quality": "1, 1", "equal_quality": True}
    return Race(ours=ours, theirs=theirs, **fields | changes)


def test_a_target_is_met_only_by_its_ratio_at_equal_quality():
    assert race().met and not race(target=5).met and not race(equal_quality=False).met


@pytest.mark.slow
def test_both_sides_train_until_the_same_judge_is_content():
    usual, tuned = race_ppo(Seed(0), members=2, sampled=1, goal=40)
    for result in (usual, tuned):
        lowest = result.quality.removeprefix("lowest return ").split(", ")
        assert result.equal_quality and all(float(x) >= 40 for x in lowest)
    assert "1 timed" in usual.peer and usual.theirs == tuned.theirs


def test_shadows_reach_the_loss_of_a_plain_loop():
    result = race_loop(Seed(0), members=3, sampled=3, steps=100)
    ours, theirs = map(float, result.quality.removeprefix("held-out loss ").split(", "))
    assert ours == pytest.approx(theirs, rel=0.1) and ours < 0.05 and result.equal_quality
    assert "GFLOP/s" in race_products(Seed(0), members=1, sampled=1, steps=1).peer


def test_both_loaded_graphs_act_as_onnxruntime_does(tmp_path):
    races = speed_graphs.race_graphs(tmp_path, Seed(0), batch=16, repeats=1)
    assert [result.equal_quality for result in races] == [True, True]


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells a process's peak")
def test_memory_is_that_of_a_command_and_its_workers_and_not_ours(tmp_path):
    hold = "import time; x = b'1' * 60_000_000; time.sleep(0.5)"
    both = f"{hold}; import subprocess, sys; subprocess.run([sys.executable, '-c', {hold!r}])"
    assert 120e6 < run_python(["-c", both], folder=tmp_path, memory=True).peak_bytes < 170e6


def test_a_command_that_fails_is_not_timed(tmp_path):
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        run_python(["-c", "1 / 0"], folder=tmp_path)


def test_an_enlarged_agent_has_ten_times_the_weights_and_the_same_outputs():
    small, seen = random_network(box(3), Discrete(3), 0), np.eye(3)
    large = enlarged(small, 10)
    sizes = [sum(t.numel() for x in p.nodes for t in x.tensors.values()) for p in (small, large)]
    assert sizes[1] == pytest.approx(10 * sizes[0], rel=0.06)
    np.testing.assert_allclose(large.outputs(seen)[0], small.outputs(seen)[0], atol=1e-5)


def test_the_command_prints_a_table_or_json(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(speed_study, "race_help", lambda folder: race())
    arguments = "bench", "speed", "--task", "help", "--out", tmp_path
    assert "| w | p | 2.00 | 8.00 | 4 | 3, met | 2 | 1, 1 |" in cli(*arguments)[1]
    (row,) = json.loads(cli(*arguments, "--json")[1])["races"]
    assert (row["ratio"], row["met"]) == (4, True)


@pytest.mark.parametrize(
    "task, cure",
    [("ppo", "pip install stable-baselines3"), ("evaluate", "--zoo"), ("fast", "Choose ppo")],
)
def test_what_is_missing_is_named_before_any_work(cli, tmp_path, monkeypatch, task, cure):
    monkeypatch.setattr(speed_study, "find_spec", lambda name: None)
    status, _, err = cli("bench", "speed", "--task", task, "--out", tmp_path)
    assert status == 2 and cure in err and not any(tmp_path.iterdir())


def test_both_readers_of_the_csv_race_get_the_same_rows(tmp_path):
    result = race_csv(tmp_path, Seed(0), rows=2000)
    assert result.equal_quality and result.quality == "2,000 rows, 2,000 rows"
