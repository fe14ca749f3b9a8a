import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete, MultiBinary, MultiDiscrete
from support import box

from rlaudit import evaluate
from rlaudit.core.seeds import Seed
from rlaudit.execution.tasks import executing
from rlaudit.policies.stack import Stack
from rlaudit.training.imitation import Demonstrations, ImitationSettings, imitate
from rlaudit.training.passes import with_fast_passes
from rlaudit.training.ppo import train_ppo
from rlaudit.training.ppo_learner import PPOSettings
from rlaudit.worlds.environment import open_environment
from rlaudit_studies.early_stopping import train_until

SEEDS = Seed(0).split(40)
X = np.random.default_rng(0).normal([5, 0, -3], [10, 0.1, 1], (2000, 3)).astype(np.float32)
Z = (X - X.mean(axis=0)) / X.std(axis=0)
CONTINUOUS = Demonstrations(box(3, bound=99), box(2, bound=50), X, 10 * np.tanh(Z[:, :2]) + 20)


def test_a_stacks_gradients_equal_torchs_own():
    stack, x = Stack.random([3, 8, 2], "relu", SEEDS[:4]), torch.randn(4, 5, 3, requires_grad=True)
    (w0, w1), (b0, b1) = stack.weights, stack.biases
    plain = (x @ w0 + b0).relu() @ w1 + b1
    ours, expected = (
        torch.autograd.grad(y.square().sum(), [x, w0, w1, b0, b1]) for y in (stack(x), plain)
    )
    torch.testing.assert_close(ours, expected)


@pytest.mark.parametrize("activation, size", [("relu", 8), ("tanh", 8), ("relu", 130)])
def test_the_quick_pass_has_the_stacks_outputs_and_gradients(activation, size):
    stack, x = Stack.random([3, size, size, 2], activation, SEEDS[:4]), torch.tensor(Z[:20])
    quick, x = with_fast_passes(stack), x.view(4, 5, 3)
    stack.weights[1].detach().mul_(2)  # as an optimiser does
    ours, expected = (
        (y, *torch.autograd.grad(y.square().sum(), stack.parameters()))
        for y in (quick(x), stack(x))
    )
    assert quick is not stack
    torch.testing.assert_close(ours, expected)


def test_imitators_learn_in_the_units_of_the_data_and_differ_from_each_other():
    population = imitate(CONTINUOUS, ImitationSettings(steps=300), SEEDS[:3])
    actions = population.act(X)
    assert np.abs(actions - CONTINUOUS.actions).mean() < 0.3
    assert not np.allclose(actions[0], actions[1], atol=1e-3)
    np.testing.assert_allclose(population[2].act(X), actions[2], atol=1e-4)


@pytest.mark.parametrize(
    "space, actions",
    [
        (Discrete(3, start=-1), Z.argmax(axis=1) - 1),
        (MultiDiscrete([2, 3]), np.c_[Z[:, 0] > 0, Z.argmax(axis=1)]),
        (MultiBinary(3), Z > 0),
    ],
)
def test_imitators_learn_every_kind_of_choice(space, actions):
    data = Demonstrations(box(3, bound=99), space, X, actions)
    assert np.mean(imitate(data, ImitationSettings(steps=200), SEEDS[:2]).act(X) == actions) > 0.97


def test_imitators_learn_from_images():
    images = np.random.default_rng(0).integers(0, 60, (400, 8, 8, 2), dtype=np.uint8)
    lit = np.arange(400) % 2
    images[np.arange(400), 3, 2 + 3 * lit, 1] = 255
    data = Demonstrations(Box(0, 255, (8, 8, 2), np.uint8), Discrete(2), images, lit)
    population = imitate(data, ImitationSettings(steps=60, batch=32), SEEDS[:2])
    assert np.array_equal(population[1].act(images), lit)
    assert np.array_equal(population.act(images)[1], lit)


def test_an_imitator_depends_on_neither_its_stack_nor_rows_it_was_not_given_nor_the_workers():
    settings, rows = ImitationSettings(steps=50), [np.arange(i, 1000 + i) for i in range(40)]
    with executing(2, None):
        together = imitate(CONTINUOUS, settings, SEEDS, rows)[21]
    others_changed = np.where(np.isin(np.arange(2000), rows[21])[:, None], X, 77)
    data = Demonstrations(box(3, bound=99), box(2, bound=50), others_changed, CONTINUOUS.actions)
    with executing(1, None):
        alone = imitate(data, settings, [SEEDS[21]], [rows[21]])[0]
    np.testing.assert_allclose(alone.act(X), together.act(X), atol=1e-4)


@pytest.mark.parametrize("env", ["CartPole-v1", "Pendulum-v1"])
def test_a_ppo_member_does_not_depend_on_its_stack(env):
    environment, settings = (
        open_environment(env),
        PPOSettings(steps=768, envs=4, rollout=64, epochs=3),
    )
    probe = np.random.default_rng(0).normal(size=(50, *environment.observation_space.shape))
    together = train_ppo(environment, settings, SEEDS[:3]).outputs(probe)
    alone = train_ppo(environment, settings, SEEDS[1:2]).outputs(probe)
    torch.testing.assert_close(alone[0], together[1], atol=1e-4, rtol=0)
    assert (together[0] - together[1]).abs().max() > 0.01


def test_ppo_learns_the_same_from_arrays_as_from_gymnasium():
    settings = PPOSettings(steps=256, envs=4, rollout=32, epochs=2)
    stock = open_environment("CartPole-v1", {"max_episode_steps": 15})
    own = open_environment(lambda: gym.make("CartPole-v1", max_episode_steps=15))
    ours, theirs = (train_ppo(x, settings, SEEDS[:2]).stack.weights[0] for x in (stock, own))
    assert ours.equal(theirs)


@pytest.mark.parametrize("env", ["CartPole-v1", "Pendulum-v1"])
def test_a_member_that_is_done_stops_and_the_others_go_on_unchanged(env):
    environment = open_environment(env, {"max_episode_steps": 15})
    settings, asked = PPOSettings(steps=384, envs=4, rollout=32, epochs=2), []
    policies = train_until(environment, settings, SEEDS[:3], lambda k, _: asked.append(k) or k == 1)
    probe = np.ones((1, *environment.observation_space.shape))
    whole = train_ppo(environment, settings, SEEDS[:3]).outputs(probe)
    same = [x.outputs(probe)[0].allclose(whole[k], atol=1e-5) for k, x in enumerate(policies)]
    assert same == [True, False, True] and asked == [0, 1, 2, 0, 2, 0, 2]


def test_ppo_learns_to_balance():
    population = train_ppo(open_environment("CartPole-v1"), PPOSettings(steps=25_000), SEEDS[:2])
    assert all(evaluate(member, "CartPole-v1").mean_return > 400 for member in population)
