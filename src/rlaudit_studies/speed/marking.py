"""The time and memory of `mark` for one copy of a large policy, and of tracing its files."""

import shutil
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from rlaudit.core.seeds import Seed
from rlaudit.policies.network import Network
from rlaudit.policies.spaces import unbounded
from rlaudit.policies.stack import Stack
from rlaudit.policies.writing import save_policy
from rlaudit_studies.privacy.reaching import STATE, TOP, Episode, write_dataset
from rlaudit_studies.speed.audits import command_cost
from rlaudit_studies.speed.lerobot import act_policy, write_large_policy
from rlaudit_studies.speed.records import Cost

DENSE_SIZES = (5_000_000, 50_000_000)
FOLDER_SIZES = (5_000_000, 50_000_000, 450_000_000)
_LOGGED_STEPS = 5000
_FRAME = (480, 640)
_FRAMES = 60


def marking_costs(
    folder: Path,
    seed: Seed,
    dense_sizes: tuple[int, ...] = DENSE_SIZES,
    folder_sizes: tuple[int, ...] = FOLDER_SIZES,
    frame: tuple[int, int] = _FRAME,
) -> list[Cost]:
    """ACT with its data set is left out where LeRobot is not installed."""
    costs = [_dense_network_cost(folder, weights, seed) for weights in dense_sizes]
    for weights in folder_sizes:
        costs += _folder_costs(folder, weights, seed)
    if find_spec("lerobot") is not None:
        costs.append(_act_cost(folder, frame, seed))
    return costs


def _mark(policy: str, *flags: str, size: str, folder: Path) -> Cost:
    command = ["mark", policy, *flags, "--licensee", "acme", "--out", "out"]
    cost = command_cost(command, size, 1, folder)
    is_written = any((folder / "out").glob("acme*"))
    return cost.model_copy(update={"outcome": "written" if is_written else "rejected"})


def _dense_network_cost(parent: Path, weights: int, seed: Seed) -> Cost:
    width = round((weights / 2) ** 0.5)
    nodes = Stack.random([48, width, width, width, 12], "relu", [seed]).finished().nodes(0)
    network = Network(unbounded((48,)), unbounded((12,)), nodes)
    steps = np.arange(_LOGGED_STEPS)
    with TemporaryDirectory(dir=parent) as scratch:
        folder = Path(scratch)
        save_policy(network, folder / "owner.safetensors")
        np.savez(
            folder / "states.npz",
            observations=seed.rng().standard_normal((len(steps), 48), np.float32),
            actions=np.zeros((len(steps), 12), np.float32),
            terminals=steps % 100 == 99,
        )
        size = f"a dense network of {network.size / 1e6:.0f}M weights, and {len(steps):,} states"
        return _mark("owner.safetensors", "--states", "states.npz", size=size, folder=folder)


def _folder_costs(parent: Path, weights: int, seed: Seed) -> Iterator[Cost]:
    size = f"a LeRobot folder of {weights / 1e6:.0f}M weights"
    with TemporaryDirectory(dir=parent) as scratch:
        folder = Path(scratch)
        write_large_policy(folder / "owner", weights, seed)
        yield _mark("owner", size=size, folder=folder)
        shutil.rmtree(folder / "owner")
        yield command_cost(["trace", "out", "out/acme"], size, 1, folder)


def _act_cost(parent: Path, frame: tuple[int, int], seed: Seed) -> Cost:
    rng = seed.rng()
    parts = act_policy(frame, seed)
    blocks = rng.integers(256, size=(_FRAMES, frame[0] // 16, frame[1] // 16, 3), dtype=np.uint8)
    joints = {name: rng.standard_normal((_FRAMES, 6), np.float32) for name in (STATE, "action")}
    episode: Episode = {**joints, TOP: blocks.repeat(16, axis=1).repeat(16, axis=2)}
    weights = sum(tensor.numel() for tensor in parts[0].parameters())
    size = f"ACT, {weights / 1e6:.0f}M weights, and a data set with {frame[0]} x {frame[1]} video"
    with TemporaryDirectory(dir=parent) as scratch:
        folder = Path(scratch)
        for part in parts:
            part.save_pretrained(folder / "owner")
        write_dataset(folder / "data", [episode])
        return _mark("owner", "--states", "data", size=size, folder=folder)
