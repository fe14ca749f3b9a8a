"""Signatures, the nearest-neighbour search, and the choice of pairs to compare."""

from itertools import combinations

import numpy as np
import torch

from rlaudit.ownership.inventory.candidates import find_candidates
from rlaudit.ownership.inventory.families import Related, closest_links, confirm
from rlaudit.ownership.inventory.signatures import DIMENSIONS, SignatureKind, signatures_of
from rlaudit.ownership.lineage.tensor_layers import tensor_layers
from rlaudit.policies.weight_loading import load_weights


def order_free_signature(matrix):
    module = torch.nn.Sequential(torch.nn.Linear(20, 300, bias=False), torch.nn.Linear(300, 2))
    module[0].weight.data = torch.tensor(matrix)
    (vector,) = (x for kind, x in signatures_of(tensor_layers(load_weights(module))) if kind[0])
    return vector


def test_a_signature_survives_new_orders_scales_signs_and_pruning():
    rng = np.random.default_rng(0)
    matrix, other = rng.normal(size=(2, 300, 20))
    signature = order_free_signature(matrix)
    moved = rng.permutation(matrix) * rng.uniform(-10, 10, (300, 1))
    assert signature @ order_free_signature(moved) > 0.9999
    assert signature @ order_free_signature(matrix * (abs(matrix) > 0.67)) > 0.6
    assert abs(signature @ order_free_signature(other)) < 0.25


def test_the_approximate_search_finds_planted_pairs_and_few_others():
    vectors = np.random.default_rng(0).normal(size=(3000, DIMENSIONS))
    vectors[1:400:2] = 0.8 * vectors[:400:2] + 0.6 * vectors[1:400:2]
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    found = find_candidates([[(SignatureKind(False, 64, 64, 1), x)] for x in vectors])
    assert set(found[:200]) == {(i, i + 1) for i in range(0, 400, 2)}
    assert len(found) < 200 + 150


def test_a_family_of_copies_costs_one_comparison_for_each_member():
    candidates = list(combinations(range(50), 2))
    copies = confirm(50, candidates, lambda pairs: [Related("trained_further", 1)] * len(pairs))
    strangers = confirm(50, candidates, lambda pairs: [None] * len(pairs))
    assert len(copies) == 49
    assert 49 < len(strangers) < 4 * 50


def test_a_copy_behind_a_more_similar_sibling_is_still_linked_as_a_copy():
    start, copy = Related("shared_start", 0.99), Related("pruned_or_quantised", 0.9)
    truth = {(0, 1): start, (1, 2): start, (0, 2): copy}
    outcomes = confirm(3, list(truth), lambda pairs: [truth[pair] for pair in pairs])
    assert closest_links(3, outcomes) == [(0, 2), (0, 1)]
