"""Ways to make a policy leak less, each attacked by shadows that were defended in the same way."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from rlaudit.core.errors import InputError
from rlaudit.core.seeds import Seed
from rlaudit.execution.secret_seeds import secret_seed
from rlaudit.policies.network import Network
from rlaudit.policies.policy import Policy
from rlaudit.policies.spaces import Array
from rlaudit.privacy import metrics
from rlaudit.privacy.attacks.blind import blind_control
from rlaudit.privacy.attacks.scores import score
from rlaudit.privacy.attacks.shadows import Shadows, train_shadows
from rlaudit.privacy.pool import Case, open_case
from rlaudit.privacy.result import BlindControl, Defence, DefenceResult
from rlaudit.privacy.verdict import FEWEST
from rlaudit.stats.intervals import mean_interval
from rlaudit.storage.files import StrPath
from rlaudit.training.distillation import distil, watch
from rlaudit.training.experience import Experience
from rlaudit.training.imitation import ImitationSettings
from rlaudit.training.private import PrivateSettings, imitate_privately
from rlaudit.training.recipes import Recipe, UserTrainer, recipe_for
from rlaudit.trajectories.trajectories import Trajectories
from rlaudit.worlds.environment import EnvLike
from rlaudit.worlds.rollouts import random_policy, returns_of

DEFAULTS = (
    "early-stopping:0.3",
    "early-stopping:0.1",
    "distillation:64",
    "distillation:32",
    "dp-sgd:8",
)
_RANGES = {"early-stopping": (0.001, 1), "distillation": (1, 1024), "dp-sgd": (0.2, 100)}
_SHADOWS, _EPISODES, _WATCHED_STEPS, _ENOUGH = 4, 10, 16_000, 0.9


@dataclass(frozen=True, eq=False)
class Defended:
    result: DefenceResult
    policies: dict[str, Network]
    """By the name of their defence."""


def defend(
    policy: object,
    members: Trajectories | StrPath,
    holdout: Trajectories | StrPath,
    *,
    env: EnvLike | None = None,
    env_kwargs: Mapping[str, Any] | None = None,
    defences: Sequence[str] = (),
    group: str | None = None,
    random_split: bool = False,
    recipe: str | UserTrainer | None = None,
    recipe_steps: int | None = None,
    seed: int | None = None,
) -> Defended:
    """Make defended versions of a policy, and measure the leakage and the return of each.

    Args:
        policy: A policy, or anything that `load_policy` takes.
        members: The trajectories that it was trained on.
        holdout: Others from the same source, which it never saw.
        env: A Gymnasium id, or a function that makes the environment in which returns are measured.
        env_kwargs: Settings for that environment.
        defences: Each is "early-stopping:SHARE", "distillation:WIDTH" or "dp-sgd:EPSILON".
        group: The label of whoever made each trajectory. Each group then counts once.
        random_split: States that trajectories, or groups, were assigned to the sets at random.
        recipe: How the policy was trained: a built-in's name, or a function of (data, seed).
        recipe_steps: Gradient steps of a built-in recipe.
        seed: It gives DP-SGD's noise, so by default it is drawn in secret.
    """
    defences = [defences] if isinstance(defences, str) else defences
    plans = {f"{kind}:{size:g}": (kind, size) for kind, size in map(_parse, defences or DEFAULTS)}
    case = open_case(policy, members, holdout, env, env_kwargs, group, plays=True)
    if (fewest := min(case.labels.sizes)) < FEWEST:
        raise InputError(f"A set of {fewest} is too small to measure. Give at least {FEWEST}.")
    trainer = recipe_for(case.policy, recipe, recipe_steps)
    if trainer.function and (early := [x for x in plans if plans[x][0] == "early-stopping"]):
        if defences:
            raise InputError("Your own recipe cannot be stopped early from here. Shorten it there.")
        plans = {text: plan for text, plan in plans.items() if text not in early}
    # Noise that was drawn for one set of members must never serve another.
    data = case.pool.demonstrations(), case.pool.lengths, case.pool.unit_of, case.labels.member
    with secret_seed(seed, "defend", data, plans, case.env.name) as drawn:
        return _compare(case, trainer, plans, group, random_split, Seed(drawn))


def _compare(
    case: Case,
    trainer: Recipe,
    plans: Mapping[str, tuple[str, float]],
    group: str | None,
    random_split: bool,
    root: Seed,
) -> Defended:
    shadow_seed, making_seed, return_seed, blind_seed = root.split(4)
    member, warnings = case.labels.member, list(case.warnings)
    shadows = train_shadows(case.pool, trainer, _SHADOWS, shadow_seed)
    defender = _Defender(case, trainer, shadows, making_seed)

    def returns(player: Policy) -> Array:
        return returns_of(player, case.env, return_seed.integers(_EPISODES))

    def measured(name: str, scores: Array, defended: Array, promise: float | None) -> Defence:
        possible, gain = before.mean() - chance, defended.mean() - chance
        return Defence(
            **dict(metrics.leakage(scores, member, random_split=random_split and blind.passed)),
            name=name,
            mean_return=defended.mean(),
            return_interval=mean_interval(defended),
            kept=gain / possible if possible > 0 else float(gain >= possible),
            promised_epsilon=promise,
        )

    scores = score(case.policy, shadows, case.pool, weights=True)
    blind = blind_control(case.pool, scores.without_policy, member, blind_seed)
    chance, before = returns(random_policy(case.env, return_seed)).mean(), returns(case.policy)
    rows, policies = [measured("none", scores.by_attack["combined"], before, None)], {}
    for name, (kind, strength) in plans.items():
        made, *attackers = defender.make(kind, strength)
        scores = score(made, replace(shadows, policies=attackers), case.pool, weights=True)
        promise = strength if kind == "dp-sgd" else None
        rows.append(measured(name, scores.by_attack["combined"], returns(made), promise))
        policies[name] = _labelled(made, name, case)

    if any(row.promised_epsilon for row in rows):
        warnings.append("DP-SGD's promise holds only while this result's seed stays secret.")
    if before.mean() <= chance:
        warnings.append("The policy plays no better than chance, so the return kept means little.")
    chosen, summary = _choose(rows, blind)
    result = DefenceResult(
        summary=summary,
        chosen=chosen,
        defences=rows,
        blind=blind,
        warnings=[*warnings, *case.env.notices],
        inputs=case.inputs,
        settings={"recipe": trainer.describe(), "group": group, "random_split": random_split},
        seed=root.root,
    )
    return Defended(result, policies)


def _parse(text: str) -> tuple[str, float]:
    kind, _, number = text.lower().partition(":")
    try:
        (low, high), strength = _RANGES[kind], float(number)
    except (KeyError, ValueError):
        raise InputError(
            f"There is no defence '{text}'. Write early-stopping:0.1, distillation:64 or dp-sgd:8."
        ) from None
    if not low <= strength <= high:
        raise InputError(f"{text} is out of range. Give a number from {low:g} to {high:g}.")
    return kind, strength


@dataclass(frozen=True, eq=False)
class _Defender:
    """Applies a defence to the policy and then to each of its shadows."""

    case: Case
    recipe: Recipe
    shadows: Shadows
    seed: Seed

    def make(self, kind: str, strength: float) -> Sequence[Policy]:
        subsets = np.vstack([self.case.labels.member, self.shadows.trained_on])
        pool, seeds = self.case.pool, self.seed.split(3)[0].split(len(subsets))
        if kind == "early-stopping":
            brief = replace(self.recipe, steps=max(1, round(strength * self.recipe.steps)))
            return brief(pool, subsets, seeds)
        if kind == "distillation":
            student = ImitationSettings((round(strength),) * 2, steps=3000, batch=256)
            return distil(self._watched, student, seeds)
        # Two runs that shared their noise would give away what either hides.
        seeds = Seed(self.seed.root, (*self.seed.path, 3, round(1e6 * strength))).split(len(seeds))
        return imitate_privately(pool, subsets, seeds, PrivateSettings(strength), self._public)

    @cached_property
    def _watched(self) -> Experience:
        teachers = [self.case.policy, *self.shadows.policies]
        seeds = self.seed.split(3)[1].split(len(teachers))
        return watch(teachers, self.case.env, _WATCHED_STEPS, seeds)

    @cached_property
    def _public(self) -> Array:
        """Observations from random play, which owe nothing to the data."""
        seed = self.seed.split(3)[2]
        return watch([random_policy(self.case.env, seed)], self.case.env, 4000, [seed]).observations


def _labelled(policy: Policy, defence: str, case: Case) -> Network:
    """With the environment and wrappers of the policy that it replaces."""
    assert isinstance(policy, Network)
    update: dict[str, object] = {
        "name": f"{case.policy.origin.name}, with {defence}",
        "files": {},
        "warnings": (),
        "lacks_statistics": False,
        "seed": None,
        "algorithm": policy.origin.algorithm or "imitation",
        "env": case.env.name if case.env.registered else None,
    }
    return replace(policy, origin=case.policy.origin.model_copy(update=update))


def _choose(rows: list[Defence], blind: BlindControl) -> tuple[str | None, str]:
    original, *tried = rows
    usable = (
        tried
        if len(tried) == 1
        else [x for x in tried if x.kept >= _ENOUGH and x.auc < original.auc]
    )
    if not blind.passed:
        return usable[0].name if len(tried) == 1 else None, (
            "Members and holdout differ even without a policy, so these figures do not measure "
            "leakage. Split one source of data at random."
        )
    if not usable:
        return None, f"No defence tried both leaks less and keeps {_ENOUGH:.0%} of the return."
    best = min(usable, key=lambda row: row.auc)
    return best.name, (
        f"{best.name} takes the attack's AUC from {original.auc:.2f} to {best.auc:.2f}, and keeps "
        f"{best.kept:z.0%} of the return."
    )
