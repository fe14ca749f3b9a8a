import numpy as np
import pytest
import torch
from gymnasium.spaces import Discrete
from support import box, random_network

from rlaudit import InputError, evaluate, save_policy
from rlaudit.policies.edits import prune
from rlaudit.policies.loading import as_policy


def balance(observations):
    return (observations @ [0.1, 0.5, 10, 2] > 0).astype(int)


def test_a_function_and_a_module_with_logits_play_alike():
    module = torch.nn.Sequential(torch.nn.Dropout(0.9), torch.nn.Linear(4, 2, bias=False))
    module[1].weight.data = torch.tensor([[0, 0, 0, 0], [0.1, 0.5, 10, 2]])
    assert evaluate(balance, "CartPole-v1", episodes=3).returns == [500] * 3
    assert evaluate(module, "CartPole-v1", episodes=3).returns == [500] * 3
    assert module.training


@pytest.mark.parametrize(
    "function, message",
    [
        (lambda x: np.full(len(x), np.nan), "not finite"),
        (lambda x: 0, "batch first"),
        (lambda x: np.full(len(x), 7), "does not fit a choice among 2"),
        (lambda x: np.zeros((len(x), 3)), "an action is a choice among 2"),
        (lambda x: 1 / 0, "ZeroDivisionError"),
    ],
)
def test_a_faulty_function_is_bad_input(function, message):
    with pytest.raises(InputError, match=message):
        evaluate(function, "CartPole-v1")


def test_code_cannot_be_saved_and_a_number_is_no_policy(tmp_path):
    with pytest.raises(InputError, match="is code"):
        save_policy(balance, tmp_path / "policy")
    with pytest.raises(InputError, match="not a policy"):
        as_policy(3)


def test_an_observation_without_a_batch_axis_is_refused_with_both_shapes():
    with pytest.raises(InputError, match=r"\(batch, 4\), but got \(4,\)"):
        random_network(box(4), Discrete(2), 0).act(np.zeros(4))


def test_pruning_zeroes_the_smallest_weights_of_a_copy():
    def weights(policy):
        return torch.cat([x.tensors["weight"].flatten() for x in policy.nodes if x.tensors])

    policy = random_network(box(4), Discrete(2), 0)
    before, after = weights(policy), weights(prune(policy, 0.25))
    assert (after == 0).float().mean() == 0.25
    assert before[after == 0].abs().max() < after[after != 0].abs().min()
    assert (weights(policy) != 0).all()
