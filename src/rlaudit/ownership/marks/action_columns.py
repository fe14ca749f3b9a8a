"""Matching a suspect's action columns to the owner's, by agreement with the unmarked policy."""

from dataclasses import dataclass

import numpy as np
from gymnasium.spaces import Box
from scipy.optimize import linear_sum_assignment

from rlaudit.policies.spaces import Array, Space

MIN_CORRELATION = 0.9
MIN_AGREEMENT = 0.8
"""Below this, continuous or discrete columns are not reordered, rescaled or relabelled."""
MIN_IMPROVEMENT = 0.1
"""How much more similar the columns must become for their order or labels to be changed."""
UNCHANGED_GAINS = (0.7, 1.3)
"""Gains that noise or imitation can explain. Other gains are taken for a change of units."""


@dataclass(frozen=True, eq=False)
class ActionMap:
    """Puts the suspect's action columns in the owner's order, units and labels."""

    width: int
    """The number of the owner's action components."""
    sources: Array
    targets: Array
    """The suspect's column `sources[i]` is the owner's component `targets[i]`."""
    units: dict[int, tuple[float, float]]
    """The gain and offset of each continuous component that is in other units."""
    labels: dict[int, dict[float, float]]
    """For each discrete component that is numbered differently, the owner's label for each."""
    reordered: bool

    def __call__(self, columns: Array) -> Array:
        """Shape (steps, width), with NaN for a component that the suspect does not give."""
        actions = np.full((len(columns), self.width), np.nan)
        actions[:, self.targets] = columns[:, self.sources]
        for target, (gain, offset) in self.units.items():
            actions[:, target] = (actions[:, target] - offset) / gain
        for target, labels in self.labels.items():
            actions[:, target] = [labels.get(label, label) for label in actions[:, target]]
        return actions

    @property
    def notes(self) -> list[str]:
        notes = []
        if self.reordered:
            sources, targets = (", ".join(map(str, x)) for x in (self.sources, self.targets))
            notes.append(
                f"The suspect's action columns {sources} were matched to the policy's actions "
                f"{targets}, counting from 0."
            )
        if self.units:
            notes.append("Some of the suspect's actions are in other units, and were rescaled.")
        if self.labels:
            notes.append("The suspect numbers its actions differently, so they were renumbered.")
        return notes


def fit_action_map(predicted: Array, columns: Array, space: Space) -> ActionMap:
    """Match `columns` to the owner's actions `predicted` on the same steps."""
    continuous = isinstance(space, Box)
    similarity = _similarities(predicted, columns, continuous)
    sources, targets = linear_sum_assignment(similarity, maximize=True)
    same_width = columns.shape == predicted.shape
    # An independent policy's columns resemble none of the owner's, and are best left in place.
    least = MIN_CORRELATION if continuous else MIN_AGREEMENT
    # A constant action correlates with nothing, so it says nothing about the match.
    informative = np.ptp(predicted, axis=0) > 0
    if not (continuous and informative[targets].any()):
        informative[:] = True
    if same_width and not _is_clear_gain(
        similarity[sources, targets][informative[targets]],
        similarity.diagonal()[informative],
        least,
    ):
        targets = sources
    overall = np.median(similarity[sources, targets][informative[targets]])
    units = {}
    labels = {}
    for source, target in zip(sources.tolist(), targets.tolist(), strict=True):
        if not continuous:
            if renumbering := _renumbering(predicted[:, target], columns[:, source]):
                labels[target] = renumbering
        elif min(similarity[source, target], overall) > MIN_CORRELATION:
            gain, offset = np.polyfit(predicted[:, target], columns[:, source], 1)
            if not UNCHANGED_GAINS[0] < gain < UNCHANGED_GAINS[1]:
                units[target] = float(gain), float(offset)
    reordered = not same_width or bool((sources != targets).any())
    return ActionMap(predicted.shape[1], sources, targets, units, labels, reordered)


def best_similarity(predicted: Array, columns: Array, continuous: bool) -> float:
    """The mean similarity, from 0 to 1, under the best matching of columns."""
    similarity = _similarities(predicted, columns, continuous)
    return float(similarity[linear_sum_assignment(similarity, maximize=True)].mean())


def standardized(values: Array, axis: int = 0) -> Array:
    """With mean 0 and standard deviation 1 along `axis`. A constant column becomes 0."""
    centered = values - values.mean(axis=axis, keepdims=True)
    deviation = centered.std(axis=axis, keepdims=True)
    return np.asarray(centered / np.where(deviation > 1e-12, deviation, np.inf))


def _similarities(predicted: Array, columns: Array, continuous: bool) -> Array:
    """Absolute correlations, or shares of equal choices. Shape (columns, owner's components)."""
    if not continuous:
        return np.array([(column[:, None] == predicted).mean(axis=0) for column in columns.T])
    return np.asarray(np.abs(standardized(columns).T @ standardized(predicted)) / len(predicted))


def _is_clear_gain(after: Array, before: Array, least: float) -> bool:
    return bool(after.mean() >= max(least, before.mean() + MIN_IMPROVEMENT))


def _renumbering(predicted: Array, column: Array) -> dict[float, float]:
    """The owner's label for each of the column's, if that clearly improves their agreement."""
    ours, our_index = np.unique(predicted, return_inverse=True)
    theirs, their_index = np.unique(column, return_inverse=True)
    if len(theirs) > len(ours):
        return {}
    counts = np.zeros((len(theirs), len(ours)))
    np.add.at(counts, (their_index, our_index), 1)
    best = linear_sum_assignment(counts, maximize=True)[1]
    if not _is_clear_gain(best[their_index] == our_index, predicted == column, MIN_AGREEMENT):
        return {}
    return dict(zip(theirs.tolist(), ours[best].tolist(), strict=True))
