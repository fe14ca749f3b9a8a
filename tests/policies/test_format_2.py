"""Stored policies and keys that hold a graph or observe a dictionary. Never change the samples."""

import json

import numpy as np
import pytest
from safetensors import safe_open
from support import SAMPLES

import rlaudit
from rlaudit.policies.formats.native import to_record


def test_a_policy_of_format_2_acts_as_the_module_that_it_came_from():
    policy, state = rlaudit.load_policy(SAMPLES / "policy-2-graph.safetensors"), None
    for door in (2, 1):
        actions, state = policy.step({"door": [door], "goal": [[0.5, -0.5]]}, state)
    np.testing.assert_allclose(actions, [[-0.3657, -0.1458]], atol=1e-4)


def test_a_key_of_format_2_keeps_its_digest_and_its_verdict():
    key = rlaudit.load_key(SAMPLES / "key-2.safetensors")
    assert key.digest == "1b3fb682179c6f34f7daaf1acf1dd016e0b5a1b6023dc5910a85a8c54813e071"
    assert rlaudit.verify(key, key.owner, alpha=0.1).verdict == "finding"


@pytest.mark.parametrize("sample", ["policy-1-lstm", "policy-2-graph"])
def test_an_old_policy_is_saved_in_the_newest_format_with_the_same_content(sample, tmp_path):
    old = rlaudit.load_policy(SAMPLES / f"{sample}.safetensors")
    rlaudit.save_policy(old, tmp_path / sample)
    with safe_open(tmp_path / sample, "numpy") as file:
        assert json.loads(file.metadata()["rlaudit"])["format"] == 3
    before, after = to_record(old), to_record(rlaudit.load_policy(tmp_path / sample))
    assert after.header["layers"] == before.header["layers"]
    np.testing.assert_equal(after.arrays, before.arrays)
