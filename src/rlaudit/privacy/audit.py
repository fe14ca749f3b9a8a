"""The privacy audit: score every unit without its label, then test whether members score higher."""

from dataclasses import replace

from rlaudit.core.errors import InputError
from rlaudit.core.seeds import Seed
from rlaudit.policies.loading import as_policy
from rlaudit.policies.policy import Policy
from rlaudit.policies.served.model import ServedPolicy
from rlaudit.privacy import metrics
from rlaudit.privacy.attacks.queries import Predictions
from rlaudit.privacy.attacks.shadows import random_half, train_shadows
from rlaudit.privacy.attacks.threats import run_attack
from rlaudit.privacy.cameras import needs_table
from rlaudit.privacy.case import Case, open_case, open_case_with_any_simulator, open_table_case
from rlaudit.privacy.controls import LEVEL, blind_control
from rlaudit.privacy.defences.methods import DefendedRecipe, recorded_recipe
from rlaudit.privacy.diagnostics.measurements import Measurements
from rlaudit.privacy.evidence import gather_evidence
from rlaudit.privacy.result import BlindControl, PrivacyResult
from rlaudit.privacy.significance import RankTest, is_random
from rlaudit.privacy.splits import open_sets
from rlaudit.privacy.verdict import decide
from rlaudit.settings.common import UrlLimits
from rlaudit.settings.declaration import with_settings
from rlaudit.settings.privacy import AttackSettings, PrivacySettings
from rlaudit.stats.roc import auc
from rlaudit.training.experience import Trainer
from rlaudit.training.recipes import Recipe, recipe_for


@with_settings(PrivacySettings)
def audit_privacy(settings: PrivacySettings) -> PrivacyResult:
    """Test whether a policy gives away which trajectories it was trained on."""
    attack_settings = settings.part(AttackSettings)
    seed = Seed(settings.seed)
    shadow_seed, split_seed, attack_seed, blind_seed, batch_seed, check_seed = seed.split(6)
    sets = open_sets(
        settings.members,
        settings.holdout,
        settings.data,
        settings.split,
        settings.group,
        settings.random_split,
    )
    audited = _limited(settings.policy, settings.max_queries)
    names_recipe = settings.recipe is not None or settings.recipe_steps is not None
    defence = None if names_recipe else audited.origin.defence
    if needs_table(audited, sets.members):
        if settings.watches:
            raise InputError(
                f"{audited.origin.name} is audited on its logged steps only. Use the default "
                "--attack, with --threat weights or query."
            )
        case = open_table_case(audited, sets, settings.scored_steps)
    elif defence is not None and audited.origin.env and not settings.watches:
        case = open_case_with_any_simulator(audited, sets, settings.env, settings.env_kwargs)
    else:
        case = open_case(audited, sets, settings.env, settings.env_kwargs, plays=settings.watches)
    trainer: Recipe | DefendedRecipe
    if case.table and settings.recipe is None:
        trainer = case.table.shadow_recipe(settings.recipe_steps)
    elif defence is None:
        trainer = recipe_for(case.policy, settings.recipe, settings.recipe_steps)
    else:
        trainer = recorded_recipe(defence, case.environment, audited.origin.name)
    if sets.holdout is None:
        case = _retrained_on_half(case, trainer, split_seed)
    trained = train_shadows(case.pool, trainer, settings.shadows, shadow_seed)
    scores = run_attack(case, trained, attack_settings, attack_seed)
    blind = blind_control(case.pool, scores.without_policy, case.labels.member, blind_seed)
    measurements = Measurements(
        case, scores, trained.trained_on, attack_settings, settings.alpha, check_seed
    )
    return _result(measurements, trainer, blind, batch_seed)


def _limited(policy: object, max_queries: int | None) -> Policy:
    loaded = as_policy(policy)
    if isinstance(loaded, ServedPolicy) and max_queries is not None:
        return loaded.connected(UrlLimits(max_queries=max_queries))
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
    case = measurements.case
    scores = measurements.scores
    settings = measurements.settings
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
        samples=case.table.samples if case.table else predictions.samples,
        chunk=case.table.chunk if case.table else scores.chunk,
        scored_steps=int(case.pool.lengths.sum()) if case.table else None,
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
            f"The policy samples its actions. {predictions.samples:,} samples were averaged."
        )
    return notes
