"""The ways to train a policy that leaks less."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from rlaudit.core.errors import InputError
from rlaudit.core.seeds import Seed
from rlaudit.policies.policy import Policy
from rlaudit.policies.spaces import Array
from rlaudit.privacy.attacks.shadows import Shadows
from rlaudit.privacy.case import Case
from rlaudit.training.distillation import distil, watch
from rlaudit.training.experience import Experience
from rlaudit.training.imitation import ImitationSettings
from rlaudit.training.private import EPSILONS, PrivateSettings, imitate_privately
from rlaudit.training.recipes import Recipe
from rlaudit.worlds.rollouts import random_policy

_RANGES = {
    "early-stopping": (0.001, 1),
    "smaller-model": (1, 1024),
    "distillation": (1, 1024),
    "dp-sgd": EPSILONS,
}
_WATCHED_STEPS = 16_000


@dataclass(frozen=True)
class Method:
    kind: str
    strength: float

    @classmethod
    def parsed(cls, text: str) -> "Method":
        kind, _, number = text.lower().partition(":")
        try:
            (low, high), strength = _RANGES[kind], float(number)
        except (KeyError, ValueError):
            raise InputError(
                f"There is no defence '{text}'. Write early-stopping:0.1, smaller-model:16, "
                "distillation:64 or dp-sgd:8."
            ) from None
        if not low <= strength <= high:
            raise InputError(f"{text} is out of range. Give a number from {low:g} to {high:g}.")
        return cls(kind, strength)

    @property
    def name(self) -> str:
        return f"{self.kind}:{self.strength:g}"

    def flag(self, recipe: Recipe) -> str | None:
        """What tells `privacy` of this defence, where the defended policy's layers do not."""
        if self.kind == "early-stopping":
            return f"--recipe-steps {self.steps(recipe)}"
        return f"--recipe {self.name}" if self.kind == "dp-sgd" else None

    def steps(self, recipe: Recipe) -> int:
        """After which early stopping ends `recipe`."""
        return max(1, round(self.strength * recipe.steps))


def methods_for(named: Sequence[Method], recipe: Recipe, *, plays: bool) -> list[Method]:
    """Those that were named, if they can be used; by default, several that can."""
    if recipe.epsilon is not None:
        raise InputError(f"{recipe.name} is a defence already. Name it as --defence, not --recipe.")
    if recipe.function and any(method.kind == "early-stopping" for method in named):
        raise InputError("Your own recipe cannot be stopped early from here. Shorten it there.")
    if not plays and any(method.kind == "distillation" for method in named):
        raise InputError("Distillation needs a simulator. Pass --env, or try smaller-model:16.")
    early = [] if recipe.function else [Method("early-stopping", share) for share in (0.3, 0.1)]
    smaller = [Method("smaller-model", width) for width in (32, 8)]
    distilled = [Method("distillation", width) for width in (64, 32)]
    usual = [*early, *(distilled if plays else smaller), Method("dp-sgd", 8)]
    return list(dict.fromkeys(named or usual))


@dataclass(frozen=True, eq=False)
class Defender:
    """Applies a defence to the policy and then to each of its shadows."""

    case: Case
    recipe: Recipe
    shadows: Shadows
    seed: Seed

    def make(self, method: Method) -> Sequence[Policy]:
        subsets = np.vstack([self.case.labels.member, self.shadows.trained_on])
        pool, seeds = self.case.pool, self.seed.split(3)[0].split(len(subsets))
        two_layers = (round(method.strength),) * 2
        match method.kind:
            case "early-stopping":
                return replace(self.recipe, steps=method.steps(self.recipe))(pool, subsets, seeds)
            case "smaller-model":
                built_in = Recipe() if self.recipe.function else self.recipe
                return replace(built_in, hidden=two_layers)(pool, subsets, seeds)
            case "distillation":
                student = ImitationSettings(two_layers, steps=3000, batch=256)
                return distil(self._watched, student, seeds)
        # Two runs that shared their noise would give away what either hides.
        noise_seed = Seed(self.seed.root, (*self.seed.path, 3, round(1e6 * method.strength)))
        settings = PrivateSettings.for_units(method.strength, self.case.labels.sizes[0])
        return imitate_privately(
            pool, subsets, noise_seed.split(len(seeds)), settings, self._public
        )

    @cached_property
    def _watched(self) -> Experience:
        teachers = [self.case.policy, *self.shadows.policies]
        seeds = self.seed.split(3)[1].split(len(teachers))
        return watch(teachers, self.case.env, _WATCHED_STEPS, seeds)

    @cached_property
    def _public(self) -> Array | None:
        """Observations from random play, which owe nothing to the data."""
        if (environment := self.case.environment) is None:
            return None
        seed = self.seed.split(3)[2]
        return watch([random_policy(environment, seed)], environment, 4000, [seed]).observations
