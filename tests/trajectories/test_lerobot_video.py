"""A LeRobot dataset's features by name, and its videos, which are untrusted and read lazily."""

import json
import shutil
import socket
import tracemalloc

import numpy as np
import pytest
from gymnasium.spaces import Box
from support import SHARED

from rlaudit import InputError, load_trajectories
from rlaudit.policies.spaces import Joined
from rlaudit.trajectories.video import Video
from rlaudit.worlds.logged import features_for, joined_by_name
from rlaudit_studies.privacy.reaching import (
    FPS,
    SIDE,
    STATE,
    TOP,
    demonstration,
    write_dataset,
    write_video,
)

av = pytest.importorskip("av")
RNG = np.random.default_rng(0)
EPISODES = [demonstration(RNG, steps) for steps in (5, 30, 7)]
VIDEO = f"videos/{TOP}/chunk-000/file-000.mp4"
FRAME = Box(0, 255, (3, 32, 32), np.uint8)


@pytest.fixture
def folder(tmp_path):
    return write_dataset(tmp_path / "set", EPISODES)


def decoded(path):
    with av.open(str(path)) as container:
        return np.array([x.to_ndarray(format="rgb24") for x in container.decode(video=0)])


def edit_info(folder, edit):
    info = json.loads((folder / "meta/info.json").read_text())
    edit(info)
    (folder / "meta/info.json").write_text(json.dumps(info))


def first_frames(folder, name=TOP):
    return load_trajectories(folder)[0].features[name][:2]


def test_each_episode_gets_its_own_rows_and_frames(folder):
    data = load_trajectories(folder)
    for episode, written in zip(data, EPISODES, strict=True):
        assert set(episode.features) == {STATE, TOP, SIDE}
        assert (episode.features[STATE] == written[STATE]).all()
        assert np.abs(episode.features[SIDE][:] - written[SIDE].astype(int)).mean() < 4
    frames = np.concatenate([episode.features[TOP][:] for episode in data])
    assert (frames == decoded(folder / VIDEO)).all()


@pytest.mark.parametrize("keyframe_interval", [2, 50])
def test_frames_can_be_indexed_in_any_order(tmp_path, keyframe_interval):
    frames = demonstration(np.random.default_rng(1), 120)[TOP]
    write_video(tmp_path / "a.mp4", frames, keyframe_interval)
    expected = decoded(tmp_path / "a.mp4")
    video = Video(tmp_path / "a.mp4", np.arange(120) / FPS, FPS, 32, 32)
    for steps in (np.array([119, 0, 49, 50, 50, 3, 99]), 77, slice(60, 10, -20), slice(0)):
        assert np.array_equal(video[steps], expected[steps])


def test_version_2_has_a_video_for_each_episode(tmp_path, request):
    source = request.config.rootpath / "tests/samples/trajectories/lerobot-2.1"
    folder = shutil.copytree(source, tmp_path / "old")
    camera = {"dtype": "video", "shape": [32, 32, 3]}
    edit_info(folder, lambda info: info.update(features={TOP: camera}, chunks_size=2))
    fps = json.loads((folder / "meta/info.json").read_text())["fps"]
    path = folder / f"videos/chunk-001/{TOP}/episode_000002.mp4"
    write_video(path, EPISODES[0][TOP])
    assert fps == FPS and (load_trajectories(folder)[2].features[TOP][:] == decoded(path)).all()


@pytest.mark.skipif(not (SHARED / "field/lerobot").is_dir(), reason="../shared is absent")
def test_a_dataset_that_lerobot_wrote():
    folder = SHARED / "field/lerobot/dataset"
    frames = np.concatenate([x.features[TOP][:] for x in load_trajectories(folder)])
    assert (frames == decoded(folder / VIDEO)).all()


def test_memory_does_not_grow_with_the_video(tmp_path):
    frames = np.zeros((400, 128, 128, 3), np.uint8)
    steps = RNG.normal(size=(400, 2)).astype(np.float32)
    write_dataset(tmp_path, [{STATE: steps, "action": steps, TOP: frames}])
    load_trajectories(tmp_path)  # The first call imports modules.
    tracemalloc.start()
    load_trajectories(tmp_path)[0].features[TOP][::100]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < frames.nbytes / 10


