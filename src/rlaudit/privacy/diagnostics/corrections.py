"""Changes to the data that would undo a common mistake in how it was given to the audit."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import combinations

import numpy as np
from gymnasium.spaces import Box
from scipy.optimize import linear_sum_assignment

from rlaudit.policies.network import Normalizer
from rlaudit.policies.spaces import Array
from rlaudit.privacy.diagnostics.sample import Sample

MAX_SUSPECT_COLUMNS = 24
"""In wider observations, only the columns that correlate most with the errors are changed."""
_FACTORS = (0.01, 0.1, 0.5, 2, 10, 100)
"""The unit conversions that are tried."""

_ORDER = "Name the columns in the order in which the policy takes them (--observation-columns)."
_SCALING = (
    "Give the observations as the policy saw them in training: pass its statistics as --normalize, "
    "or your own preprocessing as --preprocess."
)
_ENCODING = (
    "Check that column's units, sign and encoding against those used in training (--categories, "
    "--preprocess)."
)
_ALIGNMENT = "Store each action in the row of the observation on which it was taken."
_ACTIONS = (
    "Give the actions in the order, numbering and sign that the policy uses (--action-columns, "
    "--categories)."
)
_ACTION_UNITS = (
    "Give the actions in the policy's units, or say how its outputs are scaled with --rescale."
)


@dataclass(frozen=True)
class Correction:
    description: str
    """Completes the sentence "The policy fits better when ..."."""
    fix: str
    observations: Callable[[Array], Array] | None = None
    """Changes a batch of observations before the policy sees it."""
    shift: int = 0
    """Compares each prediction with the action that was logged this many rows later."""
    outputs: Callable[[Array], Array] | None = None
    """Changes the policy's predictions."""


RESCALED_ACTIONS = Correction("its actions are rescaled to the units of the log", _ACTION_UNITS)
"""It needs no change of its own, since predictions are always calibrated before they are scored."""


def candidate_corrections(
    sample: Sample, predicted: Array, scaler: Normalizer | None, names: Sequence[str]
) -> list[Correction]:
    """What to try for a policy that gave `predicted` on `sample`. No membership label is used.

    Args:
        sample: The steps that the corrections are tried on.
        predicted: The policy's scaled predictions to them.
        scaler: The observation statistics in the policy's file, if it has any.
        names: The names of the observed columns, if they came from a table.
    """
    logged = sample.logged()
    corrections = [*_shifts(), *_relabelling(predicted, logged)]
    if not isinstance(sample.pool.observation_space, Box):
        return corrections
    values = sample.observations.astype(np.float32)
    corrections += _rescalings(values)
    if values.ndim == 2:
        columns = _suspect_columns(values, logged - predicted)
        if len(names) != values.shape[1]:
            names = [str(i) for i in range(values.shape[1])]
        corrections += _reorderings(columns, names)
        corrections += _single_columns(values, columns, names)
        if scaler is not None and scaler.mean.shape == values.shape[1:]:
            corrections += _towards_scaler(values, scaler, columns, names)
    return corrections


def _shifts() -> Iterator[Correction]:
    for shift in (-2, -1, 1, 2):
        rows = "one row" if abs(shift) == 1 else "two rows"
        direction = "later" if shift > 0 else "earlier"
        description = f"each observation is paired with the action {rows} {direction}"
        yield Correction(description, _ALIGNMENT, shift=shift)


def _relabelling(predicted: Array, logged: Array) -> Iterator[Correction]:
    """Match logged actions to the outputs that correlate with them (the Hungarian algorithm)."""
    centred = [x - x.mean(axis=0) for x in (logged, predicted)]
    first, second = (x / (np.linalg.norm(x, axis=0) + 1e-12) for x in centred)
    correlation = first.T @ second
    # Discrete choices can be renumbered, whereas continuous actions can also change sign.
    for similarity in (correlation, np.abs(correlation)):
        own, order = linear_sum_assignment(similarity, maximize=True)
        signs = np.where(similarity[own, order] == correlation[own, order], 1, -1)
        if (order != own).any() or (signs < 0).any():
            change = partial(_reordered, order=order, signs=signs)
            yield Correction(
                "its actions are reordered, renumbered or negated", _ACTIONS, outputs=change
            )


