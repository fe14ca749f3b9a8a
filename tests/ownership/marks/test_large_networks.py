"""Networks of millions of weights are watermarked on fewer states, and read in blocks of rows."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import rlaudit
from rlaudit.core.seeds import Seed
from rlaudit.ownership.marks import weight_code
from rlaudit.ownership.marks.basis import whitening
from rlaudit.ownership.marks.key import fixed_secret, load_mark_key
from rlaudit.policies.edits import with_weights
from rlaudit.policies.network import Network
from rlaudit.policies.spaces import unbounded
from rlaudit.policies.stack import Stack


def dense(*sizes):
    nodes = Stack.random(sizes, "relu", [Seed(0)]).finished().nodes(0)
    return Network(unbounded(sizes[:1]), unbounded(sizes[-1:]), nodes)


@pytest.fixture(scope="module")
def marked(tmp_path_factory):
    folder = tmp_path_factory.mktemp("large")
    states = np.random.default_rng(0).standard_normal((300, 8), np.float32)
    with fixed_secret("large"):
        result = rlaudit.mark(dense(8, 1500, 1500, 4), states=states, licensees="acme", out=folder)
    return folder, result.copies[0]


def test_a_large_copy_is_faint_on_states_that_did_not_size_its_watermark(marked):
    folder, copy = marked
    states = np.random.default_rng(1).standard_normal((200, 8), np.float32)
    ours = dense(8, 1500, 1500, 4).act(states)
    change = rlaudit.load_policy(folder / copy.file).act(states) - ours
    assert copy.traced_by == ["behaviour", "weights"]
    assert 0.0005 < change.std() / ours.std(axis=0).mean() < 0.002


def test_a_large_layer_gives_its_code_after_rounding_to_bfloat16(marked):
    folder, copy = marked
    key = load_mark_key(folder)
    rounded = with_weights(key.marked_network(copy.slot), lambda x: x.bfloat16().float(), "")
    estimate = key.weight_code.estimate(rounded)
    own, other = (key.codebook.code("weights", copy.slot + i, 0, (1024,)) for i in (0, 1))
    assert np.corrcoef(estimate, own)[0, 1] > 0.9 > 0.15 > np.corrcoef(estimate, other)[0, 1]


def test_reordered_units_are_not_taken_to_be_in_place():
    owner = dense(8, 32, 32, 4)
    first = replace(
        owner.nodes[0], tensors={k: x.flip(0) for k, x in owner.nodes[0].tensors.items()}
    )
    assert weight_code._is_in_place(owner, owner, 0)
    assert not weight_code._is_in_place(owner, replace(owner, nodes=(first, *owner.nodes[1:])), 0)


def test_positions_in_a_layer_stay_exact_past_the_precision_of_float32(monkeypatch):
    network = dense(8, 32, 32, 4)
    expected = weight_code._positions(network, 2)
    monkeypatch.setattr(weight_code, "_EXACT_FLOAT32", 100)
    assert expected.max() == 32 * 32 and np.array_equal(
        weight_code._positions(network, 2), expected
    )


def test_the_whitening_of_a_wide_layer_finds_the_leading_components():
    features = torch.randn(400, 1100, generator=torch.Generator().manual_seed(0)).double().numpy()
    features /= np.arange(1, 1101)
    projection = whitening(features, contrasts=24, min_deviation=0.0, name="wide")
    white = features @ projection
    np.testing.assert_allclose(white.T @ white, np.eye(16) / 16, atol=1e-9)
    exact = np.linalg.svd(features, compute_uv=False)[:16]
    np.testing.assert_allclose(1 / np.linalg.norm(4 * projection, axis=0), exact, rtol=1e-3)
