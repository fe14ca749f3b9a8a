import errno
import os
import stat
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Discrete
from support import SAMPLES, Noise, box, random_network

import rlaudit
from rlaudit.core.seeds import Seed
from rlaudit.execution import cache as disk
from rlaudit.execution import tasks as execution
from rlaudit.execution.content import content_hash
from rlaudit.execution.secret_seeds import secret_seed
from rlaudit.execution.tasks import executing, run_cached, running
from rlaudit.ownership.fingerprint import imitators
from rlaudit.policies.live import wrap_live
from rlaudit.policies.policy import Origin
from rlaudit.training.experience import Experience
from rlaudit.training.recipes import Recipe
from rlaudit.training.simulator import describe_simulator
from rlaudit.worlds.environment import open_environment

OWNER = random_network(box(4), Discrete(2), 1)
computed = []


def scaled(values, factor):
    computed.append(factor)
    return {"values": values * factor, "factor": np.array(factor)}


scaled.__module__ = "rlaudit.example"  # only rlaudit's own functions are cached


def run(factors=(1, 2, 3), work=scaled):
    """Which of the factors had to be computed."""
    computed.clear()
    outcomes = run_cached(work, np.arange(500.0), factors, "")
    assert [x["values"][2] for x in outcomes] == [2 * factor for factor in factors]
    return sorted(computed)


def test_only_new_tasks_are_computed_and_entries_are_private(cache):
    assert (run(), run(), run([3, 4])) == ([1, 2, 3], [], [4])
    assert {stat.S_IMODE(path.stat().st_mode) for path in cache.iterdir()} == {0o600}
    assert stat.S_IMODE(cache.stat().st_mode) == 0o700


def test_user_code_is_never_cached_and_off_disables_the_cache(cache, monkeypatch):
    assert [run(work=lambda *both: scaled(*both)) for _ in range(2)] == [[1, 2, 3]] * 2
    with running(cache="off"):
        run()
    monkeypatch.setenv("RLAUDIT_CACHE", "off")
    assert run() == [1, 2, 3] and not cache.parent.exists()


def test_the_usual_folder_follows_xdg(tmp_path, monkeypatch):
    monkeypatch.delenv("RLAUDIT_CACHE", raising=False)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert disk.cache_folder() == tmp_path / "rlaudit" / "format-1"


@pytest.mark.parametrize("part", ["software", "machine"])
def test_another_release_or_machine_shares_nothing(cache, monkeypatch, part):
    run()
    monkeypatch.setattr(execution, part, lambda: ("other",))
    assert run() == [1, 2, 3]


@pytest.mark.parametrize(
    "damage",
    [
        lambda own, other: b"",
        lambda own, other: own[:-9],
        lambda own, other: own[:-9] + b"\xff" + own[-8:],
        lambda own, other: b"\xff" * 8 + own[8:],
        lambda own, other: own.replace(b'format\\": 1', b'format\\": 2'),
        lambda own, other: other,
    ],
)
def test_a_damaged_entry_is_computed_again(cache, damage):
    run()
    own, other, _ = cache.iterdir()
    own.write_bytes(damage(own.read_bytes(), other.read_bytes()))
    assert (len(run()), run()) == (1, [])


def test_an_entry_of_format_1_opens():
    arrays = disk.load(SAMPLES, "cache-1")
    assert (arrays["values"].tolist(), arrays["tries"].tolist()) == ([[0.5, -0.5]], 7)


def test_a_full_disk_costs_one_warning_and_leaves_nothing_half_written(cache, monkeypatch, caplog):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    run([1])
    with monkeypatch.context() as now, running():
        now.setattr(Path, "replace", full)
        assert run() == [2, 3]
    assert ["No space left" in message for message in caplog.messages] == [True]
    assert len(list(cache.iterdir())) == 1 and run() == [2, 3]


def test_a_folder_that_others_can_write_to_is_not_trusted(cache, caplog):
    run()
    cache.chmod(0o777)
    assert run() == [1, 2, 3] and "open to other users" in caplog.text


def test_runs_share_a_cache_at_the_same_time(cache):
    together = threading.Barrier(4)

    def one(_):
        together.wait()
        return [x["factor"].item() for x in run_cached(scaled, np.ones(9999), range(12), "")]

    with execution.single_threaded(), ThreadPoolExecutor(4) as runs:
        assert list(runs.map(one, range(4))) == [list(range(12))] * 4
    assert len(list(cache.iterdir())) == 12


def test_pruning_takes_the_stale_then_the_least_used_and_nothing_foreign(cache, monkeypatch):
    run()
    (cache / "notes.txt").write_text("mine")
    (cache / ".rlaudit-00ff.part").write_text("left by a kill")
    (cache / f"unfinished-{'0' * 64}-0").mkdir()
    for path in cache.iterdir():
        os.utime(path, (0, time.time() - 31 * 24 * 3600))
    assert run([1, 4]) == [4]
    assert sorted(path.suffix for path in cache.iterdir()) == [".safetensors"] * 2 + [".txt"]
    for path in cache.iterdir():
        os.utime(path, (0, time.time() - 60))
    monkeypatch.setattr(disk, "MAX_BYTES", 5000)
    assert (run([4]), run([1, 4])) == ([], [1])


