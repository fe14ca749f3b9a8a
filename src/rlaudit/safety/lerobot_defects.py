"""Defects of a LeRobot policy's folder that would make the robot move wrongly.

The library loads most of them without an error: it skips a feature that has no statistics, and
leaves a missing weight at its random initial value.
"""

from collections.abc import Generator, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from rlaudit.core.errors import one_line
from rlaudit.safety.lerobot_shapes import expected_shapes
from rlaudit.storage.lerobot_folders import (
    ACTION,
    CONFIG,
    EMBEDDED_STATISTIC,
    POSTPROCESSOR,
    PREPROCESSOR,
    Feature,
    LeRobotFolder,
    Statistics,
)
from rlaudit.storage.tensor_files import TensorEntry, list_tensors

_STATISTICS_BY_MODE = {
    "MEAN_STD": ("mean", "std"),
    "MIN_MAX": ("min", "max"),
    "QUANTILES": ("q01", "q99"),
    "QUANTILE10": ("q10", "q90"),
}
_UNPADDED_FAMILIES = ("act", "diffusion", "tdmpc", "vqbet")
"""Their features have the sizes of the data. Vision-language-action models pad theirs."""
_STANDARD_FAMILIES = (*_UNPADDED_FAMILIES, "pi0", "pi05", "smolvla")
"""They normalise with the library's standard steps. Other families may have steps of their own."""
_MIN_SPREAD = 1e-7
"""A standard deviation or range below this is rounding error. LeRobot adds only 1e-8 to it."""
_MAX_STATISTIC_SIZE = 2**20


@dataclass(frozen=True)
class Defect:
    file: Path
    reason: str
    """A phrase whose subject is the file, such as "has no statistics for action"."""
    is_fatal: bool = True
    """Whether the policy acts wrongly even on the data that it was trained on."""

    @property
    def sentence(self) -> str:
        return one_line(f"{self.file} {self.reason}.", limit=600)


def find_defects(folder: LeRobotFolder) -> list[Defect]:
    tensors = {
        name.replace("_orig_mod.", ""): entry
        for name, entry in list_tensors(*folder.weight_files).items()
        if not EMBEDDED_STATISTIC.fullmatch(name)
    }
    return [*_statistics(folder), *_shapes(folder, tensors), *_non_finite_weights(tensors)]


def _non_finite_weights(tensors: Mapping[str, TensorEntry]) -> Iterator[Defect]:
    bad = [
        name
        for name, entry in tensors.items()
        if entry.is_float and not all(np.isfinite(block).all() for block in entry.blocks())
    ]
    if bad:
        others = f" and {len(bad) - 1:,} more" if len(bad) > 1 else ""
        yield Defect(tensors[bad[0]].path, f"has NaN or infinite weights in {bad[0]}{others}")


def _shapes(folder: LeRobotFolder, tensors: Mapping[str, TensorEntry]) -> Iterator[Defect]:
    """Only the first mismatch is reported, since one wrong setting changes many shapes."""
    expected = expected_shapes(folder)
    weights = (name.removesuffix("bias") + "weight" for name in tensors if name.endswith(".bias"))
    if expected:
        expected |= {name: () for name in weights if name not in tensors}
    for name, shape in expected.items():
        found = tensors[name].shape if name in tensors else None
        if found == shape:
            continue
        if found is None:
            difference = f"it lacks {name}"
        elif shape is None:
            difference = f"it holds {name}, for which those settings have no place"
        else:
            difference = f"{name} has shape {found}, where those settings need {shape}"
        yield Defect(folder.weight_files[0], f"does not fit {CONFIG}: {difference}")
        return


def _statistics(folder: LeRobotFolder) -> Iterator[Defect]:
    config = folder.config
    if not folder.processors and (embedded := folder.embedded_statistics()):
        features = config.input_features | config.output_features
        modes = config.normalization_mapping or {}
        yield from _features(folder, folder.weight_files[0], features, modes, embedded)
        return
    inputs = yield from _processor(folder, PREPROCESSOR, "normalizer_processor")
    outputs = yield from _processor(folder, POSTPROCESSOR, "unnormalizer_processor")
    learned, applied = (statistics.get(ACTION, {}) for statistics in (inputs, outputs))
    mode = (config.normalization_mapping or {}).get("ACTION", "")
    for name in learned.keys() & applied.keys() & set(_STATISTICS_BY_MODE.get(mode, ())):
        before, after = learned[name].read().ravel(), applied[name].read().ravel()
        if before.shape != after.shape or not np.allclose(before, after, equal_nan=True):
            yield Defect(
                applied[name].path,
                "has other statistics for the action than the preprocessor, which scaled the "
                "actions in training",
            )
            return


