"""Damaged and hostile trajectory files. RLAUDIT_MUTATIONS sets how many to try a format."""

import gzip
import io
import json
import os
import pickle
import resource
import shutil
import sys
import tracemalloc
import zipfile
from contextlib import contextmanager

import h5py
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from stable_baselines3.common.buffers import ReplayBuffer
from support import SAMPLES, Explosive, box

from rlaudit import InputError, load_trajectories
from rlaudit.policies.inspection import inspect_trajectories
from rlaudit.trajectories import limits
from rlaudit.trajectories.loading import holds_trajectories

MUTATIONS = int(os.environ.get("RLAUDIT_MUTATIONS", 30))
WRITTEN = SAMPLES / "trajectories"
STEPS = {
    "observations": np.sin(np.arange(72.0)).reshape(24, 3),
    "actions": np.cos(np.arange(24.0))[:, None],
    "rewards": np.arange(24.0),
    "terminals": np.arange(24) % 8 == 7,
}


def write_sound_files(folder):
    shutil.copytree(WRITTEN, folder, dirs_exist_ok=True)
    np.savez(folder / "plain.npz", **STEPS)
    np.savez_compressed(folder / "packed.npz", **STEPS)
    with h5py.File(folder / "flat.h5", "w") as file:
        for name, array in STEPS.items():
            file.create_dataset(name, data=array, compression="gzip")
    (folder / "minari").mkdir()
    with h5py.File(folder / "minari" / "main_data.hdf5", "w") as file:
        file.update({f"episode_0/{name}": array for name, array in STEPS.items()})
    shutil.copy(folder / "minari" / "main_data.hdf5", folder / "early-minari.h5")
    with h5py.File(folder / "early-minari.h5", "a") as file:
        file.attrs["env_spec"] = '{"id": "A-v0"}'
    space = json.dumps({"type": "Box", "shape": [3]})
    metadata = {"total_episodes": 1, "observation_space": space, "env_spec": '{"id": "A-v0"}'}
    (folder / "minari" / "metadata.json").write_text(json.dumps(metadata))
    frame = pd.DataFrame({name: array.tolist() for name, array in STEPS.items()})
    frame = frame.assign(episode=[f"run {i // 8}" for i in range(24)], step=np.arange(24) % 8)
    frame.to_csv(folder / "log.csv")
    frame.to_csv(folder / "log.csv.gz")
    frame.to_parquet(folder / "log.parquet")
    times = pd.date_range("2024-01-30", periods=24, freq="5h").strftime("%d/%m/%Y %I:%M %p")
    frame.assign(step=times).to_csv(folder / "dates.csv", sep=";")
    seen = np.r_[STEPS["observations"], STEPS["observations"][:2]]
    np.savez(
        folder / "imitation.npz", obs=seen, acts=STEPS["actions"], indices=[8], terminal=[True] * 2
    )
    with h5py.File(folder / "robomimic.h5", "w") as file:
        demo = {
            "obs/a": STEPS["observations"],
            "obs/b": STEPS["rewards"],
            "actions": STEPS["actions"],
        }
        file.update({f"data/demo_0/{name}": array for name, array in demo.items()})
    with h5py.File(folder / "jpeg.h5", "w") as file:
        Image.new("RGB", (32, 32), "red").save(picture := io.BytesIO(), "JPEG")
        frames = np.tile(np.frombuffer(picture.getvalue(), np.uint8), (3, 1))
        file.update({f"episode_0/{name}": [0, 1] for name in ("actions", "rewards")})
        file.create_dataset("episode_0/observations", (3,), h5py.vlen_dtype("u1"))[:] = frames
        image = {"shape": [32, 32, 3], "dtype": "uint8", "low": 0, "high": 255}
        file.attrs["observation_space"] = json.dumps(image)
    buffer = ReplayBuffer(30, box(3), box(1))
    for seen, action, reward, done in zip(*STEPS.values(), strict=True):
        buffer.add(seen, seen, action, reward, done, [{}])
    buffer.device = Explosive(folder / "ran")
    (folder / "buffer.pkl").write_bytes(pickle.dumps(buffer, protocol=5))