def test_whatever_could_change_a_result_changes_the_hash():
    tanh = random_network(box(4), Discrete(2), 1, activation="tanh")
    things = [
        *(None, 0, 0.0, False, "0", b"0", [0], [[0]], [[], 0], ["a", "b"], ["ab"], {"a": "b"}),
        *(np.zeros(shape, kind) for shape in ((), 0, 4, (2, 2)) for kind in ("f4", "i4")),
        *(np.eye(2, k=1), np.eye(2, k=1).T, torch.zeros(4), Seed(1), Seed(1, (0,))),
        *(box(2), box(2, bound=2), Discrete(2), Discrete(2, start=1)),
        *(rlaudit.FlareSettings(), rlaudit.FlareSettings(tries=1)),
        *(OWNER, tanh, random_network(box(4), Discrete(2), 2), replace(OWNER, squash=True)),
        replace(OWNER, origin=Origin(wrappers=("time_feature",))),
    ]
    assert len({content_hash(thing) for thing in things} - {None}) == len(things)
    renamed = replace(random_network(box(4), Discrete(2), 1), origin=Origin(name="copy.zip"))
    assert content_hash(renamed) == content_hash(OWNER)
    for live in (wrap_live(OWNER.act), OWNER.act, run, np.array([None]), torch.nn.Tanh()):
        assert content_hash(1, [live]) is None


def test_a_simulator_is_known_by_its_settings_and_wrappers_unless_it_is_the_users(monkeypatch):
    def described(*arguments):
        return describe_simulator(open_environment(*arguments))

    variants = [{}, {}, {"g": 3.0}, {"max_episode_steps": 9}]
    hashes = [content_hash(described("Pendulum-v1", kwargs)) for kwargs in variants]
    hashes.append(content_hash(described("Pendulum-v1", {}, Origin(wrappers=("time_feature",)))))
    assert hashes[0] == hashes[1] and len(set(hashes) - {None}) == 4
    spec = gym.envs.registration.EnvSpec("Mine-v0", lambda: Noise(box(2), box(1)))
    monkeypatch.setitem(gym.registry, "Mine-v0", spec)
    assert described("Mine-v0") is described(lambda: gym.make("Pendulum-v1")) is None


@pytest.mark.parametrize("recipe", ["imitation", "bcq", "td3+bc"])
def test_shadows_are_kept_by_their_data_halves_recipe_and_seed(cache, recipe):
    def actions(first=0.0, half=(True, True, False), steps=4, seed=0):
        values = np.random.default_rng(0).uniform(-1, 1, (3, 2, 9, 2))
        values[0, 1, 0, 0] = first
        logs = [rlaudit.Trajectory(*pair, np.ones(9)) for pair in values]
        data = Experience(box(2), box(2), logs, np.arange(3))
        (shadow,) = Recipe(recipe, (8,), steps)(data, np.array([half]), [Seed(seed)])
        return shadow.act(values[2, 0]).tobytes()

    changes = [{}, {}, {"first": 0.9}, {"half": (True, False, True)}, {"steps": 6}, {"seed": 1}]
    assert len({actions(**change) for change in changes}) == len(list(cache.iterdir())) == 5


def test_a_secret_seed_lasts_until_its_result_is_saved_and_no_longer(cache):
    with pytest.raises(OSError), running():
        with secret_seed(None, "job") as first:
            run()
        raise OSError("the result could not be saved")
    assert all(path.stat().st_mode & 0o077 == 0 for path in cache.rglob("*"))
    with secret_seed(None, "another job") as other:
        assert run() == [1, 2, 3]
    with secret_seed(None, "job") as resumed:
        assert run() == []
    assert not list(cache.iterdir())
    with secret_seed(None, "job") as later:
        assert first == resumed and len({first, other, later}) == 3


def test_two_living_runs_never_share_a_secret(cache):
    def draw():
        with secret_seed(None, "job") as seed:
            return seed

    with running(), ThreadPoolExecutor(1) as another_run:
        assert len({draw(), draw(), another_run.submit(draw).result()}) == 3
    assert not list(cache.iterdir())


def test_an_interrupted_fingerprint_resumes_to_the_key_of_its_seed(cache, tmp_path, monkeypatch):
    monkeypatch.setattr(imitators, "_VECTOR_RECIPE", replace(imitators._VECTOR_RECIPE, steps=20))
    flare, heard = rlaudit.FlareSettings(fooling_rate=0.01, non_transferability=0, tries=5), []

    def fingerprint(seed=None):
        return rlaudit.fingerprint(
            OWNER,
            "CartPole-v1",
            train_references=1,
            reference_steps=1,
            flare=flare,
            seed=seed,
        )

    def interrupt_at(stage):
        def listen(message):
            heard.append(message)
            if message == stage:
                raise KeyboardInterrupt

        heard.clear()
        with pytest.raises(KeyboardInterrupt), executing(1, listen):
            fingerprint()

    interrupt_at("Training imitators (1 of 7)")
    interrupt_at("Making masks (1 of 1)")
    assert "Training imitators" not in heard and "Training imitators (1 of 7)" in heard
    with monkeypatch.context() as now:
        now.setattr(
            execution, "run_tasks", lambda _, tasks, *a, **k: tasks and pytest.fail("redone")
        )
        (resumed := fingerprint()).save(tmp_path / "resumed")
    assert not list(cache.iterdir())
    with running(cache="off"):
        fingerprint(resumed.facts.seed).save(tmp_path / "whole")
    assert (tmp_path / "resumed").read_bytes() == (tmp_path / "whole").read_bytes()
