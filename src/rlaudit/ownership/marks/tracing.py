"""`trace`: estimate a code from the suspect, and only then compare it with every slot's."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime

from rlaudit.core.checks import Decision
from rlaudit.core.results import Input
from rlaudit.core.seeds import Seed
from rlaudit.execution.tasks import single_threaded
from rlaudit.ownership.marks.case import TraceCase
from rlaudit.ownership.marks.evidence import (
    Evidence,
    KeyMismatchError,
    Suspect,
    collect_evidence,
    open_suspect,
)
from rlaudit.ownership.marks.key import MarkKey
from rlaudit.ownership.marks.key_folder import KeyVersion, open_key_versions
from rlaudit.ownership.marks.matching import compare_with_slots, matches_in
from rlaudit.ownership.marks.repeat_command import repeat_command, source_of
from rlaudit.ownership.marks.thresholds import TraceThresholds
from rlaudit.ownership.marks.trace_result import KeyOutcome, SlotMatch, SlotScores, TraceResult
from rlaudit.ownership.marks.user_code import user_code_of
from rlaudit.ownership.marks.verdict import CHECKS, NULL, decide_case
from rlaudit.settings.common import UrlLimits
from rlaudit.settings.declaration import with_settings
from rlaudit.settings.marks import TraceSettings
from rlaudit.trajectories.trajectories import Trajectories

_WITH_USER_CODE = (
    "If the code that read the suspect was written without the key, an innocent suspect is accused "
    "with a probability of at most alpha. Otherwise the p-value means nothing."
)


@with_settings(TraceSettings)
def trace(settings: TraceSettings) -> TraceResult:
    """Name the licensees from whose marked copies `suspect` was made."""
    check_seed = Seed(settings.seed)
    versions, warnings = open_key_versions(
        MarkKey, settings.key, _as_list(settings.commitment), _as_list(settings.beacon)
    )
    limits = settings.part(UrlLimits)
    with single_threaded():
        opened = open_suspect(settings.suspect, limits)
        tests, skipped = _test_under_each_key(versions, opened, settings.alpha)
        tests, inherited = _without_inherited_matches(tests, settings.alpha)
        user_code = user_code_of(opened)
        cases = [
            TraceCase(
                test.version,
                test.evidence,
                test.matches,
                settings.alpha / test.count,
                user_code,
                commitment_checked=bool(settings.commitment),
                inheriting_keys=test.inheriting_keys,
                thresholds=TraceThresholds(),
                seed=check_seed,
            )
            for test in tests
        ]
        matches = sorted((x for test in tests for x in test.matches), key=lambda x: x.p_value)
        index, decision = _decide(cases, matches)
        test, case = tests[index], cases[index]
        inputs_passed = not any(x.passed is False for x in decision["checks"][: len(CHECKS.inputs)])
        steps_needed = case.steps_needed if case.is_log and not matches and inputs_passed else None

    p_values = {test.version: test.p_value for test in tests}
    terms = case.key.terms
    named = [x.licensee for x in matches if x.licensee is not None]
    result = TraceResult(
        **decision,
        p_value=matches[0].p_value if matches else min(test.p_value for test in tests),
        p_value_kind="exact" if user_code is None else "approximate",
        error_rate=None if user_code is None else _WITH_USER_CODE,
        alpha=settings.alpha,
        null=NULL,
        licensees=list(dict.fromkeys(named)) if decision["verdict"] == "finding" else [],
        matches=matches,
        readings=list(test.readings),
        given_slots=sorted({copy.slot for copy in test.version.copies}),
        draws=terms.draws,
        tests=test.count,
        keys=[
            KeyOutcome(
                name=version.name,
                commitment=version.key.commitment,
                beacon=version.key.ledger.beacon,
                p_value=p_values.get(version),
            )
            for version in versions
        ],
        read_from=test.evidence.kind,
        steps=len(test.evidence.behaviour.actions),
        steps_needed=steps_needed,
        rows_per_step=test.evidence.timing.rows_per_step if case.is_log else None,
        lag=test.evidence.timing.lag if case.is_log else None,
        user_code=user_code,
        commitment=case.key.commitment,
        commitment_checked=bool(settings.commitment),
        beacon_source=terms.beacon_source,
        date=datetime.now(UTC).date().isoformat(),
        command="",
        warnings=[*warnings, *skipped, *inherited, *test.evidence.warnings],
        inputs=_inputs(tests, case),
        settings={"slots": terms.slots, "strength": terms.strength, "codes": list(case.key.shapes)},
        seed=settings.seed,
    )
    command = repeat_command(result, settings.key, *source_of(opened), limits)
    return result.model_copy(update={"command": command})


def gather(key: MarkKey, suspect: object, limits: UrlLimits) -> Evidence:
    """The evidence about any suspect under one key. No slot's code goes into it."""
    return collect_evidence(key, open_suspect(suspect, limits))


