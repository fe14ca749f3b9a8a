"""Each format's arrays equal those of the library that wrote it."""

import json
import pickle
import shutil
import warnings

import gymnasium as gym
import h5py
import minari
import numpy as np
import pandas as pd
import pytest
from gymnasium import spaces
from stable_baselines3 import DQN, SAC
from stable_baselines3.common.vec_env import DummyVecEnv
from support import SAMPLES, Explosive, Noise, box

from rlaudit import InputError, RecordEpisodes, load_trajectories
from rlaudit.policies.spaces import Joined

WRITTEN = SAMPLES / "trajectories"
PARTS = spaces.Dict(
    [
        ("speed", box(2)),
        ("gear", spaces.Discrete(3)),
        ("pads", spaces.MultiDiscrete([2, 3])),
        ("view", spaces.Box(0, 255, (5, 4, 3), np.uint8)),
    ]
)


def joined(data, name):
    return np.concatenate([getattr(episode, name) for episode in data])


@pytest.mark.parametrize("name", ["d3rlpy", "d3rlpy-tuple"])
def test_d3rlpy_episodes_equal_its_own_loaders(name):
    ours, theirs = load_trajectories(WRITTEN / f"{name}.h5"), np.load(WRITTEN / f"{name}.npz")
    assert [len(e) for e in ours] == theirs["lengths"].tolist()
    assert [e.terminated for e in ours] == theirs["terminated"].tolist()
    for column in ("observations", "actions"):
        assert np.array_equal(joined(ours, column), theirs[column])
    assert np.array_equal(joined(ours, "rewards"), theirs["rewards"][:, 0])


def test_d3rlpys_first_format_ends_episodes_on_its_own_flag(tmp_path):
    with h5py.File(tmp_path / "old.h5", "w") as file:
        file.update(observations=np.eye(5), actions=np.arange(5), terminals=[0, 0, 0, 0, 1])
        file["episode_terminals"] = [0, 1, 0, 0, 1]
    data = load_trajectories(tmp_path / "old.h5")
    assert [(len(e), e.terminated) for e in data] == [(2, False), (3, True)]


@pytest.mark.parametrize("version", ["2.1", "3.0"])
def test_lerobot_episodes_equal_its_own_loaders(version):
    ours = load_trajectories(WRITTEN / f"lerobot-{version}", group="task_index")
    theirs = np.load(WRITTEN / f"lerobot-{version}.npz")
    assert [int(e.id) for e in ours for _ in range(len(e))] == theirs["episode_index"].tolist()
    names = {"observations": "observation.state", "actions": "action", "rewards": "next.reward"}
    for column, name in names.items():
        assert np.array_equal(joined(ours, column), theirs[name])
    assert not ours.warnings and ours[0].labels == {"task_index": "0"}


def edited_lerobot(tmp_path, edit):
    folder = shutil.copytree(WRITTEN / "lerobot-3.0", tmp_path / "set")
    (index,) = folder.glob("meta/episodes/*/*.parquet")
    edit(pd.read_parquet(index)).to_parquet(index)
    return folder


def test_lerobot_metadata_that_names_the_wrong_shard_is_reported(tmp_path):
    data = load_trajectories(
        edited_lerobot(tmp_path, lambda index: index.assign(**{"data/file_index": [0, 1, 0]}))
    )
    (warning,) = data.warnings
    assert "wrong file for episode 1" in warning and "file-000.parquet" in warning
    assert [len(e) for e in data] == [4, 2, 5]


def test_lerobot_metadata_that_disagrees_in_other_ways_is_reported(tmp_path):
    with pytest.raises(InputError, match=r"Episode 2 .* 5 rows, but its metadata says 6"):
        load_trajectories(edited_lerobot(tmp_path, lambda index: index.assign(length=[4, 2, 6])))
    folder = shutil.copytree(WRITTEN / "lerobot-2.1", tmp_path / "old")
    files = sorted(folder.glob("data/*/*"))
    files[1].replace(files[0])
    wrong, absent = load_trajectories(folder).warnings
    assert "wrong file for episode 1" in wrong and "1 of the 3 episodes" in absent
    (folder / "meta" / "info.json").write_text(json.dumps({"codebase_version": "v4.0"}))
    with pytest.raises(InputError, match=r"version v4\.0"):
        load_trajectories(folder)


def trained(tmp_path, make, algorithm, *, copies=1, steps=50, policy="MlpPolicy", **options):
    """What the replay buffer holds, and what the environments really saw and were given."""
    env = DummyVecEnv([lambda: RecordEpisodes(make(), tmp_path / "truth")] * copies)
    options = {"buffer_size": 200, "learning_starts": 1000, "train_freq": 1, "seed": 0} | options
    model = algorithm(policy, env, policy_kwargs={"net_arch": [4]}, **options).learn(steps)
    env.close()
    model.save_replay_buffer(tmp_path / "buffer.pkl")
    return load_trajectories(tmp_path / "buffer.pkl"), load_trajectories(tmp_path / "truth")


