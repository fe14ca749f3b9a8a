"""A watermark's energy goes to the actions where it costs the least return."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from support import box

import rlaudit
from rlaudit import Trajectory
from rlaudit.ownership.marks.key import load_mark_key
from rlaudit.ownership.marks.shaping import action_weights

UNEVEN = np.array([16, 16, 1, 1, 1, 1])


class Tracking(gym.Env):
    """It charges a price for each action's squared difference from the owner's."""

    observation_space = box(12, bound=50)
    action_space = box(6, bound=50)
    STEPS = 5

    def __init__(self, owner, prices):
        self.owner = owner
        self.prices = prices

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.states = self.np_random.normal(size=(self.STEPS + 1, 12)).astype(np.float32)
        self.wanted = self.owner.act(self.states)
        self.age = 0
        return self.states[0], {}

    def step(self, action):
        reward = 1 - float(self.prices @ np.square(action - self.wanted[self.age]))
        self.age += 1
        return self.states[self.age], reward, False, self.age == self.STEPS, {}


@pytest.fixture
def mark(licensed, tmp_path):
    """It gives the key's folder. The prices are for differences in standard deviations."""
    variances = licensed.owner.act(licensed.states).var(axis=0)

    def run(name, prices, licensees="a", **more):
        env = partial(Tracking, licensed.owner, prices / variances)
        settings = {"states": licensed.states, "licensees": licensees, "slots": 5, **more}
        with rlaudit.running(workers=1):
            rlaudit.mark(licensed.owner, env, out=tmp_path / name, **settings)
        return tmp_path / name

    return run


def sizes_in(folder):
    return load_mark_key(folder).design.bases["behaviour"].sizes


def test_an_equally_large_watermark_costs_less_and_is_traced(licensed, mark):
    even = mark("even", UNEVEN, licensees="a", strength=0.05, episodes=0, unchecked=True)
    shaped = mark("shaped", UNEVEN)
    own = licensed.owner.act(licensed.states)

    def mean_squares(folder):
        copies = map(load_mark_key(folder).marked_network, range(5))
        return np.square([copy.act(licensed.states) - own for copy in copies]).mean(axis=(0, 1))

    before, after = mean_squares(even), mean_squares(shaped)
    prices = UNEVEN / own.var(axis=0)
    assert after.sum() == pytest.approx(before.sum(), rel=0.2)
    assert prices @ after < 0.5 * prices @ before
    copy = rlaudit.load_policy(shaped / "a.safetensors")
    log = [Trajectory(licensed.states, copy.act(licensed.states))]
    for suspect in (shaped / "a.safetensors", copy.act, log):
        assert rlaudit.trace(shaped, suspect).licensees == ["a"]


def test_a_watermark_stays_even_if_its_strength_is_given_or_nothing_costs(mark):
    untested = sizes_in(mark("untested", UNEVEN, episodes=0, strength=0.05, unchecked=True))
    assert sizes_in(mark("given", UNEVEN, strength=0.05)) == pytest.approx(untested)
    assert sizes_in(mark("free", 0 * UNEVEN)) == pytest.approx(untested)


def test_the_commitment_covers_the_weights_and_later_copies_keep_them(mark):
    first = load_mark_key(mark("first", UNEVEN, seed=1))
    other = load_mark_key(mark("other", UNEVEN[::-1], seed=1))
    later = load_mark_key(mark("first", UNEVEN[::-1], licensees="b"))
    assert first.terms == other.terms and first.commitment != other.commitment
    assert later.commitment == first.commitment and len(later.ledger.copies) == 2


@pytest.mark.parametrize("seed", range(5))
def test_no_costs_enlarge_the_total_change_or_more_than_double_an_action(seed):
    rng = np.random.default_rng(seed)
    costs = np.r_[0, rng.lognormal(-3, 4, 11)]
    variances = np.r_[rng.lognormal(0, 3, 11), 0]
    weights = action_weights(costs, variances)
    assert np.average(np.square(weights), weights=variances) <= 1 + 1e-9
    assert weights.min() >= 0.25 and weights.max() <= 2
    assert (np.diff(weights[np.argsort(costs)]) <= 0).all()
