"""The audit under a random split: on policies trained on the members, and on other policies."""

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

_EPISODE_STEPS = 100
_MEMBERS = 200
_HOLDOUT = 1000
_CLONING_STEPS = 5000
_INNOCENTS = 40
"""How many policies that saw neither set are audited for each seed."""
_SMALL_SET = 50
"""The size of each set in those audits."""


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
    data = source.log(_MEMBERS + _HOLDOUT, _EPISODE_STEPS, environment, data_seed)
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
        mean_return = returns_of(target, environment, play_seed.integers(10)).mean()
        shadows = _cached(recipe, environment)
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
            audits.append(audited(name, result, mean_return))
    defended = defend(
        clone, members, holdout, env=environment.name, random_split=True, seed=audit_seed.integer()
    )
    return FairRecord(audits=audits, defences=defended.result)


def study_learners(source: Oracle, alpha: float, seed: Seed) -> LearnersRecord:
    """A clone and two offline learners, attacked with their weights and one set of shadows.

    Those shadows imitate, so this is an attacker who does not know the learner's recipe.
    """
    data_seed, training_seed, play_seed, audit_seed = seed.split(4)
    environment = source.environment()
    audits = []
    data = source.log(_MEMBERS + _HOLDOUT, _EPISODE_STEPS, environment, data_seed)
    members, holdout = Trajectories(data[:_MEMBERS]), Trajectories(data[_MEMBERS:])
    shadows = _cached(Recipe(), environment)
    recipes = {
        "clone": Recipe(steps=_CLONING_STEPS),
        "BCQ": Recipe("bcq"),
        "TD3+BC": Recipe("td3+bc"),
    }
    for name, recipe in recipes.items():
        (target,) = train_on([members], environment, recipe, training_seed)
        options: dict[str, Any] = {"recipe": shadows, "alpha": alpha, "seed": audit_seed.integer()}
        result = audit_privacy(target, members, holdout, random_split=True, **options)
        mean_return = returns_of(target, environment, play_seed.integers(5)).mean()
        audits.append(audited(name, result, mean_return))
    return LearnersRecord(audits=audits)


def _cached(recipe: Recipe, environment: Environment) -> UserTrainer:
    """Audits with one seed ask for the same shadows, which then need training only once."""
    known: dict[int, Policy] = {}

    def train(data: Trajectories, seed: int) -> Policy:
        if seed not in known:
            (known[seed],) = train_on([data], environment, recipe, Seed(seed))
        return known[seed]

    return train


def study_innocents(sources: tuple[Oracle, Oracle], alpha: float, seed: Seed) -> InnocentRecord:
    """Audit clones of other data from the members' source, which may fit the members better."""
    own_seed, near_seed, other_seed, draw_seed, training_seed = seed.split(5)
    source = sources[0]
    rng = draw_seed.rng()
    environment = source.environment()
    own = source.log(800, _EPISODE_STEPS, environment, own_seed)
    holdouts = {
        "the members' source": own[:500],
        "that source with 5% more noise": replace(source, noise=1.05 * source.noise).log(
            200, _EPISODE_STEPS, environment, near_seed
        ),
        "another agent": sources[1].log(200, _EPISODE_STEPS, environment, other_seed),
    }
    training_sets = [
        [own[500 + i] for i in rng.permutation(300)[:_SMALL_SET]] for _ in range(_INNOCENTS)
    ]
    verdicts: dict[str, list[Verdict]] = {name: [] for name in holdouts}
    for policy in train_on(
        training_sets, environment, Recipe(hidden=(64, 64), steps=500), training_seed
    ):
        for name, holdout in holdouts.items():
            chosen = [own[i] for i in rng.permutation(500)[:_SMALL_SET]]
            others = [holdout[i] for i in rng.permutation(len(holdout)) if holdout[i] not in chosen]
            sets = Trajectories(chosen), Trajectories(others[:_SMALL_SET])
            result = audit_privacy(
                policy, *sets, recipe_steps=200, alpha=alpha, seed=int(rng.integers(2**31))
            )
            verdicts[name].append(result.verdict)
    return InnocentRecord(verdicts=verdicts)
