"""Masks, sampling and chunks, for networks and for code alike."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from gymnasium.spaces import Discrete, MultiBinary, MultiDiscrete
from support import box, random_network

import rlaudit
from rlaudit.policies.graph.nodes import affine
from rlaudit.policies.live import with_spaces, wrap_live
from rlaudit.policies.network import Network

LOGITS = np.log([0.1, 0.2, 0.7])


def choosers():
    """Both take their observations for logits."""
    network = Network(box(3, bound=9), Discrete(3), (affine(1, 0),))
    return network, with_spaces(wrap_live(lambda x: x), box(3, bound=9), Discrete(3))


@pytest.mark.parametrize("policy", choosers())
def test_the_best_legal_action_is_taken(policy):
    masks = [[1, 1, 1], [1, 1, 0], [1, 0, 0]]
    assert policy.act(np.tile(LOGITS, (3, 1)), mask=masks).tolist() == [2, 1, 0]
    for mask, message in (([[0, 0, 0]], "no legal action"), ([[1, 1]], r"need \(1, 3\)")):
        with pytest.raises(rlaudit.InputError, match=message):
            policy.act(LOGITS[None], mask=mask)


@pytest.mark.parametrize("policy", choosers())
def test_samples_follow_the_softmax_over_legal_actions(policy):
    logits, rng = np.tile(LOGITS, (6000, 1)), np.random.default_rng(0)
    for mask, expected in (([1, 1, 1], [0.1, 0.2, 0.7]), ([1, 1, 0], [1 / 3, 2 / 3, 0])):
        actions, _ = policy.step(logits, mask=np.tile(mask, (6000, 1)), rng=rng)
        np.testing.assert_allclose(np.bincount(actions, minlength=3) / 6000, expected, atol=0.02)


def test_masks_of_several_choices_and_of_switches_lie_end_to_end():
    several = Network(box(4), MultiDiscrete([2, 2]), (affine(1, 0),))
    assert several.act([[0, 1, 0, 1]], mask=[[1, 0, 1, 1]]).tolist() == [[0, 1]]
    switches = Network(box(3), MultiBinary(3), (affine(1, 0),))
    assert switches.act([[1, -1, 1]], mask=[[1, 0, 0, 1, 1, 1]]).tolist() == [[0, 1, 1]]


def test_code_gets_the_mask_and_the_generator_under_its_own_keywords():
    def act(observations, action_masks, rng=None):
        return action_masks.argmax(axis=1) + (rng is not None)

    policy = with_spaces(wrap_live(act), box(1), Discrete(3))
    assert policy.act([[0]], mask=[[0, 1, 1]]) == 1
    assert policy.step([[0]], mask=[[0, 1, 1]], rng=np.random.default_rng(0))[0] == 2


def test_a_chunk_is_planned_whole_and_played_by_its_first_action(tmp_path):
    x = np.random.default_rng(0).normal(size=(5, 3)).astype(np.float32)
    flat = random_network(box(3), box(8, bound=9), 0)
    chunked = replace(flat, action_space=box(2, bound=9), chunk=4)
    rlaudit.save_policy(chunked, tmp_path / "chunked")
    code = wrap_live(lambda x: torch.tensor(flat.act(x)).view(-1, 4, 2))
    for policy in (
        rlaudit.load_policy(tmp_path / "chunked"),
        with_spaces(code, box(3), box(2, bound=9)),
    ):
        np.testing.assert_allclose(policy.plan(x)[0], flat.act(x).reshape(5, 4, 2))
        np.testing.assert_allclose(policy.act(x), flat.act(x)[:, :2])
    assert flat.plan(x)[0].shape == (5, 1, 8)
