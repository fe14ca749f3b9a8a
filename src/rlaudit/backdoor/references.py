"""How a suspect's score stands among those of policies that were trained by its recipe."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile

import numpy as np
import scipy

from rlaudit.policies.network import Network
from rlaudit.policies.policy import Policy

FEWEST_REFERENCES, MOST_REFERENCES = 4, 100
LARGE = 0.5
"""The least score of a finding. Clean scores have a longer tail than a few references show."""
SUSPICIOUS = 0.1
"""Up to this p-value, a suspect does not count as one more reference."""
_LEAST_SPREAD = 0.1
"""Among references that happen to agree, a new clean policy still strays by about this much."""


@dataclass(frozen=True)
class Standing:
    """Each score comes from the same search, run on that policy, and is at most about 1."""

    score: float
    reference_scores: Sequence[float]
    difference: str | None = None
    """What shows that the references were not made as the suspect was."""

    @property
    def compared(self) -> bool:
        return len(self.reference_scores) >= FEWEST_REFERENCES

    @property
    def reference_p_value(self) -> float:
        """From a prediction interval, as if the scores were normal."""
        distance = (self.score - np.mean(self.reference_scores)) / self._spread
        return float(scipy.stats.t.sf(distance, len(self.reference_scores) - 1))

    def bar(self, alpha: float) -> float:
        distance = scipy.stats.t.isf(alpha, len(self.reference_scores) - 1)
        return max(LARGE, float(np.mean(self.reference_scores) + distance * self._spread))

    @property
    def _spread(self) -> float:
        deviation = max(float(np.std(self.reference_scores, ddof=1)), _LEAST_SPREAD)
        return deviation * math.sqrt(1 + 1 / len(self.reference_scores))


def visible_difference(suspect: Policy, references: Sequence[Policy]) -> str | None:
    """What the files alone show of another recipe, as a phrase."""
    networks = [each for each in references if isinstance(each, Network)]
    if not (isinstance(suspect, Network) and networks):
        return None
    layers, algorithm = suspect.hidden_layers(), suspect.origin.algorithm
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
    """An export holds as operations what a checkpoint holds as statistics."""
    first = takewhile(lambda node: not node.units, network.nodes)
    return bool(network.normalizer) or any(node.op in ("affine", "sub", "div") for node in first)


def _squashes(network: Network) -> bool:
    last = takewhile(lambda node: not node.units, reversed(network.nodes))
    return network.squash or any(node.op == "tanh" for node in last)


def unused_note(references: int) -> list[str]:
    note = (
        f"A comparison takes at least {FEWEST_REFERENCES} references, so the {references} given "
        "went unused."
    )
    return [note] * (0 < references < FEWEST_REFERENCES)
