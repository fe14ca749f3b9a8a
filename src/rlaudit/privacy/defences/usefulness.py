"""How much a policy is still worth: its return in a simulator, or else its fit to held-out logs."""

from dataclasses import dataclass
from typing import Any, Literal, Protocol

import numpy as np
from gymnasium.spaces import Box

from rlaudit.core.seeds import Seed
from rlaudit.policies.policy import Policy
from rlaudit.policies.spaces import Array, choices
from rlaudit.privacy.attacks.asking import ask, logged_vectors
from rlaudit.privacy.attacks.readings import action_errors
from rlaudit.privacy.defences.off_policy import OffPolicyEvaluator
from rlaudit.privacy.result import Estimate
from rlaudit.stats.intervals import mean_interval
from rlaudit.training.experience import Experience
from rlaudit.worlds.environment import Environment
from rlaudit.worlds.rollouts import random_policy, returns_of

_EPISODES = 10


@dataclass(frozen=True, eq=False)
class Worth:
    gains: Array
    """Over a policy that knows nothing, for each episode or held-out unit."""
    fields: dict[str, Any]
    """For its row of the result."""


class Judge(Protocol):
    measure: Literal["return", "agreement", "error"]
    constant: float | None
    warnings: list[str]

    def __call__(self, policy: Policy) -> Worth: ...

    def is_useful(self, worth: Worth) -> bool: ...


class InSimulator:
    def __init__(self, environment: Environment, seed: Seed) -> None:
        self.measure: Literal["return", "agreement", "error"] = "return"
        self.constant: float | None = None
        self.warnings = list[str]()
        self._environment, self._seeds = environment, seed.integers(_EPISODES)
        self._chance = returns_of(random_policy(environment, seed), environment, self._seeds).mean()

    def __call__(self, policy: Policy) -> Worth:
        returns = returns_of(policy, self._environment, self._seeds)
        fields = {"mean_return": returns.mean(), "return_interval": mean_interval(returns)}
        return Worth(returns - self._chance, fields)

    def is_useful(self, worth: Worth) -> bool:
        return bool(worth.gains.mean() > 0)


class OnHoldout:
    """Each held-out unit counts once, and the baseline is the best constant action for them all."""

    def __init__(self, holdout: Experience, seed: Seed) -> None:
        self._holdout, self._seed, self._logged = holdout, seed, logged_vectors(holdout)
        self._discrete = not isinstance(holdout.action_space, Box)
        self.measure: Literal["return", "agreement", "error"]
        self.measure = "agreement" if self._discrete else "error"
        best = holdout.unit_means(self._logged).mean(axis=0)
        if self._discrete:
            parts = np.split(best, np.cumsum(choices(holdout.action_space))[:-1])
            best = np.concatenate([np.arange(len(part)) == part.argmax() for part in parts])
        self._baseline = self._by_unit(np.broadcast_to(best, self._logged.shape))
        self.constant: float | None = float(self._baseline.mean())
        self._evaluator = OffPolicyEvaluator.if_possible(holdout, seed)
        self.warnings = [
            "With no simulator, usefulness is the fit to held-out logs. That is no return: a "
            "policy can match logged actions and still act badly."
        ]

    def __call__(self, policy: Policy) -> Worth:
        vectors = ask(policy, self._holdout, self._seed).vectors
        values = self._by_unit(vectors)
        fields = {
            "mean_return": None,
            "return_interval": None,
            "held_out": Estimate(value=values.mean(), interval=mean_interval(values)),
            "off_policy": self._evaluator and self._evaluator(vectors),
        }
        return Worth(values - self._baseline if self._discrete else self._baseline - values, fields)

    def is_useful(self, worth: Worth) -> bool:
        """A gain that may be chance is none, or any policy could seem to keep all of it."""
        return mean_interval(worth.gains)[0] > 0

    def _by_unit(self, vectors: Array) -> Array:
        """The share of logged choices that were matched, or the mean square of scaled errors."""
        if self._discrete:
            matched = (vectors * self._logged).sum(axis=1) / self._logged.sum(axis=1)
            return self._holdout.unit_means(matched)
        errors = action_errors(vectors, self._holdout)
        return self._holdout.unit_means(np.square(errors).mean(axis=1))
