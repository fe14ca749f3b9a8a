"""What the checks read. Each measurement is made when a check first asks for it."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from gymnasium.spaces import Box

from rlaudit.core.seeds import Seed
from rlaudit.execution.tasks import progress, single_threaded
from rlaudit.policies.modules import seeded_noise
from rlaudit.policies.served.endpoint import OutOfQueriesError
from rlaudit.policies.spaces import Array, features
from rlaudit.privacy.attacks.queries import queries_left
from rlaudit.privacy.attacks.scores import Scores
from rlaudit.privacy.case import Case
from rlaudit.privacy.diagnostics import fit
from rlaudit.privacy.diagnostics.importance import Importance, input_importances
from rlaudit.privacy.diagnostics.memorisation import Memorisation, memorisation_of_sets
from rlaudit.privacy.diagnostics.models import Model
from rlaudit.privacy.diagnostics.sample import Sample
from rlaudit.privacy.diagnostics.scaler import scaler_p_value
from rlaudit.privacy.diagnostics.search import Trial, try_corrections
from rlaudit.privacy.metrics import rank_p_value, upper_tail_p_value
from rlaudit.settings.privacy import AttackSettings
from rlaudit.training.features import StateFeatures

TREND_FEATURES = 48
"""How many principal components of the states make up a model's linear trend."""
PLANTED_SHARES = (0.05, 0.1, 0.2, 0.4, 0.8)
"""By how much the members' errors are reduced in the trial leaks of the positive control."""


@dataclass(frozen=True)
class FitComparison:
    """The policy's fit to its members, and the worst shadow pair's out-of-sample fit to them."""

    r_squared: float
    shadow_r_squared: float
    p_value: float
    """The p-value of the null hypothesis that the policy fits the members at least as well."""
    scale_mismatch: float | None
    shadow_scale_mismatch: float | None
    """See `fit.scale_mismatch`. Both are None for discrete actions."""


@dataclass(frozen=True, eq=False)
class Measurements:
    case: Case
    scores: Scores
    trained_on: Array
    """Which units each shadow model saw, shape (shadows, units)."""
    settings: AttackSettings
    alpha: float
    seed: Seed

    @cached_property
    def fit(self) -> FitComparison:
        sample = self._sample
        inside = self._member[sample.unit]
        logged = sample.logged()[inside]
        predicted = self._policy.stored_predictions(sample)[inside]
        pairs = [predictions[inside] for predictions in self._out_of_sample_predictions]
        inputs = features(sample.pool.observation_space, sample.observations[inside])
        basis = StateFeatures.fitted(inputs, linear=TREND_FEATURES, curved=0, seed=self.seed)
        own, *others = (fit.denoised(x, logged, basis(inputs)) for x in (predicted, *pairs))
        worst = min(others, key=lambda predictions: fit.r_squared(predictions, logged))
        excess = fit.squared_errors(own, logged) - fit.squared_errors(worst, logged)
        continuous = isinstance(sample.pool.action_space, Box)
        return FitComparison(
            fit.r_squared(own, logged),
            fit.r_squared(worst, logged),
            fit.positive_mean_p_value(sample.unit_means(excess, inside)),
            fit.scale_mismatch(predicted, logged) if continuous else None,
            max(fit.scale_mismatch(predictions, logged) for predictions in pairs)
            if continuous
            else None,
        )

    @cached_property
    def trials(self) -> list[Trial] | None:
        """The best corrections of the data. None if the limit on queries does not allow them."""
        progress("Checking that the data is as the policy saw it")
        try:
            return self._trials_of(self._policy)
        except OutOfQueriesError:
            return None

    @cached_property
    def importances(self) -> list[Importance]:
        assert self.case.table is not None
        return input_importances(self.case.table, self._member)

    @cached_property
    def shadow_gain(self) -> float:
        """The most that a correction improves a shadow model, whose data is known to be right."""
        trials = [trial for shadow in self._shadows[:4] for trial in self._trials_of(shadow)]
        return max((trial.gain for trial in trials), default=0.0)

    @cached_property
    def memorisation(self) -> tuple[Memorisation, Memorisation] | None:
        """The results for the members and the holdout. None if too few queries are left."""
        progress("Checking that the policy never saw the holdout")
        unseen = np.mean(self._out_of_sample_predictions, axis=0)
        try:
            with single_threaded(), seeded_noise(self.seed.integer()):
                return memorisation_of_sets(
                    self._policy, unseen, self._sample, self._member, self.seed
                )
        except OutOfQueriesError:
            return None

    @cached_property
    def scaler_p_values(self) -> tuple[float | None, float | None]:
        """`scaler_p_value` for the policy, and for one shadow model."""
        own = scaler_p_value(self._policy.scaler, self._sample)
        return own, scaler_p_value(self._shadows[0].scaler, self._sample)

    @cached_property
    def upper_tail_p_value(self) -> float:
        return upper_tail_p_value(self.scores.by_attack[self.settings.attack], self._member)

    @cached_property
    def smallest_planted_leak(self) -> float | None:
        """The least of `PLANTED_SHARES` that the chosen attack detects, if it detects any."""
        progress("Running the positive control")
        with single_threaded():
            for share in PLANTED_SHARES:
                scores = self.scores.with_planted_leak(share * self._member)
                if rank_p_value(scores, self._member) <= self.alpha:
                    return share
        return None

    @cached_property
    def exactly_fitted_share(self) -> float:
        """The share of members on which the policy makes no error at all."""
        errors = np.abs(self.scores.fits[0].errors).max(axis=1)
        return float(np.mean(self.case.pool.unit_means(errors)[self._member] < 1e-6))

    @property
    def _member(self) -> Array:
        return self.case.labels.member

    @cached_property
    def _sample(self) -> Sample:
        pool = self.case.pool
        states = [x.policy.step(pool.observations[:1])[1] for x in self.scores.fits[:2]]
        recurrent = any(state.size for state in states)
        return Sample.draw(pool, self._member, self.seed, recurrent=recurrent)

    @cached_property
    def _policy(self) -> Model:
        target = self.scores.fits[0]
        return Model(target, self.seed, queries_left(target.predictions, self.settings.max_queries))

    @cached_property
    def _shadows(self) -> list[Model]:
        return [Model(shadow, self.seed) for shadow in self.scores.fits[1:]]

    @cached_property
    def _out_of_sample_predictions(self) -> list[Array]:
        """For each pair of shadow models, the predictions of the one that did not see each step."""
        predictions = [shadow.stored_predictions(self._sample) for shadow in self._shadows]
        saw = self.trained_on[:, self._sample.unit, None]
        return [
            np.where(saw[i], predictions[i + 1], predictions[i])
            for i in range(0, len(predictions), 2)
        ]

    def _trials_of(self, model: Model) -> list[Trial]:
        names = self.case.observation_names
        with single_threaded(), seeded_noise(self.seed.integer()):
            return try_corrections(
                model, self._shadows, self._sample, self._member, names, self.seed
            )
