"""Our own audit on policies whose training data is known, and on policies that saw none of it."""

from dataclasses import replace
from typing import Any

from rlaudit.core.results import Frozen, Result, Verdict
from rlaudit.core.seeds import Seed
from rlaudit.policies.policy import Policy
from rlaudit.privacy.audit import audit_privacy
from rlaudit.privacy.defences.defend import defend
from rlaudit.privacy.result import DefenceResult, PrivacyResult
from rlaudit.settings.privacy import Threat
from rlaudit.training.recipes import Recipe, UserTrainer
from rlaudit.trajectories.trajectories import Trajectories
from rlaudit.worlds.environment import Environment
from rlaudit.worlds.rollouts import returns_of
from rlaudit_studies.privacy.leaks import train_on
from rlaudit_studies.privacy.oracles import Oracle

_LENGTH, _MEMBERS, _HOLDOUT, _CLONING_STEPS = 100, 200, 1000, 5000
_INNOCENTS, _SMALL_SET = 40, 50


class Audited(Frozen):
    target: str
    mean_return: float | None
    """None without a simulator."""
    result: PrivacyResult


def audited(target: str, result: PrivacyResult, mean_return: float | None = None) -> Audited:
    brief = result.model_copy(update={"scores": ()})
    return Audited(target=target, mean_return=mean_return, result=brief)


class FairRecord(Result):
    audits: list[Audited]
    defences: DefenceResult


class LearnersRecord(Result):
    audits: list[Audited]


class InnocentRecord(Result):
    verdicts: dict[str, list[Verdict]]
    """By where the holdout came from."""


def study_fair(source: Oracle, bcq_steps: int, alpha: float, seed: Seed) -> FairRecord:
    data_seed, training_seed, play_seed, audit_seed = seed.split(4)
    environment = source.environment()
    data = source.log(_MEMBERS + _HOLDOUT, _LENGTH, environment, data_seed)
    members, holdout = Trajectories(data[:_MEMBERS]), Trajectories(data[_MEMBERS:])
    clone, bcq = (
        train_on([members], environment, recipe, training_seed)[0]
        for recipe in (Recipe(steps=_CLONING_STEPS), Recipe("bcq", steps=bcq_steps))
    )
    # The clone's attacker has the default shadows, and does not know how long it was trained.
    cases: list[tuple[str, Policy, Recipe, tuple[Threat, ...]]] = [
        ("clone", clone, Recipe(), ("weights", "query", "watch")),
        ("BCQ", bcq, Recipe("bcq", steps=bcq_steps), ("weights", "query")),
    ]
    audits = []
    for name, target, recipe, threats in cases:
        earned = returns_of(target, environment, play_seed.integers(10)).mean()
        shadows = _remembering(recipe, environment)
        for threat in threats:
            result = audit_privacy(
                target,
                members,
                holdout,
                env=environment.name,
                random_split=True,
                threat=threat,
                recipe=shadows,
                alpha=alpha,
                seed=audit_seed.integer(),
            )
            audits.append(audited(name, result, earned))
    defended = defend(
        clone, members, holdout, env=environment.name, random_split=True, seed=audit_seed.integer()
    )
    return FairRecord(audits=audits, defences=defended.result)


def study_learners(source: Oracle, alpha: float, seed: Seed) -> LearnersRecord:
    """A clone and two offline learners, attacked with their weights and one set of shadows.

    Those shadows imitate, so this is an attacker who does not know the learner's recipe.
    """
    data_seed, training_seed, play_seed, audit_seed = seed.split(4)
    environment, audits = source.environment(), []
    data = source.log(_MEMBERS + _HOLDOUT, _LENGTH, environment, data_seed)
    members, holdout = Trajectories(data[:_MEMBERS]), Trajectories(data[_MEMBERS:])
    shadows = _remembering(Recipe(), environment)
    recipes = {
        "clone": Recipe(steps=_CLONING_STEPS),
        "BCQ": Recipe("bcq"),
        "TD3+BC": Recipe("td3+bc"),
    }
    for name, recipe in recipes.items():
        (target,) = train_on([members], environment, recipe, training_seed)
        options: dict[str, Any] = {"recipe": shadows, "alpha": alpha, "seed": audit_seed.integer()}
        result = audit_privacy(target, members, holdout, random_split=True, **options)
        earned = returns_of(target, environment, play_seed.integers(5)).mean()
        audits.append(audited(name, result, earned))
    return LearnersRecord(audits=audits)


def _remembering(recipe: Recipe, environment: Environment) -> UserTrainer:
    """Audits with one seed ask for the same shadows, which then need training only once."""
    known: dict[int, Policy] = {}

    def train(data: Trajectories, seed: int) -> Policy:
        if seed not in known:
            (known[seed],) = train_on([data], environment, recipe, Seed(seed))
        return known[seed]

    return train


def study_innocents(sources: tuple[Oracle, Oracle], alpha: float, seed: Seed) -> InnocentRecord:
    """Small audits of clones whose own data comes from the members' source, which flatters them."""
    own_seed, near_seed, other_seed, draw_seed, training_seed = seed.split(5)
    source, rng = sources[0], draw_seed.rng()
    environment = source.environment()
    own = source.log(800, _LENGTH, environment, own_seed)
    banks = {
        "the members' source": own[:500],
        "that source with 5% more noise": replace(source, noise=1.05 * source.noise).log(
            200, _LENGTH, environment, near_seed
        ),
        "another agent": sources[1].log(200, _LENGTH, environment, other_seed),
    }
    lessons = [[own[500 + i] for i in rng.permutation(300)[:_SMALL_SET]] for _ in range(_INNOCENTS)]
    verdicts: dict[str, list[Verdict]] = {name: [] for name in banks}
    for policy in train_on(lessons, environment, Recipe(hidden=(64, 64), steps=500), training_seed):
        for name, bank in banks.items():
            chosen = [own[i] for i in rng.permutation(500)[:_SMALL_SET]]
            others = [bank[i] for i in rng.permutation(len(bank)) if bank[i] not in chosen]
            sets = Trajectories(chosen), Trajectories(others[:_SMALL_SET])
            result = audit_privacy(
                policy, *sets, recipe_steps=200, alpha=alpha, seed=int(rng.integers(2**31))
            )
            verdicts[name].append(result.verdict)
    return InnocentRecord(verdicts=verdicts)
