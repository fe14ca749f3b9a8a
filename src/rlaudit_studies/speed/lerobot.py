"""LeRobot policies at their real size: acting beside the library, and reading 450M weights."""

import json
import shutil
import statistics
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
import torch

import rlaudit
from rlaudit.core.seeds import Seed
from rlaudit.execution.context import progress
from rlaudit.policies.modules import seeded_noise
from rlaudit.policies.spaces import Array
from rlaudit.storage.lerobot_folders import ACTION, CONFIG, POSTPROCESSOR, PREPROCESSOR
from rlaudit.storage.outputs import make_folder
from rlaudit.storage.tensor_files import SINGLE_FILE
from rlaudit_studies.speed.audits import command_cost
from rlaudit_studies.speed.clocks import timed
from rlaudit_studies.speed.records import Cost, Race, Time

_STATE = "observation.state"
_CAMERA = "observation.images.top"
_JOINTS = 6
_WIDTH = 960
_VOCABULARY = 49_280
"""The sizes of SmolVLA's largest tensor, which is its language model's embedding."""
_MAX_SLOWDOWN = 1.1
_TOLERANCE = 1e-4


def race_act(
    folder: Path, seed: Seed, frame: tuple[int, int] = (480, 640), repeats: int = 15
) -> Race:
    """One chunk of actions from one frame, by an untrained ACT policy at LeRobot's defaults."""
    progress("Timing ACT with a camera")
    library, preprocess, postprocess = act_policy(frame, seed)
    for part in (library, preprocess, postprocess):
        part.save_pretrained(folder / "act")
    policy = rlaudit.load_policy(folder / "act")
    shutil.rmtree(folder / "act")
    rng = seed.rng()
    state = rng.standard_normal((1, _JOINTS), np.float32)
    image = rng.integers(256, size=(1, *frame, 3), dtype=np.uint8)

    def ours() -> Array:
        return policy.plan({_STATE: state, _CAMERA: image})[0]

    def theirs() -> Array:
        pixels = torch.from_numpy(image).permute(0, 3, 1, 2).contiguous() / 255
        with torch.inference_mode():
            batch = preprocess({_STATE: torch.from_numpy(state), _CAMERA: pixels})
            return np.asarray(postprocess(library.predict_action_chunk(batch)))

    difference = np.abs(ours() - theirs()).max()
    our_time, their_time = _median_times([ours, theirs], repeats)
    size = sum(tensor.numel() for tensor in library.parameters())
    return Race(
        work=f"ACT, {size / 1e6:.0f}M weights, one {frame[0]} x {frame[1]} frame",
        peer="LeRobot's `predict_action_chunk` and processors",
        ours=our_time,
        theirs=their_time,
        target=round(1 / _MAX_SLOWDOWN, 2),
        quality=f"actions within {difference:.0e}",
        equal_quality=bool(difference <= _TOLERANCE),
    )


def _median_times(works: list[Callable[[], Array]], repeats: int) -> list[Time]:
    """They run in turn, so that other work on the machine slows all alike."""
    rounds = [[timed(work)[0] for work in works] for _ in range(repeats)]
    return [
        Time(
            seconds=statistics.median(time.seconds for time in times),
            cpu_seconds=statistics.median(time.cpu_seconds for time in times),
        )
        for times in zip(*rounds, strict=True)
    ]


def act_policy(frame: tuple[int, int], seed: Seed) -> tuple[Any, Any, Any]:
    from lerobot.configs import FeatureType, PolicyFeature
    from lerobot.policies import factory

    config = factory.make_policy_config(
        "act",
        input_features={
            _STATE: PolicyFeature(FeatureType.STATE, (_JOINTS,)),
            _CAMERA: PolicyFeature(FeatureType.VISUAL, (3, *frame)),
        },
        output_features={ACTION: PolicyFeature(FeatureType.ACTION, (_JOINTS,))},
        pretrained_backbone_weights=None,  # the default is a download
        device="cpu",
        push_to_hub=False,
    )
    shapes = {_STATE: (_JOINTS,), ACTION: (_JOINTS,), _CAMERA: (3, 1, 1)}
    moments = {
        name: {"mean": torch.full(shape, 0.5), "std": torch.full(shape, 0.25)}
        for name, shape in shapes.items()
    }
    with seeded_noise(seed.integer()):
        policy = factory.get_policy_class("act")(config).eval()
    return policy, *factory.make_pre_post_processors(config, dataset_stats=moments)


def large_policy_costs(folder: Path, seed: Seed, weights: int = 450_000_000) -> list[Cost]:
    progress(f"Writing a policy of {weights:,} weights")
    policy = write_large_policy(folder / "large", weights, seed)
    try:
        size = f"a LeRobot folder of {weights / 1e6:.0f}M weights"
        return [command_cost([name, policy.name], size, 1, folder) for name in ("inspect", "check")]
    finally:
        shutil.rmtree(policy)


def write_large_policy(folder: Path, weights: int, seed: Seed) -> Path:
    """A folder in SmolVLA's layout with about that many random float32 weights, in one file."""
    make_folder(folder)
    vocabulary = min(_VOCABULARY, weights // (2 * _WIDTH))
    layers = round((weights - vocabulary * _WIDTH) / (4 * _WIDTH**2))
    shapes = {"model.embed_tokens.weight": (vocabulary, _WIDTH)}
    for layer in range(layers):
        name = f"model.layers.{layer // 2}.{('up', 'down')[layer % 2]}_proj.weight"
        shapes[name] = (_WIDTH, 4 * _WIDTH) if layer % 2 else (4 * _WIDTH, _WIDTH)
    _write_random_tensors(folder / SINGLE_FILE, shapes, seed)

    features = {
        PREPROCESSOR: {_STATE: {"type": "STATE", "shape": [_JOINTS]}},
        POSTPROCESSOR: {ACTION: {"type": "ACTION", "shape": [_JOINTS]}},
    }
    modes = {"STATE": "MEAN_STD", "ACTION": "MEAN_STD"}
    config = {
        "type": "smolvla",
        "input_features": features[PREPROCESSOR],
        "output_features": features[POSTPROCESSOR],
        "normalization_mapping": modes,
    }
    (folder / CONFIG).write_text(json.dumps(config))
    for file, kind in ((PREPROCESSOR, "normalizer"), (POSTPROCESSOR, "unnormalizer")):
        state_file = f"{Path(file).stem}_step_0_{kind}_processor.safetensors"
        step = {
            "registry_name": f"{kind}_processor",
            "config": {"features": features[file], "norm_map": modes},
            "state_file": state_file,
        }
        (folder / file).write_text(json.dumps({"steps": [step]}))
        names = [f"{feature}.{name}" for feature in features[file] for name in ("mean", "std")]
        moments = {name: np.ones(_JOINTS, np.float32) for name in names}
        safetensors.numpy.save_file(moments, folder / state_file)
    return folder


def _write_random_tensors(path: Path, shapes: dict[str, tuple[int, int]], seed: Seed) -> None:
    """One tensor at a time, since the library's writer needs them all in memory."""
    header = {}
    end = 0
    for name, (rows, columns) in shapes.items():
        start, end = end, end + 4 * rows * columns
        header[name] = {"dtype": "F32", "shape": [rows, columns], "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    rng = seed.rng()
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for shape in shapes.values():
            (rng.random(shape, np.float32) - 0.5).tofile(file)
