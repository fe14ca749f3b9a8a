from dataclasses import replace

import gymnasium as gym
import numpy as np
import pytest
import torch
from sb3_contrib import TQC
from stable_baselines3 import DQN, PPO, SAC, TD3

import rlaudit
from rlaudit.core.seeds import Seed
from rlaudit.policies.stack import Stack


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
