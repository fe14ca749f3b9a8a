import itertools
import os
import signal
import subprocess
import sys
import threading
import time

import gymnasium as gym
import numpy as np
import pytest
from support import box

import rlaudit
from rlaudit.core.seeds import Seed
from rlaudit.execution import scheduling, serialization
from rlaudit.execution.context import current
from rlaudit.execution.tasks import executing, progress, run_all, running
from rlaudit.training.experience import Experience
from rlaudit.training.ppo import train_ppo
from rlaudit.training.ppo_learner import PPOSettings
from rlaudit.training.recipes import Recipe
from rlaudit.worlds.environment import open_environment

HERE = os.getpid()
SETTING = {"value": "as imported"}


def until(condition):
    for _ in range(6000):
        if condition():
            return
        time.sleep(0.02)
    raise TimeoutError


def second_of(work, folder):
    """`work` as the second of two tasks, while the first keeps this process busy."""
    begun = folder / "begun"

    def task(number):
        if number == 0:
            return until(begun.exists)
        begun.touch()
        return work()

    return run_all(task, [0, 1], "")[1]


class TestWithAWorker:
    """These share one process, which takes seconds to start. The last one kills it."""

    @pytest.fixture(scope="class")
    @staticmethod
    def worker(tmp_path_factory):
        with running(workers=2, cache="off"):
            yield second_of(os.getpid, tmp_path_factory.mktemp("worker"))

    def test_it_sees_the_users_module_as_it_is_now_and_may_print(
        self, worker, tmp_path, monkeypatch
    ):
        monkeypatch.setitem(SETTING, "value", "changed")

        def work():
            os.write(1, b"chatter\n")
            return os.getpid(), SETTING["value"]

        assert second_of(work, tmp_path) == (worker, "changed")
        assert worker != HERE

    def test_a_nested_call_stays_in_its_task(self, worker, tmp_path):
        def work():
            with running(workers=8):
                inner = run_all(lambda _: (os.getpid(), threading.get_ident()), range(8), "")
            return set(inner) == {(worker, threading.get_ident())}

        assert second_of(work, tmp_path)

    def test_work_that_cannot_be_sent_or_received_runs_here(self, worker, tmp_path):
        lock = threading.Lock()
        assert run_all(lambda i: (lock.locked(), i), range(3), "") == [(False, i) for i in range(3)]
        assert run_all(lambda x: x.locked(), [lock] * 3, "") == [False] * 3
        assert second_of(lambda: (os.getpid(), threading.Lock()), tmp_path)[0] == HERE

    def test_shadows_equal_those_of_one_process(self, worker):
        rng = np.random.default_rng(0)
        logs = [rlaudit.Trajectory(*rng.uniform(-1, 1, (2, 9, 2)), np.ones(9)) for _ in range(4)]
        data = Experience(box(2), box(2), logs, np.arange(4))

        def actions(name):
            shadows = Recipe(name, (256,), 5)(data, ~np.eye(4, dtype=bool), Seed(0).split(4))
            return [shadow.act(data.observations) for shadow in shadows]

        for name in ("imitation", "bcq"):
            shared = actions(name)
            with running(workers=1):
                np.testing.assert_array_equal(shared, actions(name))

    def test_an_id_that_was_registered_again_keeps_its_meaning_here(self, worker, monkeypatch):
        monkeypatch.setattr(gym.spec("CartPole-v1"), "max_episode_steps", 5)
        environment = open_environment("CartPole-v1")
        settings = PPOSettings(steps=1, envs=2, rollout=16, epochs=1)
        shared = train_ppo(environment, settings, Seed(0).split(2), block=1)
        with running(workers=1):
            alone = train_ppo(environment, settings, Seed(0).split(2), block=1)
        assert shared.mean.equal(alone.mean)

    def test_a_killed_workers_task_is_not_lost(self, worker, tmp_path):
        def work():
            return "done" if os.getpid() == HERE else os.kill(os.getpid(), signal.SIGKILL)

        assert second_of(work, tmp_path) == "done"
        assert current().pool.workers == []


def test_an_error_in_a_worker_is_raised_here_as_itself(monkeypatch):
    class Worker:
        """Carries out its requests at once, and in this process."""

        def __init__(self, replies):
            self.capacity, self.tasks, self.replies, self.kill = 1, set(), replies, list

        def submit(self, *request):
            self.replies.put((self, reply := serialization.run_serialized(*request)))
            reasons.append(reply.value)

    def work(number):
        if number:
            raise rlaudit.InputError("The cause. The cure.")

    reasons = []
    with running(workers=2), pytest.raises(rlaudit.InputError, match=r"^The cause\. The cure\.$"):
        current().pool.workers.append(Worker(current().pool.replies))
        run_all(work, [0, 1], "")
    assert reasons == ["InputError: The cause. The cure."]


def test_a_worker_with_other_software_declines(monkeypatch):
    work = serialization.serialize_work(abs, current())
    monkeypatch.setattr(serialization, "software", lambda: ("rlaudit 0.0.1",))
    reply = serialization.run_serialized(0, serialization.serialize(-1), work)
    assert reply.kind == "failed" and "has rlaudit 0.0.1, not rlaudit" in reply.value


def test_short_work_starts_no_process(monkeypatch):
    monkeypatch.setattr(scheduling, "WorkerProcess", None)
    monkeypatch.setattr(scheduling, "monotonic", itertools.count(step=0.001).__next__)
    for workers in (None, 8):
        with running(workers=workers):
            assert run_all(abs, range(-20, 0), "") == list(range(20, 0, -1))


def test_an_interruption_stops_the_tasks_that_are_running(monkeypatch):
    monkeypatch.setattr(scheduling, "cores", lambda: 2)
    threads = []

    def work(number):
        threads.append(threading.current_thread())
        until(lambda: len(threads) >= 2 if number == 0 else progress("never done"))

    def interrupt(message):
        if "1 of" in message:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt), executing(None, interrupt):
        run_all(work, range(50), "")
    assert len(threads) == 2 and not any(thread.is_alive() for thread in threads)


SCRIPT = """
import os, pathlib, signal, time
from rlaudit.execution.tasks import run_all, running

print("started", flush=True)
parent = os.getpid()

def work(_):
    if os.getpid() != parent:
        pathlib.Path("worker").touch()
        os.kill(parent, signal.SIGKILL)
    time.sleep(600)

with running(workers=2):
    run_all(work, [0, 1], "")
"""


def test_a_script_needs_no_main_guard_and_leaves_no_orphan_when_killed(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    # This returns once every process that shares the script's standard error has ended.
    ran = subprocess.run(
        [sys.executable, "script.py"], cwd=tmp_path, capture_output=True, timeout=300
    )
    assert (ran.returncode, ran.stdout, ran.stderr) == (-signal.SIGKILL, b"started\n", b"")
    assert (tmp_path / "worker").exists()


@pytest.mark.parametrize(
    "choice", [{"workers": 0}, {"workers": 1.5}, {"device": "tpu"}, {"cache": __file__}]
)
def test_a_bad_choice_is_refused(choice):
    with pytest.raises(rlaudit.InputError, match=r"Give|Choose|Name"), running(**choice):
        pass
