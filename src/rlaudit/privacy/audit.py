"""The privacy audit: score every trajectory blind, then see whether the members come first."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, get_args

import numpy as np

from rlaudit.core.errors import InputError
from rlaudit.core.results import DEFAULT_ALPHA, check_alpha
from rlaudit.core.seeds import Seed
from rlaudit.policies.network import Network
from rlaudit.policies.policy import Policy
from rlaudit.policies.spaces import Array
from rlaudit.privacy import review
from rlaudit.privacy.attacks import paper
from rlaudit.privacy.attacks.blind import LEVEL, blind_control
from rlaudit.privacy.attacks.classifiers import train_classifier
from rlaudit.privacy.attacks.scores import Scores, score
from rlaudit.privacy.attacks.shadows import Shadows, random_half, train_shadows
from rlaudit.privacy.pool import Case, open_case
from rlaudit.privacy.result import Attack, PaperMetrics, PrivacyResult, Threat
from rlaudit.privacy.verdict import judge
from rlaudit.stats.roc import auc, tpr_at_fpr
from rlaudit.storage.files import StrPath
from rlaudit.training.distillation import distil, watch
from rlaudit.training.imitation import ImitationSettings
from rlaudit.training.recipes import UserTrainer, recipe_for
from rlaudit.trajectories.trajectories import Trajectories
from rlaudit.worlds.environment import Environment, EnvLike

_WATCHED_STEPS = 20_000
_WATCHER = ImitationSettings(hidden=(128, 128), steps=3000, batch=256)


def audit_privacy(
    policy: object,
    members: Trajectories | StrPath,
    holdout: Trajectories | StrPath | None = None,
    *,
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
    alpha: float = DEFAULT_ALPHA,
    seed: int = 0,
) -> PrivacyResult:
    """Test whether `policy` tells `members`, which it was trained on, from `holdout`.

    `group` names the label of whoever made each trajectory; whole groups are then the units.
    `random_split` states that units were assigned to the two sets at random. `threat` is what the
    attacker has, by default all that `policy` shows. Shadows are trained by `recipe`. Without a
    holdout, so is a new policy, on half of the members, and that one is audited instead.
    """
    check_alpha(alpha)
    _check(threat, attack, shadows, batch_size, group)
    shadow_seed, split_seed, attack_seed, blind_seed, batch_seed = Seed(seed).split(5)
    plays = threat == "watch" or attack == "paper"
    case = open_case(policy, members, holdout, env, env_kwargs, group, plays=plays)
    trainer, pool = recipe_for(case.policy, recipe, recipe_steps), case.pool
    target, answers = case.policy, case.answers
    if holdout is None:
        half_seed, training_seed = split_seed.split(2)
        answers, random_split = replace(answers, member=random_half(pool, half_seed)), True
        (target,) = trainer(pool, answers.member[None], [training_seed])
    crowd = train_shadows(pool, trainer, shadows, shadow_seed)
    threat = "watch" if plays else _possible(threat, [target, *crowd.policies])

    metrics = None
    if attack == "paper":
        scores, metrics = _papers_attack(
            target, crowd, case, answers.member, batch_size, attack_seed
        )
    elif plays:
        scores = score(*_watched(target, crowd, case.env, attack_seed), pool, weights=True)
    else:
        scores = score(target, crowd, pool, weights=threat == "weights")

    member, chosen = answers.member, scores.by_attack[attack]
    blind = blind_control(pool, scores.without_policy, member, blind_seed)
    found = review.leakage(chosen, member, random_split=random_split and blind.passed)
    subject = None if holdout is None else case.policy.origin
    unsure = (
        "The p-value is exact only if the two sets were split at random. If they were, say so "
        "with --random-split, which also gives a bound on epsilon."
    )
    return PrivacyResult(
        **dict(found),
        **judge(subject, trainer.name, found, member, blind, group, alpha),
        p_value_kind="exact" if random_split else "approximate",
        alpha=alpha,
        audited="recipe" if holdout is None else "policy",
        threat=threat,
        attack=attack,
        members=int(member.sum()),
        holdout=int((~member).sum()),
        tpr_at_1pct_fpr=tpr_at_fpr(chosen[member], chosen[~member], 0.01),
        auc_by_attack={name: auc(x[member], x[~member]) for name, x in scores.by_attack.items()},
        batches=review.batch_test(chosen, member, batch_size, batch_seed),
        blind=blind,
        duplicates=answers.duplicates,
        paper=metrics,
        scores=review.ranked(chosen, answers),
        warnings=case.warnings + [unsure] * (not random_split),
        inputs=case.inputs,
        settings={
            "shadows": shadows,
            "recipe": trainer.describe(),
            "blind_level": LEVEL,
            "group": group,
            "random_split": random_split,
        },
        seed=seed,
    )


def _check(threat: str | None, attack: str, shadows: int, batch: int, group: str | None) -> None:
    for what, given, known in (("threat", threat or "query", Threat), ("attack", attack, Attack)):
        if given not in get_args(known):
            raise InputError(f"There is no {what} '{given}'. Choose {', '.join(get_args(known))}.")
    if attack == "paper" and (threat not in (None, "watch") or group):
        raise InputError(
            "The paper's attack watches the policy replay single trajectories. "
            "Leave out --threat and --group."
        )
    if shadows % 2 or not 4 <= shadows <= 256:
        raise InputError(f"{shadows} shadows will not do. Give an even number from 4 to 256.")
    if batch < 2:
        raise InputError(f"A batch of {batch} is no batch. Give 2 or more.")


def _possible(threat: Threat | None, policies: list[Policy]) -> Threat:
    if all(isinstance(policy, Network) for policy in policies):
        return threat or "weights"
    if threat == "weights":
        raise InputError(
            "The policy, or what the recipe returns, is code and shows no weights. "
            "Use --threat query."
        )
    return "query"


def _watched(
    target: Policy, crowd: Shadows, environment: Environment, seed: Seed
) -> tuple[Policy, Shadows]:
    """An attacker who can only watch clones what it sees, and then queries the clone."""
    teachers = [target, *crowd.policies]
    watch_seeds, pupil_seeds = (own.split(len(teachers)) for own in seed.split(2))
    watched = watch(teachers, environment, _WATCHED_STEPS, watch_seeds)
    pupil, *pupils = distil(watched, _WATCHER, pupil_seeds)
    return pupil, replace(crowd, policies=pupils)


def _papers_attack(
    target: Policy, crowd: Shadows, case: Case, member: Array, stack: int, seed: Seed
) -> tuple[Scores, PaperMetrics]:
    """The classifiers learn from the shadows' pairs, and never see `member`."""
    replay_seed, single_seed, stack_seed, batch_seed = seed.split(4)
    pool = case.pool
    steps = min(int(pool.lengths.max()), paper.LONGEST)
    own, *replayed = (
        paper.action_pairs(policy, case.env, pool.trajectories, steps, replay_seed)
        for policy in (target, *crowd.policies)
    )
    known = np.array(replayed)
    lessons = known[crowd.trained_on], known[~crowd.trained_on]
    single = train_classifier(*lessons, None, single_seed)
    together = train_classifier(*lessons, stack, stack_seed)
    scores = Scores({"paper": single(own)}, np.mean([single(x) for x in known], axis=0)[:, None])
    sides = own[member], own[~member]
    return scores, paper.paper_metrics(single, together, sides, stack, batch_seed)