def pendulum():
    return gym.make("Pendulum-v1", max_episode_steps=10)


def assert_same_episodes(ours, truth):
    def first(episode):
        return episode.observations[0].tolist()

    for one, other in zip(sorted(ours, key=first), sorted(truth, key=first), strict=True):
        assert np.array_equal(one.observations, other.observations)
        assert one.actions.shape == other.actions.shape and one.terminated == other.terminated
        np.testing.assert_allclose(one.actions, other.actions, atol=1e-6)
        np.testing.assert_allclose(one.rewards, other.rewards, rtol=1e-6)


@pytest.mark.parametrize(
    "make, algorithm, options",
    [
        (pendulum, SAC, {"copies": 2}),  # whose actions are stored at half their size
        (lambda: gym.make("CartPole-v1", max_episode_steps=16), DQN, {"copies": 3, "steps": 150}),
        (
            lambda: Noise(spaces.Dict(list(PARTS.items())[:3]), box(2, bound=3), 7),
            SAC,
            {"policy": "MultiInputPolicy"},
        ),
    ],
)
def test_a_replay_buffer_holds_what_the_environments_saw(tmp_path, make, algorithm, options):
    ours, truth = trained(tmp_path, make, algorithm, **options)
    assert_same_episodes(ours, truth)
    assert not ours.warnings


@pytest.mark.parametrize("optimize_memory", [False, True])
def test_a_full_replay_buffer_is_read_from_its_oldest_step(tmp_path, optimize_memory):
    options = {"replay_buffer_kwargs": {"handle_timeout_termination": not optimize_memory}}
    ours, truth = trained(
        tmp_path, pendulum, SAC, buffer_size=33, optimize_memory_usage=optimize_memory, **options
    )
    assert [len(e) for e in ours] == [
        3 - optimize_memory,
        10,
        10,
        10,
    ] and "is full" in ours.warnings[0]
    assert np.array_equal(
        joined(ours, "observations"), joined(truth, "observations")[-ours.steps :]
    )


def test_a_replay_buffer_is_never_run_and_what_it_refers_to_is_named(tmp_path, cli):
    trained(tmp_path, pendulum, SAC)
    path = tmp_path / "buffer.pkl"
    buffer = pickle.loads(path.read_bytes())
    buffer.device = Explosive(tmp_path / "ran")
    path.write_bytes(pickle.dumps(buffer))
    facts = json.loads(cli("inspect", path, "--json")[1])
    assert facts["episodes"] == 5 and "io.open" in facts["warnings"][0]
    path.write_bytes(pickle.dumps(Explosive(tmp_path / "ran")))
    with pytest.raises(InputError, match=r"io\.open.* not a Stable-Baselines3 replay buffer"):
        load_trajectories(path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("space", [PARTS, spaces.Tuple([spaces.Discrete(9)] * 11)])
def test_dictionary_observations_are_logged_as_a_policy_sees_them(space, tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    env = minari.DataCollector(RecordEpisodes(Noise(space, box(1), 4), tmp_path / "recorded"))
    seen = [env.reset(seed=0)[0], *(env.step(np.zeros(1, np.float32))[0] for _ in range(4))][:-1]
    with warnings.catch_warnings(action="ignore"):
        env.create_dataset("parts-v0")
    if space is PARTS:
        seen = Joined(PARTS).join({key: [step[key] for step in seen] for key in PARTS})
    for name in ("parts-v0", "recorded"):
        (episode,) = load_trajectories(tmp_path / name)
        assert np.array_equal(episode.observations, seen)


def test_a_group_of_observations_in_flat_hdf5_is_flattened_by_name(tmp_path):
    with h5py.File(tmp_path / "data.h5", "w", track_order=True) as file:
        file.update({"observations/b": np.eye(2), "observations/a": [5, 6], "actions": [0, 1]})
        file["terminals"] = [0, 1]
    (episode,) = load_trajectories(tmp_path / "data.h5")
    assert episode.observations.tolist() == [[5, 1, 0], [6, 0, 1]]


@pytest.mark.parametrize("name", ["d3rlpy.h5", "lerobot-2.1", "lerobot-3.0", "recorded-1.episodes"])
def test_inspect_knows_each_kind(cli, name):
    status, out, _ = cli("inspect", WRITTEN / name, "--json")
    assert status == 0 and json.loads(out)["steps"] == load_trajectories(WRITTEN / name).steps
