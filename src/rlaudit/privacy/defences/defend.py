"""Comparing defences, each attacked by shadow models that were defended in the same way."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import asdict, dataclass, replace

from rlaudit.core.errors import InputError
from rlaudit.core.results import DEFAULT_ALPHA
from rlaudit.core.seeds import Seed
from rlaudit.execution.context import current, use_context
from rlaudit.execution.secret_seeds import secret_seed
from rlaudit.policies.loading import as_policy
from rlaudit.policies.network import Network
from rlaudit.policies.policy import Policy
from rlaudit.privacy import evidence, metrics
from rlaudit.privacy.attacks.queries import query_policy
from rlaudit.privacy.attacks.scores import Scores, score
from rlaudit.privacy.attacks.shadows import train_shadows
from rlaudit.privacy.cameras import needs_table
from rlaudit.privacy.case import Case, open_case_with_any_simulator
from rlaudit.privacy.controls import blind_control
from rlaudit.privacy.defences import acceptance, choice
from rlaudit.privacy.defences.defender import Defender
from rlaudit.privacy.defences.methods import Method, methods_for
from rlaudit.privacy.defences.recall import action_classes
from rlaudit.privacy.defences.simulation import SimulatorTest
from rlaudit.privacy.defences.usefulness import (
    Evaluator,
    InSimulator,
    OnHoldout,
    Usefulness,
    share_kept,
)
from rlaudit.privacy.diagnostics.measurements import Measurements
from rlaudit.privacy.result import Defence, DefenceResult, Leakage, open_checks
from rlaudit.privacy.significance import is_random
from rlaudit.privacy.splits import open_sets, ungrouped_people_error
from rlaudit.settings.declaration import with_settings
from rlaudit.settings.privacy import AttackSettings, DefendSettings
from rlaudit.training.recipes import Recipe, recipe_for

_ATTACK = AttackSettings()


@dataclass(frozen=True, eq=False)
class Defended:
    result: DefenceResult
    policies: dict[str, Network]
    """By the name of their defence. `save_policy` refuses those that were not accepted."""


@with_settings(DefendSettings)
def defend(settings: DefendSettings) -> Defended:
    """Make defended versions of a policy, and test the leakage and the usefulness of each."""
    texts = [settings.defences] if isinstance(settings.defences, str) else settings.defences
    named = [Method.parsed(text) for text in texts]
    original = as_policy(settings.policy)
    sets = open_sets(
        settings.members,
        settings.holdout,
        settings.data,
        settings.split,
        settings.group,
        settings.random_split,
    )
    if needs_table(original, sets.members):
        raise InputError(
            f"{original.origin.name} is a LeRobot policy or has cameras, so `defend` cannot "
            "retrain it. Train it for fewer steps or on more episodes, and audit it again."
        )
    if sets.person_column is not None:
        consequence = "a defence of single episodes would not protect them"
        raise ungrouped_people_error(sets.person_column, consequence)
    case = open_case_with_any_simulator(original, sets, settings.env, settings.env_kwargs)
    plays = case.environment is not None
    if (size := min(case.labels.sizes)) < (needed := evidence.Thresholds.min_units):
        raise InputError(f"A set of {size} is too small to measure. Give at least {needed}.")
    trainer = recipe_for(case.policy, settings.recipe, settings.recipe_steps)
    methods = methods_for(named, trainer, plays=plays)
    if case.read_from_log == "kind":
        refusal = (
            f"{original.origin.name} does not say whether its actions are discrete, and DP-SGD "
            "must not learn that from the data. Make it return integers, or pass --env."
        )
        if any(method.epsilon for method in named):
            raise InputError(refusal)
        methods = [method for method in methods if method.epsilon is None]
        case = replace(case, warnings=[*case.warnings, f"DP-SGD was not tried. {refusal}"])
    # Noise that was drawn for one set of members must never serve another.
    job = case.pool.demonstrations(), case.pool.lengths, case.pool.unit_of, case.labels.member
    given = len(case.members)
    with secret_seed(
        settings.seed, "defend", job, given, methods, plays and case.env.name
    ) as drawn:
        return _DefenceComparison(case, trainer, Seed(drawn), unchecked=settings.unchecked).run(
            methods
        )


class _DefenceComparison:
    """The original policy's measurements, against which each defence is tested."""

    def __init__(self, case: Case, trainer: Recipe, seed: Seed, *, unchecked: bool) -> None:
        shadow_seed, making_seed, play_seed, blind_seed, attack_seed, test_seed = seed.split(6)
        member = case.labels.member
        shadows = train_shadows(case.pool, trainer, _ATTACK.shadows, shadow_seed)
        scores = score(case.policy, shadows, case.pool, attack_seed, weights=True)
        self._case = case
        self._trainer = trainer
        self._seed = seed
        self._attack_seed = attack_seed
        self._unchecked = unchecked
        self._defender = Defender(case, trainer, shadows, making_seed)
        self._pool = replace(case.pool, chunk=scores.chunk)
        self._blind = blind_control(case.pool, scores.without_policy, member, blind_seed)
        self._sets_alike = case.split == "drawn" or self._blind.passed
        self._classes = action_classes(case.pool, member)
        self._evaluator: Evaluator
        self._simulator = None
        if case.environment is None:
            self._evaluator = OnHoldout(self._pool, ~member, play_seed)
        else:
            self._evaluator = InSimulator(case.environment, play_seed)
            self._simulator = SimulatorTest(case.policy, case.environment, test_seed)
        self._leak = self._leakage(scores)
        self._usefulness = self._evaluate(case.policy)
        measured = Measurements(case, scores, shadows.trained_on, _ATTACK, DEFAULT_ALPHA, test_seed)
        name = case.policy.origin.name
        self._input_checks = acceptance.check_inputs(
            evidence.gather_evidence(measured, self._leak, self._blind, name)
        )

    def run(self, methods: Sequence[Method]) -> Defended:
        rows = [self._row("none", self._leak, self._usefulness)]
        policies = {}
        for number, method in enumerate(methods, start=1):
            with _announcing(f"Defence {number} of {len(methods)}, {method.name}"):
                row, policies[method.name] = self._try(method)
            rows.append(row)
        return Defended(self._result(rows), policies)

    def _try(self, method: Method) -> tuple[Defence, Network]:
        policy, shadows = self._defender.make(method)
        scores = score(policy, shadows, self._case.pool, self._attack_seed, weights=True)
        comparison = acceptance.Comparison(
            leak=self._leakage(scores),
            original_leak=self._leak,
            usefulness=self._evaluate(policy),
            original=self._usefulness,
            measure=self._evaluator.measure,
            classes=self._classes,
            has_guarantee=method.epsilon is not None,
            leak_is_measured=self._sets_alike and not open_checks(self._input_checks),
        )
        checks = acceptance.run_checks(comparison)
        if self._simulator is not None and all(check.passed is not False for check in checks):
            checks += self._simulator.run(policy)
        reasons = open_checks(checks) + open_checks(self._input_checks)
        if self._unchecked:
            reasons = [check for check in checks if check.passed is False]
        if reasons:
            policy.origin = policy.origin.model_copy(update={"rejection": reasons[0].detail})
        row = self._row(method.name, comparison.leak, comparison.usefulness)
        update = {"promised_epsilon": method.epsilon, "checks": checks, "accepted": not reasons}
        return row.model_copy(update=update), policy

    def _leakage(self, scores: Scores) -> Leakage:
        random_split = is_random(self._case.split, self._blind.passed)
        return metrics.leakage(scores.by_attack["combined"], self._case, random_split=random_split)

    def _evaluate(self, policy: Policy) -> Usefulness:
        return self._evaluator(policy, query_policy(policy, self._pool, self._attack_seed).vectors)

    def _row(self, name: str, leak: Leakage, usefulness: Usefulness) -> Defence:
        return Defence(
            **dict(leak),
            **usefulness.fields,
            name=name,
            kept=share_kept(usefulness, self._usefulness, self._evaluator.measure),
            promised_epsilon=None,
            recalls=[action.recall(usefulness.vectors) for action in self._classes],
        )

    def _result(self, rows: list[Defence]) -> DefenceResult:
        case, evaluator, sets_alike = self._case, self._evaluator, self._sets_alike
        chosen = choice.choose(rows[1:])
        needed = choice.members_needed(rows, case.labels.sizes[0]) if sets_alike else None
        warnings = [*case.warnings, *evaluator.warnings]
        if any(row.promised_epsilon for row in rows):
            warnings.append("DP-SGD's guarantee holds only while this result's seed stays secret.")
        if not self._usefulness.beats_baseline:
            baseline = "random play" if evaluator.measure == "return" else "a constant action"
            warnings.append(
                f"The original does no better than {baseline}, so the share kept is that of its "
                f"whole {evaluator.measure}."
            )
        if case.environment is not None:
            warnings += case.environment.notices
        return DefenceResult(
            summary=choice.summary(rows, chosen, self._input_checks, needed, sets_alike=sets_alike),
            chosen=chosen.name if chosen else None,
            defences=rows,
            blind=self._blind,
            split=case.split,
            measure=evaluator.measure,
            constant=evaluator.constant,
            baseline="uninformed" if self._usefulness.beats_baseline else "zero",
            checks=self._input_checks,
            thresholds=asdict(evidence.Thresholds()) | asdict(acceptance.Thresholds()),
            members_needed=needed,
            warnings=warnings,
            warnings_with_ids=case.warnings_with_ids,
            inputs=case.inputs,
            settings={
                "recipe": self._trainer.describe(),
                "group": case.group,
                "random_split": case.split != "unknown",
                "unchecked": self._unchecked,
            },
            seed=self._seed.root,
        )


def _announcing(stage: str) -> AbstractContextManager[object]:
    """A block whose progress is reported under the name of its `stage`."""
    listener = current().listener
    return use_context(current(), listener=listener and (lambda text: listener(f"{stage}: {text}")))
