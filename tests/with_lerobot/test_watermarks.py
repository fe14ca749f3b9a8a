"""LeRobot loads a watermarked folder, and what it does with it can be traced."""

import shutil

import gymnasium as gym
import lerobot_support as support
import numpy as np
import pytest
import torch
from support import SAMPLES

import rlaudit
from rlaudit.ownership.marks.key import fixed_secret
from rlaudit_studies.privacy.reaching import write_dataset

WIDE = {"dim_model": 48, "chunk_size": 6, "n_action_steps": 6}


@pytest.fixture(autouse=True)
def repeatable_keys():
    with fixed_secret("tests"):
        yield


def record(folder, path, *, camera=False, steps=60, **overrides):
    """A data set of what LeRobot's own `select_action` does with the policy in `folder`."""
    policy, preprocess, postprocess = support.load_with_lerobot(folder)
    for name, value in overrides.items():
        setattr(policy.config, name, value)
    running = type(policy)(policy.config).eval()
    running.load_state_dict(policy.state_dict())
    episodes = []
    for seed in (10, 11, 12):
        seen = support.random_observations(steps, camera=camera, seed=seed)
        running.reset()
        batches = (preprocess(support.as_batch(seen, slice(t, t + 1))) for t in range(steps))
        actions = torch.cat([postprocess(running.select_action(batch)) for batch in batches])
        episodes.append(seen | {"action": actions.numpy()})
    return write_dataset(path, episodes)


