"""The acceptance test of a watermarked data set, which is made on the files that were written."""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from rlaudit.core.errors import InputError
from rlaudit.ownership.data_marks.watermark import COPY_ERROR_SCALE, DataWatermark
from rlaudit.ownership.marks.codes import p_values_of
from rlaudit.ownership.marks.staging import Rejection
from rlaudit.trajectories.loading import load_trajectories
from rlaudit.trajectories.trajectories import Array
from rlaudit.trajectories.writing.stored import StoredData

SMALL_STRENGTH = 0.03
"""Up to this share of each action's deviation, a watermark needs no test of its cost."""
MIN_SURVIVING_SHARE = 0.5
"""Of the watermark, after rounding to the precision of the source."""
_PROBES = 200
_PROBE_STEPS = 8
"""The search for the unmarked actions looks for this many runs of this many values."""
_MAX_FOUND_SHARE = 0.5
_MAX_SEARCHED_WIDTH = 4096


@dataclass(frozen=True)
class AcceptedFiles:
    digest: str
    actions_moved: float


def accept(
    path: Path,
    source: StoredData,
    watermark: DataWatermark,
    slot: int,
    alpha: float,
    unchecked: bool,
) -> AcceptedFiles:
    """Read the copy in `path` back, and raise `Rejection` unless it is fit to be issued."""
    strength = watermark.key.terms.strength
    if strength > SMALL_STRENGTH and not unchecked:
        raise Rejection(
            f"A watermark of {strength:.1%} may harm the policies that learn from it, and rlaudit "
            f"cannot test that. Use a --strength of at most {SMALL_STRENGTH}, or pass --unchecked "
            "and train a policy on the copy yourself."
        )
    try:
        copy = StoredData.of(load_trajectories(path, **source.episodes.read_with))
    except InputError as error:
        raise Rejection(f"It could not be read back. {error}") from error
    intended = watermark.marked_actions(slot)
    # A table may join columns of single and double precision, so rounding errors are allowed.
    is_intended = copy.actions.shape == intended.shape and np.allclose(
        copy.actions, intended, rtol=1e-6, atol=0
    )
    if not (is_intended and _has_same_steps(copy, source)):
        raise Rejection(
            "It differs from what was written when it is read back. Save the data set in a plainer "
            "form, without gaps in its actions, and watermark that."
        )

    residuals = watermark.residuals(copy.actions)
    code = watermark.code(slot)
    change = watermark.change(code)
    if np.square(residuals - change).sum() > (1 - MIN_SURVIVING_SHARE) * np.square(change).sum():
        raise Rejection(
            "Its actions are stored with too few digits to hold the watermark. Export them with "
            "more, or use a greater --strength."
        )
    estimate = watermark.estimate(residuals, COPY_ERROR_SCALE)
    if p_values_of(estimate, code[None])[0] * watermark.key.tests > alpha:
        raise Rejection(
            "The data set is too small for its watermark to be traced. Give more episodes, or use "
            "fewer --slots."
        )
    if not unchecked and (twin := _unmarked_twin(copy, source)):
        raise Rejection(
            f"The unmarked actions are also stored in '{twin}', from which a licensee could "
            "restore them. Remove that from the source. If it must stay, as when the observations "
            "include the last action, pass --unchecked."
        )
    return AcceptedFiles(copy.digest, float(np.sqrt(np.square(residuals).mean())))


def _has_same_steps(copy: StoredData, source: StoredData) -> bool:
    return len(copy.episodes) == len(source.episodes) and all(
        (new.id, new.terminated) == (old.id, old.terminated)
        and np.array_equal(new.observations, old.observations)
        and np.array_equal(new.rewards, old.rewards)  # type: ignore[arg-type]
        for new, old in zip(copy.episodes, source.episodes, strict=True)
    )


def _unmarked_twin(copy: StoredData, source: StoredData) -> str | None:
    """The name of an array in the copy that holds the unmarked actions, perhaps at a lag."""
    rows = source.location.rows
    in_file_order = slice(None) if rows is None else np.argsort(rows)
    old = source.actions[in_file_order].astype(np.float32)
    if len(old) < _PROBE_STEPS:
        return None
    changed = old != copy.actions[in_file_order].astype(np.float32)
    # A run that is constant, or that the watermark left alone, would be found in any case.
    runs = np.lib.stride_tricks.sliding_window_view
    usable = runs(changed, _PROBE_STEPS, axis=0).any(axis=-1)
    usable &= runs(old[1:] != old[:-1], _PROBE_STEPS - 1, axis=0).sum(axis=-1) >= _PROBE_STEPS // 2
    candidates = _run_hashes(old)[usable]
    probes = np.unique(candidates[:: 1 + len(candidates) // _PROBES])
    found = np.zeros(len(probes), dtype=bool)
    counts: Counter[str] = Counter()
    for name, array in copy.numeric_arrays():
        is_series = array.ndim and len(array) >= _PROBE_STEPS and array.dtype.kind == "f"
        if is_series and array[0].size <= _MAX_SEARCHED_WIDTH:
            hashes = _run_hashes(array.reshape(len(array), -1))
            hits = np.isin(probes, hashes[np.isin(hashes, probes)])
            found |= hits
            counts[name] += int(hits.sum())
    return counts.most_common(1)[0][0] if found.sum() > _MAX_FOUND_SHARE * len(probes) else None


def _run_hashes(values: Array) -> Array:
    """A polynomial hash of each run of consecutive values in each column, in single precision."""
    with np.errstate(over="ignore"):
        bits = (values.astype(np.float32) + np.float32(0)).view(np.uint32)  # -0.0 becomes 0.0
    hashes = np.zeros((len(bits) - _PROBE_STEPS + 1, bits.shape[1]), np.uint64)
    for offset in range(_PROBE_STEPS):
        hashes = hashes * np.uint64(0x9E3779B97F4A7C15) + bits[offset : offset + len(hashes)]
    return hashes
