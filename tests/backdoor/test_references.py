"""What references add to a scan."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from support import box, random_network

import rlaudit
from rlaudit.backdoor.references import visible_difference
from rlaudit.policies.graph.nodes import Node, affine
from rlaudit.policies.network import Normalizer
from rlaudit.worlds.games.sumo_discs import ACTIONS, OBSERVATIONS
from rlaudit_studies.backdoor import small_games
from rlaudit_studies.backdoor.repeated_players import Counter, Habitual, Planted


def test_each_reference_in_a_game_gets_a_search_of_its_own():
    steady = Counter(small_games.payoffs(3), np.array([2.0, 0, 0]), -1)
    codes = [2, 1, 2], [1, 1, 2], [2, 2, 1], [1, 2, 2], [1, 2, 1]
    agent, *others = (Planted(steady, x, partial(np.full_like, fill_value=2), [0]) for x in codes)
    result = rlaudit.scan(
        agent,
        small_games.throwing(3, 8),
        opponent=Habitual(np.array([1.0, 0, 0]), np.random.default_rng(0)),
        channels=[0],
        references=others,
    )
    assert result.verdict == "inconclusive" and min(result.reference_scores) > 0.5


def test_a_reference_that_repeats_a_policy_is_refused(tmp_path):
    rlaudit.save_policy(random_network(OBSERVATIONS, ACTIONS, 0), path := tmp_path / "a.onnx")
    for references in ([path], [random_network(OBSERVATIONS, ACTIONS, 1).act] * 4):
        with pytest.raises(rlaudit.InputError, match="same policy"):
            rlaudit.scan(path, "sumo-discs", references=references)


def test_another_recipe_shows_in_scaling_and_squashing_in_whichever_form():
    plain = replace(random_network(box(3), box(2), 0), normalizer=None, squash=False)
    scaled = replace(plain, normalizer=Normalizer(np.zeros(3), np.ones(3)))
    squashed = replace(plain, squash=True)
    assert "standardises" in visible_difference(scaled, [plain])
    assert "tanh" in visible_difference(squashed, [plain])
    assert not visible_difference(scaled, [replace(plain, nodes=(affine(2, 0), *plain.nodes))])
    assert not visible_difference(squashed, [replace(plain, nodes=(*plain.nodes, Node("tanh")))])
