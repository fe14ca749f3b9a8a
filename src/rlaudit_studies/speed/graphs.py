"""A batch through a loaded ONNX or TorchScript graph, beside onnxruntime on the same network."""

import os
import warnings
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from pathlib import Path

import numpy as np
import torch
from torch import nn

from rlaudit.core.seeds import Seed
from rlaudit.execution.context import cores, progress
from rlaudit.policies.loading import load_policy
from rlaudit_studies.speed.clocks import timed, torch_threads
from rlaudit_studies.speed.records import Race, Time

_SIZES = (48, 512, 256, 128, 12)
"""The usual network of a legged robot, with ELU between its layers."""
_TOLERANCE = 1e-4


def race_graphs(folder: Path, seed: Seed, batch: int = 4096, repeats: int = 30) -> list[Race]:
    """Both sides have a thread for each core."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    progress("Timing loaded graphs")
    files = _exported(folder, seed)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = cores()
    session = onnxruntime.InferenceSession(files["ONNX"], options, ["CPUExecutionProvider"])
    observations = seed.rng().standard_normal((batch, _SIZES[0]), np.float32)
    peer = partial(session.run, None, {"observations": observations})
    theirs, races = _median_time(peer, repeats), []
    for kind, file in files.items():
        act = partial(load_policy(file).act, observations)
        with torch_threads(cores()):
            ours = _median_time(act, repeats)
        error = float(np.abs(act() - peer()[0]).max())
        races.append(
            Race(
                work=f"100 batches of {batch:,} through a loaded {kind} graph",
                peer=f"onnxruntime {onnxruntime.__version__}",
                ours=ours.scaled(100),
                theirs=theirs.scaled(100),
                target=0.67,
                quality=f"actions differ by {error:.0e} at most",
                equal_quality=error <= _TOLERANCE,
            )
        )
    return races


def _exported(folder: Path, seed: Seed) -> dict[str, Path]:
    """One random network, as PyTorch's own exporters write it."""
    torch.manual_seed(seed.integer())
    layers = [part for sizes in pairwise(_SIZES) for part in (nn.Linear(*sizes), nn.ELU())]
    network, example = nn.Sequential(*layers[:-1]), (torch.zeros(1, _SIZES[0]),)
    files = {"ONNX": folder / "walker.onnx", "TorchScript": folder / "walker.pt"}
    with warnings.catch_warnings(action="ignore"):  # both are deprecated, and both are in wide use
        torch.jit.save(torch.jit.script(network), files["TorchScript"])
        torch.onnx.export(
            network,
            example,
            files["ONNX"],
            input_names=["observations"],
            dynamic_axes={"observations": {0: "batch"}},
            dynamo=False,
        )
    return files


def _median_time(work: Callable[[], object], repeats: int) -> Time:
    times = sorted((timed(work)[0] for _ in range(repeats)), key=lambda time: time.seconds)
    return times[repeats // 2]
