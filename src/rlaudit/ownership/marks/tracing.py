"""`trace`: estimate a code from the suspect, and only then compare it with every slot's."""

from collections.abc import Sequence
from typing import Any

from rlaudit.core.errors import InputError
from rlaudit.core.seeds import Seed
from rlaudit.execution.tasks import single_threaded
from rlaudit.ownership.data_marks.key import DataKey
from rlaudit.ownership.data_marks.tracing import trace_data
from rlaudit.ownership.folder_marks.key import FolderKey
from rlaudit.ownership.folder_marks.tracing import trace_folder
from rlaudit.ownership.marks.case import TraceCase
from rlaudit.ownership.marks.conclusion import Conclusion, under_each_key
from rlaudit.ownership.marks.evidence import Suspect, collect_evidence, open_suspect
from rlaudit.ownership.marks.inheritance import without_inherited_matches
from rlaudit.ownership.marks.key import MarkKey
from rlaudit.ownership.marks.key_folder import KeyVersion, key_kinds, open_key_versions
from rlaudit.ownership.marks.matching import SlotTest
from rlaudit.ownership.marks.motion.tracing import trace_motion
from rlaudit.ownership.marks.repeat_command import repeat_command, source_of
from rlaudit.ownership.marks.thresholds import TraceThresholds
from rlaudit.ownership.marks.trace_result import TraceResult
from rlaudit.ownership.marks.user_code import user_code_of
from rlaudit.ownership.marks.verdict import CHECKS, decide_case
from rlaudit.settings.common import UrlLimits
from rlaudit.settings.declaration import with_settings
from rlaudit.settings.marks import TraceSettings
from rlaudit.trajectories.trajectories import Trajectories


@with_settings(TraceSettings)
def trace(settings: TraceSettings) -> TraceResult:
    """Name the licensees from whose watermarked policies or data sets `suspect` was made."""
    key_type = _key_type(settings)
    versions, warnings = open_key_versions(
        key_type, settings.key, _as_list(settings.commitment), _as_list(settings.beacon)
    )
    limits = settings.part(UrlLimits)
    with single_threaded():
        if key_type is FolderKey:
            result = trace_folder(settings, versions)
            return result.model_copy(update={"warnings": warnings + result.warnings})
        suspect = open_suspect(settings.suspect, limits)
        if settings.data is not None:
            result = trace_data(settings, versions, suspect)
        elif settings.observed is not None:
            result = trace_motion(settings, versions, suspect)
        else:
            result = _trace_actions(settings, versions, suspect)
    command = repeat_command(result, settings.key, *source_of(suspect), limits)
    return result.model_copy(update={"command": command, "warnings": warnings + result.warnings})


def _key_type(settings: TraceSettings) -> type[Any]:
    if settings.data is not None:
        return DataKey
    kinds = key_kinds(settings.key)
    if FolderKey.KIND not in kinds or settings.observed is not None:
        return MarkKey
    if MarkKey.KIND in kinds:
        raise InputError(
            f"{settings.key} holds keys for both LeRobot policies and other policies. Trace with "
            "each kind in turn, from folders of their own."
        )
    return FolderKey


def _as_list(values: str | Sequence[str] | None) -> list[str]:
    return [values] if isinstance(values, str) else list(values or ())


def _trace_actions(
    settings: TraceSettings, versions: Sequence[KeyVersion[MarkKey]], suspect: Suspect
) -> TraceResult:
    """Trace a policy, or a log of its observations and actions."""
    evidence, warnings = under_each_key(versions, lambda x: collect_evidence(x.key, suspect))
    tests = [
        SlotTest.run(version, found.estimates, len(versions), settings.alpha)
        for version, found in evidence.items()
    ]
    tests, inheriting_keys, inherited_warnings = without_inherited_matches(tests, settings.alpha)
    user_code = user_code_of(suspect)
    cases = {
        test: TraceCase(
            test.version,
            evidence[test.version],
            test.matches,
            settings.alpha / test.comparisons,
            user_code,
            commitment_checked=bool(settings.commitment),
            inheriting_keys=inheriting_keys.get(test.version.name, ()),
            thresholds=TraceThresholds(),
            seed=Seed(settings.seed),
        )
        for test in tests
    }
    has_match = any(test.matches for test in tests)
    if not has_match:  # The closest version has the most useful account of what went wrong.
        tests.sort(key=lambda test: cases[test].disagreement)
    conclusion = Conclusion.of(
        tests, lambda test, matches: decide_case(cases[test], matches, len(cases))
    )

    case = cases[conclusion.deciding]
    input_checks = conclusion.decision["checks"][: len(CHECKS.inputs)]
    inputs_passed = not any(check.passed is False for check in input_checks)
    opened = case.evidence.suspect
    return conclusion.result(
        settings,
        versions,
        [opened.as_input("suspect")]
        if isinstance(opened, Trajectories)
        else opened.origin.as_inputs("suspect"),
        user_code=user_code,
        read_from=case.evidence.kind,
        steps=len(case.evidence.behaviour.actions),
        steps_needed=case.steps_needed if case.is_log and inputs_passed and not has_match else None,
        rows_per_step=case.evidence.timing.rows_per_step if case.is_log else None,
        lag=case.evidence.timing.lag if case.is_log else None,
        warnings=[*warnings, *inherited_warnings, *case.evidence.warnings],
    )
