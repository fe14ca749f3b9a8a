"""A copy is written only if its cost is acceptable and it is traced from disk."""

import json

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Discrete
from support import box, random_network
from torch import nn

import rlaudit
from rlaudit import Trajectory
from rlaudit.core.seeds import Seed
from rlaudit.ownership.marks import noninferiority
from rlaudit.ownership.marks.key import load_mark_key
from rlaudit.ownership.marks.noninferiority import Comparison, ReturnTest
from rlaudit.worlds.disturbance import Rollouts


def test_from_a_log_the_watermark_is_faint_and_still_traced(licensed, tmp_path):
    marks = rlaudit.mark(licensed.owner, states=licensed.states, licensees="a", out=tmp_path)
    copy = rlaudit.load_policy(tmp_path / "a.safetensors")
    states = np.random.default_rng(1).normal(size=(500, 12)).astype(np.float32)
    own, actions = licensed.owner.act(states), copy.act(states)
    share = np.sqrt(np.square(actions - own).mean() / own.var(axis=0).mean())
    assert share < 0.002 and marks.copies[0].actions_moved == pytest.approx(share, rel=0.2)
    assert marks.copies[0].accepted_as == "faint" and "Pass --env" in marks.warnings[0]
    for suspect in (copy, [Trajectory(states, actions)]):
        assert rlaudit.trace(tmp_path, suspect).licensees == ["a"]


def test_from_a_log_few_discrete_actions_change(licensed, tmp_path):
    owner = random_network(box(12, bound=50), Discrete(3), seed=0, hidden=(32,))
    rlaudit.mark(owner, states=licensed.states, licensees="a", out=tmp_path, slots=20)
    copy = rlaudit.load_policy(tmp_path / "a.safetensors")
    assert (copy.act(licensed.states) != owner.act(licensed.states)).mean() < 0.03
    assert rlaudit.trace(tmp_path, copy).licensees == ["a"]


def test_a_strong_watermark_that_cannot_be_tested_needs_unchecked(licensed, cli, tmp_path):
    owner, states = (licensed.folder / name for name in ("owner.safetensors", "states.npy"))
    out = tmp_path / "out"
    flags = owner, "--states", states, "--licensee", "a", "--strength", 0.05, "--out", out
    status, text, _ = cli("mark", *flags)
    assert status == 3 and "--unchecked" in text and not out.exists()
    status, text, _ = cli("mark", *flags, "--unchecked", "--json")
    (copy,) = json.loads(text)["copies"]
    assert (status, copy["accepted_as"]) == (0, "unchecked")
    assert copy["actions_moved"] == pytest.approx(0.05, rel=0.3)


def test_a_watermark_that_the_file_rounds_away_is_not_written(tmp_path):
    def network():
        return nn.Sequential(nn.Linear(12, 32), nn.Tanh(), nn.Linear(32, 4))

    torch.manual_seed(0)
    torch.save(network().bfloat16().state_dict(), tmp_path / "policy.pt")
    marks = rlaudit.mark(
        rlaudit.load_policy(tmp_path / "policy.pt", module=network),
        states=np.random.default_rng(0).normal(size=(500, 12)),
        licensees="a",
        out=tmp_path / "out",
        slots=5,
        strength=1e-7,
    )
    assert "read back" in marks.rejected[0].reason and not (tmp_path / "out").exists()


@pytest.mark.parametrize("seed", range(3))
def test_a_tiny_network_is_traced_from_its_file(tmp_path, seed):
    owner = random_network(box(2, bound=9), box(1), seed=seed, hidden=(16,))
    states = np.random.default_rng(0).normal(size=(500, 2))
    (copy,) = rlaudit.mark(owner, states=states, licensees="a", out=tmp_path).copies
    assert "weights" in copy.traced_by
    assert rlaudit.trace(tmp_path, tmp_path / "a.safetensors").licensees == ["a"]


def rollouts(returns, terminated):
    return Rollouts([], returns, np.zeros(len(returns)), terminated)


@pytest.fixture
def outcome(monkeypatch):
    """The test's outcome for an owner and a copy that are each a mean return and a fall rate."""

    def played(policy, environment, seeds):
        rng = np.random.default_rng([*seeds, policy["stream"]])
        falls = rng.random(len(seeds)) < policy["falls"]
        returns = rng.normal(policy["mean"], 10, len(seeds))
        return rollouts(np.where(falls, policy["after_fall"] * returns, returns), falls)

    def run(seed, owner_falls=0.0, falls=0.0, mean=1000, after_fall=0.3):
        owner = {"stream": 0, "mean": 1000, "falls": owner_falls, "after_fall": after_fall}
        copy = {"stream": 1, "mean": mean, "falls": falls, "after_fall": after_fall}
        return ReturnTest(owner, None, 20, Seed(seed)).run(copy)[0]

    monkeypatch.setattr(noninferiority, "roll_out_from", played)
    return run


