"""Comparing a suspect's score with those of reference policies that were trained the same way."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile

import numpy as np
import scipy

from rlaudit.policies.network import Network
from rlaudit.policies.policy import Policy

MIN_REFERENCES = 4
MAX_REFERENCES = 100
MIN_FINDING_SCORE = 0.5
"""The lowest score for a finding. Clean scores have a longer tail than a few references show."""
SUSPICIOUS_P_VALUE = 0.1
"""At or below this p-value, a suspect is too unlike its references to be cleared."""
_MIN_STD = 0.1
"""A floor on the scores' standard deviation, since a few references can agree by chance."""


@dataclass(frozen=True)
class ReferenceComparison:
    """Each score comes from the same search, run on that policy, and is at most about 1."""

    score: float
    reference_scores: Sequence[float]
    difference: str | None = None
    """Evidence that the references were trained differently from the suspect, as a phrase."""

    @property
    def compared(self) -> bool:
        return len(self.reference_scores) >= MIN_REFERENCES

    @property
    def reference_p_value(self) -> float:
        """From a Student-t prediction interval, which assumes normally distributed scores."""
        distance = (self.score - np.mean(self.reference_scores)) / self._spread
        return float(scipy.stats.t.sf(distance, len(self.reference_scores) - 1))

    def threshold(self, alpha: float) -> float:
        """The lowest score that is a finding at this `alpha`."""
        distance = scipy.stats.t.isf(alpha, len(self.reference_scores) - 1)
        return max(
            MIN_FINDING_SCORE, float(np.mean(self.reference_scores) + distance * self._spread)
        )

    @property
    def _spread(self) -> float:
        deviation = max(float(np.std(self.reference_scores, ddof=1)), _MIN_STD)
        return deviation * math.sqrt(1 + 1 / len(self.reference_scores))


def visible_difference(suspect: Policy, references: Sequence[Policy]) -> str | None:
    """A difference in architecture, algorithm or scaling that the files show, as a phrase."""
    networks = [each for each in references if isinstance(each, Network)]
    if not (isinstance(suspect, Network) and networks):
        return None
    layers = suspect.hidden_layers()
    algorithm = suspect.origin.algorithm
    if all(each.hidden_layers() != layers for each in networks):
        return "none of them has its layers"
    if algorithm and all(each.origin.algorithm not in (None, algorithm) for each in networks):
        return "their files name another algorithm"
    if all(scales_observations(each) != scales_observations(suspect) for each in networks):
        return "only one side standardises its observations"
    if all(_squashes(each) != _squashes(suspect) for each in networks):
        return "only one side passes its actions through tanh"
    return None


def scales_observations(network: Network) -> bool:
    """A checkpoint stores its normalisation as statistics, and an export as operations."""
    first = takewhile(lambda node: not node.units, network.nodes)
    return bool(network.normalizer) or any(node.op in ("affine", "sub", "div") for node in first)


def _squashes(network: Network) -> bool:
    last = takewhile(lambda node: not node.units, reversed(network.nodes))
    return network.squash or any(node.op == "tanh" for node in last)


def unused_note(references: int) -> list[str]:
    if not 0 < references < MIN_REFERENCES:
        return []
    return [
        f"A comparison takes at least {MIN_REFERENCES} references, so the {references} given "
        "went unused."
    ]
