"""Strangers who have good reason to resemble the owner."""

from dataclasses import replace

import numpy as np
import pytest
from gymnasium.spaces import Discrete
from support import box, random_network

import rlaudit
from rlaudit.core.seeds import Seed
from rlaudit.ownership.fingerprint.common_seed import common_seed
from rlaudit.ownership.fingerprint.formulas import is_formula
from rlaudit.ownership.fingerprint.wrapper_code import detect_wrapper_code
from rlaudit.policies.edits import prune
from rlaudit.policies.graph.nodes import Node
from rlaudit.policies.loading import as_policy
from rlaudit.policies.network import Normalizer
from rlaudit.training.imitation import ImitationSettings
from rlaudit.worlds.states import states_for
from rlaudit_studies.calibration import ownership_parts
from rlaudit_studies.ownership.clones import ROBOT, Recipe, clone, source_for, swing_up

STATES = np.random.default_rng(0).normal(size=(2000, 3)).astype(np.float32)
WEIGHTS = np.array([[1.0, -0.5], [0.3, 2.0], [-1.0, 0.7]])


def test_at_default_settings_clones_are_cleared_and_a_copy_is_found(full_imitators):
    source = source_for(ROBOT, Seed(0))
    recording, recipe = source.record(Seed(1)), Recipe((128, 128), "relu", True, True, False, 2e-3)
    owner, *strangers = clone(source, [recording] * 3, recipe, Seed(2))
    key = rlaudit.fingerprint(owner, states=recording, seed=0)
    assert {rlaudit.verify(key, x).verdict for x in (*strangers, source.teacher)} == {"no_finding"}
    assert {rlaudit.lineage(owner, x).verdict for x in strangers} == {"no_finding"}
    copy = prune(owner, 0.25)
    assert rlaudit.verify(key, copy).verdict == rlaudit.lineage(owner, copy).verdict == "finding"
    found = rlaudit.verify(key, copy.act)
    assert found.verdict == "finding" and "128 x 128, relu" in " ".join(found.ruled_out)


@pytest.mark.parametrize(
    "policy, formula",
    [
        (lambda x: np.clip(x @ WEIGHTS, -2, 2), True),
        (lambda x: np.tanh(x @ WEIGHTS), True),
        (lambda x: (x @ WEIGHTS[:, 0] > 0.1).astype(int), True),
        (swing_up, True),
        (random_network(box(3), box(2, bound=9), 0), False),
        (random_network(box(3), box(2, bound=9), 0).act, False),
        (random_network(box(3), Discrete(3), 0), False),
    ],
)
def test_a_formula_is_told_from_a_network_by_its_actions(policy, formula):
    owner, states = states_for(as_policy(policy), Seed(0), states=STATES)
    assert is_formula(owner, states, Seed(0)) == formula


def test_a_linear_owner_is_told_to_use_a_watermark():
    key = rlaudit.fingerprint(lambda x: x @ WEIGHTS, states=STATES, seed=0)
    result = rlaudit.verify(key, lambda x: x @ (WEIGHTS + 0.01))
    assert result.verdict == "inconclusive" and "rlaudit mark" in result.power
    assert "no fingerprint" in key.describe().summary


@pytest.mark.parametrize("seed, recognised", [(42, 42), (1234, 1234), (2**40 + 987_654, None)])
def test_initial_weights_from_a_common_seed_are_recognised(seed, recognised):
    source = source_for(ROBOT, Seed(0))
    recipe = Recipe((32,), "tanh", False, False, False, 1e-3, steps=100)
    (owner,) = clone(source, [source.record(Seed(1))], recipe, Seed(2), start=seed)
    assert common_seed(owner) == recognised


def test_pruning_does_not_make_a_briefly_trained_run_from_the_same_seed_a_copy():
    seeds = Seed(1).split(11)
    source = source_for(ROBOT, seeds[6])
    recipe = Recipe((64, 64), "relu", True, False, False, 1e-4, steps=300)
    owner, other = clone(
        source, [source.record(x) for x in seeds[7:9]], recipe, seeds[10], 2**33 + 5
    )
    for share in (0.5, 0.8):
        assert rlaudit.lineage(owner, prune(other, share)).verdict == "inconclusive"
        assert rlaudit.lineage(owner, prune(owner, share)).verdict == "finding"


