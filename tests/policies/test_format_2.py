"""Stored policies and keys that hold a graph or observe a dictionary. Never change the samples."""

import json

import numpy as np
from safetensors import safe_open
from support import SAMPLES

import rlaudit


def test_a_policy_of_format_2_acts_as_the_module_that_it_came_from():
    policy, state = rlaudit.load_policy(SAMPLES / "policy-2-graph.safetensors"), None
    for door in (2, 1):
        actions, state = policy.step({"door": [door], "goal": [[0.5, -0.5]]}, state)
    np.testing.assert_allclose(actions, [[-0.3657, -0.1458]], atol=1e-4)


def test_a_key_of_format_2_keeps_its_digest_and_its_verdict():
    key = rlaudit.load_key(SAMPLES / "key-2.safetensors")
    assert key.digest == "1b3fb682179c6f34f7daaf1acf1dd016e0b5a1b6023dc5910a85a8c54813e071"
    assert rlaudit.verify(key, key.owner, alpha=0.1).verdict == "finding"


def test_format_1_is_still_written_where_it_suffices(tmp_path):
    for sample, version in (("policy-1-lstm", 1), ("policy-2-graph", 2)):
        rlaudit.save_policy(SAMPLES / f"{sample}.safetensors", tmp_path / sample)
        with safe_open(tmp_path / sample, "numpy") as file:
            assert json.loads(file.metadata()["rlaudit"])["format"] == version