@pytest.mark.parametrize(
    ("case", "least", "most"),
    [
        ({}, 28, 40),
        ({"mean": 990}, 0, 0),
        ({"falls": 0.08}, 0, 2),
        # A late fall hardly lowers the return, and only the count of early endings shows it.
        ({"falls": 0.08, "after_fall": 0.99}, 0, 2),
        # An erratic owner is no excuse.
        ({"owner_falls": 0.3, "falls": 0.4}, 0, 2),
    ],
)
def test_how_many_of_forty_copies_pass(outcome, case, least, most):
    assert least <= sum(outcome(seed, **case) == "non_inferior" for seed in range(40)) <= most


def test_reaching_a_goal_is_not_an_early_ending():
    owner = rollouts(np.array([-500.0, -80, -90]), np.array([False, True, True]))
    assert not Comparison(owner, owner).early_endings[0].any()
    walker = rollouts(np.array([900.0, 100, 950]), np.array([False, True, False]))
    assert Comparison(walker, walker).early_endings[0].tolist() == [False, True, False]


class Exacting(gym.Env):
    """Pays less the further an action is from the owner's, and more or less by its start's luck."""

    observation_space, action_space = box(12, bound=50), box(6, bound=50)
    STEPS = 5

    def __init__(self, owner, reward):
        self.owner, self.reward = owner, reward

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.states = self.np_random.normal(size=(self.STEPS + 1, 12)).astype(np.float32)
        self.wanted, self.age = self.owner.act(self.states), 0
        return self.states[0], {}

    def step(self, action):
        error = np.sqrt(np.square(action - self.wanted[self.age]).mean())
        self.age += 1
        reward = self.reward(error) + 0.5 * float(self.states[0, 0])
        return self.states[self.age], reward, False, self.age == self.STEPS, {}


def mark_in(licensed, out, reward, licensees="a", **more):
    """`reward` gets the error as a share of the actions' standard deviation."""
    deviation = np.sqrt(licensed.owner.act(licensed.states).var(axis=0).mean())

    def env():
        return Exacting(licensed.owner, lambda error: float(reward(error / deviation)))

    with rlaudit.running(workers=1):
        return rlaudit.mark(
            licensed.owner,
            env,
            states=licensed.states,
            licensees=licensees,
            out=out,
            slots=5,
            **more,
        )


def test_a_harmless_watermark_is_doubled_after_more_than_the_first_batch(licensed, tmp_path):
    (copy,) = mark_in(licensed, tmp_path, lambda error: 1, episodes=2).copies
    assert (copy.scale, copy.accepted_as, copy.return_kept) == (2, "tested", 1)
    assert copy.episodes >= 60


@pytest.mark.parametrize(("slope", "scale"), [(0.005, 2), (0.085, 1.5), (0.125, 1)])
def test_the_watermark_is_the_strongest_that_keeps_99_percent(licensed, tmp_path, slope, scale):
    (copy,) = mark_in(licensed, tmp_path, lambda error: 1 - slope * error).copies
    assert copy.scale == scale and 0.99 < copy.return_kept < 1


def test_a_task_that_cannot_show_so_small_a_loss_gets_the_default_strength(licensed, tmp_path):
    """The copies cost nothing on average, but their returns scatter by a tenth."""
    marks = mark_in(
        licensed, tmp_path, lambda error: 1 + 0.3 * np.sin(1e7 * error * (error > 1e-4))
    )
    assert (marks.copies[0].scale, marks.copies[0].accepted_as) == (1, "tested")


def test_a_strength_that_was_asked_for_is_never_exceeded(licensed, tmp_path):
    mark_in(licensed, tmp_path, lambda error: 1, strength=0.05)
    mark_in(licensed, tmp_path, lambda error: 1, licensees="b")
    assert [copy.scale for copy in load_mark_key(tmp_path).ledger.copies] == [1, 1]


def test_a_costly_watermark_is_weakened_and_still_traced(licensed, tmp_path):
    marks = mark_in(licensed, tmp_path, lambda error: 1 - (error > 0.04))
    assert marks.copies[0].scale < 1 and any("weakened" in x for x in marks.warnings)
    copy = rlaudit.load_policy(tmp_path / "a.safetensors")
    assert rlaudit.trace(tmp_path, copy.act).licensees == ["a"]


def test_a_policy_that_bears_no_watermark_gets_no_copy_even_unchecked(licensed, tmp_path):
    marks = mark_in(licensed, tmp_path / "out", lambda error: error < 1e-4, unchecked=True)
    assert not marks.copies and marks.rejected and not (tmp_path / "out").exists()


def test_a_chaotic_task_gets_the_faint_watermark(licensed, tmp_path):
    marks = mark_in(licensed, tmp_path, lambda error: 1 + 3 * np.sin(1e7 * error * (error > 1e-4)))
    assert marks.copies[0].accepted_as == "faint"
    assert load_mark_key(tmp_path).ledger.copies[0].actions_moved < 0.005