def _processor(
    folder: LeRobotFolder, file_name: str, step_name: str
) -> Generator[Defect, None, Statistics]:
    """Yields the defects of one processor's normalisation, and returns its statistics."""
    config = folder.config
    path = folder.path / file_name
    features = config.input_features if file_name == PREPROCESSOR else config.output_features
    modes = config.normalization_mapping or {}
    steps = [x for x in folder.processors.get(file_name, []) if x.registry_name == step_name]
    if not steps:
        scaled = [name for name, x in features.items() if modes.get(x.type) in _STATISTICS_BY_MODE]
        if scaled and config.type in _STANDARD_FAMILIES:
            missing = (
                f"{file_name} has no {step_name}" if path.exists() else f"there is no {file_name}"
            )
            reason = f"needs normalisation statistics for {scaled[0]}, but {missing}"
            yield Defect(folder.path / CONFIG, reason)
        return {}
    step = steps[0]
    if (state_path := folder.state_path(step)) and not state_path.exists():
        yield Defect(path, f"needs the statistics in {state_path.name}, which is missing")
        return {}
    statistics = folder.statistics(step)
    own_modes = step.config.norm_map
    if config.type in _STANDARD_FAMILIES:
        for name, feature in features.items():
            needed = modes.get(feature.type, "IDENTITY")
            is_listed = name in step.config.features or name == ACTION
            used = own_modes.get(feature.type, "IDENTITY") if is_listed else "IDENTITY"
            if used != needed:
                yield Defect(path, f"normalises {name} by {used}, but {CONFIG} says {needed}")
    yield from _features(folder, state_path or path, features, own_modes, statistics)
    return statistics


def _features(
    folder: LeRobotFolder,
    file: Path,
    features: Mapping[str, Feature],
    modes: Mapping[str, str],
    statistics: Statistics,
) -> Iterator[Defect]:
    for name, feature in features.items():
        if needed := _STATISTICS_BY_MODE.get(modes.get(feature.type, "")):
            entries = statistics.get(name, {})
            if missing := [statistic for statistic in needed if statistic not in entries]:
                yield Defect(file, f"lacks the statistics ({', '.join(missing)}) for {name}")
                continue
            size = feature.shape[0] if feature.type == "VISUAL" else feature.size
            sizes = {entries[statistic].size for statistic in needed}
            must_fit = folder.config.type in _UNPADDED_FAMILIES or len(sizes) > 1
            if (must_fit and sizes != {size}) or max(sizes) > _MAX_STATISTIC_SIZE:
                found = " and ".join(map(str, sorted(sizes)))
                yield Defect(file, f"has statistics of size {found} for {name}, which has {size}")
                continue
            first, second = (entries[statistic].read().ravel() for statistic in needed)
            yield from _degenerate(file, name, feature, needed, first, second)


def _degenerate(
    file: Path,
    name: str,
    feature: Feature,
    statistics: tuple[str, str],
    first: NDArray[np.float32],
    second: NDArray[np.float32],
) -> Iterator[Defect]:
    if not (np.isfinite(first).all() and np.isfinite(second).all()):
        yield Defect(file, f"has NaN or infinite statistics for {name}")
        return
    is_deviation = statistics[1] == "std"
    spread = second if is_deviation else second.astype(np.float64) - first
    measure = "standard deviation" if is_deviation else "range"
    constant = np.flatnonzero(spread < _MIN_SPREAD)
    if (spread < 0).any():
        yield Defect(file, f"has degenerate statistics for {name}: a negative {measure}")
    elif len(constant) == len(spread):
        yield Defect(file, f"has degenerate statistics for {name}: a {measure} of zero throughout")
    # A joint that never moved is rightly held still. An input that never moved is divided by zero.
    elif len(constant) and feature.type != "ACTION":
        entries = ", ".join(map(str, constant[:10]))
        reason = (
            f"has degenerate statistics for {name}: a {measure} of zero at index {entries}, so "
            "the slightest change there reaches the network as a huge value"
        )
        yield Defect(file, reason, is_fatal=False)
