"""`trace` for a LeRobot policy: from a suspect's weights, its answers, or a recording of it."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field

from rlaudit.core.errors import InputError
from rlaudit.core.results import Input
from rlaudit.core.seeds import Seed
from rlaudit.ownership.folder_marks.behaviour import query_chunks
from rlaudit.ownership.folder_marks.estimation import Response
from rlaudit.ownership.folder_marks.key import FolderKey
from rlaudit.ownership.folder_marks.recordings import replay_recording
from rlaudit.ownership.folder_marks.verdict import FolderCase, FolderEvidence, decide_case
from rlaudit.ownership.folder_marks.weight_code import SuspectRows
from rlaudit.ownership.marks.action_columns import fit_action_map
from rlaudit.ownership.marks.conclusion import Conclusion, KeyMismatchError, under_each_key
from rlaudit.ownership.marks.evidence import Suspect, is_log, open_suspect
from rlaudit.ownership.marks.key_folder import KeyVersion
from rlaudit.ownership.marks.matching import SlotTest
from rlaudit.ownership.marks.repeat_command import repeat_command, source_of
from rlaudit.ownership.marks.trace_result import TraceResult
from rlaudit.ownership.marks.user_code import user_code_of
from rlaudit.policies.policy import Policy
from rlaudit.policies.served.model import ServedPolicy
from rlaudit.policies.spaces import Array, unbounded
from rlaudit.policies.weight_loading import load_weights
from rlaudit.policies.weights import Weights
from rlaudit.settings.common import UrlLimits
from rlaudit.settings.marks import TraceSettings
from rlaudit.trajectories.trajectories import Trajectories

_WEIGHTS_ONLY = (
    "This key's copies carry a watermark in their weights alone, so it cannot be read from "
    "behaviour. Give the suspect's files."
)


@dataclass(frozen=True, eq=False)
class _Opened:
    """As much of a suspect as could be opened. It has weights, or behaviour, or both."""

    weights: Weights | None
    acting: Suspect | None
    warnings: list[str] = field(default_factory=list)

    @property
    def inputs(self) -> list[Input]:
        if isinstance(self.acting, Trajectories):
            return [self.acting.as_input("suspect")]
        opened = self.weights or self.acting
        assert opened is not None
        return opened.origin.as_inputs("suspect")


def trace_folder(settings: TraceSettings, versions: Sequence[KeyVersion[FolderKey]]) -> TraceResult:
    limits = settings.part(UrlLimits)
    suspect = _open(settings.suspect, limits, any(version.key.behaviour for version in versions))
    evidence, warnings = under_each_key(versions, lambda version: _collect(version.key, suspect))
    user_code = None if suspect.acting is None else user_code_of(suspect.acting)
    cases = {}
    for version, found in evidence.items():
        test = SlotTest.run(version, found.estimates, len(versions), settings.alpha)
        cases[test] = FolderCase(
            found,
            test,
            settings.alpha,
            commitment_checked=bool(settings.commitment),
            user_code=user_code,
            seed=Seed(settings.seed),
        )
    conclusion = Conclusion.of(list(cases), lambda test, matches: decide_case(cases[test], matches))
    found = cases[conclusion.deciding].evidence
    result = conclusion.result(
        settings,
        versions,
        suspect.inputs,
        user_code=user_code,
        read_from=found.kind,
        steps=found.steps,
        steps_needed=None,
        warnings=[*warnings, *suspect.warnings, *found.warnings],
    )
    if isinstance(settings.suspect, str | os.PathLike) or suspect.acting is None:
        command = repeat_command(result, settings.key, str(settings.suspect), {}, limits)
    else:
        command = repeat_command(result, settings.key, *source_of(suspect.acting), limits)
    return result.model_copy(update={"command": command})


def _open(suspect: object, limits: UrlLimits, wants_behaviour: bool) -> _Opened:
    if is_log(suspect):
        return _Opened(None, open_suspect(suspect, limits))
    is_path = isinstance(suspect, str | os.PathLike)
    opened = None if is_path else open_suspect(suspect, limits)
    try:
        weights = load_weights(suspect)
    except InputError:  # It may be code, or a URL. A damaged file is refused again here.
        return _Opened(None, opened or open_suspect(suspect, limits))
    warnings = list(weights.origin.warnings)
    if is_path and wants_behaviour:
        try:
            opened = open_suspect(suspect, limits)
        except InputError as error:
            warnings.append(f"Only the suspect's weights were read. {error}")
    return _Opened(weights, opened, warnings)


def _collect(key: FolderKey, suspect: _Opened) -> FolderEvidence:
    acting = suspect.acting
    rows = None if suspect.weights is None else SuspectRows.find(key.tensors, suspect.weights)
    if key.behaviour is None or acting is None:
        if rows is None:
            raise KeyMismatchError(_WEIGHTS_ONLY)
        return FolderEvidence(key, "file", rows)
    warnings: list[str] = []
    if isinstance(acting, Trajectories):
        response, columns, warnings = replay_recording(key.unmarked_policy(), key.behaviour, acting)
        steps = len(columns)
    else:
        try:
            response, columns = _query(key, acting)
        except InputError as error:
            if rows is None:
                raise KeyMismatchError(str(error)) from error
            note = f"Only the suspect's weights were read. {error}"
            return FolderEvidence(key, "file", rows, warnings=[note])
        steps = len(key.behaviour.actions)
    action_map = fit_action_map(response.actions, columns, unbounded(response.actions.shape[1:]))
    return FolderEvidence(
        key,
        "log" if isinstance(acting, Trajectories) else "queries" if rows is None else "file",
        rows,
        behaviour=(response, action_map(columns)),
        steps=steps,
        warnings=[*warnings, *action_map.notes],
    )


def _query(key: FolderKey, policy: Policy) -> tuple[Response, Array]:
    """Both policies' actions on the key's queries, as far as both of their chunks reach."""
    assert key.behaviour is not None
    queries, length, components = key.behaviour.actions.shape
    if isinstance(policy, ServedPolicy):
        policy.endpoint.check_budget(queries)
    chunks = query_chunks(policy, key.queries, components)[:, :length]
    return key.behaviour.response(chunks.shape[1]), chunks.reshape(-1, chunks.shape[2])
