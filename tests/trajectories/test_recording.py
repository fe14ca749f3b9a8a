import copy
import resource
import signal
import subprocess
import sys

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from support import SAMPLES, Noise, box

from rlaudit import InputError, RecordEpisodes, load_trajectories

SAMPLE = SAMPLES / "trajectories" / "recorded-1.episodes"


def play(env, seed):
    """Push left until the pole falls."""
    seen, over = [env.reset(seed=seed)[0]], False
    while not over:
        observation, _, over, _, _ = env.step(0)
        seen.append(observation)
    return np.array(seen[:-1])


def test_format_1_holds_what_cartpole_gives():
    data = load_trajectories(SAMPLE, group="player")
    assert (data.env, [e.id for e in data]) == ("CartPole-v1", ["recorded-1/0", "recorded-1/1"])
    for seed, episode in enumerate(data):
        np.testing.assert_allclose(episode.observations, play(gym.make("CartPole-v1"), seed), 1e-5)
        assert episode.terminated and episode.labels == {"player": "ann"}
        assert episode.actions.tolist() == [0] * len(episode) and set(episode.rewards) == {1}


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_it_passes_gymnasiums_own_checks(tmp_path):
    check_env(RecordEpisodes(gym.make("CartPole-v1"), tmp_path), skip_render_check=True)


@pytest.mark.parametrize("mode", ["sync", "async"])
@pytest.mark.parametrize("autoreset", ["NextStep", "SameStep"])
def test_vectorised_copies_share_a_folder(tmp_path, mode, autoreset):
    wrappers = [lambda env: RecordEpisodes(env, tmp_path)]
    envs = gym.make_vec("CartPole-v1", 3, mode, {"autoreset_mode": autoreset}, wrappers)
    envs.reset(seed=0)
    steps = [envs.step(np.zeros(3, int)) for _ in range(40)]
    envs.close()
    data = load_trajectories(tmp_path)
    assert len(list(tmp_path.iterdir())) == 3 and len({e.id for e in data}) == len(data)
    assert data.steps == sum(step[1].sum() for step in steps)  # each real step pays 1
    assert sum(e.terminated for e in data) == sum(step[2].sum() for step in steps)
    for seed in range(3):
        first = play(gym.make("CartPole-v1"), seed)
        assert any(np.array_equal(e.observations, first) for e in data)


def test_reused_buffers_early_resets_and_copies_lose_nothing(tmp_path):
    class Counter(Noise):
        def reset(self, **options):
            self.count = np.zeros(1, np.float32)
            return self.count, {}

        def step(self, action):
            self.count += 1
            action *= 0
            return self.count, np.ones(1), False, False, {}

    env = RecordEpisodes(Counter(box(1), box(1)), tmp_path)
    for length in (3, 2):
        env.reset()
        for _ in range(length):
            env.step(np.ones(1, np.float32))
    env.reset()
    twin = copy.deepcopy(env)
    twin.step(np.ones(1, np.float32))
    twin.close()
    data = load_trajectories(tmp_path)
    assert sorted(e.observations[:, 0].tolist() for e in data) == [[0], [0, 1], [0, 1, 2]]
    assert all(e.actions.all() for e in data) and len(list(tmp_path.iterdir())) == 2


def test_a_killed_run_keeps_every_finished_episode(tmp_path):
    script = (
        "import os, sys, gymnasium, rlaudit\n"
        "env = rlaudit.RecordEpisodes(gymnasium.make('Pendulum-v1'), sys.argv[1])\n"
        "for steps in (200, 200, 50):\n"
        "    env.reset(); [env.step([0.5]) for _ in range(steps)]\n"
        "assert 'torch' not in sys.modules\n"
        "os.kill(os.getpid(), 9)"
    )
    assert subprocess.run([sys.executable, "-c", script, tmp_path]).returncode == -signal.SIGKILL
    assert [len(e) for e in load_trajectories(tmp_path)] == [200, 200]


def test_a_torn_end_is_left_out_and_other_damage_is_refused(tmp_path):
    content, path = SAMPLE.read_bytes(), tmp_path / "run.episodes"
    path.write_bytes(content[:-20])
    data = load_trajectories(tmp_path)
    assert len(data) == 1 and "after a crash" in data.warnings[0]
    for at in (content.index(b"\n") + 4, len(content) - 20):
        path.write_bytes(content[:at] + bytes([content[at] ^ 1]) + content[at + 1 :])
        with pytest.raises(InputError, match="checksum"):
            load_trajectories(tmp_path)
    path.write_bytes(content.replace(b'"format": 1', b'"format": 2'))
    with pytest.raises(InputError, match="Upgrade"):
        load_trajectories(tmp_path)


def test_a_full_disk_is_reported_and_leaves_the_file_whole(tmp_path):
    env = RecordEpisodes(gym.make("CartPole-v1"), tmp_path)
    play(env, 0)
    (path,) = tmp_path.iterdir()
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (path.stat().st_size + 50, before[1]))
    try:
        with pytest.raises(InputError, match="Free some space"):
            play(env, 1)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    play(env, 2)
    data = load_trajectories(tmp_path)
    assert len(data) == 2 and not data.warnings


def test_mistakes_are_refused_with_the_fix(tmp_path):
    with pytest.raises(InputError, match="before it is vectorised"):
        RecordEpisodes(gym.make_vec("CartPole-v1", 2), tmp_path)
    for env_id in ("CartPole-v1", "Acrobot-v1"):
        with RecordEpisodes(gym.make(env_id), tmp_path) as env:
            env.reset()
            env.step(0)
    with pytest.raises(InputError, match="a folder of its own"):
        load_trajectories(tmp_path)
