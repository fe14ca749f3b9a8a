"""The statistical test of `trace`: comparing an estimated code with every slot's code."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from rlaudit.execution.tasks import progress
from rlaudit.ownership.marks.codes import all_codes, cosine_needed, cosine_p_values, cosines
from rlaudit.ownership.marks.key import Key
from rlaudit.ownership.marks.key_folder import KeyVersion
from rlaudit.ownership.marks.result import CodeName, LicensedCopy
from rlaudit.ownership.marks.trace_result import SlotMatch, SlotScores
from rlaudit.policies.spaces import Array

SMALLEST_P_VALUE = 1e-300


@dataclass(frozen=True, eq=False)
class SlotTest:
    """The statistical test under one key."""

    version: KeyVersion[Any]
    scores: Sequence[SlotScores]
    matches: Sequence[SlotMatch]
    p_value: float
    comparisons: int
    """The Bonferroni factor."""

    def licensee_nearly_matches(self, level: float) -> bool:
        """Whether a licensee's slot reaches `level` without the correction for free slots."""
        slots = [copy.slot for copy in self.version.copies]
        tests = len(slots) * self.version.key.terms.draws * len(self.scores)
        return any(
            cosine_p_values(scores.scores[slot], scores.dimensions) * tests <= level
            for scores in self.scores
            for slot in slots
        )

    @classmethod
    def run(
        cls, version: KeyVersion[Any], estimates: Mapping[CodeName, Array], keys: int, alpha: float
    ) -> "SlotTest":
        """Test `estimates` against every slot of one of `keys` keys.

        The correction counts only the codes that could be estimated. Which those are depends on
        the kind of evidence, and not on any slot's code.
        """
        terms = version.key.terms
        comparisons = keys * terms.slots * terms.draws * len(estimates)
        scores = [
            compare_with_slots(version.key, code, estimate, alpha / comparisons)
            for code, estimate in estimates.items()
        ]
        matches, p_value = matches_in(scores, version.copies, comparisons, alpha)
        matches = [match.model_copy(update={"key": version.name}) for match in matches]
        return cls(version, scores, matches, p_value, comparisons)


def compare_with_slots(key: Key, code: CodeName, estimate: Array, level: float) -> SlotScores:
    """Each slot's score. `level` is the uncorrected p-value that names a slot.

    Every permitted draw is tried, so nothing rests on which of them the owner says that it used.
    """
    progress(f"Comparing the suspect with each slot's {code} code")
    slots = key.terms.slots
    dimensions = int(np.count_nonzero(estimate))
    codes = all_codes(key.codebook, code, slots, key.terms.draws, estimate.size)
    scores = cosines(estimate, codes).reshape(slots, -1).max(axis=1).tolist()
    needed = cosine_needed(level, dimensions)
    return SlotScores(code=code, dimensions=dimensions, scores=scores, needed=needed)


def matches_in(
    all_scores: Sequence[SlotScores], copies: Sequence[LicensedCopy], tests: int, alpha: float
) -> tuple[list[SlotMatch], float]:
    """The slots that reach `alpha` after Bonferroni's correction, and the smallest p-value."""
    p_values = np.array([cosine_p_values(np.array(x.scores), x.dimensions) for x in all_scores])
    p_values = np.clip(p_values * tests, SMALLEST_P_VALUE, 1)
    best = p_values.argmin(axis=0)
    smallest = p_values.min(axis=0)
    matches = []
    for slot in np.argsort(smallest, kind="stable")[: (smallest <= alpha).sum()].tolist():
        scores = all_scores[best[slot]]
        names: list[str | None] = [copy.licensee for copy in copies if copy.slot == slot]
        matches += [
            SlotMatch(
                slot=slot,
                licensee=name,
                code=scores.code,
                score=scores.scores[slot],
                p_value=smallest[slot],
            )
            for name in names or [None]
        ]
    return matches, float(smallest.min())
