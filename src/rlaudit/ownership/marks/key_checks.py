"""The alternative explanations of a match that concern the key, whatever the evidence is."""

from collections import Counter
from collections.abc import Sequence
from typing import Protocol

from rlaudit.core.checks import Outcome, failed, not_applicable, passed, untested
from rlaudit.ownership.marks.input_search import listed
from rlaudit.ownership.marks.key import Key
from rlaudit.ownership.marks.thresholds import SlotThresholds
from rlaudit.ownership.marks.trace_result import SlotMatch

_LOCATIONS = {
    "behaviour": "its behaviour",
    "weights": "its weights",
    "distant": "its actions in out-of-distribution states",
    "data": "its actions",
}


class KeyCase(Protocol):
    @property
    def key(self) -> Key: ...
    @property
    def matches(self) -> Sequence[SlotMatch]: ...
    @property
    def commitment_checked(self) -> bool: ...


def free_slot_matched_by_chance(case: KeyCase, limits: SlotThresholds) -> Outcome:
    """Most slots are free, so that is where nearly every false match falls."""
    if any(match.licensee is not None for match in case.matches):
        return not_applicable("A licensee's slot matches.")
    match = case.matches[0]
    if match.p_value > limits.max_free_slot_p_value:
        return failed(
            f"Slot {match.slot} matches weakly, but the key records no licensee in it. That is "
            "chance, unless the key is an old backup.",
            "Trace with the latest revision of the key, or with more evidence.",
        )
    return passed("A slot without a licensee matched by chance: its p-value is too small for that.")


def slot_has_one_licensee(case: KeyCase, limits: SlotThresholds) -> Outcome:
    if shared := [slot for slot, n in Counter(x.slot for x in case.matches).items() if n > 1]:
        return failed(
            f"The suspect carries the watermark of slot {shared[0]}, but copies of this key record "
            "different licensees in that slot.",
            "Both may have received the same watermark, and then it cannot tell them apart.",
        )
    return untested(
        "The key records the wrong licensee for this slot, since the commitment does not cover "
        "names. To settle that, trace the file that the licensee received."
    )


def key_holder_made_the_suspect(case: KeyCase, limits: SlotThresholds) -> Outcome:
    return untested("The key's holder made or leaked it. An owner can build any licensee's copy.")


def licensee_is_not_at_fault(case: KeyCase, limits: SlotThresholds) -> Outcome:
    return untested("The copy was stolen from the licensee, or the licence allows this use.")


def key_was_made_to_fit(case: KeyCase, limits: SlotThresholds) -> Outcome:
    if not case.commitment_checked:
        return untested(
            "The key was made after the suspect was seen, and chosen to fit it. To exclude that, "
            "pass the --commitment that was published before."
        )
    return passed(
        "The secret, the unmarked original or the settings were changed after the commitment."
    )


def commitment_was_chosen_to_fit(case: KeyCase, limits: SlotThresholds) -> Outcome:
    if not case.commitment_checked:
        return not_applicable("No commitment was given.")
    dates = (
        "The commitment is newer than the suspect, or is one of many. Check where and when it was "
        "published."
    )
    if source := case.key.terms.beacon_source:
        return untested(
            f"{dates} Also check that the beacon is what '{source}' gave, and that it was not "
            "known before the commitment."
        )
    return untested(
        f"{dates} The key uses no later public random value, so it may also have been picked to "
        "fit policies like this one."
    )


def finding_summary(matches: Sequence[SlotMatch]) -> str:
    names = [f"slot {x.slot}" if x.licensee is None else x.licensee for x in matches]
    names = list(dict.fromkeys(names))
    if len(names) == 1:
        summary = (
            f"The suspect carries the watermark of {names[0]} in {_LOCATIONS[matches[0].code]}."
        )
    else:
        summary = f"The suspect carries the watermarks of {', '.join(names[:-1])} and {names[-1]}."
    if unassigned := [x.slot for x in matches if x.licensee is None]:
        summary += (
            f" The key records no licensee in slot {listed(unassigned)}. If it is an old backup, "
            "a later revision of the key has the name."
        )
    return summary
