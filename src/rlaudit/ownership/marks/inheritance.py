"""Watermarks that one version of a policy inherited from a copy of another version."""

from collections.abc import Sequence
from dataclasses import replace

from rlaudit.ownership.marks.conclusion import KeyMismatchError
from rlaudit.ownership.marks.evidence import collect_evidence
from rlaudit.ownership.marks.matching import SlotTest


def without_inherited_matches(
    tests: Sequence[SlotTest], alpha: float
) -> tuple[list[SlotTest], dict[str, list[str]], list[str]]:
    """Drop a match that only shows what the suspect's own version had learned before marking.

    A version that was trained on one licensee's logs carries that licensee's watermark, and so does
    every copy of it. Such a match is dropped if the suspect also matches that version's key.

    Returns:
        The tests; for each key, the other keys whose unmarked policy carries a match that was
        kept; and a warning for each match that was dropped.
    """
    kept = []
    inheriting_keys: dict[str, list[str]] = {}
    warnings = []
    for test in tests:
        matches = list(test.matches)
        for other in (other for other in tests if other is not test and test.matches):
            try:
                evidence = collect_evidence(test.version.key, other.version.key.design.head.network)
            except KeyMismatchError:
                continue
            in_other = SlotTest.run(test.version, evidence.estimates, len(tests), alpha)
            carried = {match.slot for match in in_other.matches}
            inherited = [match for match in matches if match.slot in carried]
            if inherited and other.matches:
                matches = [match for match in matches if match.slot not in carried]
                warnings.append(
                    f"A watermark of {test.version.name} was not counted, because the unmarked "
                    f"policy of {other.version.name} already carries it."
                )
            elif inherited:
                inheriting_keys.setdefault(test.version.name, []).append(other.version.name)
        kept.append(replace(test, matches=matches))
    if any(test.matches for test in tests) and not any(test.matches for test in kept):
        return list(tests), {}, []  # Two versions cannot each be the other's source.
    return kept, inheriting_keys, warnings
