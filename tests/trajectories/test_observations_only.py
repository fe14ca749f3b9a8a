"""Logs that hold observations and little else."""

import h5py
import numpy as np
import pandas as pd
import pytest

from rlaudit import InputError, load_trajectories

STATES = np.random.default_rng(0).normal(size=(60, 3)).cumsum(axis=0).round(4)
FRAME = pd.DataFrame(STATES, columns=["roll", "pitch", "height"])


def write_hdf5(path):
    with h5py.File(path, "w") as file:
        file["obs"] = STATES


WRITERS = {
    "a.npy": lambda path: np.save(path, STATES),
    "unnamed.npz": lambda path: np.savez(path, STATES),
    "named.npz": lambda path: np.savez(path, observations=STATES, time=np.arange(60)),
    "a.h5": write_hdf5,
    "a.parquet": FRAME.to_parquet,
    "index.csv": FRAME.to_csv,
    "numbered.csv": pd.DataFrame(STATES).to_csv,
    "numbered without index.csv": lambda path: pd.DataFrame(STATES).to_csv(path, index=False),
    "stem.csv": pd.DataFrame(STATES).add_prefix("obs_").assign(note="x").to_csv,
    "no header.csv": lambda path: np.savetxt(path, STATES, delimiter=","),
    "no header, minus signs.csv": lambda path: path.write_bytes(
        FRAME.to_csv(sep=";", decimal=",", header=False, index=False)
        .replace("-", "\u2212")
        .encode()
    ),
    "no header.txt": lambda path: np.savetxt(path, STATES),
}


@pytest.mark.parametrize("name", WRITERS)
def test_observations_alone_are_read_only_when_asked_for(tmp_path, name):
    WRITERS[name](tmp_path / name)
    data = load_trajectories(tmp_path / name, observations_only=True)
    assert len(data) == 1 and np.array_equal(data[0].observations, STATES)
    assert data.steps == 60 and not data.has_actions and not data[:1].has_actions
    with pytest.raises(InputError, match=r"no '?(actions|observations)"):
        load_trajectories(tmp_path / name)


@pytest.mark.parametrize("name", ["time", "Time (s)", "timestamp", "robot_id", "simTime", "index"])
def test_a_time_or_an_id_is_no_observation(tmp_path, name):
    FRAME.assign(**{name: 7}).to_csv(tmp_path / "log.csv", index=False)
    data = load_trajectories(tmp_path / "log.csv", observations_only=True)
    assert np.array_equal(data[0].observations, STATES) and f"except {name}" in data.warnings[0]


def test_a_clock_under_another_name_is_asked_about(tmp_path):
    FRAME.assign(zeit=0.02 * np.arange(60)).to_csv(tmp_path / "log.csv", index=False)
    with pytest.raises(InputError, match=r"'zeit'.*--observation-columns"):
        load_trajectories(tmp_path / "log.csv", observations_only=True)


def test_actions_are_kept_and_a_step_that_starts_again_starts_an_episode(tmp_path):
    FRAME.assign(step=np.arange(60) % 20, action=1).to_csv(tmp_path / "log.csv", index=False)
    data = load_trajectories(tmp_path / "log.csv", observations_only=True)
    assert [len(e) for e in data] == [20] * 3 and data.has_actions
    assert np.array_equal(data[1].observations, STATES[20:40])


def test_some_of_the_action_columns_will_do(tmp_path):
    FRAME.assign(action_10=1.5, action_3=0.5).to_parquet(tmp_path / "log")
    (episode,) = load_trajectories(tmp_path / "log", observations_only=True)
    assert np.array_equal(episode.observations, STATES)
    assert episode.actions[0].tolist() == [
        0.5,
        1.5,
    ]


@pytest.mark.parametrize(
    ("header", "expected"),
    [("step,time", [0.5, 0.7, 1.5]), ("step,other", [0, 1, 2]), ("index,other", None)],
)
def test_each_row_keeps_its_time_or_else_its_step(tmp_path, header, expected):
    (tmp_path / "log.csv").write_text(f"{header},obs_0\n0,0.5,3\n1,0.7,1\n2,1.5,2\n")
    (episode,) = load_trajectories(tmp_path / "log.csv", observations_only=True)
    assert (episode.times if expected is None else episode.times.tolist()) == expected
