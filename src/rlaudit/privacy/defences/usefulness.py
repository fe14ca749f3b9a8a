"""How useful a policy is: its return in a simulator, or else its fit to held-out logs."""

from dataclasses import dataclass
from typing import Any, Literal, Protocol

import numpy as np
from gymnasium.spaces import Box

from rlaudit.core.seeds import Seed
from rlaudit.policies.policy import Policy
from rlaudit.policies.spaces import Array, choices
from rlaudit.privacy.attacks.losses import action_errors
from rlaudit.privacy.attacks.queries import logged_vectors
from rlaudit.privacy.defences.off_policy import OffPolicyEvaluator
from rlaudit.privacy.result import Estimate
from rlaudit.stats.intervals import mean_interval
from rlaudit.training.experience import Experience
from rlaudit.worlds.environment import Environment
from rlaudit.worlds.rollouts import random_policy, returns_of

EPISODES = 10
"""How many episodes compare the defences. The acceptance test runs fresh ones."""
Measure = Literal["return", "agreement", "error"]


@dataclass(frozen=True, eq=False)
class Usefulness:
    vectors: Array
    """The policy's actions at every step of the pool."""
    values: Array
    """The return of each episode, or the agreement or error on each held-out unit."""
    gains: Array
    """The same, as improvements on random play or on the best constant action."""
    fields: dict[str, Any]
    """The fields of `Defence` that these measurements fill."""

    @property
    def beats_baseline(self) -> bool:
        """A gain that may be chance counts as none, or any policy could seem to keep all of it."""
        return mean_interval(self.gains)[0] > 0


def share_kept(defended: Usefulness, original: Usefulness, measure: Measure) -> float:
    """The share kept of the original's gain over the baseline, or of its value if it has none."""
    if original.beats_baseline:
        has_gain = measure == "return" or defended.beats_baseline
        return float(defended.gains.mean() / original.gains.mean()) if has_gain else 0.0
    change = defended.gains.mean() - original.gains.mean()
    return float(1 + change / max(np.abs(original.values).mean(), 1e-9))


class Evaluator(Protocol):
    measure: Measure
    constant: float | None
    warnings: list[str]

    def __call__(self, policy: Policy, vectors: Array) -> Usefulness: ...


class InSimulator:
    """Measures the return, with a random policy as the baseline."""

    def __init__(self, environment: Environment, seed: Seed) -> None:
        self.measure: Measure = "return"
        self.constant: float | None = None
        self.warnings = list[str]()
        self._environment = environment
        self._seeds = seed.integers(EPISODES)
        self._baseline = returns_of(
            random_policy(environment, seed), environment, self._seeds
        ).mean()

    def __call__(self, policy: Policy, vectors: Array) -> Usefulness:
        returns = returns_of(policy, self._environment, self._seeds)
        fields = {"mean_return": returns.mean(), "return_interval": mean_interval(returns)}
        return Usefulness(vectors, returns, returns - self._baseline, fields)


class OnHoldout:
    """Each held-out unit counts once, and the baseline is the best constant action for them all."""

    def __init__(self, pool: Experience, held_out: Array, seed: Seed) -> None:
        holdout = pool.only(held_out)
        self._holdout = holdout
        self._rows = pool.rows(held_out)
        self._logged = logged_vectors(holdout)
        self._discrete = not isinstance(holdout.action_space, Box)
        self.measure: Measure = "agreement" if self._discrete else "error"
        best = holdout.unit_means(self._logged).mean(axis=0)
        if self._discrete:
            parts = np.split(best, np.cumsum(choices(holdout.action_space))[:-1])
            best = np.concatenate([np.arange(len(part)) == part.argmax() for part in parts])
        self._baseline = self._by_unit(np.broadcast_to(best, self._logged.shape))
        self.constant: float | None = float(self._baseline.mean())
        self._off_policy = OffPolicyEvaluator.if_possible(holdout, seed)
        self.warnings = [
            "With no simulator, usefulness measures agreement with the held-out logs, not the "
            "policy's return. A policy can match logged actions and still act badly."
        ]

    def __call__(self, policy: Policy, vectors: Array) -> Usefulness:
        held_out = vectors[self._rows]
        values = self._by_unit(held_out)
        fields = {
            "mean_return": None,
            "return_interval": None,
            "held_out": Estimate(value=values.mean(), interval=mean_interval(values)),
            "off_policy": self._off_policy(held_out) if self._off_policy else None,
        }
        gains = values - self._baseline if self._discrete else self._baseline - values
        return Usefulness(vectors, values, gains, fields)

    def _by_unit(self, vectors: Array) -> Array:
        """The share of logged choices that were matched, or the mean square of scaled errors."""
        if self._discrete:
            matched = (vectors * self._logged).sum(axis=1) / self._logged.sum(axis=1)
            return self._holdout.unit_means(matched)
        errors = action_errors(vectors, self._holdout)
        return self._holdout.unit_means(np.square(errors).mean(axis=1))
