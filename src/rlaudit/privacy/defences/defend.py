"""Comparing defences, each attacked by shadows that were defended in the same way."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from rlaudit.core.errors import InputError
from rlaudit.core.seeds import Seed
from rlaudit.execution.context import changed, current
from rlaudit.execution.secret_seeds import secret_seed
from rlaudit.policies.loading import as_policy
from rlaudit.policies.network import Network
from rlaudit.policies.policy import Policy
from rlaudit.privacy import metrics
from rlaudit.privacy.attacks.scores import Scores, score
from rlaudit.privacy.attacks.shadows import train_shadows
from rlaudit.privacy.case import Case, logged_env, open_case
from rlaudit.privacy.controls import blind_control
from rlaudit.privacy.defences import choice
from rlaudit.privacy.defences.methods import Defender, Method, methods_for
from rlaudit.privacy.defences.usefulness import InSimulator, Judge, OnHoldout, Worth
from rlaudit.privacy.result import BlindControl, Defence, DefenceResult
from rlaudit.privacy.significance import is_random
from rlaudit.privacy.splits import Data, Sets, SplitLike, open_sets
from rlaudit.privacy.verdict import Thresholds
from rlaudit.privacy.wording import defence_summary
from rlaudit.training.recipes import Recipe, UserTrainer, recipe_for
from rlaudit.worlds.environment import EnvLike

_SHADOWS = 4
FEWEST = Thresholds.min_units


@dataclass(frozen=True, eq=False)
class Defended:
    result: DefenceResult
    policies: dict[str, Network]
    """By the name of their defence."""


def defend(
    policy: object,
    members: Data | None = None,
    holdout: Data | None = None,
    *,
    data: Data | None = None,
    split: SplitLike | None = None,
    env: EnvLike | None = None,
    env_kwargs: Mapping[str, Any] | None = None,
    defences: Sequence[str] = (),
    group: str | None = None,
    random_split: bool = False,
    recipe: str | UserTrainer | None = None,
    recipe_steps: int | None = None,
    seed: int | None = None,
) -> Defended:
    """Make defended versions of a policy, and measure the leakage and the usefulness of each.

    Args:
        policy: A policy, or anything that `load_policy` takes.
        members: The trajectories that it was trained on.
        holdout: Others from the same source, which it never saw.
        data: All the trajectories, in place of `members` and `holdout`.
        split: Divides `data`: what `split` drew or its file, a label, or the members' ids.
        env: A Gymnasium id, or a function that makes the environment in which returns are measured.
            Where neither this nor a file names one, usefulness is judged on the holdout.
        env_kwargs: Settings for that environment.
        defences: "early-stopping:SHARE", "smaller-model:WIDTH", "distillation:WIDTH" or
            "dp-sgd:EPSILON". By default, several.
        group: The label of whoever made each trajectory. Each group then counts once.
        random_split: States that trajectories, or groups, were assigned to the sets at random.
        recipe: How the policy was trained: a built-in's name, or a function of (data, seed).
        recipe_steps: Gradient steps of a built-in recipe.
        seed: It gives DP-SGD's noise, so by default it is drawn in secret.
    """
    named = [Method.parsed(x) for x in ([defences] if isinstance(defences, str) else defences)]
    original, sets = (
        as_policy(policy),
        open_sets(members, holdout, data, split, group, random_split),
    )
    case = _with_simulator_if_any(original, sets, env, env_kwargs)
    plays = case.environment is not None
    if (fewest := min(case.labels.sizes)) < FEWEST:
        raise InputError(f"A set of {fewest} is too small to measure. Give at least {FEWEST}.")
    trainer = recipe_for(case.policy, recipe, recipe_steps)
    methods = methods_for(named, trainer, plays=plays)
    # Noise that was drawn for one set of members must never serve another.
    job = case.pool.demonstrations(), case.pool.lengths, case.pool.unit_of, case.labels.member
    with secret_seed(seed, "defend", job, methods, plays and case.env.name) as drawn:
        return _compare(case, trainer, methods, Seed(drawn))


def _with_simulator_if_any(
    policy: Policy, sets: Sets, env: EnvLike | None, env_kwargs: Mapping[str, Any] | None
) -> Case:
    """An environment that only a file names may not exist on this machine, and is not needed."""
    if env is not None or not (policy.origin.env or logged_env(policy, sets)):
        return open_case(policy, sets, env, env_kwargs, plays=env is not None)
    try:
        return open_case(policy, sets, env, env_kwargs, plays=True)
    except InputError as error:
        case = open_case(policy, sets, env, env_kwargs, plays=False)
        return replace(case, warnings=[*case.warnings, f"No simulator was used. {error}"])


def _compare(case: Case, trainer: Recipe, methods: list[Method], seed: Seed) -> Defended:
    shadow_seed, making_seed, worth_seed, blind_seed, attack_seed = seed.split(5)
    shadows = train_shadows(case.pool, trainer, _SHADOWS, shadow_seed)
    defender = Defender(case, trainer, shadows, making_seed)
    scores = score(case.policy, shadows, case.pool, attack_seed, weights=True)
    blind = blind_control(case.pool, scores.without_policy, case.labels.member, blind_seed)
    holdout = replace(case.pool.only(~case.labels.member), chunk=scores.chunk)
    judge: Judge
    judge = (
        InSimulator(case.env, worth_seed) if case.environment else OnHoldout(holdout, worth_seed)
    )
    before = judge(case.policy)

    def row(method: Method | None, scores: Scores, worth: Worth) -> Defence:
        random_split = is_random(case.split, blind.passed)
        useful = judge.is_useful(before) and (judge.measure == "return" or judge.is_useful(worth))
        return Defence(
            **dict(metrics.leakage(scores.by_attack["combined"], case, random_split=random_split)),
            **worth.fields,
            name=method.name if method else "none",
            kept=choice.share_kept(worth.gains.mean(), before.gains.mean(), both_useful=useful),
            promised_epsilon=method.strength if method and method.kind == "dp-sgd" else None,
        )

    rows, policies = [row(None, scores, before)], {}
    for number, method in enumerate(methods, start=1):
        with _announcing(f"Defence {number} of {len(methods)}, {method.name}"):
            made, *attackers = defender.make(method)
            defended = replace(shadows, policies=attackers)
            scores = score(made, defended, case.pool, attack_seed, weights=True)
            rows.append(row(method, scores, judge(made)))
        policies[method.name] = _labelled(made, method.name, case)
    return Defended(_result(case, trainer, rows, judge, blind, seed), policies)


def _announcing(stage: str) -> Any:
    """A block whose progress is told under the name of its `stage`."""
    listener = current().listener
    return changed(current(), listener=listener and (lambda text: listener(f"{stage}: {text}")))


def _result(
    case: Case, trainer: Recipe, rows: list[Defence], judge: Judge, blind: BlindControl, seed: Seed
) -> DefenceResult:
    (original, *tried), warnings = rows, [*case.warnings, *judge.warnings]
    sets_alike = case.split == "drawn" or blind.passed
    chosen = choice.choose(original, tried, sets_alike=sets_alike)
    needed = choice.members_needed(original, tried, case.labels.sizes[0]) if sets_alike else None
    if any(row.promised_epsilon for row in rows):
        warnings.append("DP-SGD's promise holds only while this result's seed stays secret.")
    if chosen and (flag := Method.parsed(chosen.name).flag(trainer)):
        warnings.append(
            f"To audit the policy with {chosen.name} again, give `privacy` {flag}. Otherwise its "
            "attack does not know the defence, and may miss this leak."
        )
    if original.kept == 0:
        baseline = "chance" if judge.measure == "return" else "a constant action"
        warnings.append(f"The policy does no better than {baseline}, so there is nothing to keep.")
    return DefenceResult(
        summary=defence_summary(original, chosen, judge.measure, needed, sets_alike=sets_alike),
        chosen=chosen.name if chosen else None,
        defences=rows,
        blind=blind,
        split=case.split,
        measure=judge.measure,
        constant=judge.constant,
        members_needed=needed,
        warnings=[*warnings, *(case.environment.notices if case.environment else ())],
        warnings_with_ids=case.warnings_with_ids,
        inputs=case.inputs,
        settings={
            "recipe": trainer.describe(),
            "group": case.group,
            "random_split": case.split != "unknown",
        },
        seed=seed.root,
    )


def _labelled(policy: Policy, defence: str, case: Case) -> Network:
    """With the environment and wrappers of the policy that it replaces."""
    assert isinstance(policy, Network)
    update: dict[str, object] = {
        "name": f"{case.policy.origin.name}, with {defence}",
        "files": {},
        "source": None,  # a copy of that file would keep tensors that were trained undefended
        # Writing it into the old file would keep that file's critic, which saw the private data.
        "warnings": (),
        "lacks_statistics": False,
        "seed": None,
        "outputs": None,
        "algorithm": policy.origin.algorithm or "imitation",
        "env": case.env.name if case.environment and case.env.registered else None,
    }
    return replace(policy, origin=case.policy.origin.model_copy(update=update))
