"""MCAP recordings, written by the MCAP library itself."""

import json
import struct
import time
from pathlib import Path

import numpy as np
import pytest
from mcap.writer import CompressionType, Writer
from mcap_ros2.writer import Writer as RosWriter

from rlaudit import InputError, load_trajectories

TALKER = Path(__file__).parents[3] / "shared" / "other" / "talker.mcap"
SEPARATOR = "=" * 80
JOINT_STATE = f"""std_msgs/Header header
string[] name
float64[] position
float64[] velocity
{SEPARATOR}
MSG: std_msgs/Header
builtin_interfaces/Time stamp
string frame_id"""
START = 1_700_000_000 * 10**9
MILLISECOND = 10**6
FIELDS = {"observation_columns": "/joint_states.position", "action_columns": "/command.data"}


def write_bag(path, ticks=range(100), compression=CompressionType.ZSTD, silent=()):
    """Joints every 10 ms, in alternating order, and a command 3 ms after every second one."""
    with path.open("wb") as file:
        writer = RosWriter(file, chunk_size=2000, compression=compression)
        joints = writer.register_msgdef("sensor_msgs/msg/JointState", JOINT_STATE)
        command = writer.register_msgdef("robot/msg/Command", "float32[2] data")
        for i in ticks:
            now = START + 10 * i * MILLISECOND
            positions = {"knee": float(i), "hip": -float(i)}
            names = list(positions)[:: -1 if i % 2 else 1]
            state = {
                "header": {"stamp": {"sec": 5, "nanosec": 5 * i * MILLISECOND}},
                "name": names,
                "position": [positions[name] for name in names],
            }
            if i not in silent:
                writer.write_message("/joint_states", joints, state, now)
            if i % 2:
                writer.write_message("/command", command, {"data": [i, 0.5]}, now + 3 * MILLISECOND)
        writer.finish()
    return path


def write_raw(path, data, definition=b"float64 x", encodings=("ros2msg", "cdr"), **settings):
    with path.open("wb") as file:
        writer = Writer(file, **settings)
        writer.start()
        schema = writer.register_schema("robot/msg/State", encodings[0], definition)
        channel = writer.register_channel("/state", encodings[1], schema)
        for i, each in enumerate(data):
            writer.add_message(channel, i * MILLISECOND, each, 0)
        writer.finish()
    return path


@pytest.mark.parametrize("compression", list(CompressionType))
def test_each_command_is_paired_with_the_latest_joints_by_name(tmp_path, compression):
    (episode,) = data = load_trajectories(
        write_bag(tmp_path / "run.mcap", compression=compression), **FIELDS
    )
    assert episode.observations.tolist() == [[i, -i] for i in range(1, 100, 2)]
    assert episode.actions.tolist() == [[i, 0.5] for i in range(1, 100, 2)]
    assert data.observation_names == ("/joint_states.position.knee", "/joint_states.position.hip")


def test_a_bags_folder_is_read_in_the_order_of_time(tmp_path):
    write_bag(tmp_path / "run_9.mcap", range(50))
    write_bag(tmp_path / "run_10.mcap", range(50, 100))
    (episode,) = load_trajectories(tmp_path, **FIELDS)
    assert episode.actions[:, 0].tolist() == list(range(1, 100, 2))


@pytest.mark.parametrize(("step", "period"), [(None, 0.01), ("joint_states/header/stamp", 0.005)])
def test_without_actions_every_observation_is_a_row_with_its_time(tmp_path, step, period):
    path = write_bag(tmp_path / "run.mcap")
    (episode,) = load_trajectories(
        path, observation_columns="joint_states", step_column=step, observations_only=True
    )
    assert episode.observations.tolist() == [[i, -i] for i in range(100)]
    assert np.diff(episode.times) == pytest.approx(period)


def test_a_topic_that_falls_silent_gives_a_warning(tmp_path):
    data = load_trajectories(write_bag(tmp_path / "run.mcap", silent=range(40, 60)), **FIELDS)
    assert any("knee" in warning and "silent" in warning for warning in data.warnings)


