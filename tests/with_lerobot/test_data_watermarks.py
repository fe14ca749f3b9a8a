"""LeRobot opens a watermarked data set, and its policies can be queried on the unmarked one."""

import lerobot_support as support
import numpy as np
import pytest
import torch

import rlaudit
from rlaudit.ownership.marks.key import fixed_secret


@pytest.fixture(scope="module")
def sold(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sold")
    rng = np.random.default_rng(0)
    episodes = [
        support.random_observations(24, seed=seed) | {"action": rng.random((24, 3), np.float32)}
        for seed in range(4)
    ]
    support.write_dataset(folder / "data", episodes)
    with fixed_secret("lerobot"):
        rlaudit.mark(folder / "data", licensees="acme", out=folder / "out")
    return folder


def test_lerobot_reads_the_same_frames_with_new_actions_and_their_statistics(sold):
    from lerobot.datasets import LeRobotDataset

    old, new = (
        LeRobotDataset("local/test", root=sold / name, video_backend="pyav")
        for name in ("data", "out/acme")
    )
    before, after = old[30], new[30]
    changed = [k for k, x in before.items() if torch.is_tensor(x) and not x.equal(after[k])]
    assert changed == ["action"] and support.CAMERA in after and after["task"] == "reach"
    actions = np.array([row.numpy() for row in new.hf_dataset["action"]])
    np.testing.assert_allclose(new.meta.stats["action"]["mean"], actions.mean(axis=0), rtol=1e-5)


def test_a_camera_policy_is_queried_on_the_videos_which_the_commitment_covers(sold, tmp_path):
    policy = support.save_policy(tmp_path / "policy", support.make_policy("act"))
    result = rlaudit.trace(sold / "out", policy, data=sold / "data")
    assert (result.verdict, result.steps) == ("inconclusive", 96)  # It is untrained.
    with next((sold / "data").rglob("*.mp4")).open("ab") as video:
        video.write(b"\0")
        video.flush()
        with pytest.raises(rlaudit.InputError, match="was changed"):
            rlaudit.trace(sold / "out", policy, data=sold / "data")
        video.truncate(video.tell() - 1)
