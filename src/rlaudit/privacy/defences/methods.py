"""The defences: early stopping, a smaller model, policy distillation and DP-SGD."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from pydantic import JsonValue

from rlaudit.core.errors import InputError
from rlaudit.core.seeds import Seed
from rlaudit.policies.policy import DefenceRecord, Policy, respond
from rlaudit.policies.spaces import Array
from rlaudit.training.experience import Experience, imitate_units, record_play
from rlaudit.training.imitation import ImitationSettings
from rlaudit.training.private import EPSILONS, PrivateSettings, imitate_privately
from rlaudit.training.recipes import BUILT_IN, Recipe, parse_parameter
from rlaudit.trajectories.trajectories import Trajectory
from rlaudit.worlds.baseline import find_disturbance, measure_baseline
from rlaudit.worlds.disturbance import roll_out
from rlaudit.worlds.environment import Environment
from rlaudit.worlds.policy_outputs import Episode, has_memory
from rlaudit.worlds.rollouts import random_policy

_RANGES = {
    "early-stopping": ("a share of the training steps", 0.001, 1),
    "smaller-model": ("a layer width", 1, 1024),
    "distillation": ("a layer width", 1, 1024),
    "dp-sgd": ("an epsilon", *EPSILONS),
}
TEACHER_STEPS = 16_000
"""How many steps of a teacher's own play its student learns from."""
_EPISODES_AT_ONCE = 8
STUDENT = ImitationSettings(steps=3000, batch=256)
PUBLIC_STEPS = 4000
"""How many steps of random play give DP-SGD the scale of the observations."""
MAX_RECORDED_STEPS = 100_000
"""A policy's file is untrusted, so its record cannot ask for longer training than this."""


@dataclass(frozen=True)
class Method:
    kind: str
    strength: float

    @classmethod
    def parsed(cls, text: str) -> "Method":
        kind = text.lower().partition(":")[0]
        if kind not in _RANGES:
            raise InputError(
                f"There is no defence '{text}'. Write early-stopping:0.1, smaller-model:16, "
                "distillation:64 or dp-sgd:8."
            )
        return cls(kind, parse_parameter(text, *_RANGES[kind]))

    @property
    def name(self) -> str:
        return f"{self.kind}:{self.strength:g}"

    @property
    def epsilon(self) -> float | None:
        return self.strength if self.kind == "dp-sgd" else None

    @property
    def layers(self) -> tuple[int, int]:
        """The hidden layer sizes of a smaller model or a student."""
        return round(self.strength), round(self.strength)


def methods_for(named: Sequence[Method], recipe: Recipe, *, plays: bool) -> list[Method]:
    """The `named` defences after validation, or else the default ones that apply."""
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
class DefendedRecipe:
    """A `Trainer` that applies one defence to a built-in recipe."""

    method: Method
    base: Recipe
    environment: Environment | None

    @property
    def name(self) -> str:
        return self.method.name

    def __call__(self, data: Experience, subsets: Array, seeds: Sequence[Seed]) -> Sequence[Policy]:
        method = self.method
        if method.epsilon is not None:
            settings = PrivateSettings.for_units(method.epsilon, int(subsets[0].sum()))
            public = public_observations(self.environment, seeds[0].split(4)[3])
            return imitate_privately(data, subsets, seeds, settings, public)
        if method.kind == "early-stopping":
            steps = max(1, round(method.strength * self.base.steps))
            return replace(self.base, steps=steps)(data, subsets, seeds)
        if method.kind == "distillation" and self.environment is not None:
            teacher_seeds, watch_seeds, student_seeds = zip(
                *(seed.split(3) for seed in seeds), strict=True
            )
            teachers = self.base(data, subsets, teacher_seeds)
            watched = demonstrations(teachers, self.environment, watch_seeds)
            return students(watched, method, student_seeds)
        # Without its simulator, a student is approximated by a model of its size.
        return replace(self.base, hidden=method.layers)(data, subsets, seeds)

    def describe(self) -> JsonValue:
        return {"name": self.name, "applied_to": self.base.describe()}

    def record(self) -> DefenceRecord:
        base = self.base
        return DefenceRecord(name=self.name, recipe=base.name, hidden=base.hidden, steps=base.steps)


def recorded_recipe(
    record: DefenceRecord, environment: Environment | None, policy_name: str
) -> DefendedRecipe:
    """The trainer that a policy's file describes. A file can never name code to run."""
    error = InputError(
        f"{policy_name} records a defence that this rlaudit cannot repeat. Upgrade rlaudit, or say "
        "how it was trained with --recipe and --recipe-steps."
    )
    if record.recipe not in BUILT_IN or record.steps > MAX_RECORDED_STEPS or not record.hidden:
        raise error
    try:
        method = Method.parsed(record.name)
    except InputError:
        raise error from None
    return DefendedRecipe(method, Recipe(record.recipe, record.hidden, record.steps), environment)


def demonstrations(
    teachers: Sequence[Policy], environment: Environment, seeds: Sequence[Seed]
) -> Experience:
    """Each teacher's rollouts as one unit, with disturbances so that a student learns to recover.

    As in DART (Laskey and others, 2017), the labels are the actions that the teacher intended.
    """
    baseline_seed, search_seed = seeds[0].split(3)[1:]
    baseline = measure_baseline(teachers[0], environment, baseline_seed)
    disturbance = find_disturbance(teachers[0], environment, baseline, search_seed)[0]
    sets = []
    for teacher, seed in zip(teachers, seeds, strict=True):
        rng = seed.split(1)[0].rng()
        episodes: list[Episode] = []
        while sum(map(len, episodes)) < TEACHER_STEPS:
            batch_seed = Seed(int(rng.integers(2**31)))
            episodes += roll_out(
                teacher, environment, _EPISODES_AT_ONCE, batch_seed, disturbance
            ).episodes
        sets.append([Trajectory(x.observations, _intended(teacher, x)) for x in episodes])
    return Experience.of(environment, sets)


def _intended(teacher: Policy, episode: Episode) -> Array:
    if has_memory(teacher, episode.observations):
        return respond(teacher, episode.observations[:, None])[:, 0]
    return teacher.act(episode.observations, mask=episode.masks)


def students(watched: Experience, method: Method, seeds: Sequence[Seed]) -> Sequence[Policy]:
    return imitate_units(watched, replace(STUDENT, hidden=method.layers), seeds)


def public_observations(environment: Environment | None, seed: Seed) -> Array | None:
    """Observations from a random policy, which are independent of the private data."""
    if environment is None:
        return None
    player = random_policy(environment, seed)
    return np.asarray(record_play([player], environment, PUBLIC_STEPS, [seed]).observations)