def test_json_messages_are_read(tmp_path):
    rows = [json.dumps({"q": [i, 2 * i], "mode": "walk", "u": -i}).encode() for i in range(5)]
    path = write_raw(tmp_path / "run.mcap", rows, b"{}", ("jsonschema", "json"))
    (episode,) = load_trajectories(path, observation_columns="state.q*", action_columns="state.u")
    assert episode.observations.tolist() == [[i, 2 * i] for i in range(5)]
    assert episode.actions.tolist() == [-i for i in range(5)]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "topics /joint_states, /command. .* --observation-columns"),
        ({"observation_columns": "/joint_states"}, "--action-columns"),
        (FIELDS | {"action_columns": "/command.torque"}, "no numeric field .* /command.data.0"),
    ],
)
def test_a_wrong_or_missing_name_gets_the_choices(tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        load_trajectories(write_bag(tmp_path / "run.mcap"), **options)


CDR = b"\0\1\0\0"
ENDLESS = f"Part[] parts\n{SEPARATOR}\nMSG: robot/Part\nuint8[1] x".encode()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([CDR + struct.pack("<I", 2**32 - 1)], ENDLESS), "shorter than its definition"),
        (([CDR + bytes(8)], b"State inner"), "damaged"),
        (([CDR + bytes(8)], b"float64 __class__"), "damaged"),
        (([CDR + bytes(2**16)], b"uint8[] data"), "limit of 32 kB"),
        (([b"\0\7\0\0" + bytes(8)],), "not in plain CDR"),
        (([b""], b"", ("protobuf", "protobuf")), "encoded as 'protobuf'"),
        (([bytes(2**26 + 1)],), "expands past the limit"),
    ],
)
def test_a_hostile_or_foreign_file_is_refused_quickly(tmp_path, arguments, message):
    path = write_raw(tmp_path / "run.mcap", *arguments)
    start = time.process_time()
    with pytest.raises(InputError, match=message):
        load_trajectories(path, observation_columns="/state", observations_only=True)
    assert time.process_time() - start < 2


def test_a_chunk_that_understates_its_size_is_not_unpacked(tmp_path):
    path = write_raw(tmp_path / "run.mcap", [bytes(2**24)], enable_crcs=False)
    content = path.read_bytes()
    size = content.index(b"\4\0\0\0zstd") - 12
    path.write_bytes(content[:size] + struct.pack("<Q", 100) + content[size + 8 :])
    with pytest.raises(InputError, match="damaged"):
        load_trajectories(path, observation_columns="/other", observations_only=True)


def test_damage_is_refused_or_changes_nothing(tmp_path):
    path = write_bag(tmp_path / "run.mcap", range(20))
    content = path.read_bytes()
    expected = load_trajectories(path, **FIELDS)[0].digest()
    refusals = 0
    for position in np.random.default_rng(0).integers(len(content), size=100):
        path.write_bytes(content[:position] + b"\xff" + content[position + 1 :])
        try:
            assert load_trajectories(path, **FIELDS)[0].digest() == expected
        except InputError:
            refusals += 1
    assert refusals > 20
    path.write_bytes(content[:-100])
    with pytest.raises(InputError, match="mcap recover"):
        load_trajectories(path, **FIELDS)


@pytest.mark.parametrize(
    ("name", "start", "message"),
    [("run.bag", b"#ROSBAG V2.0\n", "ROS 1 bag"), ("run.db3", b"SQLite format 3\0", "SQLite form")],
)
def test_other_bags_are_refused_by_name(tmp_path, name, start, message):
    (tmp_path / name).write_bytes(start + bytes(100))
    with pytest.raises(InputError, match=message):
        load_trajectories(tmp_path / name)


@pytest.mark.skipif(not TALKER.exists(), reason="the shared files are absent")
def test_a_recording_from_ros_2_itself_is_read():
    (episode,) = load_trajectories(
        TALKER, observation_columns="/rosout.level,/rosout.line", observations_only=True
    )
    assert episode.observations[:, 0].tolist() == [20] * 10  # Ten log lines at the level INFO.
    assert np.diff(episode.times) == pytest.approx(0.5, abs=0.01)
