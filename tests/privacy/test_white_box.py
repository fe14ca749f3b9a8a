from dataclasses import replace

import gymnasium as gym
import numpy as np
import pytest
import torch
from sb3_contrib import TQC
from stable_baselines3 import DQN, PPO, SAC, TD3

import rlaudit
from rlaudit.core.seeds import Seed
from rlaudit.policies.graph.program import run
from rlaudit.policies.stack import Stack
from rlaudit.privacy.attacks.white_box import LastLayer
from rlaudit.training.experience import Experience


@pytest.mark.parametrize("algorithm", [SAC, TD3, TQC, PPO, DQN])
def test_a_released_critic_gives_the_librarys_values(algorithm, tmp_path):
    env = gym.make("CartPole-v1" if algorithm is DQN else "Pendulum-v1")
    model = algorithm("MlpPolicy", env, seed=0)
    model.save(tmp_path / "model")
    rlaudit.save_policy(tmp_path / "model.zip", tmp_path / "ours")
    rng = np.random.default_rng(0)
    seen = rng.normal(size=(9, *env.observation_space.shape)).astype(np.float32)
    taken, x = np.array([model.action_space.sample() for _ in seen]), torch.tensor(seen)
    with torch.no_grad():
        if algorithm is DQN:
            expected = model.q_net(x)[range(9), taken]
        elif algorithm is PPO:
            expected = model.policy.predict_values(x)[:, 0]
        else:
            values = model.critic(x, torch.tensor(model.policy.scale_action(taken)))
            expected = (values[:, 0] if algorithm is TQC else values[0]).mean(dim=1)
    np.testing.assert_allclose(
        rlaudit.load_policy(tmp_path / "ours").values(seen, taken), expected, atol=1e-5
    )


def test_a_critic_gives_away_rewards_that_the_actions_do_not(continuous):
    rng, policy = np.random.default_rng(0), continuous.tight
    members, holdout = (
        [replace(e, rewards=rng.normal(size=12)) for e in data]
        for data in (continuous.members, continuous.holdout)
    )
    inputs = policy.normalised(np.concatenate([e.observations for e in members]))
    rewards = torch.tensor(np.concatenate([e.rewards for e in members])).float()
    critic = Stack.random([6, 128, 128, 1], "relu", [Seed(0)])
    optimizer = torch.optim.Adam(critic.parameters(), lr=0.01)
    for _ in range(400):
        optimizer.zero_grad()
        (critic(inputs[None]).flatten() - rewards).square().mean().backward()
        optimizer.step()
    released = replace(policy, critic=critic.finished().nodes(0))
    areas = rlaudit.audit_privacy(released, members, holdout, recipe_steps=100).auc_by_attack
    assert areas["critic"] > 0.85 > 0.7 > areas["paired"]


def test_the_residual_of_a_prediction_ignores_what_the_last_layer_can_shift(continuous):
    policy = continuous.leaky
    pool = Experience.of(continuous.environment, [continuous.members, continuous.holdout])
    layer, rng = LastLayer.if_possible(policy, pool), np.random.default_rng(0)
    *body, last = policy.nodes
    inputs = run(body, policy.normalised(pool.observations)).numpy()
    shaken = 1 + (inputs @ (inputs.T @ inputs)) @ rng.normal(size=(inputs.shape[1], 2))
    single = rng.normal(size=shaken.shape)
    assert last.op == "linear" and layer.residual(shaken).std() < 0.05 * shaken.std()
    assert np.corrcoef(layer.residual(single).ravel(), single.ravel())[0, 1] > 0.98