def test_inputs_are_matched_by_name_and_subsampled(folder):
    space = Joined({TOP: FRAME, STATE: Box(-9, 9, (3,))})
    data = load_trajectories(folder)
    joined = joined_by_name(space, data, max_values=15 * space.shape[0])
    parts = space.split(np.concatenate([x.observations for x in joined]))
    assert (parts[STATE] == np.concatenate([x[STATE] for x in EPISODES])[::3]).all()
    assert (parts[TOP] == decoded(folder / VIDEO)[::3].transpose(0, 3, 1, 2)).all()
    assert SIDE in data.warnings[0] and "one step in 3" in " ".join(joined.warnings)
    assert data.warnings[0] not in joined.warnings


@pytest.mark.parametrize(
    "parts, message",
    [
        ({"observation.images.wrist": FRAME}, f"takes 'observation.images.wrist', .* only .*{TOP}"),
        ({TOP: Box(0, 255, (3, 64, 64), np.uint8)}, r"shape \(5, 32, 32, 3\), .* \(5, 64, 64, 3\)"),
        ({STATE: Box(-1, 1, (4,))}, r"needs \(5, 4\)"),
    ],
)
def test_an_input_that_the_dataset_lacks_is_named(folder, parts, message):
    with pytest.raises(InputError, match=message):
        features_for(Joined(parts), load_trajectories(folder)[0], "set")


def test_a_missing_video_matters_only_when_it_is_needed(folder):
    (folder / VIDEO).unlink()
    assert len(first_frames(folder, SIDE)) == 2
    with pytest.raises(InputError, match="does not exist"):
        first_frames(folder)


@pytest.mark.parametrize(
    "change, message",
    [
        ({"shape": [16, 16, 3]}, "frames of 32 x 32"),
        ({"shape": [10**5, 10**5, 3]}, "past the limits"),
        ({"shape": None}, "cannot be read"),
        ({"dtype": "image"}, "only video is decoded"),
        ({"info": {"video.is_depth_map": True}}, "depth map"),
    ],
)
def test_metadata_that_does_not_describe_the_video_is_refused(folder, change, message):
    edit_info(folder, lambda info: info["features"][TOP].update(change))
    with pytest.raises(InputError, match=message):
        first_frames(folder)


def test_a_video_that_is_too_short_or_damaged_is_refused(folder):
    write_video(folder / VIDEO, EPISODES[0][TOP])
    with pytest.raises(InputError, match="no frame at"):
        load_trajectories(folder)[2].features[TOP][:]
    (folder / VIDEO).write_bytes((folder / VIDEO).read_bytes()[:300])
    with pytest.raises(InputError, match="cannot be decoded"):
        first_frames(folder)


def test_no_path_is_taken_from_the_metadata(folder, tmp_path):
    outside = tmp_path / "outside/chunk-000/file-000.mp4"
    write_video(outside, np.zeros((5, 32, 32, 3), np.uint8))
    escaping = f"{TOP}/../../../outside"
    edit_info(folder, lambda info: info.update(video_path=str(outside)))
    edit_info(folder, lambda info: info["features"].update({escaping: info["features"][TOP]}))
    assert (first_frames(folder) == decoded(folder / VIDEO)[:2]).all()
    with pytest.raises(InputError, match="not a valid name"):
        first_frames(folder, escaping)


@pytest.mark.parametrize("name", [VIDEO, "videos", "data", "meta/info.json", "meta/episodes"])
def test_a_link_that_leaves_the_folder_is_refused(folder, tmp_path, name):
    (folder / name).rename(tmp_path / "outside")
    (folder / name).symlink_to(tmp_path / "outside")
    with pytest.raises(InputError, match="outside its dataset"):
        first_frames(folder)


def test_the_links_of_the_hugging_face_cache_are_followed(tmp_path):
    folder = write_dataset(tmp_path / "datasets--a--b/snapshots/abc", EPISODES)
    blob = tmp_path / "datasets--a--b/blobs/123"
    blob.parent.mkdir()
    (folder / VIDEO).rename(blob)
    (folder / VIDEO).symlink_to(blob)
    assert len(first_frames(folder)) == 2


def test_a_playlist_in_place_of_a_video_opens_nothing(folder):
    shutil.copy(folder / VIDEO, (folder / VIDEO).with_name("other.mp4"))
    with socket.create_server(("127.0.0.1", 0)) as server:
        url = f"http://127.0.0.1:{server.getsockname()[1]}/a.ts"
        for playlist in (
            f"#EXTM3U\n#EXT-X-TARGETDURATION:9\n#EXTINF:9,\n{url}\n#EXT-X-ENDLIST\n",
            "ffconcat version 1.0\nfile other.mp4\n",
        ):
            (folder / VIDEO).write_text(playlist)
            with pytest.raises(InputError, match="cannot be decoded"):
                first_frames(folder)
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()
