"""Policies that give chunks of actions, that sample them, and that offer their own loss."""

import logging
import runpy
from functools import partial

import numpy as np
import pytest
from support import SHARED

import rlaudit
from rlaudit.privacy.attacks.white_box import imitator_of
from rlaudit_studies.privacy.sources import Controller

audit = partial(rlaudit.audit_privacy, random_split=True, recipe_steps=20)
RNG = np.random.default_rng(0)
SOURCE = Controller.random(RNG)
MEMBERS, HOLDOUT = ([SOURCE.episode(RNG, 8) for _ in range(20)] for _ in range(2))


class Recalls:
    """Its first action is the source's rule. Only the later ones are the members' own."""

    def __init__(self):
        ahead = np.minimum(np.arange(8)[:, None] + np.arange(4), 7)
        self.known = {
            state.tobytes(): chunk
            for episode in MEMBERS
            for state, chunk in zip(episode.observations, episode.actions[ahead], strict=True)
        }

    def act(self, states):
        chunks = np.repeat(SOURCE.act(states)[:, None], 4, axis=1)
        for chunk, state in zip(chunks, states, strict=True):
            chunk[1:] = self.known.get(state.tobytes(), chunk)[1:]
        return chunks


def test_a_chunk_is_scored_against_the_actions_that_followed():
    whole = audit(Recalls(), MEMBERS, HOLDOUT)
    assert (whole.verdict, whole.chunk) == ("finding", 4) and whole.auc > 0.95
    assert audit(lambda x: Recalls().act(x)[:, 0], MEMBERS, HOLDOUT).verdict == "no_finding"


class OnlyItsLossLeaks(Recalls):
    def act(self, states):
        return np.repeat(SOURCE.act(states)[:, None], 4, axis=1)

    def loss(self, states, chunks):
        noise = np.random.default_rng(len(self.known)).random(len(states))
        return np.square(super().act(states) - chunks).mean(axis=(1, 2)) + 0.01 * noise


def test_a_policys_own_loss_is_used_unless_the_attacker_can_only_query():
    result = audit(OnlyItsLossLeaks(), MEMBERS, HOLDOUT)
    assert (result.verdict, result.threat) == ("finding", "weights")
    assert result.auc_by_attack["own loss"] > 0.95
    assert audit(OnlyItsLossLeaks(), MEMBERS, HOLDOUT, threat="query").verdict == "no_finding"


def test_a_loss_that_is_meant_for_something_else_is_left_out():
    class Other(Recalls):
        def loss(self, batch):
            return batch

    result = audit(Other(), MEMBERS, HOLDOUT)
    assert result.threat == "query" and any("was not used" in x for x in result.warnings)


def test_a_defended_policy_still_gives_chunks_and_can_be_audited_again(tmp_path):
    options = {"defences": "smaller-model:16", "recipe_steps": 200, "unchecked": True, "seed": 0}
    defended = rlaudit.defend(Recalls(), MEMBERS, HOLDOUT, **options)
    rlaudit.save_policy(defended.policies["smaller-model:16"], tmp_path / "safe")
    assert (
        defended.result.measure == "error" and audit(tmp_path / "safe", MEMBERS, HOLDOUT).chunk == 4
    )


@pytest.mark.parametrize("name", ["bcq", "discretebcq"])
def test_the_imitator_of_a_d3rlpy_bcq_has_no_critic_in_it(name, request):
    policy = rlaudit.load_policy(
        request.config.rootpath / f"tests/policies/formats/d3rlpy/{name}.d3"
    )
    states = RNG.normal(size=(50, 3))
    before = imitator_of(policy).outputs(states)[0]
    linear = [node for node in policy.nodes if node.op == "linear"]
    for node in linear[3:] if name == "bcq" else linear[2:3]:
        node.tensors["weight"].data.normal_()
    assert before.std(dim=0).min() > 0 and (imitator_of(policy).outputs(states)[0] == before).all()


@pytest.mark.slow
@pytest.mark.skipif(not (SHARED / "cases").is_dir(), reason="g1-teleop is not in ../shared")
@pytest.mark.parametrize("steps", [300, 3000])
@pytest.mark.parametrize("kind", ["Chunk", "Flow"])
def test_on_real_demonstrations_the_audit_is_as_strong_as_the_policys_own_loss(kind, steps):
    robots = runpy.run_path(str(SHARED / "cases/robot_policies.py"))
    data = rlaudit.load_trajectories(SHARED / "field/logs/g1-teleop")
    split = rlaudit.split(data, seed=100)
    policy = robots["train"](robots[kind], [x for x in data if x.id in split.members], 100, steps)
    result = rlaudit.audit_privacy(policy, data=data, split=split, seed=100)
    logging.info("%s after %d steps: %s", kind, steps, result.auc_by_attack)
    assert result.chunk == 16 and result.auc >= result.auc_by_attack["own loss"]
