"""Making a defended policy, and shadow models that were defended in the same way."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from rlaudit.core.seeds import Seed
from rlaudit.policies.network import Network
from rlaudit.policies.policy import Origin, Policy
from rlaudit.privacy.attacks.shadows import Shadows
from rlaudit.privacy.case import Case
from rlaudit.privacy.defences import methods
from rlaudit.privacy.defences.methods import DefendedRecipe, Method
from rlaudit.privacy.splits import unit_name
from rlaudit.training.experience import Experience
from rlaudit.training.private_plan import train_privately
from rlaudit.training.recipes import Recipe


@dataclass(frozen=True, eq=False)
class Defender:
    case: Case
    recipe: Recipe
    shadows: Shadows
    """The shadow models of the undefended policy."""
    seed: Seed

    def make(self, method: Method) -> tuple[Network, Shadows]:
        case = self.case
        base = Recipe() if self.recipe.function else self.recipe
        trainer = DefendedRecipe(method, base, case.environment)
        seeds = self.seed.split(3)[0].split(1 + len(self.shadows.policies))
        made: Sequence[Policy]
        if method.kind == "distillation":
            made = methods.students(self._watched, method, seeds)
        elif method.epsilon is not None:
            # Each epsilon gets its own noise, since subtracting two runs would cancel shared noise.
            noise_seed = Seed(self.seed.root, (*self.seed.path, 3, round(1e6 * method.epsilon)))
            own_seed, *shadow_seeds = noise_seed.split(len(seeds))
            shadows = trainer(case.pool, self.shadows.trained_on, shadow_seeds)
            made = [self._private_policy(method.epsilon, own_seed), *shadows]
        else:
            subsets = np.vstack([case.labels.member, self.shadows.trained_on])
            made = trainer(case.pool, subsets, seeds)
        return self._labelled(made[0], trainer), replace(self.shadows, policies=list(made)[1:])

    def _private_policy(self, epsilon: float, seed: Seed) -> Network:
        """Train on the members as given: removing duplicates would let one unit affect another."""
        case = self.case
        unit_of = np.arange(len(case.members))
        if case.group is not None:
            people = [unit_name(episode, case.group) for episode in case.members]
            unit_of = np.unique(people, return_inverse=True)[1]
        members = replace(case.pool, trajectories=case.members, unit_of=unit_of)
        public = methods.public_observations(case.environment, self.seed.split(3)[2])
        count_actions = case.read_from_log == "count"
        return train_privately(members, epsilon, public, seed, count_actions=count_actions)

    @cached_property
    def _watched(self) -> Experience:
        teachers = [self.case.policy, *self.shadows.policies]
        seeds = self.seed.split(3)[1].split(len(teachers))
        return methods.demonstrations(teachers, self.case.env, seeds)

    def _labelled(self, policy: Policy, trainer: DefendedRecipe) -> Network:
        """Record the defence. Only the environment's settings are copied from the original."""
        assert isinstance(policy, Network)
        original = self.case.policy.origin
        environment = self.case.environment
        origin = Origin(
            name=f"{original.name}, with {trainer.name}",
            algorithm=policy.origin.algorithm or "imitation",
            env=environment.name if environment and environment.registered else None,
            env_kwargs=original.env_kwargs,
            wrappers=original.wrappers,
            defence=trainer.record(),
        )
        return replace(policy, origin=origin)
