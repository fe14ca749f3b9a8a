"""From the test under each key to one result, whatever the evidence was."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any, TypeVar

from rlaudit.core.checks import Decision
from rlaudit.core.errors import InputError
from rlaudit.core.results import Input
from rlaudit.ownership.marks.key_folder import KeyVersion
from rlaudit.ownership.marks.matching import SlotTest
from rlaudit.ownership.marks.trace_result import KeyOutcome, SlotMatch, TraceResult, UserCode
from rlaudit.settings.marks import TraceSettings

NULL = (
    "The suspect was made without the named slot's watermark code. That code is then a random "
    "direction, independent of whatever is read from the suspect."
)
_WITH_USER_CODE = (
    "If your own code was written without the key, an innocent suspect is accused with a "
    "probability of at most alpha. Otherwise the p-value means nothing."
)

_Version = TypeVar("_Version", bound=KeyVersion[Any])
_Evidence = TypeVar("_Evidence")


class KeyMismatchError(InputError):
    """The suspect's observations or actions do not have the shape of this key's policy."""


def under_each_key(
    versions: Sequence[_Version], collect: Callable[[_Version], _Evidence]
) -> tuple[dict[_Version, _Evidence], list[str]]:
    """The evidence under each key, and a warning for each key that does not fit the suspect."""
    evidence = {}
    errors = {}
    for version in versions:
        try:
            evidence[version] = collect(version)
        except KeyMismatchError as error:
            errors[version.name] = error
    if not evidence:
        raise next(iter(errors.values()))
    return evidence, [f"{name} was not tested. {error}" for name, error in errors.items()]


@dataclass(frozen=True, eq=False)
class Conclusion:
    """The verdict over all keys, and the test under the key that decided it."""

    tests: Sequence[SlotTest]
    deciding: SlotTest
    decision: Decision

    @classmethod
    def of(
        cls, tests: Sequence[SlotTest], decide: Callable[[SlotTest, Sequence[SlotMatch]], Decision]
    ) -> "Conclusion":
        """Every key with a match must uphold it. Without a match, every key must clear the suspect.

        Args:
            tests: The test under each key. The first is reported if all clear the suspect.
            decide: The verdict under one key, given the matches under all of them.
        """
        matches = _all_matches(tests)
        relevant = tests
        if matches:
            # A chance match with a free slot of another key must not withhold a licensee's.
            named = [match for match in matches if match.licensee is not None] or matches[:1]
            by_key = {test.version.name: test for test in tests}
            relevant = [by_key[name] for name in dict.fromkeys(str(x.key) for x in named)]
        conclusions = []
        for test in relevant:
            conclusions.append(cls(tests, test, decide(test, matches)))
            if conclusions[-1].decision["verdict"] == "inconclusive":
                return conclusions[-1]
        return conclusions[0]

    def result(
        self,
        settings: TraceSettings,
        versions: Sequence[KeyVersion[Any]],
        inputs: Sequence[Input],
        *,
        user_code: UserCode | None,
        simulator_code: UserCode | None = None,
        more_settings: Mapping[str, Any] | None = None,
        **evidence: Any,
    ) -> TraceResult:
        """The result, still without its `command`.

        Args:
            settings: What the user asked for.
            versions: Every key that was given, including those that did not fit the suspect.
            inputs: The suspect's files.
            user_code: The user's code that touched the evidence.
            simulator_code: The user's environment, if a decoder was trained in it.
            more_settings: Further settings that the p-value depends on.
            **evidence: The fields that describe the evidence, such as `read_from` and `warnings`.
        """
        matches = _all_matches(self.tests)
        version = self.deciding.version
        terms = version.key.terms
        p_values = {test.version: test.p_value for test in self.tests}
        named = [match.licensee for match in matches if match.licensee is not None]
        code_inputs = [
            Input(role="code", name=code.file or code.name, sha256=code.sha256)
            for code in (user_code, simulator_code)
            if code is not None
        ]
        # A key's file changes with each new licensee, so its commitment is cited in its place.
        key_inputs = [
            Input(role="key commitment", name=key.source.name, sha256=key.commitment)
            for test in self.tests
            for key in test.version.revisions
        ]
        return TraceResult(
            **self.decision,
            **evidence,
            p_value=matches[0].p_value if matches else min(p_values.values()),
            p_value_kind="exact" if user_code is None else "approximate",
            error_rate=_WITH_USER_CODE if code_inputs else None,
            alpha=settings.alpha,
            null=NULL,
            licensees=list(dict.fromkeys(named)) if self.decision["verdict"] == "finding" else [],
            matches=matches,
            readings=list(self.deciding.scores),
            given_slots=sorted({copy.slot for copy in version.copies}),
            draws=terms.draws,
            tests=self.deciding.comparisons,
            keys=[
                KeyOutcome(
                    name=each.name,
                    commitment=each.key.commitment,
                    beacon=each.key.ledger.beacon,
                    p_value=p_values.get(each),
                )
                for each in versions
            ],
            user_code=user_code,
            simulator_code=simulator_code,
            commitment=version.key.commitment,
            commitment_checked=bool(settings.commitment),
            beacon_source=terms.beacon_source,
            date=datetime.now(UTC).date().isoformat(),
            command="",
            inputs=[*key_inputs, *version.key.ledger.inputs, *inputs, *code_inputs],
            settings={
                "slots": terms.slots,
                "strength": terms.strength,
                "codes": list(version.key.shapes),
                **(more_settings or {}),
            },
            seed=settings.seed,
        )


def _all_matches(tests: Sequence[SlotTest]) -> list[SlotMatch]:
    """The matches under every key, the clearest first."""
    return sorted((match for test in tests for match in test.matches), key=lambda x: x.p_value)
