"""Which null is tested, and what the comparisons then amount to."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from rlaudit.core.results import Verdict
from rlaudit.ownership.fingerprint import comparisons
from rlaudit.ownership.fingerprint.key import Key
from rlaudit.ownership.fingerprint.references import Reference
from rlaudit.ownership.result import Comparison
from rlaudit.policies.policy import Origin
from rlaudit.policies.spaces import Array
from rlaudit.stats.tests import bonferroni

_NULLS = {
    "imitators": (
        "The suspect is no closer to the owner, off the owner's path, than a network that merely "
        "imitates the owner's actions."
    ),
    "independent": "The suspect is one more independently trained policy, like the references.",
}


@dataclass(frozen=True, eq=False)
class Evidence:
    score: float
    steadiness: float
    """The suspect's score against its own second set of answers: 1 unless it samples."""
    habits: Array
    """Its answers on the owner's visited states."""
    references: list[Reference]
    skill_matched: bool
    lacks_statistics: bool


def judge(key: Key, name: str, evidence: Evidence, alpha: float) -> dict[str, Any]:
    """The fields of a result that state the verdict."""
    references, owner = evidence.references, key.facts.origin.name
    independent = len(references) >= comparisons.FEWEST_REFERENCES
    level = alpha / 2 if independent and evidence.skill_matched else alpha
    habits = None
    if independent:
        copy = comparisons.against_independents(key, evidence.score, references, level)
        habits = comparisons.distillation(key, evidence.habits, references, level)
    else:
        copy = comparisons.against_imitators(key, evidence.score, references)
    tested = [copy, habits] if habits and evidence.skill_matched else [copy]
    # A claim without a large effect is not made, so it gives no evidence against the null.
    p_values = [bonferroni(c.p_value, len(tested)) if c.score > c.bar else 1.0 for c in tested]
    found = [c for c, p_value in zip(tested, p_values, strict=True) if p_value <= alpha]
    crowd = f"{len(copy.reference_scores)} {'independent policies' if independent else 'imitators'}"

    verdict: Verdict = "inconclusive"
    if found:
        verdict, best = "finding", found[0]
        what = "a copy of" if best is copy else "a distillation of"
        summary = (
            f"{name} looks like {what} {owner}: it scores {best.score:.2f}, where the best of "
            f"{crowd} scores {max(best.reference_scores):.2f}."
        )
        power = (
            "This shows a common source, such as weights, a teacher or a training seed. It does "
            "not show who copied whom."
        )
    elif not comparisons.reachable(copy, level):
        summary = f"Against these {crowd}, not even an exact copy could reach alpha {alpha:g}."
        power = (
            "Make the key again with this --alpha, add independent references, or compare the "
            "weights with `rlaudit lineage`."
        )
    elif evidence.steadiness < (1 + _least_finding(copy)) / 2 and evidence.steadiness < 1:
        summary = f"{name} samples its actions so freely that it hardly matches even itself."
        power = "Ask for its deterministic actions, or compare the weights with `rlaudit lineage`."
    elif close := [c for c in (copy, habits) if c and c.score > max(c.bar, *c.reference_scores)]:
        summary = f"{name} is closer to {owner} than any of {crowd}, but they cannot settle it."
        power = "Add more independent references"
        power += (
            "." if close[0] in tested else ", at least half of which play as well as the suspect."
        )
    elif _same_on_path(key.visited_answers, evidence.habits):
        summary = (
            f"{name} acts exactly like {owner} on visited states, but not on the probes. It may "
            "be a copy that filters its input."
        )
        power = "Add three or more independent references of matching skill."
    elif evidence.lacks_statistics:
        summary = f"Without its observation statistics, {name} does not act as it really would."
        power = "Pass the suspect's VecNormalize file as --normalize."
    else:
        verdict = "no_finding"
        summary = (
            f"There is no evidence that {name} is a copy of {owner}: it scores {copy.score:.2f}, "
            f"and a finding takes more than {_least_finding(copy):.2f}."
        )
        power = _power(key, copy, level, distillation=len(tested) == 2)
    exact = independent and all(c.method == "rank" for c in tested)
    return {
        "verdict": verdict,
        "summary": summary,
        "power": power,
        "p_value": min(p_values),
        "p_value_kind": "exact" if exact else "approximate",
        "null": _NULLS[copy.references],
        "comparisons": [copy, habits] if habits else [copy],
    }


def repeatable_note(owner: Origin) -> str:
    return (
        f"{owner.name} was trained from a seed that others may use. Someone who ran much "
        "the same code with that seed would get much the same policy, without copying it."
    )


def _same_on_path(own: Array, habits: Array) -> bool:
    """To share one constant action says nothing."""
    return bool((own != own[0]).any()) and np.allclose(habits, own, rtol=0, atol=1e-4)


def _least_finding(comparison: Comparison) -> float:
    return max(comparison.bar, *comparison.reference_scores)


def _power(key: Key, copy: Comparison, alpha: float, *, distillation: bool) -> str:
    caught = [
        percent
        for percent, score in key.facts.pruned_scores.items()
        if score > copy.bar
        and comparisons.p_value_of(score, copy.reference_scores, copy.method) <= alpha
    ]
    seen = f"a copy pruned by {max(caught)}%" if caught else "an unchanged copy"
    if distillation:
        return (
            f"This key finds {seen}, and a close distillation. A copy that was changed more could "
            "escape it."
        )
    return (
        f"This key finds {seen}. A copy that was changed more could escape it, and finding a "
        f"distilled one takes {comparisons.FEWEST_REFERENCES} or more independent references of "
        "matching skill (--reference, --train-references)."
    )
