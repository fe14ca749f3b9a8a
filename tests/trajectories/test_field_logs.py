"""Logs as other libraries write them, and as they lie on people's disks."""

import shutil
import warnings

import gymnasium as gym
import h5py
import minari
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from gymnasium.spaces import Box, Dict, Discrete
from stable_baselines3 import DQN
from support import SAMPLES, SHARED, box, random_network

from rlaudit import InputError, RecordEpisodes, load_policy, load_trajectories
from rlaudit.core.seeds import Seed
from rlaudit.worlds.logged import environment_with_log
from rlaudit.worlds.states import states_for

needs_field = pytest.mark.skipif(not (SHARED / "field").is_dir(), reason="needs the field's logs")


@needs_field
@pytest.mark.parametrize(
    "name, episodes, steps",
    [("g1-walk/log.npz", 30, 12000), ("logs/g1-teleop", 100, 35965)],
)
def test_real_robot_logs_open(name, episodes, steps):
    data = load_trajectories(SHARED / "field" / name)
    assert (len(data), data.steps) == (episodes, steps)
    assert all("also has observation.images" in warning for warning in data.warnings)


@needs_field
def test_imitations_pendulum_obeys_the_pendulums_own_reward():
    data = load_trajectories(SHARED / "field/logs/imitation-pendulum.npz")
    assert [len(e) for e in data] == [200] * 56 and not data.warnings
    for episode in data:
        (x, y, speed), torque = episode.observations.T, episode.actions[:, 0].clip(-2, 2)
        cost = np.arctan2(y, x) ** 2 + 0.1 * speed**2 + 0.001 * torque**2
        assert np.allclose(episode.rewards, -cost, atol=1e-4)


def test_imitations_last_observations_are_left_out(tmp_path):
    arrays = {"obs": np.arange(7.0), "acts": np.arange(5), "terminal": [True, False]}
    np.savez(tmp_path / "a.npz", **arrays, indices=[2], infos=np.array([{}] * 5))
    data = load_trajectories(tmp_path / "a.npz")
    found = [(e.observations.tolist(), e.actions.tolist(), e.terminated) for e in data]
    assert found == [([0, 1], [0, 1], True), ([3, 4, 5], [2, 3, 4], False)]
    np.savez(tmp_path / "a.npz", **arrays, indices=[6])
    with pytest.raises(InputError, match="do not agree"):
        load_trajectories(tmp_path / "a.npz")


def test_robomimics_keys_are_chosen_and_its_filters_are_labels(tmp_path):
    path = tmp_path / "demo.hdf5"
    with h5py.File(path, "w") as file:
        for n in (10, 2):
            arrays = {"obs/hand": [[n, 1]] * 2, "obs/cube": [[5.0]] * 2, "actions": [[0.5]] * 2}
            arrays |= {"rewards": [0, 1], "dones": [0, n == 2]}
            file.update({f"data/demo_{n}/{key}": value for key, value in arrays.items()})
        file["mask/train"] = np.array(["demo_10"], "S")
    data = load_trajectories(path, labels=["train"])
    found = [(e.id, e.labels["train"], e.terminated, e.observations[0].tolist()) for e in data]
    assert found == [("demo_2", "false", True, [5, 2, 1]), ("demo_10", "true", False, [5, 10, 1])]
    assert "--observation-columns" in data.warnings[0]
    data = load_trajectories(path, observation_columns="hand, cube")
    assert data[0].observations[0].tolist() == [2, 1, 5] and not data.warnings
    with pytest.raises(InputError, match="no observation 'arm'; it has cube, hand"):
        load_trajectories(path, observation_columns="arm")


def test_a_gzipped_table_reads_the_same(tmp_path):
    table = pd.DataFrame({"episode": 0, "obs": [0.5, 1.5], "action": 1})
    table.to_csv(tmp_path / "log.csv.gz", sep=";", decimal=",")
    assert load_trajectories(tmp_path / "log.csv.gz")[0].observations.tolist() == [0.5, 1.5]


@pytest.fixture
def collect(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))

    def collected(env):
        with warnings.catch_warnings(action="ignore"):
            env = minari.DataCollector(env, data_format="hdf5")
            env.reset(seed=0)
            while not any(env.step(env.action_space.sample())[2:4]):
                pass
            return env.create_dataset("test-v0"), load_trajectories(tmp_path / "test-v0")

    return collected