@pytest.fixture(scope="module")
def sound(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sound")
    write_sound_files(folder)
    return folder


_WORDS = [
    b"\xff" * 8,
    b"\0" * 8,
    b"\0" * 99,
    b"\xff\xff\xff\x7f",
    b"nan",
    b'"',
    b"\n",
    b",",
    b"[",
    b"9" * 12,
]
EDITS = st.lists(
    st.tuples(
        st.sampled_from(["replace", "replace", "replace", "insert", "delete", "cut"]),
        st.integers(0, 2**32).map(lambda n: n * 2654435761 % 2**32 / 2**32),
        st.binary(min_size=1, max_size=4) | st.sampled_from(_WORDS),
    ),
    min_size=1,
    max_size=4,
)


def mutated(content, edits):
    for kind, share, piece in edits:
        at = int(share * len(content))
        rest = {"insert": at, "cut": len(content)}.get(kind, at + len(piece))
        content = content[:at] + (b"" if kind in ("delete", "cut") else piece) + content[rest:]
    return content


@pytest.mark.parametrize(
    "name",
    [
        "plain.npz",
        "packed.npz",
        "flat.h5",
        "d3rlpy-tuple.h5",
        "minari/main_data.hdf5",
        "minari/metadata.json",
        "early-minari.h5",
        "log.csv",
        "log.csv.gz",
        "dates.csv",
        "imitation.npz",
        "robomimic.h5",
        "jpeg.h5",
        "log.parquet",
        "buffer.pkl",
        "recorded-1.episodes",
        "lerobot-2.1/meta/episodes.jsonl",
        "lerobot-2.1/meta/info.json",
        "lerobot-3.0/data/chunk-000/file-000.parquet",
        "lerobot-3.0/meta/episodes/chunk-000/file-000.parquet",
    ],
)
def test_a_mutated_file_is_read_or_refused_in_one_line_and_runs_nothing(sound, name):
    path, named = sound / name, sound / name.split("/")[0]
    content = path.read_bytes()
    assert holds_trajectories(named) and load_trajectories(named).steps

    @settings(max_examples=MUTATIONS)
    @given(EDITS)
    def check(edits):
        path.write_bytes(mutated(content, edits))
        try:
            holds_trajectories(named)
            facts = inspect_trajectories(load_trajectories(named))
        except InputError as error:
            assert named.name in str(error)
        else:
            assert json.loads(facts.to_json())["steps"] > 0

    try:
        check()
    finally:
        path.write_bytes(content)
    assert not (sound / "ran").exists()


def hdf5_with(path, add):
    with h5py.File(path, "w") as file:
        file.update({name: STEPS[name] for name in ("actions", "terminals")})
        add(file)


def unwritten_array(path):
    hdf5_with(path, lambda file: file.create_dataset("observations", (24, 10**7), "f8"))


def countless_chunks(path):
    hdf5_with(path, lambda file: file.create_dataset("observations", (10**6,), "u1", chunks=(1,)))


def huge_chunk(path):
    options = {"maxshape": (None,), "chunks": (10**9,), "compression": "gzip"}
    hdf5_with(path, lambda file: file.create_dataset("observations", (24,), "u1", **options))


def rows_of_nothing(path):
    with h5py.File(path, "w") as file:
        for name in ("observations", "actions"):
            file.create_dataset(name, (10**12, 0), "f4")


def group_inside_itself(path):
    hdf5_with(path, lambda file: file.update({"observations/a": h5py.SoftLink("/observations")}))


def deep_groups(path):
    hdf5_with(path, lambda file: file.create_group("/".join("a" * 500)))


def packed_zeros(path):
    with path.open("wb") as file:
        np.savez_compressed(file, **STEPS | {"observations": np.zeros((24, 2**22), np.uint8)})


def an_episode_a_step(path):
    with path.open("wb") as file:
        np.savez(file, **dict.fromkeys(("observations", "actions", "dones"), np.ones(2**20, "u1")))


def parquet_of_zeros(path):
    zeros = np.zeros(10**7, np.int8)
    pq.write_table(pa.table({"episode": zeros, "obs": zeros, "action": zeros}), path)


def packed_table(path):
    rows = gzip.compress(b"0,0,0\n" * 2**20)
    path.write_bytes(gzip.compress(b"episode,obs,action\n") + rows * 12)


def deep_lists(path):
    value = 1.0
    for _ in range(12):
        value = [value]
    pq.write_table(pa.table({"episode": [0], "obs": [value], "action": [0]}), path)


def endless_line(path):
    path.write_text("episode,obs,action\n0,0,0\n" + "0," * 2**20)


def endless_quotes(path):
    path.write_text('episode,obs,action\n0,0,"' + '\n","' * 2**19)


def zeroed_heap(path):
    hdf5_with(path, lambda file: file.update(observations=["text"] * 24))
    start, signature, rest = path.read_bytes().partition(b"GCOL")
    path.write_bytes(start + signature + rest[:12] + bytes(64) + rest[76:])


def countless_columns(path):
    path.write_text("episode,obs,action\n".replace("obs", "obs," * 60_000) * 2)


def vast_file(path):
    with path.open("wb") as file:
        file.write(b"episode,obs,action\n" + b"0,0,0\n" * 1000)
        file.truncate(limits.MAX_BYTES + 1)


def shared_tuples(path):
    path.write_bytes(b"\x80\x04})" + b"2\x86" * 60 + b"K\x01s.")


def deep_pickle(path):
    path.write_bytes(b"\x80\x04)" + b"\x85" * 10**6 + b".")


@pytest.mark.parametrize(
    "write, message",
    [
        (unwritten_array, "500 times its size"),
        (countless_chunks, "500 times its size"),
        (huge_chunk, "500 times its size"),
        (rows_of_nothing, "limit of 8 GB"),
        (group_inside_itself, "limit of 8 levels"),
        (deep_groups, "limit of 8 levels"),
        (packed_zeros, "500 times its size"),
        (an_episode_a_step, "limit of 1,000,000"),
        (parquet_of_zeros, "500 times its size"),
        (packed_table, "500 times its size"),
        (deep_lists, "limit of 8 levels"),
        (endless_line, "limit of 1 MB"),
        (endless_quotes, "limit of 1 MB"),
        (zeroed_heap, "damaged .* no end"),
        (countless_columns, "limit of 50,000"),
        (vast_file, "limit of 8 GB"),
        (deep_pickle, "operations|nest"),
        (shared_tuples, "expands past the limit"),
    ],
)
def test_a_file_past_a_limit_is_refused_before_it_takes_memory(tmp_path, write, message):
    write(tmp_path / "data")
    with traced() as peak, pytest.raises(InputError, match=message):
        load_trajectories(tmp_path / "data")
    assert peak[0] < 50e6


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux bounds the memory")
@pytest.mark.parametrize("where", ["attribute", "array"])
def test_a_string_with_a_damaged_length_is_refused_without_the_memory_it_claims(tmp_path, where):
    path, text = tmp_path / "data.h5", "x" * 777
    with h5py.File(path, "w") as file:
        file.update({f"episode_0/{name}": array for name, array in STEPS.items()})
        (file["episode_0"].attrs if where == "attribute" else file["episode_0"])["who"] = [text]
    assert load_trajectories(path, group="who")[0].labels == {"who": text}
    content = path.read_bytes()
    stated = (777).to_bytes(4, "little") + content.index(b"GCOL").to_bytes(8, "little")
    path.write_bytes(content.replace(stated, b"\xff\xff\xff\x7f" + stated[4:]))
    limit = resource.getrlimit(resource.RLIMIT_DATA)
    with pytest.raises(InputError, match=r"damaged.*allocation failed"):
        load_trajectories(path, group="who")
    assert resource.getrlimit(resource.RLIMIT_DATA) == limit


def test_an_array_that_claims_more_than_its_archive_holds_is_refused(tmp_path):
    header = io.BytesIO()
    claim = {"descr": "<f8", "fortran_order": False, "shape": (10**12,)}
    np.lib.format.write_array_header_1_0(header, claim)
    with zipfile.ZipFile(tmp_path / "data.npz", "w") as archive:
        for name in ("observations.npy", "actions.npy"):
            archive.writestr(name, header.getvalue())
    with pytest.raises(InputError, match="damaged"):
        load_trajectories(tmp_path / "data.npz")


@contextmanager
def traced():
    """Gives a list that afterwards holds the most bytes that were in use."""
    peak = []
    tracemalloc.start()
    try:
        yield peak
    finally:
        peak.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()


def test_a_million_steps_of_hdf5_take_under_twice_their_own_memory(tmp_path):
    walk = np.random.default_rng(0).normal(size=(10**6 + 1, 4)).cumsum(axis=0, dtype=np.float32)
    arrays = {"observations": walk[:-1], "actions": walk[:-1, :1], "rewards": walk[:-1, 0]}
    with h5py.File(tmp_path / "data.h5", "w") as file:
        file.update(arrays, timeouts=np.arange(10**6) % 500 == 499)
    with traced() as peak:
        data = load_trajectories(tmp_path / "data.h5")
    assert (len(data), data.steps) == (2000, 10**6)
    assert peak[0] < 2 * sum(array.nbytes for array in arrays.values())
