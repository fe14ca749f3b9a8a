"""The positive control of `trace`: can trial watermarks, which belong to no slot, be detected?"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from rlaudit.ownership.marks.codes import p_values_of
from rlaudit.ownership.marks.estimation import OwnerResponse, weighted_estimate
from rlaudit.ownership.marks.key import MarkKey
from rlaudit.policies.spaces import Array

TRIALS = 5
"""How many trial watermarks must all be detected."""
LOG_LENGTHS = (50, 100, 200, 500, 1000, 2000, 5000, 10_000, 20_000)
"""The numbers of steps that are tried, to say how long a log must be."""


@dataclass(frozen=True)
class PositiveControl:
    scale: float
    """The trial watermarks' strength, as a share of the key's."""
    p_value: float
    """The uncorrected p-value at which a trial watermark counts as detected."""
    seed: int

    def found_in_weights(self, key: MarkKey) -> bool:
        """Whether every trial watermark is read back from the weights of an unchanged copy."""
        if "weights" not in key.shapes:
            return False
        network = key.design.head.network
        weight_code = key.weight_code
        for code in self._codes(key.shapes["weights"]):
            estimate = weight_code.estimate(weight_code.embed(network, min(self.scale, 1) * code))
            if estimate is None or not self._matches(estimate, code):
                return False
        return True

    def found_in_actions(self, response: OwnerResponse, errors: Array) -> bool:
        """Whether every trial watermark is read back from a copy's actions plus `errors`.

        The errors stay on their own steps, because one that depends on the state hides a watermark
        far better than noise of the same size. They are NaN for a component that was not logged.
        """
        for code in self._codes(response.basis.shape):
            marked = response.marked_actions(self.scale * code)
            if response.continuous:
                actions = marked + errors
            else:
                actions = np.where(errors == 0, marked, response.actions + errors)
            if not self._matches(weighted_estimate(response, actions), code):
                return False
        return True

    def steps_needed(
        self, logged: OwnerResponse, errors: Array, ordinary: OwnerResponse, beyond: int
    ) -> int | None:
        """The shortest log of over `beyond` steps that shows every trial, if `errors` are noise.

        The `logged` states are extended with `ordinary` ones.
        """
        parts: dict[str, Any] = {
            name: np.concatenate([getattr(logged, name), getattr(ordinary, name)])
            for name in ("scores", "values", "slopes")
        }
        pool = replace(logged, **parts)
        rng = np.random.default_rng(self.seed)
        for steps in (length for length in LOG_LENGTHS if length > beyond):
            response = pool[np.arange(steps) % len(pool)]
            rows = rng.integers(len(errors), size=steps)
            noise = errors[rows]
            if not logged.continuous:  # A wrong choice is replaced by one that the log holds.
                noise = np.where(noise == 0, 0, logged.actions[rows] + noise - response.actions)
            if self.found_in_actions(response, noise):
                return steps
        return None

    def _codes(self, shape: tuple[int, ...]) -> Array:
        return np.random.default_rng(self.seed).standard_normal((TRIALS, *shape))

    def _matches(self, estimate: Array, code: Array) -> bool:
        return bool(p_values_of(estimate, code[None])[0] <= self.p_value)
