"""A search for a correction of the data under which the policy fits better, or leaks.

Training minimises a policy's error on its own data. If a swap of two columns or a shift by one row
improves its fit to the members, the data is probably not as the policy saw it.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from gymnasium.spaces import Box

from rlaudit.core.errors import InputError
from rlaudit.core.seeds import Seed
from rlaudit.policies.served.endpoint import OutOfQueriesError
from rlaudit.policies.spaces import Array
from rlaudit.privacy.diagnostics import fit
from rlaudit.privacy.diagnostics.corrections import (
    RESCALED_ACTIONS,
    Correction,
    candidate_corrections,
)
from rlaudit.privacy.diagnostics.models import Model
from rlaudit.privacy.diagnostics.sample import Sample
from rlaudit.stats.tests import bonferroni, rank_sum_p_value

SCREENING_STEPS = 800
"""Every candidate is tried on this many steps, and only the finalists on the whole sample."""
FINALISTS = 3
SCREENING_REPEATS = 4
FINAL_REPEATS = 32
"""How many samples are averaged in each stage, if the policy samples its actions."""
MIN_SCALE_MISMATCH = 0.1
"""Below this, rescaling the actions would change nothing that the attack could see."""


@dataclass(frozen=True)
class Trial:
    """The effect of one correction. Both p-values are corrected for the number of finalists."""

    correction: Correction
    r_squared_before: float
    r_squared_after: float
    """Both are measured on the members."""
    gain_p_value: float
    """Tests the null hypothesis that the members' errors do not fall."""
    leak_p_value: float
    """Tests the null hypothesis that members score no higher after the correction."""

    @property
    def gain(self) -> float:
        """The rise in the log-odds of R squared, which treats noisy and precise logs alike."""
        return _log_odds(self.r_squared_after) - _log_odds(self.r_squared_before)


def try_corrections(
    model: Model,
    shadows: Sequence[Model],
    sample: Sample,
    member: Array,
    names: Sequence[str],
    seed: Seed,
) -> list[Trial]:
    """The trials of the most promising corrections. `member` has one label for each unit."""
    finalists = _finalists(model, sample.subsample(SCREENING_STEPS, seed), names)
    inside = member[sample.unit]
    logged = sample.logged()
    continuous = isinstance(sample.pool.action_space, Box)
    if (
        continuous
        and fit.scale_mismatch(model.stored_predictions(sample), logged) > MIN_SCALE_MISMATCH
    ):
        finalists.append(RESCALED_ACTIONS)

    unchanged = model.query(sample, sample.observations, FINAL_REPEATS)
    errors_before = fit.squared_errors(unchanged[inside], logged[inside])
    reference = np.mean([shadow.stored_predictions(sample) for shadow in shadows], axis=0)
    labels = member[np.unique(sample.unit)]
    trials = []
    for correction in finalists:
        predicted = _corrected(model, sample, correction, unchanged, FINAL_REPEATS)
        if predicted is None:
            continue
        target = sample.logged(correction.shift)
        gains = errors_before - fit.squared_errors(predicted[inside], target[inside])
        scores = _membership_scores(sample, predicted, reference, target)
        p_values = (
            fit.positive_mean_p_value(sample.unit_means(gains, inside)),
            rank_sum_p_value(scores[labels], scores[~labels]),
        )
        trials.append(
            Trial(
                correction,
                fit.r_squared(unchanged[inside], logged[inside]),
                fit.r_squared(predicted[inside], target[inside]),
                *(bonferroni(p_value, len(finalists)) for p_value in p_values),
            )
        )
    return trials


def _finalists(model: Model, sample: Sample, names: Sequence[str]) -> list[Correction]:
    """The choice uses no membership label, so it does not bias the later test for a leak."""
    unchanged = model.query(sample, sample.observations, SCREENING_REPEATS)
    logged = {shift: sample.logged(shift) for shift in range(-2, 3)}
    ranking = []
    for correction in candidate_corrections(sample, unchanged, model.scaler, names):
        predicted = _corrected(model, sample, correction, unchanged, SCREENING_REPEATS)
        if predicted is not None:
            ranking.append((fit.r_squared(predicted, logged[correction.shift]), correction))
    ranking.sort(key=lambda pair: -pair[0])
    return [correction for _, correction in ranking[:FINALISTS]]


def _corrected(
    model: Model, sample: Sample, correction: Correction, unchanged: Array, repeats: int
) -> Array | None:
    """The model's predictions after `correction`; None if it refuses such observations."""
    if correction.observations is None:
        return unchanged if correction.outputs is None else correction.outputs(unchanged)
    try:
        predicted = model.query(sample, correction.observations(sample.observations), repeats)
    except OutOfQueriesError:
        raise
    except InputError:
        return None
    return predicted if np.isfinite(predicted).all() else None


def _membership_scores(sample: Sample, predicted: Array, reference: Array, logged: Array) -> Array:
    """The two main signals of the combined attack: the calibrated error and the alignment."""
    own, shadow = (fit.calibrated(x, logged) - logged for x in (predicted, reference))

    def mean_product(first: Array, second: Array) -> Array:
        return sample.unit_means((first * second).sum(axis=1)) + 1e-12

    deviation = shadow - own
    signals = np.array(
        [
            np.log(mean_product(shadow, shadow) / mean_product(own, own)),
            mean_product(deviation, shadow) / np.sqrt(mean_product(deviation, deviation)),
        ]
    )
    return np.asarray((signals / (signals.std(axis=1, keepdims=True) + 1e-12)).sum(axis=0))


def _log_odds(r_squared: float) -> float:
    """The offsets keep a tiny change from counting when R squared is near 0 or 1."""
    return float(np.log((r_squared + 0.05) / (1 - r_squared + 0.01)))
