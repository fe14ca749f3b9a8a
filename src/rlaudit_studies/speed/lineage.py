"""The time and memory of `lineage` on large models, for a fine-tuned copy and for a stranger."""

import shutil
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from rlaudit.core.seeds import Seed
from rlaudit.execution.context import progress
from rlaudit.policies.edits import with_weights
from rlaudit.policies.network import Network
from rlaudit.policies.spaces import Array, unbounded
from rlaudit.policies.stack import Stack
from rlaudit.policies.writing import save_policy
from rlaudit.storage.tensor_files import SINGLE_FILE, list_tensors
from rlaudit_studies.speed.audits import command_cost
from rlaudit_studies.speed.lerobot import write_large_policy
from rlaudit_studies.speed.records import Cost

SIZES = (5_000_000, 50_000_000, 450_000_000)
"""Of a dense network, and then of LeRobot folders."""
_TRAINING, _FINE_TUNING = 0.5, 0.02
"""A change of low rank stands in for each. These are its sizes, relative to the weights."""
_RANK = 8


def lineage_costs(folder: Path, seed: Seed, sizes: tuple[int, ...] = SIZES) -> list[Cost]:
    costs = list(_dense_network_costs(folder, sizes[0], seed))
    for weights in sizes[1:]:
        costs += _folder_costs(folder, weights, seed)
    return costs


def _dense_network_costs(folder: Path, weights: int, seed: Seed) -> Iterator[Cost]:
    width, rng = round((weights / 2) ** 0.5), seed.rng()
    stack = Stack.random([48, width, width, width, 12], "relu", seed.split(2)).finished()

    def changed(network: Network, size: float) -> Network:
        return with_weights(network, lambda x: x + torch.tensor(_update(x.numpy(), size, rng)), "")

    untrained = Network(unbounded((48,)), unbounded((12,)), stack.nodes(0))
    owner = changed(untrained, _TRAINING)
    suspects = {
        "a fine-tuned copy": changed(owner, _FINE_TUNING),
        "a stranger": changed(replace(untrained, nodes=stack.nodes(1)), _TRAINING),
    }
    files = "owner.safetensors", "suspect.safetensors"
    save_policy(owner, folder / files[0], force=True)
    for kind, suspect in suspects.items():
        save_policy(suspect, folder / files[1], force=True)
        size = f"a dense network of {owner.size / 1e6:.0f}M weights, and {kind}"
        yield command_cost(["lineage", *files], size, 1, folder)


def _folder_costs(folder: Path, weights: int, seed: Seed) -> Iterator[Cost]:
    progress(f"Writing policies of {weights:,} weights")
    owner_seed, copy_seed, stranger_seed = seed.split(3)
    owner, suspect = folder / "large-owner", folder / "large-suspect"
    command = ["lineage", owner.name, suspect.name]
    size = f"a LeRobot folder of {weights / 1e6:.0f}M weights"
    try:
        _change_in_place(write_large_policy(owner, weights, owner_seed), _TRAINING, owner_seed)
        _change_in_place(shutil.copytree(owner, suspect), _FINE_TUNING, copy_seed)
        yield command_cost(command, f"{size}, and a fine-tuned copy", 1, folder)
        write_large_policy(suspect, weights, stranger_seed)
        yield command_cost(command, f"{size}, and a stranger", 1, folder)
    finally:
        for policy in (owner, suspect):
            shutil.rmtree(policy, ignore_errors=True)


def _change_in_place(policy: Path, size: float, seed: Seed) -> None:
    rng = seed.split(1)[0].rng()
    for entry in list_tensors(policy / SINGLE_FILE).values():
        weights = np.memmap(entry.path, np.float32, "r+", entry.offset, entry.shape)
        weights += _update(weights, size, rng)


def _update(weights: Array, size: float, rng: np.random.Generator) -> Array:
    left, right = (rng.standard_normal((side, _RANK), np.float32) for side in weights.shape)
    return np.asarray(left * np.float32(size * weights[:100].std() / _RANK**0.5) @ right.T)
