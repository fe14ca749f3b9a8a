import json
import warnings

import gymnasium as gym
import h5py
import minari
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import Explosive

from rlaudit import InputError, load_trajectories
from rlaudit.core.seeds import Seed
from rlaudit.worlds.environment import open_environment
from rlaudit.worlds.rollouts import play, random_policy

LENGTHS = [30, 12, 45, 20, 33]


def columns():
    """Smooth random walks that jump at each reset."""
    rng = np.random.default_rng(0)
    walks = [
        5 * rng.normal(size=3) + 0.1 * rng.normal(size=(n + 1, 3)).cumsum(axis=0) for n in LENGTHS
    ]
    ends = np.isin(np.arange(sum(LENGTHS)), np.cumsum(LENGTHS) - 1)
    even = np.arange(len(ends)) % 2 == 0
    return {
        "observations": np.concatenate([walk[:-1] for walk in walks]),
        "next_observations": np.concatenate([walk[1:] for walk in walks]),
        "actions": rng.normal(size=(len(ends), 2)),
        "rewards": rng.normal(size=len(ends)),
        "terminals": ends & even,
        "timeouts": ends & ~even,
    }


def write_hdf5(path, arrays):
    with h5py.File(path, "w") as file:
        for name, array in arrays.items():
            file.create_dataset(name, data=array, compression="gzip")
        file["metadata/algorithm"] = "SAC"


def write_npz(path, arrays):
    with path.open("wb") as file:
        np.savez_compressed(file, **arrays)


@pytest.fixture(params=[write_hdf5, write_npz])
def load(request, tmp_path):
    def write_and_load(arrays, **options):
        request.param(tmp_path / "data", {k: v for k, v in arrays.items() if v is not None})
        return load_trajectories(tmp_path / "data", **options)

    return write_and_load


