"""Stored policies with memory, masks and noise, and our exports. Never change the samples."""

import numpy as np
import pytest
from support import SAMPLES

import rlaudit
from rlaudit.policies.policy import respond


def test_a_policy_of_format_3_acts_as_the_module_that_it_came_from():
    policy, state = rlaudit.load_policy(SAMPLES / "policy-3-fed.safetensors"), None
    seen, rng = [[0.5, -0.5, 1]], np.random.default_rng(0)
    for _ in range(2):
        actions, state = policy.step(seen, state, mask=[[1, 0, 1]], rng=rng)
    np.testing.assert_allclose(actions, [[0.4975, 0, -1.3113]], atol=1e-4)
    np.testing.assert_allclose(policy.act(seen), [[0.6374, 1.1951, -1.8936]], atol=1e-4)


def test_weights_that_layers_share_stay_shared():
    policy = rlaudit.load_policy(SAMPLES / "policy-3-fed.safetensors").trainable()
    first, second, _ = (node.tensors["weight"] for node in policy.nodes if node.op == "linear")
    assert first is second


@pytest.mark.parametrize("name", ["export-1.onnx", "export-1.pt"])
def test_an_export_of_format_1_keeps_its_spaces_and_its_actions(name):
    export, policy = (rlaudit.load_policy(SAMPLES / x) for x in (name, "policy-1-lstm.safetensors"))
    assert export.observation_space == policy.observation_space and not export.origin.warnings
    assert export.action_space == policy.action_space
    seen = np.random.default_rng(0).normal(0, 9, (5, 8, 3))
    np.testing.assert_array_equal(respond(export, seen), respond(policy, seen))
