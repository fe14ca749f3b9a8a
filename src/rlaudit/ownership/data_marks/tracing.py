"""`trace` for a data set: whose copy did a policy learn from, or is a leaked data set made of?"""

import os
from collections.abc import Sequence

from rlaudit.core.errors import InputError
from rlaudit.core.seeds import Seed
from rlaudit.ownership.data_marks.key import DataKey, table_options
from rlaudit.ownership.data_marks.leaks import match_steps
from rlaudit.ownership.data_marks.queries import query_policy
from rlaudit.ownership.data_marks.verdict import DataCase, DataEvidence, decide_case
from rlaudit.ownership.data_marks.watermark import DataWatermark
from rlaudit.ownership.marks.conclusion import Conclusion, KeyMismatchError, under_each_key
from rlaudit.ownership.marks.evidence import Suspect
from rlaudit.ownership.marks.key_folder import KeyVersion
from rlaudit.ownership.marks.matching import SlotTest
from rlaudit.ownership.marks.trace_result import TraceResult
from rlaudit.ownership.marks.user_code import user_code_of
from rlaudit.settings.marks import TraceSettings
from rlaudit.trajectories.loading import load_trajectories
from rlaudit.trajectories.trajectories import Trajectories
from rlaudit.trajectories.writing.stored import StoredData


def trace_data(
    settings: TraceSettings, versions: Sequence[KeyVersion[DataKey]], suspect: Suspect
) -> TraceResult:
    unmarked, warnings = under_each_key(versions, lambda x: _unmarked_data(x.key, settings.data))
    user_code = user_code_of(suspect)
    cases = {}
    for version, data in unmarked.items():
        watermark = DataWatermark(version.key, data.actions)
        if isinstance(suspect, Trajectories):
            actions = match_steps(suspect, data.episodes, data.actions)
        else:
            actions = query_policy(suspect, data.episodes, watermark)
        evidence = DataEvidence(watermark, actions, is_copy=isinstance(suspect, Trajectories))
        test = SlotTest.run(version, {"data": evidence.estimate()}, len(versions), settings.alpha)
        cases[test] = DataCase(
            evidence,
            test,
            settings.alpha,
            commitment_checked=bool(settings.commitment),
            user_code=user_code,
            has_other_options=table_options(data) != version.key.read_with,
            seed=Seed(settings.seed),
        )
    conclusion = Conclusion.of(list(cases), lambda test, matches: decide_case(cases[test], matches))
    case = cases[conclusion.deciding]
    passed = {check.name: check.passed for check in conclusion.decision["checks"]}
    data = unmarked[conclusion.deciding.version]
    if isinstance(suspect, Trajectories):
        inputs = [suspect.as_input("suspect")]
    else:
        inputs = suspect.origin.as_inputs("suspect")
    return conclusion.result(
        settings,
        versions,
        inputs,
        user_code=user_code,
        more_settings={
            "data": data.episodes.name,
            "data_options": table_options(data) if case.has_other_options else {},
        },
        read_from="data copy" if case.evidence.is_copy else "data queries",
        steps=case.evidence.suspect.count,
        steps_needed=None,
        faintest_share=case.faintest_share if passed["trial_watermarks_are_read"] else None,
        warnings=[*warnings, *case.evidence.suspect.warnings],
    )


def _unmarked_data(key: DataKey, given: object) -> StoredData:
    """Other data is refused. Data with one slot's watermark subtracted would frame that slot."""
    if isinstance(given, str | os.PathLike):
        try:
            given = load_trajectories(given, observations_only=True, **key.read_with)
        except InputError as error:
            raise KeyMismatchError(str(error)) from error
    if not isinstance(given, Trajectories):
        raise InputError(
            "data must be the unmarked data set: its path, or what was loaded from it."
        )
    data = StoredData.of(given)
    if data.digest not in key.terms.owner_files:
        copies = [x for x in key.ledger.copies if any(data.digest in i.values() for i in x.issues)]
        what = f"the copy of '{copies[0].licensee}'" if copies else "other data, or was changed"
        raise KeyMismatchError(
            f"{given.name} is {what}. Give --data the unmarked {key.ledger.name}, exactly as it "
            "was when the key was made."
        )
    if not key.fits(data):
        raise KeyMismatchError(
            f"These options select other actions or episodes from {given.name} than were "
            f"watermarked. Give those that `mark` was given: {key.read_with or 'none'}."
        )
    return data
