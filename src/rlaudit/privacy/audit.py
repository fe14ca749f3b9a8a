"""The privacy audit: score every unit without its label, then test whether members score higher."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from rlaudit.core.results import DEFAULT_ALPHA, check_alpha
from rlaudit.core.seeds import Seed
from rlaudit.policies.loading import as_policy
from rlaudit.policies.policy import Policy
from rlaudit.policies.served.endpoint import Limits
from rlaudit.policies.served.model import ServedPolicy
from rlaudit.privacy import metrics
from rlaudit.privacy.attacks.queries import Predictions
from rlaudit.privacy.attacks.shadows import random_half, train_shadows
from rlaudit.privacy.attacks.threats import AttackSettings, run_attack
from rlaudit.privacy.case import Case, open_case, open_case_with_any_simulator
from rlaudit.privacy.controls import LEVEL, blind_control
from rlaudit.privacy.defences.methods import DefendedRecipe, recorded_recipe
from rlaudit.privacy.diagnostics.measurements import Measurements
from rlaudit.privacy.evidence import gather_evidence
from rlaudit.privacy.result import Attack, BlindControl, PrivacyResult, Threat
from rlaudit.privacy.significance import RankTest, is_random
from rlaudit.privacy.splits import Data, SplitLike, open_sets
from rlaudit.privacy.verdict import decide
from rlaudit.stats.roc import auc
from rlaudit.training.experience import Trainer
from rlaudit.training.recipes import Recipe, UserTrainer, recipe_for
from rlaudit.worlds.environment import EnvLike


def audit_privacy(
    policy: object,
    members: Data | None = None,
    holdout: Data | None = None,
    *,
    data: Data | None = None,
    split: SplitLike | None = None,
    env: EnvLike | None = None,
    env_kwargs: Mapping[str, Any] | None = None,
    group: str | None = None,
    random_split: bool = False,
    threat: Threat | None = None,
    attack: Attack = "combined",
    recipe: str | UserTrainer | None = None,
    recipe_steps: int | None = None,
    shadows: int = 4,
    batch_size: int = 50,
    max_queries: int | None = None,
    alpha: float = DEFAULT_ALPHA,
    seed: int = 0,
) -> PrivacyResult:
    """Test whether a policy gives away which trajectories it was trained on.

    Args:
        policy: A policy, or anything that `load_policy` takes.
        members: The trajectories that it was trained on.
        holdout: Others from the same source. Without them, the recipe is audited instead.
        data: All the trajectories, in place of `members` and `holdout`.
        split: Divides `data`: what `split` drew or its file, a label, or the members' ids.
        env: A Gymnasium id, or a function that makes an environment, for an attacker who watches.
        env_kwargs: Settings for that environment.
        group: The label of whoever made each trajectory. Each group then counts once. "none"
            says that every trajectory is a different person's.
        random_split: States that trajectories, or groups, were assigned to the sets at random.
        threat: What the attacker has. By default, all that the policy shows.
        attack: Which score gives the verdict.
        recipe: How shadows are trained: a built-in's name, or a function of (trajectories, seed).
            By default it is the defence or the algorithm that the policy's file records.
        recipe_steps: Gradient steps of a built-in recipe.
        shadows: How many shadows to train; an even number.
        batch_size: How many units make a batch, in the test of whole batches.
        max_queries: The most observations to send to a served policy or to code.
        alpha: How often a finding may be wrong about an innocent policy.
        seed: The same seed gives the same result.
    """
    check_alpha(alpha)
    settings = AttackSettings(threat, attack, shadows, batch_size, group, max_queries)
    shadow_seed, split_seed, attack_seed, blind_seed, batch_seed, check_seed = Seed(seed).split(6)
    sets = open_sets(members, holdout, data, split, group, random_split)
    audited = _limited(policy, max_queries)
    defence = audited.origin.defence if recipe is None and recipe_steps is None else None
    if defence is not None and audited.origin.env and not settings.watches:
        case = open_case_with_any_simulator(audited, sets, env, env_kwargs)
    else:
        case = open_case(audited, sets, env, env_kwargs, plays=settings.watches)
    trainer: Recipe | DefendedRecipe
    if defence is None:
        trainer = recipe_for(case.policy, recipe, recipe_steps)
    else:
        trainer = recorded_recipe(defence, case.environment, audited.origin.name)
    if sets.holdout is None:
        case = _retrained_on_half(case, trainer, split_seed)
    trained = train_shadows(case.pool, trainer, shadows, shadow_seed)
    scores = run_attack(case, trained, settings, attack_seed)
    blind = blind_control(case.pool, scores.without_policy, case.labels.member, blind_seed)
    measurements = Measurements(case, scores, trained.trained_on, settings, alpha, check_seed)
    return _result(measurements, trainer, blind, batch_seed)


def _limited(policy: object, max_queries: int | None) -> Policy:
    loaded = as_policy(policy)
    if isinstance(loaded, ServedPolicy) and max_queries is not None:
        return loaded.connected(Limits(max_queries=max_queries))
    return loaded


def _retrained_on_half(case: Case, trainer: Trainer, seed: Seed) -> Case:
    """The case of a new policy, which the recipe trains on a random half of the pool."""
    half_seed, training_seed = seed.split(2)
    labels = replace(case.labels, member=random_half(case.pool, half_seed))
    (policy,) = trainer(case.pool, labels.member[None], [training_seed])
    return replace(case, policy=policy, labels=labels, split="drawn", audited="recipe")


def _result(
    measurements: Measurements, trainer: Recipe | DefendedRecipe, blind: BlindControl, seed: Seed
) -> PrivacyResult:
    case, scores, settings = measurements.case, measurements.scores, measurements.settings
    member = case.labels.member
    chosen = scores.by_attack[settings.attack]
    predictions = scores.fits[0].predictions
    leak = metrics.leakage(chosen, case, random_split=is_random(case.split, blind.passed))
    of_recipe = case.audited == "recipe"
    name = trainer.name if of_recipe else case.policy.origin.name
    evidence = gather_evidence(measurements, leak, blind, name)
    test = evidence.test
    subject = "policy that the recipe trained" if of_recipe else "policy"
    allowance = "" if test.exact else ", beyond what their difference explains"
    return PrivacyResult(
        **decide(evidence),
        **dict(leak.model_copy(update={"p_value": test.p_value})),
        p_value_kind="exact" if test.exact else "approximate",
        null=f"The {subject} fits its members no better than it fits the holdout{allowance}.",
        rank_p_value=leak.p_value,
        split=case.split,
        samples=predictions.samples,
        chunk=scores.chunk,
        alpha=measurements.alpha,
        audited=case.audited,
        threat=scores.threat,
        attack=settings.attack,
        members=test.sizes[0],
        holdout=test.sizes[1],
        auc_by_attack={name: auc(x[member], x[~member]) for name, x in scores.by_attack.items()},
        batches=metrics.batch_test(chosen, member, settings.batch_size, seed),
        blind=blind,
        duplicates=case.labels.duplicates,
        paper=scores.paper,
        scores=metrics.ranked(chosen, case.labels),
        warnings=[*case.warnings, *scores.warnings, *_notes(test, predictions)],
        warnings_with_ids=case.warnings_with_ids,
        inputs=case.inputs,
        settings={
            "shadows": settings.shadows,
            "recipe": trainer.describe(),
            "blind_level": LEVEL,
            "group": case.group,
            "random_split": case.split != "unknown",
        },
        seed=seed.root,
    )


def _notes(test: RankTest, predictions: Predictions) -> list[str]:
    """Warnings about how the verdict was reached."""
    notes = []
    if test.split == "unknown":
        notes.append(
            "The split is not known to be random, so only a large leak can be a finding. If it was "
            "random, say so with --random-split, which also gives a bound on epsilon."
        )
    elif not test.exact:
        notes.append("The blind control tells the sets apart, so they were not taken as random.")
    if predictions.samples > 1 or predictions.noisy:
        notes.append(
            f"The policy samples its actions. Each answer is a mean of {predictions.samples:,}."
        )
    return notes
