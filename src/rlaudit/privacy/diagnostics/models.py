"""The policy and its shadow models, as the diagnostics query them."""

from dataclasses import dataclass

import numpy as np

from rlaudit.core.seeds import Seed
from rlaudit.policies.network import Network, Normalizer
from rlaudit.policies.served.endpoint import OutOfQueriesError
from rlaudit.policies.spaces import Array
from rlaudit.privacy.attacks.losses import Fit
from rlaudit.privacy.attacks.queries import action_vectors, probabilities
from rlaudit.privacy.diagnostics.sample import Sample


@dataclass(eq=False)
class Model:
    """A policy that can be queried again in the way in which the attack queried it."""

    fit: Fit
    seed: Seed
    queries_left: float = np.inf

    def __post_init__(self) -> None:
        self._rng = self.seed.rng() if self.fit.predictions.samples > 1 else None

    @property
    def scaler(self) -> Normalizer | None:
        return self.fit.policy.normalizer if isinstance(self.fit.policy, Network) else None

    def stored_predictions(self, sample: Sample) -> Array:
        """The predictions that the attack already collected for the unchanged observations."""
        return sample.scaled(self.fit.predictions.vectors[sample.rows])

    def query(self, sample: Sample, observations: Array, max_repeats: int = 1) -> Array:
        """Its scaled predictions for `observations`. Sampled actions are averaged over repeats."""
        policy = self.fit.policy
        steps = sample.as_experience(observations)
        if self.fit.predictions.probabilities and isinstance(policy, Network):
            return sample.scaled(probabilities(policy, steps).vectors)
        repeats = min(max_repeats, self.fit.predictions.samples)
        self.queries_left -= repeats * (len(observations) + 1)
        if self.queries_left < 0:
            raise OutOfQueriesError("The checks need more queries. Raise --max-queries.")
        predictions = [action_vectors(policy, steps, self._rng) for _ in range(repeats)]
        return sample.scaled(np.mean(predictions, axis=0))