VARIANTS = {
    "clean": lambda c: {},
    "flags as floats": lambda c: {"terminals": c["terminals"] * 1.0},
    "columns for vectors": lambda c: {k: c[k][:, None] for k in ("rewards", "timeouts")},
    "big-endian": lambda c: {"actions": c["actions"].astype(">f8")},
    "no last flag": lambda c: {k: np.append(c[k][:-1], False) for k in ("terminals", "timeouts")},
    "one dones array": lambda c: {
        "dones": c["terminals"] | c["timeouts"],
        "terminals": None,
        "timeouts": None,
    },
    "no next observations": lambda c: {"next_observations": None},
    "no timeouts": lambda c: {"timeouts": None},
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_ordinary_variants_read_the_same(load, variant):
    clean = columns()
    data = load(clean | VARIANTS[variant](clean))
    assert [len(episode) for episode in data] == LENGTHS
    for name in ("observations", "actions", "rewards"):
        assert np.array_equal(np.concatenate([getattr(e, name) for e in data]), clean[name])
    assert bool(data.warnings) == (variant == "no timeouts")


@pytest.mark.parametrize("shift", [-1, 1])
def test_flags_beside_the_true_resets_give_a_warning(load, shift):
    c = columns() | {"next_observations": None}
    data = load(c | {key: np.roll(c[key], shift) for key in ("terminals", "timeouts")})
    assert "jump inside episodes" in data.warnings[0]


@pytest.mark.parametrize(
    "change, message",
    [
        ({"actions": None}, "no 'actions'"),
        ({"rewards": np.zeros(7)}, "'rewards' has shape"),
        ({"actions": np.full((140, 2), np.nan)}, "NaN"),
        ({"terminals": np.arange(140)}, "other than 0 and 1"),
        ({"terminals": np.zeros((140, 4))}, "one value per step"),
        ({"terminals": None, "timeouts": None, "next_observations": None}, "where episodes end"),
    ],
)
def test_ambiguous_or_broken_data_is_refused_with_the_cause(load, change, message):
    with pytest.raises(InputError, match=message):
        load(columns() | change)


def test_a_group_column_labels_each_episode(load):
    data = load(columns() | {"driver": np.repeat([7.0, 7, 8, 9, 9], LENGTHS)}, group="driver")
    assert [episode.labels["driver"] for episode in data] == ["7", "7", "8", "9", "9"]
    with pytest.raises(InputError, match="changes within an episode"):
        load(columns() | {"driver": np.arange(140)}, group="driver")


def test_pickled_arrays_are_never_unpickled(tmp_path):
    bomb = np.array([Explosive(tmp_path / "ran")], dtype=object)
    write_npz(tmp_path / "data.npz", columns() | {"actions": bomb})
    with pytest.raises(InputError, match="pickled objects"):
        load_trajectories(tmp_path / "data.npz")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("kind", ["link", "storage", "virtual"])
def test_hdf5_cannot_reach_into_another_file(tmp_path, kind):
    other, path = str(tmp_path / "other.h5"), tmp_path / "data.h5"
    write_hdf5(other, columns())
    write_hdf5(path, {k: v for k, v in columns().items() if k != "rewards"})
    with h5py.File(path, "a") as file:
        if kind == "link":
            file["rewards"] = h5py.ExternalLink(other, "rewards")
        elif kind == "storage":
            file.create_dataset("rewards", (140,), "u1", external=[(other, 0, 140)])
        else:
            layout = h5py.VirtualLayout((140,), "f8")
            layout[:] = h5py.VirtualSource(other, "rewards", (140,))
            file.create_virtual_dataset("rewards", layout)
    with pytest.raises(InputError, match="points to another file"):
        load_trajectories(path)


def test_a_small_file_that_claims_a_huge_array_is_refused(tmp_path):
    with h5py.File(tmp_path / "data.h5", "w") as file:
        for name in ("observations", "actions"):
            file.create_dataset(name, (10**10, 8), "f4", chunks=(100, 8))
    with pytest.raises(InputError, match="limit"):
        load_trajectories(tmp_path / "data.h5")


@pytest.fixture(scope="module")
def npz_bytes(tmp_path_factory):
    path = tmp_path_factory.mktemp("npz") / "data.npz"
    write_npz(path, columns())
    return path, path.read_bytes()


@given(st.data())
def test_a_cut_file_is_refused(npz_bytes, data):
    path, content = npz_bytes
    path.write_bytes(content[: data.draw(st.integers(0, len(content) - 1))])
    with pytest.raises(InputError):
        load_trajectories(path)


@pytest.fixture(params=["CartPole-v1", "Pendulum-v1"])
def dataset(request, tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    env = minari.DataCollector(gym.make(request.param, max_episode_steps=15))
    env.action_space.seed(0)
    for seed in range(12):
        env.reset(seed=seed)
        while not any(env.step(env.action_space.sample())[2:4]):
            pass
    with warnings.catch_warnings(action="ignore"):
        return env.create_dataset("test-v0"), tmp_path / "test-v0"


@pytest.mark.parametrize("inside", ["", "data", "data/main_data.hdf5"])
def test_minari_episodes_equal_its_own_loaders(dataset, inside):
    theirs, folder = dataset
    ours = load_trajectories(folder / inside)
    assert ours.env == theirs.env_spec.id
    for episode, expected in zip(ours, theirs.iterate_episodes(), strict=True):
        assert episode.id == str(expected.id)
        assert np.array_equal(episode.observations, expected.observations[:-1])
        assert np.array_equal(episode.actions, expected.actions)
        assert np.array_equal(episode.rewards, expected.rewards)
        assert episode.terminated == expected.terminations[-1]


def test_minari_metadata_that_disagrees_is_reported(dataset):
    _, folder = dataset
    assert load_trajectories(folder, group="seed")[11].labels == {"seed": "11"}
    metadata = folder / "data" / "metadata.json"
    metadata.write_text(json.dumps(json.loads(metadata.read_text()) | {"total_episodes": 20}))
    with pytest.raises(InputError, match="holds 12 episodes"):
        load_trajectories(folder)
    metadata.write_text("{")
    with pytest.raises(InputError, match=r"metadata\.json is damaged"):
        load_trajectories(folder)


@pytest.mark.parametrize("env_id", ["CartPole-v1", "Hopper-v5"])
def test_flags_under_other_names_read_the_same_and_missing_ones_are_noticed(env_id, tmp_path):
    environment = open_environment(env_id)
    episodes = list(play(random_policy(environment, Seed(0)), environment, range(40), max_steps=22))
    steps = {
        k: np.concatenate([getattr(e, k) for e in episodes]) for k in ("observations", "actions")
    }
    done = np.concatenate([np.arange(len(e)) == len(e) - 1 for e in episodes])
    over = done & np.repeat([e.terminated for e in episodes], [len(e) for e in episodes])

    def load(**flags):
        np.savez(tmp_path / "data.npz", **steps, **flags)
        return load_trajectories(tmp_path / "data.npz")

    assert 5 < over.sum() < 35
    for data in (
        load(terminated=over, truncated=done & ~over),
        load(dones=done, timeouts=done & ~over),
    ):
        assert [e.terminated for e in data] == [
            e.terminated for e in episodes
        ] and not data.warnings
    assert "jump inside episodes" in load(terminals=over).warnings[0]
    assert not load(terminals=done).warnings
