"""A copy is in its source's own format, and differs from it only in the actions."""

import gzip
import io
import json
import shutil
import warnings
from pathlib import Path

import gymnasium as gym
import h5py
import minari
import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
from demonstrations import STEPS, demonstrations
from support import SAMPLES

import rlaudit

SHARED = Path(__file__).parents[4] / "shared" / "field"
ARRAYS = demonstrations()


def marked(path, out, **options):
    """The copy's path, after checking that it is traced and that only the joints have changed."""
    source = rlaudit.load_trajectories(path, **options)
    (record,) = rlaudit.mark(source, licensees="acme", out=out, slots=20).copies
    copy = rlaudit.load_trajectories(out / record.file, **options)
    old, new = (np.concatenate([x.actions for x in each]) for each in (source, copy))
    change = np.std(new - old, axis=0)[:3] / old.std(axis=0)[:3]
    assert change == pytest.approx(0.03, abs=0.012)
    assert rlaudit.trace(out, copy, data=path).licensees == ["acme"]
    return out / record.file


def table():
    rows = np.arange(len(ARRAYS["actions"]))
    columns = {"episode": rows // STEPS, "step": rows % STEPS, "note": 'a "b", c'}
    columns |= {f"obs_{i}": x for i, x in enumerate(ARRAYS["observations"].T)}
    columns |= {f"action_{i}": x for i, x in enumerate(ARRAYS["actions"].T)}
    return pd.DataFrame(columns).sample(frac=1, random_state=0).reset_index(drop=True)


@pytest.mark.parametrize(
    ("name", "style"),
    [
        ("log.csv", {}),
        ("log.csv.gz", {"lineterminator": "\r\n"}),
        ("log.csv", {"sep": ";", "decimal": ",", "encoding": "utf-8-sig", "float_format": "%.4f"}),
        ("log.csv", {"decimal": ",", "float_format": "%.4f"}),
        ("log.tsv", {"sep": "\t", "encoding": "utf-16", "quoting": 1}),
    ],
)
def test_a_csv_file_keeps_its_style_its_order_and_its_other_cells(tmp_path, name, style):
    table().to_csv(tmp_path / name, index=False, **style)
    copy = marked(tmp_path / name, tmp_path / "out")
    assert copy.name == name.replace("log", "acme")
    reading = {key: style[key] for key in style.keys() & {"sep", "encoding"}}
    old, new = (pd.read_csv(path, dtype=str, **reading) for path in (tmp_path / name, copy))
    assert [x for x in old if not old[x].equals(new[x])] == ["action_0", "action_1", "action_2"]
    unpack = gzip.decompress if name.endswith(".gz") else bytes
    before, after = (unpack(path.read_bytes()) for path in (tmp_path / name, copy))
    assert before[:60] == after[:60] and before.count(b"\r") == after.count(b"\r")
    if "float_format" in style:
        assert new["action_0"].str.fullmatch(r"-?\d,\d{1,4}").all()


def test_printed_lists_titles_and_comments_survive_in_a_csv_file(tmp_path):
    frame = table()[["episode", "step", "obs_0", "obs_1", "obs_2"]].copy()
    frame["command"] = [str(row.tolist()) for row in table().filter(like="action").to_numpy()]
    lines = frame.to_csv(index=False).splitlines()
    (tmp_path / "log.csv").write_text("\n".join(["A title", *lines[:9], "# a note", *lines[9:]]))
    copy = marked(tmp_path / "log.csv", tmp_path / "out", action_columns="command")
    written = copy.read_text().splitlines()
    assert (written[0], written[10]) == ("A title", "# a note")
    assert len(json.loads(pd.read_csv(io.StringIO("\n".join(written[1:5]))).command[0])) == 5


@pytest.mark.parametrize("as_lists", [False, True])
def test_a_parquet_file_keeps_its_schema_and_its_row_groups(tmp_path, as_lists):
    frame = table()
    if as_lists:
        actions = frame.filter(like="action")
        frame = frame.drop(columns=actions.columns).assign(action=list(actions.to_numpy()))
    frame["sensor"] = [{"name": "wrist", "force": 0.5}] * len(frame)
    frame.to_parquet(tmp_path / "log.parquet", row_group_size=100, compression="zstd")
    copy = marked(tmp_path / "log.parquet", tmp_path / "out")
    old, new = pq.ParquetFile(tmp_path / "log.parquet"), pq.ParquetFile(copy)
    assert old.schema_arrow.equals(new.schema_arrow, check_metadata=True)
    assert old.num_row_groups == new.num_row_groups
    others = [name for name in frame if "action" not in name]
    assert old.read(others).equals(new.read(others))


def test_a_compressed_npz_keeps_its_other_arrays(tmp_path):
    np.savez_compressed(tmp_path / "log.npz", **ARRAYS, notes=np.array(["a", "b"]))
    with np.load(marked(tmp_path / "log.npz", tmp_path / "out")) as copy:
        assert copy["notes"].tolist() == ["a", "b"] and copy["actions"].dtype == np.float32
        assert np.array_equal(copy["actions"][:, 3:], ARRAYS["actions"][:, 3:])


@pytest.mark.parametrize("layout", ["flat", "robomimic", "d3rlpy"])
def test_an_hdf5_file_keeps_its_structure_and_no_trace_of_the_old_actions(tmp_path, layout):
    with h5py.File(tmp_path / "log.h5", "w") as file:
        file.attrs["robot"] = "arm"
        if layout == "flat":
            file.update(ARRAYS)
            file["alias"] = h5py.SoftLink("/actions")
        if layout == "d3rlpy":
            file.update({"num_episodes": 12, "columns": ["observations", "actions", "rewards"]})
            for name in ("observations", "actions", "rewards"):
                file.update({f"{name}_{i}": x for i, x in enumerate(np.split(ARRAYS[name], 12))})
            file.update({f"terminated_{i}": False for i in range(12)})
        for i in range(12 if layout == "robomimic" else 0):
            rows = slice(i * STEPS, (i + 1) * STEPS)
            file[f"data/demo_{i}/obs/joints"] = ARRAYS["observations"][rows]
            file.create_dataset(f"data/demo_{i}/actions", data=ARRAYS["actions"][rows], chunks=True)
            file[f"data/demo_{i}"].attrs["num_samples"] = STEPS
    copy = marked(tmp_path / "log.h5", tmp_path / "out")
    first_rows = ARRAYS["actions"][:3].tobytes()
    assert first_rows in (tmp_path / "log.h5").read_bytes() and first_rows not in copy.read_bytes()

    def structure(path):
        with h5py.File(path) as file:
            found = {"/": (list(file), dict(file.attrs))}
            file.visititems(
                lambda k, x: found.update({k: (getattr(x, "chunks", 0), dict(x.attrs))})
            )
        return found

    assert structure(copy) == structure(tmp_path / "log.h5")


def test_minari_opens_a_copy_of_its_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    with warnings.catch_warnings(action="ignore"):
        env = minari.DataCollector(gym.make("Pendulum-v1"), data_format="hdf5")
        env.action_space.seed(0)
        for seed in range(3):
            env.reset(seed=seed)
            while not env.step(env.action_space.sample())[3]:
                pass
        source = env.create_dataset("swing-v0")
    copy = minari.MinariDataset(marked(tmp_path / "swing-v0", tmp_path / "out") / "data")
    assert np.array_equal(copy[2].observations, source[2].observations)
    assert 0 < np.abs(copy[2].actions - source[2].actions).max() < 0.2


@pytest.mark.parametrize("name", ["lerobot/dataset", "logs/g1-teleop"])
def test_lerobots_statistics_describe_the_copy_and_nothing_else_gives_it_away(tmp_path, name):
    if not (SHARED / name).exists():
        pytest.skip("the shared files are absent")
    source = tmp_path / "source"
    later = [f"episode_0000{tens}?.parquet" for tens in range(1, 10)]
    shutil.copytree(SHARED / name, source, ignore=shutil.ignore_patterns(*later))
    (source / ".git").mkdir()
    for extra in ("meta/norm_stats.json", "backup.zip", ".git/objects", "README.md"):
        (source / extra).write_text("{}")
    copy = marked(source, tmp_path / "out")

    def files(folder):
        return {x.relative_to(folder).as_posix() for x in folder.rglob("*") if x.is_file()}

    assert files(source) - files(copy) == {"meta/norm_stats.json", "backup.zip", ".git/objects"}
    assert all(x.samefile(copy / x.relative_to(source)) for x in source.rglob("*.mp4"))
    episodes = [x.actions.astype(float) for x in rlaudit.load_trajectories(copy)]
    if name == "logs/g1-teleop":
        lines = (copy / "meta/episodes_stats.jsonl").read_text().splitlines()
        stated = json.loads(lines[1])["stats"]["action"]
    else:
        row = pd.read_parquet(copy / "meta/episodes/chunk-000/file-000.parquet").iloc[1]
        stated = {kind: row[f"stats/action/{kind}"] for kind in ("min", "max", "mean", "std")}
        overall = json.loads((copy / "meta/stats.json").read_text())["action"]
        np.testing.assert_allclose(overall["mean"], np.concatenate(episodes).mean(axis=0))
    for kind in ("min", "max", "mean", "std"):
        np.testing.assert_allclose(stated[kind], getattr(np, kind)(episodes[1], axis=0), rtol=1e-6)


def test_a_format_that_cannot_be_written_is_refused(tmp_path):
    with pytest.raises(rlaudit.InputError, match="does not write"):
        rlaudit.mark(SAMPLES / "trajectories/recorded-1.episodes", licensees="a", out=tmp_path)