@dataclass(frozen=True, eq=False)
class _Test:
    """The statistical test under one key."""

    version: KeyVersion[MarkKey]
    evidence: Evidence
    readings: Sequence[SlotScores]
    matches: Sequence[SlotMatch]
    p_value: float
    count: int
    """What its p-values were multiplied by."""
    inheriting_keys: Sequence[str] = ()


def _as_list(values: str | Sequence[str] | None) -> list[str]:
    return [values] if isinstance(values, str) else list(values or ())


def _test(version: KeyVersion[MarkKey], evidence: Evidence, keys: int, alpha: float) -> _Test:
    key, count = version.key, keys * version.key.tests
    readings = [
        compare_with_slots(key, code, estimate, alpha / count)
        for code, estimate in evidence.estimates.items()
    ]
    matches, p_value = matches_in(readings, version.copies, count, alpha)
    matches = [match.model_copy(update={"key": version.name}) for match in matches]
    return _Test(version, evidence, readings, matches, p_value, count)


def _test_under_each_key(
    versions: Sequence[KeyVersion[MarkKey]], suspect: Suspect, alpha: float
) -> tuple[list[_Test], list[str]]:
    """The tests, and a warning for each key whose policy has other inputs or outputs."""
    tests, errors = [], {}
    for version in versions:
        try:
            evidence = collect_evidence(version.key, suspect)
        except KeyMismatchError as error:
            errors[version.name] = error
        else:
            tests.append(_test(version, evidence, len(versions), alpha))
    if not tests:
        raise next(iter(errors.values()))
    return tests, [f"{name} was not tested. {error}" for name, error in errors.items()]


def _without_inherited_matches(
    tests: Sequence[_Test], alpha: float
) -> tuple[list[_Test], list[str]]:
    """Drops a match that only shows what the suspect's own version had learned before marking.

    A version that was trained on one licensee's logs carries that licensee's watermark, and so does
    every copy of it. Such a match is dropped if the suspect also matches that version's key.
    """
    kept, warnings = [], []
    for test in tests:
        matches, inheriting_keys = list(test.matches), []
        for other in (other for other in tests if other is not test and test.matches):
            try:
                evidence = collect_evidence(test.version.key, other.version.key.design.head.network)
            except KeyMismatchError:
                continue
            carried = {x.slot for x in _test(test.version, evidence, len(tests), alpha).matches}
            inherited = [match for match in matches if match.slot in carried]
            if inherited and other.matches:
                matches = [match for match in matches if match.slot not in carried]
                warnings.append(
                    f"A watermark of {test.version.name} was not counted, because the unmarked "
                    f"policy of {other.version.name} already carries it."
                )
            elif inherited:
                inheriting_keys.append(other.version.name)
        kept.append(replace(test, matches=matches, inheriting_keys=inheriting_keys))
    if any(test.matches for test in tests) and not any(test.matches for test in kept):
        return list(tests), []  # Two versions cannot each be the other's source.
    return kept, warnings


def _decide(cases: Sequence[TraceCase], matches: Sequence[SlotMatch]) -> tuple[int, Decision]:
    """The key that decides the verdict, and its decision.

    Every key with a match must uphold it. Without a match, every key must clear the suspect.
    """
    if matches:
        # A chance match with a free slot of another key must not withhold a licensee's.
        relevant = [x for x in matches if x.licensee is not None] or matches[:1]
        names = [case.version.name for case in cases]
        order = list(dict.fromkeys(names.index(str(match.key)) for match in relevant))
    else:  # The closest version has the most useful account of what went wrong.
        order = sorted(range(len(cases)), key=lambda i: cases[i].disagreement)
    decisions = []
    for i in order:
        decisions.append((i, decide_case(cases[i], matches, len(cases))))
        if decisions[-1][1]["verdict"] == "inconclusive":
            return decisions[-1]
    return decisions[0]


def _inputs(tests: Sequence[_Test], case: TraceCase) -> list[Input]:
    keys = [state.source for test in tests for state in test.version.states if state.source]
    suspect, code = case.evidence.suspect, case.user_code
    if isinstance(suspect, Trajectories):
        inputs = [suspect.as_input("suspect")]
    else:
        inputs = suspect.origin.as_inputs("suspect")
    if code is not None:
        inputs.append(Input(role="code", name=code.file or code.name, sha256=code.sha256))
    return [*keys, *case.key.ledger.inputs, *inputs]