@pytest.mark.parametrize("shape", [(32, 40, 3), (32, 40)])
@pytest.mark.parametrize("kind", ["whole", "part", "still part"])
def test_minaris_jpeg_frames_equal_its_own(collect, kind, shape):
    camera, env = Box(0, 255, shape, np.uint8, seed=0), gym.make("Pendulum-v1", max_episode_steps=3)
    picture = (lambda: np.zeros(shape, np.uint8)) if kind == "still part" else camera.sample
    space = camera if kind == "whole" else Dict(state=env.observation_space, camera=camera)

    def observe(state):
        return picture() if kind == "whole" else {"state": state, "camera": picture()}

    theirs, (ours,) = collect(gym.wrappers.TransformObservation(env, observe, space))
    expected = theirs[0].observations
    if kind != "whole":
        frames = np.moveaxis(expected["camera"], -1, 1) if len(shape) == 3 else expected["camera"]
        expected = np.c_[frames.reshape(4, -1), expected["state"]]
    assert np.array_equal(ours.observations, expected[:-1])


@pytest.mark.parametrize("source", ["minari", "recorded"])
def test_a_logs_settings_reach_its_environment(collect, tmp_path, source):
    env = gym.make("Pendulum-v1", g=1.6, max_episode_steps=5)
    if source == "minari":
        data = collect(gym.wrappers.ClipReward(env, -1, 0))[1]
    else:
        with RecordEpisodes(env, tmp_path / "log") as recorder:
            recorder.reset()
            recorder.step([0.0])
        data = load_trajectories(tmp_path / "log")
    policy = random_network(box(3), env.action_space, 0)
    made = environment_with_log(policy, data.env, None, data[:1])
    assert (made.make().unwrapped.g, made.horizon) == (1.6, 5)
    assert any("ClipReward" in notice for notice in made.notices) == (source == "minari")
    assert environment_with_log(policy, data.env, {"g": 3}, data).make().unwrapped.g == 3
    data.env_kwargs["xml_file"] = "model.xml"
    with pytest.raises(InputError, match="'xml_file', which is not taken from a file"):
        environment_with_log(policy, data.env, None, data)


class Grids(gym.Env):
    """`map` is no image to Stable-Baselines3, since its bounds are not 0 and 255."""

    action_space = Discrete(4)
    observation_space = Dict(map=Box(0, 10, (5, 4, 3), np.uint8), fuel=Box(0, 1, (1,)))

    def __init__(self):
        self.observation_space.seed(0)
        self.states = [self.observation_space.sample() for _ in range(9)]

    def reset(self, seed=None, options=None):
        self.t = 0
        return self.states[0], {}

    def step(self, action):
        self.t += 1
        return self.states[self.t], 0.0, self.t == 8, False, {}


def test_a_grid_that_is_no_image_reaches_the_policy_unscrambled(collect, tmp_path):
    env = Grids()
    model = DQN("MultiInputPolicy", RecordEpisodes(env, tmp_path / "recorded"), buffer_size=20)
    model.learn(8).save(tmp_path / "policy.zip")
    model.save_replay_buffer(tmp_path / "buffer.pkl")
    policy = load_policy(tmp_path / "policy.zip")
    parts = {key: np.array([state[key] for state in env.states[:8]]) for key in ("map", "fuel")}
    expected = policy.observation_space.join(parts)
    with_spaces = [load_trajectories(tmp_path / name) for name in ("recorded", "buffer.pkl")]
    for data in (*with_spaces, collect(env)[1]):
        assert np.array_equal(data[0].observations, expected)

    with h5py.File(tmp_path / "flat.h5", "w") as file:
        file.update({f"observations/{key}": values for key, values in parts.items()})
    grids = pa.array(parts["map"].tolist(), pa.list_(pa.list_(pa.list_(pa.uint8()))))
    struct = pa.StructArray.from_arrays([grids, parts["fuel"][:, 0]], ["map", "fuel"])
    pq.write_table(pa.table({"obs": struct}), tmp_path / "log.parquet")
    for log in (tmp_path / "flat.h5", tmp_path / "log.parquet", *with_spaces):
        assert np.array_equal(states_for(policy, Seed(0), states=log)[1].observations, expected)


def test_a_recording_from_before_spaces_were_stored_has_a_guessed_layout():
    assert load_trajectories(SAMPLES / "trajectories/recorded-1.episodes")[0].layout_guessed


