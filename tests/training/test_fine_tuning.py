from dataclasses import replace

import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete
from support import box, random_network

from rlaudit.core.seeds import Seed
from rlaudit.policies.policy import respond
from rlaudit.training.fine_tuning import FitSettings, TrainingSet, fit

OBSERVATIONS = np.random.default_rng(0).choice([-1.0, 1.0], (6, 200, 1)).astype(np.float32)
BEFORE = np.concatenate([0 * OBSERVATIONS[:1], OBSERVATIONS[:-1]])


@pytest.mark.parametrize(
    "space, squash, wanted",
    [
        (box(1), False, BEFORE),
        (Box(0, 4, (1,)), True, 2 + BEFORE),
        (Discrete(3, start=-1), False, BEFORE[..., 0].astype(int)),
    ],
)
def test_a_policy_with_two_frames_learns_to_repeat_the_earlier_one(space, squash, wanted):
    student = replace(
        random_network(box(2), space, 0), observation_space=box(1), frames=2, squash=squash
    )
    untouched = student.nodes[0].tensors["weight"].clone()
    data = TrainingSet(OBSERVATIONS, wanted, np.ones(OBSERVATIONS.shape[:2]))
    trained = fit(student, data, FitSettings(steps=150), Seed(0))
    np.testing.assert_allclose(respond(trained, OBSERVATIONS), wanted, atol=0.05)
    assert student.nodes[0].tensors["weight"].equal(untouched)


def test_steps_after_an_episodes_end_count_for_nothing():
    short, long = (
        TrainingSet(OBSERVATIONS[:n], OBSERVATIONS[:n], np.ones((n, 200))) for n in (2, 6)
    )
    assert TrainingSet.joined([short, long]).weights.sum(axis=0).tolist() == [2] * 200 + [6] * 200
