"""What a trace could have seen, found by trying marks that belong to no slot."""

from dataclasses import replace
from typing import Any

import numpy as np

from rlaudit.ownership.marks.codes import cosine_p_values, cosines
from rlaudit.ownership.marks.key import MarkKey
from rlaudit.ownership.marks.reading import Baseline, read
from rlaudit.policies.spaces import Array, choices

TRIALS = 5
LENGTHS = (50, 100, 200, 500, 1000, 2000, 5000, 10_000, 20_000)


def likeness(baseline: Baseline, actions: Array) -> float:
    """The share of the actions' variance, or of their choices, that the owner's explain."""
    logged = ~np.isnan(actions[0])
    own, other = baseline.actions[:, logged], actions[:, logged]
    if not baseline.continuous:
        return float((own == other).mean())
    return float(1 - (other - own).var(axis=0).sum() / (other.var(axis=0).sum() + 1e-30))


def found_in_weights(key: MarkKey, scale: float, p_value: float, seed: int) -> bool:
    """Whether trial marks in the weights of unchanged copies all reach `p_value`."""
    network, spread = key.design.head.network, key.weight_code
    codes = np.random.default_rng(seed).standard_normal((TRIALS, *key.shapes["weights"]))
    readings = ((spread.read(spread.written(network, scale * code)), code) for code in codes)
    return all(x is not None and _reaches(x, code, p_value) for x, code in readings)


def _reaches(reading: Array, code: Array, p_value: float) -> bool:
    score = cosines(reading, code[None])[0]
    return bool(cosine_p_values(score, int(np.count_nonzero(reading))) <= p_value)


class Trials:
    """Unchanged copies with trial marks, logged in the same columns as a suspect's `actions`.

    With `noisy`, all that the suspect does otherwise than the owner is added as independent noise.
    """

    def __init__(
        self, baseline: Baseline, actions: Array, scale: float, noisy: bool, seed: int
    ) -> None:
        self._baseline, self._scale, self._seed = baseline, scale, seed
        self._errors = noisy * (actions - baseline.actions)  # NaN where it was not logged

    def all_found(self, p_value: float, baseline: Baseline | None = None) -> bool:
        """Whether each reaches `p_value` before correction, on the suspect's states or others."""
        baseline, rng = baseline or self._baseline, np.random.default_rng(self._seed)
        for _ in range(TRIALS):
            code = rng.standard_normal(baseline.carriers.shape)
            actions = baseline.marked_actions(self._scale * code)
            errors = self._errors[rng.integers(len(self._errors), size=len(actions))]
            if baseline.continuous:
                actions = actions + errors
            else:
                space = baseline.head.network.action_space
                start = np.ravel(getattr(space, "start", 0))
                actions = (actions - start + errors) % choices(space) + start
            if not _reaches(read(baseline, actions), code, p_value):
                return False
        return True

    def steps_needed(self, p_value: float, ordinary: Baseline, beyond: int) -> int | None:
        """The least of `LENGTHS` above `beyond` at which all are found, on the suspect's states
        followed by `ordinary` ones."""
        own = self._baseline
        parts: dict[str, Any] = {
            name: np.concatenate([getattr(own, name), getattr(ordinary, name)])
            for name in ("scores", "values", "slopes")
        }
        pool = replace(own, **parts)
        for steps in LENGTHS:
            if steps > beyond and self.all_found(p_value, pool[np.arange(steps) % len(pool)]):
                return steps
        return None