WRAPPERS = {
    "": lambda act, x: np.tanh(act(x.clip(-10, 10))),
    "jump": lambda act, x: np.where(np.abs(x).max(1, keepdims=True) > 3, -x @ WEIGHTS, act(x)),
    "clips": lambda act, x: act(x.clip(-2, 2)),
    "periodic": lambda act, x: np.cos(x) @ WEIGHTS + act(x) / 4,
    "periodic or": lambda act, x: np.clip(np.cos(x) @ WEIGHTS + act(x) / 4, -3, 3),
}


@pytest.mark.parametrize("activation", ["relu", "tanh"])
@pytest.mark.parametrize("sign", WRAPPERS)
def test_code_around_a_network_is_noticed(sign, activation):
    network = random_network(box(3), box(2, bound=np.inf), 0, activation=activation)
    code = as_policy(lambda x: WRAPPERS[sign](network.act, x))
    found = detect_wrapper_code(*states_for(code, Seed(0), states=STATES), 2.0, Seed(0))
    assert sign in found if sign else not found


def test_a_stranger_behind_the_owners_safety_filter_is_not_accused():
    def filtered(seed):
        network = random_network(box(3), box(2, bound=np.inf), seed)
        return lambda x: np.where(
            np.abs(x).max(1, keepdims=True) > 2, np.sin(x) @ WEIGHTS, network.act(x)
        )

    key = rlaudit.fingerprint(filtered(0), states=STATES, seed=0)
    stranger, copy = (rlaudit.verify(key, filtered(seed)) for seed in (1, 0))
    assert stranger.comparisons[0].score > stranger.comparisons[0].bar
    assert (stranger.verdict, copy.verdict) == ("inconclusive", "finding")
    assert "network alone" in stranger.power and "network alone" in key.describe().summary


def test_code_inside_a_policys_graph_is_noticed():
    network = random_network(box(3), box(2, bound=np.inf), 0)
    limits = Node("hardtanh", options={"min_val": -2.0, "max_val": 2.0})
    owner = replace(network, nodes=(limits, *network.nodes))
    assert "clips" in detect_wrapper_code(*states_for(owner, Seed(0), states=STATES), 2.0, Seed(0))


@pytest.mark.parametrize("group", [3, 4, 5], ids=["a model", "a safety filter", "limits"])
def test_strangers_who_choose_inside_one_vendors_code_are_not_accused(group, monkeypatch, tmp_path):
    monkeypatch.setattr(ownership_parts, "_TEAMS", 2)
    cases = ownership_parts.FAMILIES[1].run(Seed(0, (1, group)), 0.01, tmp_path)
    assert next(iter(cases)).verdict != "finding"


def test_a_choice_needs_a_close_match_unless_the_log_is_known_to_be_as_wide_as_training():
    network = random_network(box(3), Discrete(3), 0)
    for width, low_coverage in ((None, True), (5.0, True), (1.0, False)):
        scale = width and Normalizer(np.zeros(3), np.full(3, width))
        key = rlaudit.fingerprint(replace(network, normalizer=scale), states=STATES, seed=0)
        assert key.evidence.low_coverage == low_coverage == ("--env" in key.describe().summary)


@pytest.mark.slow
@pytest.mark.parametrize("group", [1, 4], ids=["continuous", "discrete"])
def test_students_of_one_teacher_are_not_accused_under_low_state_coverage(
    group, monkeypatch, tmp_path, full_imitators
):
    monkeypatch.setattr(ownership_parts, "_TEAMS", 3)
    cases = ownership_parts.FAMILIES[0].run(Seed(0, (0, group)), 0.01, tmp_path)
    assert [case.verdict for case in cases] == ["inconclusive"] * 2


@pytest.mark.slow
def test_students_who_learn_a_simple_teacher_almost_exactly_are_not_accused(
    monkeypatch, full_imitators
):
    monkeypatch.setattr(ownership_parts, "_TEAMS", 2)
    teacher = random_network(box(8), box(2, bound=3), 0, hidden=(12,), activation="relu")
    settings = ImitationSettings((48, 48), "relu", 2400, 64, 1e-2)
    owner, stranger = ownership_parts._students(teacher, settings, Seed(0))
    key = rlaudit.fingerprint(owner, states=Seed(1).rng().normal(size=(4000, 8)), seed=0)
    result = rlaudit.verify(key, stranger.act)
    assert result.comparisons[0].score > 0.8 and key.evidence.student_score > key.evidence.floor
    assert result.verdict == "inconclusive"
