"""Making a policy of nodes from a file that says little or nothing of its spaces."""

import io
import zipfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium.spaces import Box

from rlaudit.core.errors import InputError, blaming
from rlaudit.policies.fitting import UNIT_NOTE, fills_unit, network_samples
from rlaudit.policies.formats.answers import Answers, LoadOptionError
from rlaudit.policies.formats.sb3_data import Statistics, read_statistics
from rlaudit.policies.formats.tensors import open_zip, read_entry
from rlaudit.policies.graph.nodes import Node, affine
from rlaudit.policies.graph.program import Program
from rlaudit.policies.network import Network, Normalizer, check_finite
from rlaudit.policies.policy import Origin, Outputs
from rlaudit.policies.spaces import Joined, Space, shape_of, unbounded, width
from rlaudit.storage.files import existing, first_bytes, read_limited, sha256
from rlaudit.storage.pickles import parse_json

_MAX_STATISTICS = 2**26


def origin_of(path: Path, answers: Answers, algorithm: str | None = None) -> Origin:
    files = [path, *(existing(x) for x in (answers.config, answers.normalize) if x is not None)]
    for file in files:
        if file.is_dir():
            raise InputError(f"{file} is a folder. Name the file itself.")
    return Origin(name=str(path), files={str(x): sha256(x) for x in files}, algorithm=algorithm)


def noting(origin: Origin, *warnings: str, **facts: object) -> Origin:
    return origin.model_copy(update={"warnings": (*origin.warnings, *warnings), **facts})


def given_normalizer(answers: Answers, size: int | None, name: str) -> Normalizer | None:
    """What the user says that observations of `size` values go through."""
    if answers.pixel_scale is not None:
        return Normalizer(np.zeros(1, np.float32), np.full(1, answers.pixel_scale, np.float32))
    if answers.normalize is None:
        return None
    path = existing(answers.normalize)
    statistics = _read_moments(path)
    if statistics.parts:
        raise InputError(f"{path} is for a zip with dictionary observations, which {name} is not.")
    normalizer = statistics.normalizer
    if normalizer and not (np.isfinite(normalizer.mean).all() and (normalizer.std > 0).all()):
        raise InputError(f"{path} has invalid observation statistics. Save them again.")
    if normalizer and size is not None and len(normalizer.mean) != size:
        raise InputError(
            f"{path} has statistics of {len(normalizer.mean)} values, but {name} takes {size}. "
            "Name the file that was saved with this policy."
        )
    return normalizer


def bare_policy(
    layers: Sequence[Node],
    observations: Space,
    outputs: Outputs | Space,
    origin: Origin,
    answers: Answers,
    normalizer: Normalizer | None = None,
) -> Network:
    """A policy that takes its spaces from the first environment that it meets.

    `outputs` is a space where they are known to be the logits of its choices.
    """
    name = origin.name
    check_finite((t for layer in layers for t in layer.tensors.values()), name)
    if answers.normalize is not None and isinstance(observations, Joined):
        raise LoadOptionError(f"--normalize does not apply to the several inputs of {name}.")
    normalizer = normalizer or given_normalizer(answers, width(observations), name)
    actions: Space = unbounded((Program(layers).try_out(width(observations))[0].numel(),))
    if not isinstance(outputs, str):
        actions, outputs = outputs, "choices"
    if answers.rescale is not None and outputs == "choices":
        raise LoadOptionError(f"{name} chooses among discrete actions. Leave out --rescale.")
    policy = Network(observations, actions, tuple(layers), normalizer, origin=origin).checked()

    if bounds := answers.bounds():
        low, high = bounds
        layers = (*layers, affine((high - low) / 2, (high + low) / 2))
        actions, outputs = Box(low, high, shape_of(actions), np.float32), "continuous"
    elif answers.rescale == "env":
        outputs = "stretch"
    elif answers.rescale is None and outputs == "values" and _within_one(policy):
        outputs = "unit"
    if outputs == "unit" and answers.rescale is None:
        origin = noting(origin, f"{name} {UNIT_NOTE} Pass --rescale.")
    elif outputs == "unit":
        outputs = "values"
    origin = noting(origin, outputs=outputs)
    return replace(policy, nodes=tuple(layers), action_space=actions, origin=origin)