def vector_log(env_id, mode):
    options = {"vector_kwargs": {"autoreset_mode": mode}, "max_episode_steps": 20}
    envs, rows = gym.make_vec(env_id, 1, "sync", **options), []
    envs.action_space.seed(0)
    seen = envs.reset(seed=0)[0]
    for _ in range(150):
        after, *outcome, _ = envs.step(action := envs.action_space.sample())
        rows.append([x[0] for x in (seen, action, *outcome, after)])
        seen = after
    names = "observations", "actions", "rewards", "terminals", "timeouts", "next_observations"
    return dict(zip(names, map(np.array, zip(*rows, strict=True)), strict=True))


@pytest.mark.parametrize("env_id", ["CartPole-v1", "Pendulum-v1"])
@pytest.mark.parametrize("form", ["npz", "flags", "ids"])
def test_the_extra_rows_of_next_step_autoreset_are_left_out(tmp_path, env_id, form):
    def load(mode):
        log = vector_log(env_id, mode)
        np.savez(tmp_path / "npz.npz", **log)
        table = pd.DataFrame({k: v.tolist() for k, v in log.items()}).iloc[:, :5]
        table.to_parquet(tmp_path / "flags.npz")
        ids = (table.terminals | table.timeouts).shift(fill_value=False).cumsum()
        table.iloc[:, :3].assign(episode=ids).to_parquet(tmp_path / "ids.npz")
        return log, load_trajectories(tmp_path / f"{form}.npz")

    log, data = load("NextStep")
    (warning,) = data.warnings
    real = log["observations"][log["rewards"] != 0]
    assert "autoreset" in warning and max(map(len, data)) == 20
    assert np.array_equal(np.concatenate([e.observations for e in data]), real)
    data = load("SameStep")[1]
    assert data.steps == 150 and not data.warnings


def test_sparse_rewards_alone_lose_no_rows(tmp_path):
    log = vector_log("Pendulum-v1", "SameStep")
    np.savez(tmp_path / "log.npz", **log | {"rewards": 1.0 * log["timeouts"]})
    assert load_trajectories(tmp_path / "log.npz").steps == 150


@pytest.mark.parametrize("marks", [{}, {"done": False}, {"episode": 0, "done": False}])
def test_unrelated_rows_are_not_silently_read_as_episodes(tmp_path, marks):
    log = vector_log("CartPole-v1", "SameStep")
    table = pd.DataFrame(log["observations"]).add_prefix("obs_")
    table = table.assign(action=log["actions"], done=log["terminals"] | log["timeouts"])
    for rows, unrelated in ((table, False), (table.sample(frac=1, random_state=0), True)):
        rows.assign(**marks).to_csv(tmp_path / "log.csv")
        warned = load_trajectories(tmp_path / "log.csv").warnings
        assert any("are not consecutive" in warning for warning in warned) == unrelated


@pytest.mark.parametrize("name", ["lerobot-2.1", "lerobot-3.0", "recorded-1.episodes"])
def test_macos_attribute_files_are_ignored(tmp_path, name):
    source = SAMPLES / "trajectories" / name
    folder = tmp_path / "log"
    folder.mkdir()
    if source.is_dir():
        shutil.copytree(source, folder, dirs_exist_ok=True)
    else:
        shutil.copy(source, folder)
    before = load_trajectories(folder)
    for file in list(folder.rglob("*")):
        file.with_name(f"._{file.name}").write_bytes(b"\0\5\26\7\0\2\0\0Mac OS X" + bytes(150))
    after = load_trajectories(folder)
    assert (after.sha256, after.steps) == (before.sha256, before.steps)


@pytest.mark.parametrize("mode", ["r", "a"])
@pytest.mark.parametrize("locking", [None, True, False, "best-effort"])
def test_an_hdf5_file_that_is_already_open_is_read_and_stays_open(tmp_path, mode, locking):
    with h5py.File(tmp_path / "log.h5", "w") as file:
        file.update(observations=np.eye(4), actions=np.eye(4), terminals=[0, 1, 0, 1])
    with h5py.File(tmp_path / "log.h5", mode, locking=locking) as file:
        assert len(load_trajectories(tmp_path / "log.h5")) == 2
        assert file["terminals"][1] == 1


def test_a_stored_recording_keeps_its_settings():
    data = load_trajectories(SAMPLES / "trajectories/recorded-1-settings.episodes")
    assert data.env_kwargs == {"g": 1.6, "max_episode_steps": 2} and not data[0].layout_guessed
