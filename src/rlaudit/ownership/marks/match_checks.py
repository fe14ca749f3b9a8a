"""The checks that a log of actions and a recording of motion share."""

from collections.abc import Mapping, Sequence
from typing import Protocol

import numpy as np

from rlaudit.core.checks import Outcome, failed, not_applicable, passed, untested
from rlaudit.ownership.marks.codes import p_values_of
from rlaudit.ownership.marks.key import MarkKey
from rlaudit.ownership.marks.key_folder import KeyVersion
from rlaudit.ownership.marks.result import CodeName
from rlaudit.ownership.marks.thresholds import SlotThresholds
from rlaudit.ownership.marks.trace_result import SlotMatch
from rlaudit.policies.spaces import Array


class PolicyCase(Protocol):
    @property
    def version(self) -> KeyVersion[MarkKey]: ...
    @property
    def estimates(self) -> Mapping[CodeName, Array]: ...
    @property
    def matches(self) -> Sequence[SlotMatch]: ...
    @property
    def inheriting_keys(self) -> Sequence[str]:
        """The keys of other versions, whose unmarked policies carry the matched watermark."""

    @property
    def is_log(self) -> bool: ...


def issued_p_value(version: KeyVersion[MarkKey], name: CodeName, estimate: Array) -> float:
    """The smallest p-value of the codes that were issued, with no correction for free slots."""
    copies = version.copies
    if not copies:
        return 1.0
    issued = [version.key.codebook.code(name, x.slot, x.draw, estimate.shape) for x in copies]
    return float(p_values_of(estimate, np.array(issued)).min() * len(copies))


def no_licensee_nearly_matches(case: PolicyCase, limits: SlotThresholds) -> Outcome:
    """The test corrects for every slot. Few are in use, so a high score in one is suspicious."""
    if not case.version.copies:
        return not_applicable("The key records no licensee.")
    p_values = [issued_p_value(case.version, name, x) for name, x in case.estimates.items()]
    if min(p_values) <= limits.near_miss_level:
        return failed(
            "One licensee's slot scores suspiciously high, but too low for it to be named.",
            "Get more evidence: a longer or cleaner log, or access to the suspect itself.",
        )
    return passed("No licensee's slot comes near a match.")


def learned_from_licensees_logs(case: PolicyCase, limits: object) -> Outcome:
    if case.inheriting_keys:
        return untested(
            f"The unmarked policy of {case.inheriting_keys[0]} carries this watermark too, "
            "perhaps because it was trained on this licensee's logs. The suspect may come from "
            "that version."
        )
    if all(match.code == "weights" for match in case.matches):
        return passed(
            "The suspect only learned from logs of the licensee's copy. Logs do not carry the "
            "watermark in the weights."
        )
    return untested(
        "The suspect learned from logs of the licensee's copy at work, and no file was leaked. A "
        "later version of your own policy does that if you train it on a customer's logs."
    )


def log_was_edited(case: PolicyCase, limits: object) -> Outcome:
    if not case.is_log:
        return not_applicable("The suspect is not a log.")
    return untested(
        "The log was edited, or its steps were picked, by someone who has the key. That can fit an "
        "innocent robot to any slot, so use a whole log, from someone who has never had the key."
    )