def lift_scaling(nodes: Sequence[Node]) -> tuple[list[Node], Normalizer | None]:
    """Take a leading scale, shift and clip out as observation statistics, as a zip holds them."""
    scale, shift, rest = np.ones(1), np.zeros(1), list(nodes)

    def starts_with(op: str) -> bool:
        """Whether that node comes first, and no later one reads the input past it."""
        bypassed = any(back > i + 1 for i, node in enumerate(rest[1:]) for back in node.inputs)
        return len(rest) > 1 and rest[0].op == op and not bypassed

    while starts_with("affine") and (rest[0].tensors["scale"] > 0).all():
        times, plus = (rest[0].tensors[k].double().numpy().ravel() for k in ("scale", "shift"))
        scale, shift, rest = scale * times, shift * times + plus, rest[1:]
    if len(rest) == len(nodes):
        return rest, None
    clip = np.inf
    if starts_with("hardtanh") and rest[0].options["min_val"] == -rest[0].options["max_val"] < 0:
        clip, rest = rest[0].options["max_val"], rest[1:]
    mean, std = (np.array(x, np.float32) for x in np.broadcast_arrays(-shift / scale, 1 / scale))
    return rest, Normalizer(mean, std, clip)


def unscaled(origin: Origin, answers: Answers, shape: tuple[int, ...] = ()) -> Origin:
    """For a network that takes observations as they come, unless the user has spoken of that."""
    if answers.normalize is not None or answers.raw_observations or answers.pixel_scale:
        return origin
    note = (
        f"{origin.name} does not scale its observations. If it was trained on scaled ones, its "
        f"actions are wrong: pass {'--pixel-scale' if len(shape) == 3 else '--normalize'}. "
        "If it was not, --raw-observations says so."
    )
    return noting(origin, note, silent_on_statistics=True)


def _within_one(policy: Network) -> bool:
    if policy.nodes and policy.nodes[-1].op in ("tanh", "softsign"):
        return True
    return fills_unit(network_samples(policy))


def _read_moments(path: Path) -> Statistics:
    """A VecNormalize file, or `mean` and `var` or `std` in an .npz or JSON file."""
    start = first_bytes(path)
    if start.startswith(b"\x80"):
        return read_statistics(path)
    cure = "Give a VecNormalize file, or an .npz or JSON file with mean and var."
    with blaming(f"{path} does not hold observation statistics", cure):
        content = read_limited(path, _MAX_STATISTICS)
        if start.startswith(b"PK"):
            archive = open_zip(io.BytesIO(content), str(path))
            wanted = [f"{key}.npy" for key in ("mean", "var", "std", "epsilon", "clip")]
            values = {x[:-4]: _read_npy(archive, x) for x in wanted if x in archive.namelist()}
        else:
            values = parse_json(content)
        mean, clip = np.array(values["mean"], np.float64), float(values.get("clip", 10.0))
        if "var" in values:
            epsilon = float(values.get("epsilon", 1e-8))
            statistics = Statistics.of(mean, np.array(values["var"], np.float64), epsilon, clip)
        else:
            statistics = Statistics.of(mean, np.square(values["std"], dtype=np.float64), 0, clip)
        assert statistics.normalizer is not None
        if statistics.normalizer.std.shape != statistics.normalizer.mean.shape:
            raise ValueError("the mean and the spread differ in length")
        return statistics


def _read_npy(archive: zipfile.ZipFile, entry: str) -> Any:
    return np.load(io.BytesIO(read_entry(archive, entry, _MAX_STATISTICS)), allow_pickle=False)
