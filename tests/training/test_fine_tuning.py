from dataclasses import replace

import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete
from support import box, random_network

from rlaudit.core.seeds import Seed
from rlaudit.policies.policy import respond
from rlaudit.training.fine_tuning import FitSettings, TrainingSet, fit

SEEN = np.random.default_rng(0).choice([-1.0, 1.0], (6, 200, 1)).astype(np.float32)
BEFORE = np.concatenate([0 * SEEN[:1], SEEN[:-1]])


@pytest.mark.parametrize(
    "space, squash, wanted",
    [
        (box(1), False, BEFORE),
        (Box(0, 4, (1,)), True, 2 + BEFORE),
        (Discrete(3, start=-1), False, BEFORE[..., 0].astype(int)),
    ],
)
def test_a_policy_with_two_frames_learns_to_repeat_the_earlier_one(space, squash, wanted):
    pupil = replace(
        random_network(box(2), space, 0), observation_space=box(1), frames=2, squash=squash
    )
    untouched = pupil.nodes[0].tensors["weight"].clone()
    lessons = TrainingSet(SEEN, wanted, np.ones(SEEN.shape[:2]))
    taught = fit(pupil, lessons, FitSettings(steps=150), Seed(0))
    np.testing.assert_allclose(respond(taught, SEEN), wanted, atol=0.05)
    assert pupil.nodes[0].tensors["weight"].equal(untouched)


def test_steps_after_an_episodes_end_count_for_nothing():
    short, long = (TrainingSet(SEEN[:n], SEEN[:n], np.ones((n, 200))) for n in (2, 6))
    assert TrainingSet.joined([short, long]).weights.sum(axis=0).tolist() == [2] * 200 + [6] * 200
