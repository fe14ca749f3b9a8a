"""The statistical test of `trace`: comparing an estimated code with every slot's code."""

from collections.abc import Sequence

import numpy as np

from rlaudit.execution.tasks import progress
from rlaudit.ownership.marks.codes import all_codes, cosine_needed, cosine_p_values, cosines
from rlaudit.ownership.marks.key import Key
from rlaudit.ownership.marks.result import CodeName, LicensedCopy
from rlaudit.ownership.marks.trace_result import SlotMatch, SlotScores
from rlaudit.policies.spaces import Array

SMALLEST_P_VALUE = 1e-300


def compare_with_slots(key: Key, code: CodeName, estimate: Array, level: float) -> SlotScores:
    """Each slot's score. `level` is the uncorrected p-value that names a slot.

    Every permitted draw is tried, so nothing rests on which of them the owner says that it used.
    """
    progress(f"Comparing the suspect with each slot's {code} code")
    slots, dimensions = key.terms.slots, int(np.count_nonzero(estimate))
    codes = all_codes(key.codebook, code, slots, key.terms.draws, estimate.size)
    scores = cosines(estimate, codes).reshape(slots, -1).max(axis=1).tolist()
    needed = cosine_needed(level, dimensions)
    return SlotScores(code=code, dimensions=dimensions, scores=scores, needed=needed)


def matches_in(
    readings: Sequence[SlotScores], copies: Sequence[LicensedCopy], tests: int, alpha: float
) -> tuple[list[SlotMatch], float]:
    """The slots that reach `alpha` after Bonferroni's correction, and the smallest p-value."""
    p_values = np.array([cosine_p_values(np.array(x.scores), x.dimensions) for x in readings])
    p_values = np.clip(p_values * tests, SMALLEST_P_VALUE, 1)
    best, smallest = p_values.argmin(axis=0), p_values.min(axis=0)
    matches = []
    for slot in np.argsort(smallest, kind="stable")[: (smallest <= alpha).sum()].tolist():
        reading = readings[best[slot]]
        names: list[str | None] = [copy.licensee for copy in copies if copy.slot == slot]
        matches += [
            SlotMatch(
                slot=slot,
                licensee=name,
                code=reading.code,
                score=reading.scores[slot],
                p_value=smallest[slot],
            )
            for name in names or [None]
        ]
    return matches, float(smallest.min())