def _rescalings(values: Array) -> Iterator[Correction]:
    low = values.min(axis=0)
    span = _nonzero(np.ptp(values, axis=0))
    maps: dict[str, tuple[Array | float, Array | float]] = {
        "standardised": (values.mean(axis=0), _nonzero(values.std(axis=0))),
        "centred": (values.mean(axis=0), 1),
        "scaled to lie between 0 and 1": (low, span),
        "scaled to lie between -1 and 1": (low + span / 2, span / 2),
        "divided by 255": (0, 255),
        "multiplied by 255": (0, 1 / 255),
        **{f"multiplied by {factor:g}": (0, 1 / factor) for factor in _FACTORS},
    }
    for how, (centre, spread) in maps.items():
        change = partial(_standardised, centre=centre, spread=spread)
        yield Correction(f"the observations are {how}", _SCALING, change)


def _suspect_columns(values: Array, errors: Array) -> list[int]:
    standardised = _standardised(values, values.mean(axis=0), _nonzero(values.std(axis=0)))
    relevance = np.square(standardised.T @ errors).sum(axis=1)
    return sorted(np.argsort(-relevance)[:MAX_SUSPECT_COLUMNS].tolist())


def _reorderings(columns: list[int], names: Sequence[str]) -> Iterator[Correction]:
    same = np.arange(len(names))
    alphabetical = np.argsort(names)
    orders = {
        "the observation columns are reversed": same[::-1],
        "the last observation column is moved to the front": np.roll(same, 1),
        "the first observation column is moved to the end": np.roll(same, -1),
        "the observation columns are put in alphabetical order": alphabetical,
        "the observation columns are taken out of alphabetical order": alphabetical.argsort(),
    }
    swaps = {}
    for i, j in combinations(columns, 2):
        order = same.copy()
        order[[i, j]] = j, i
        swaps[f"observation columns {names[i]} and {names[j]} are swapped"] = order
    for description, order in (swaps | orders).items():
        if (order != same).any():
            yield Correction(description, _ORDER, partial(_reordered, order=order))


def _single_columns(
    values: Array, columns: list[int], names: Sequence[str]
) -> Iterator[Correction]:
    for i in columns:
        column = values[:, i]
        changes: dict[str, Callable[[Array], Array]] = {
            "negated": np.negative,
            "numbered in reverse": partial(np.subtract, column.min() + column.max()),
            "standardised": partial(
                _standardised, centre=column.mean(), spread=_nonzero(column.std())
            ),
            **{f"multiplied by {factor:g}": partial(np.multiply, factor) for factor in _FACTORS},
        }
        if column.min() >= 0:
            changes["replaced by its logarithm"] = lambda x: np.log1p(x.clip(min=0))
        for how, change in changes.items():
            apply = partial(_with_column, index=i, change=change)
            yield Correction(f"observation column {names[i]} is {how}", _ENCODING, apply)


def _towards_scaler(
    values: Array, scaler: Normalizer, columns: list[int], names: Sequence[str]
) -> Iterator[Correction]:
    """A scaler in the policy's file shows the mean and the spread that each input should have."""
    mean, std = values.mean(axis=0), _nonzero(values.std(axis=0))
    spread = std / scaler.std
    centre = mean - spread * scaler.mean
    statistics = "the statistics in the policy's file"
    yield Correction(
        f"the observations are rescaled to {statistics}",
        _SCALING,
        partial(_standardised, centre=centre, spread=spread),
    )
    for i in columns:
        change = partial(_standardised, centre=centre[i], spread=spread[i])
        apply = partial(_with_column, index=i, change=change)
        description = f"observation column {names[i]} is rescaled to {statistics}"
        yield Correction(description, _ENCODING, apply)

    wanted_mean, wanted_std = scaler.mean[:, None], scaler.std[:, None]
    distance = np.abs(np.log(std / wanted_std)) + np.abs(mean - wanted_mean) / (std + wanted_std)
    same, order = linear_sum_assignment(distance)
    if (order != same).sum() > 2:  # A single swap is tried under its own name.
        description = f"the observation columns are reordered to match {statistics}"
        yield Correction(description, _ORDER, partial(_reordered, order=order))


def _reordered(values: Array, order: Array, signs: Array | int = 1) -> Array:
    return np.asarray(values[:, order] * signs)


def _standardised(values: Array, centre: Array | float, spread: Array | float) -> Array:
    return np.asarray((values - centre) / spread, dtype=np.float32)


def _with_column(values: Array, index: int, change: Callable[[Array], Array]) -> Array:
    changed = values.astype(np.float32)
    changed[:, index] = change(changed[:, index])
    return changed


def _nonzero(spread: Array) -> Array:
    return np.where(spread > 0, spread, 1)