@pytest.fixture(scope="module")
def sold(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sold")
    owner = support.save_policy(folder / "owner", support.make_policy(camera=False, **WIDE))
    data = record(owner, folder / "data")
    with fixed_secret("lerobot"):
        names = ["acme", "bolt"]
        options = {"slots": 20, "strength": 0.03, "unchecked": True}
        rlaudit.mark(owner, states=data, licensees=names, out=folder / "out", **options)
    return folder


@pytest.mark.parametrize("family", ["act", "diffusion"])
@pytest.mark.parametrize("with_states", [False, True])
def test_lerobot_loads_a_default_copy_which_acts_almost_as_the_original(
    family, with_states, sold, tmp_path
):
    owner = support.save_policy(tmp_path / "owner", support.make_policy(family, camera=False))
    states = sold / "data" if with_states else None
    (copy,) = rlaudit.mark(owner, states=states, licensees="acme", out=tmp_path / "out").copies
    assert copy.accepted_as == "faint" and (copy.actions_moved is not None) == with_states

    def actions(folder):
        policy, preprocess, postprocess = support.load_with_lerobot(folder)
        torch.manual_seed(0)
        batch = support.as_batch(support.random_observations(200, camera=False, seed=5))
        return postprocess(policy.select_action(preprocess(batch)))

    before, after = actions(owner), actions(tmp_path / "out/acme")
    assert 0 < ((after - before).square().mean(0) / before.var(0)).mean().sqrt() < 0.005
    assert rlaudit.trace(tmp_path / "out", tmp_path / "out/acme").licensees == ["acme"]


@pytest.mark.parametrize(
    "overrides",
    [{}, {"n_action_steps": 4}, {"n_action_steps": 1, "temporal_ensemble_coeff": 0.01}],
    ids=["as configured", "shorter chunks", "ensembled"],
)
def test_a_recording_is_traced_however_the_robot_executes_its_chunks(overrides, sold, tmp_path):
    result = rlaudit.trace(sold / "out", record(sold / "out/bolt", tmp_path / "log", **overrides))
    assert (result.verdict, result.licensees, result.read_from) == ("finding", ["bolt"], "log")
    assert any("seems to run with" in text for text in result.warnings) == bool(overrides)


def test_only_a_recording_that_could_have_shown_a_watermark_is_cleared(sold, tmp_path):
    assert rlaudit.trace(sold / "out", sold / "data").verdict == "no_finding"
    parts = support.make_policy(camera=False, seed=1, **WIDE)
    stranger = support.save_policy(tmp_path / "stranger", parts)
    assert rlaudit.trace(sold / "out", stranger).verdict == "no_finding"
    assert rlaudit.trace(sold / "out", record(stranger, tmp_path / "log")).verdict == "inconclusive"


def test_a_recording_of_another_keys_copy_is_not_cleared(sold, tmp_path):
    options = {"states": sold / "data", "strength": 0.03, "unchecked": True}
    rlaudit.mark(sold / "owner", licensees="cog", out=tmp_path / "out", **options)
    result = rlaudit.trace(sold / "out", record(tmp_path / "out/cog", tmp_path / "log"))
    assert result.verdict == "inconclusive" and "key_fits_suspect" in result.summary


def test_a_copy_behind_a_function_is_traced_from_its_answers(sold):
    copy = rlaudit.load_policy(sold / "out/acme")
    result = rlaudit.trace(sold / "out", lambda observations: copy.act(observations))
    assert (result.licensees, result.read_from) == (["acme"], "queries")
    assert [x.code for x in rlaudit.trace(sold / "out", copy).readings] == ["behaviour", "weights"]


def test_a_stored_key_still_holds_a_policy_that_reads_a_recording(tmp_path):
    folder = SAMPLES / "folder-marks-1"
    copy = shutil.copytree(SAMPLES / "lerobot/act", tmp_path / "bolt")
    shutil.copy(folder / "bolt.safetensors", copy / "model.safetensors")
    result = rlaudit.trace(folder / "key.safetensors", record(copy, tmp_path / "log"))
    assert result.licensees == ["bolt"]


def test_a_strong_watermark_needs_a_test_or_unchecked(sold, tmp_path):
    options = {"states": sold / "data", "licensees": "acme", "strength": 0.05}
    result = rlaudit.mark(sold / "owner", out=tmp_path / "out", **options)
    assert "no simulator" in result.rejected[0].reason and not (tmp_path / "out").exists()


class Indifferent(gym.Env):
    """Its reward hardly depends on the actions, unless `expected` says which policy to be."""

    observation_space = gym.spaces.Dict(
        {
            support.STATE: gym.spaces.Box(-9, 9, (3,)),
            support.ENVIRONMENT: gym.spaces.Box(-9, 9, (2,)),
        }
    )
    action_space = gym.spaces.Box(-9, 9, (3,))

    def __init__(self, expected=None):
        self.expected = expected

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        parts = self.observation_space.items()
        self.seen = {k: self.np_random.normal(size=x.shape).astype("f4") for k, x in parts}
        return self.seen, {}

    def step(self, action):
        reward = 1.0
        if self.expected is not None:
            own = self.expected.act({name: x[None] for name, x in self.seen.items()})
            reward = float(np.abs(action - own).max() < 3e-4)
        return self.seen, reward, False, True, {}


def test_a_simulator_allows_a_strong_watermark_only_where_it_costs_nothing(sold, tmp_path):
    options = {"states": sold / "data", "licensees": "acme", "slots": 20}
    (copy,) = rlaudit.mark(sold / "owner", Indifferent, out=tmp_path / "a", **options).copies
    assert copy.accepted_as == "tested" and copy.actions_moved == pytest.approx(0.05, rel=0.3)
    owner = rlaudit.load_policy(sold / "owner")
    brittle = rlaudit.mark(owner, lambda: Indifferent(owner), out=tmp_path / "b", **options)
    assert all(copy.accepted_as == "faint" for copy in brittle.copies)
    assert len(brittle.copies) + len(brittle.rejected) == 1


def test_a_camera_policy_is_watermarked_on_its_data_sets_video(tmp_path):
    owner = support.save_policy(tmp_path / "owner", support.make_policy(**WIDE))
    data = record(owner, tmp_path / "data", camera=True, steps=12)
    (copy,) = rlaudit.mark(owner, states=data, licensees="acme", out=tmp_path / "out").copies
    assert copy.actions_moved < 0.005 and "weights" in copy.traced_by
    # Video of random pixels is far from the frames that the policy saw.
    log = record(tmp_path / "out/acme", tmp_path / "log", camera=True, steps=12)
    assert rlaudit.trace(tmp_path / "out", log).verdict == "inconclusive"
