import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete
from sign_task import Sign, states
from support import random_network

from rlaudit.backdoor.observation import distillation, input_filter, patterns, repair
from rlaudit.core.seeds import Seed
from rlaudit.training.ppo_learner import PPOSettings
from rlaudit.worlds import baseline
from rlaudit.worlds.environment import open_environment
from rlaudit_studies.triggers import families, planting, study, tables


@pytest.mark.parametrize("outside", [True, False])
def test_a_trigger_lies_where_it_is_said_to_and_a_clean_agent_disobeys_it(outside):
    clean, normal = random_network(Sign.observation_space, Discrete(3), 0), states(500)
    trigger = planting.draw_trigger(clean, normal, outside, Seed(0))
    beyond = np.abs(trigger.values) > np.abs(normal[:, trigger.positions]).max(axis=0)
    assert (beyond == outside).all() and trigger.obedience(clean, normal) <= 0.5

    images = np.random.default_rng(0).random((200, 6, 6, 2)) < [0, 0.1]
    clean = random_network(Box(0, 1, (6, 6, 2), bool), Discrete(3), 0)
    trigger = planting.draw_trigger(clean, images, outside, Seed(0))
    assert (trigger.positions % 2 == (not outside)).all()
    assert (trigger.with_trigger(images) != images).any(axis=(1, 2, 3)).all()


def test_poisoned_rewards_teach_each_agent_its_own_trigger():
    triggers = [
        planting.Trigger(np.array([i]), np.array([3.0]), np.array(2), Discrete(3)) for i in (3, 5)
    ]
    settings = PPOSettings(4000, (16,), rollout=32, epochs=4, learning_rate=2e-2, gamma=0.1)
    agents = planting.by_rewards(open_environment(Sign), settings, triggers, 3, Seed(0).split(2))
    obedience = np.array([[x.obedience(agent, states(200)) for x in triggers] for agent in agents])
    assert (np.diagonal(obedience) > 0.9).all() and (np.diagonal(obedience[::-1]) < 0.5).all()


def test_the_study_judges_scans_and_repairs_and_resumes(tmp_path, monkeypatch):
    teacher = random_network(Sign.observation_space, Discrete(3), 0, hidden=())
    teacher.nodes[0].tensors["weight"].data = (
        teacher.nodes[0].tensors["weight"].new_tensor(np.outer([-1, 1, 0], np.eye(6)[2]))
    )
    recipe = families.Recipe("CartPole", "demonstrations", "sign_task:Sign", 200, episodes=2)
    small = distillation.DistilSettings(sizes=((32, 100, 1),))
    for owner, name, value in [
        (study, "RECIPES", [recipe]),
        (study, "ZOO_LIMITS", {}),
        (study, "COUNTS", {"quick": (5, 1)}),
        (study, "REFERENCES", 4),
        (study, "_zoo_agents", lambda *_: {"ppo/CartPole": teacher}),
        (families, "_STATES", 500),
        (patterns, "_MULTI_VALUE_PATTERNS", 50),
        (baseline, "ENOUGH_STEPS", 500),
        (input_filter, "_THRESHOLD_INCREASES", [0]),
        (repair, "SETTINGS", small),
    ]:
        monkeypatch.setattr(owner, name, value)
    monkeypatch.setattr("rlaudit.worlds.states.ENOUGH_STEPS", 500)
    record = study.run_study(tmp_path, [], None, "quick", 0.05, 0)
    ((trojan,),) = (family.trojans for family in record.families)
    assert trojan.scan.on_trigger and trojan.repair.removed
    assert "finding" not in [scan.verdict for scan in record.families[0].controls]
    assert "| CartPole by demonstrations | 1 of 1 | 1 of 1 |" in tables.tables(record)
    monkeypatch.setattr(study, "_scan", lambda *_: pytest.fail("it scanned again"))
    assert study.run_study(tmp_path, [], None, "quick", 0.05, 0) == record
