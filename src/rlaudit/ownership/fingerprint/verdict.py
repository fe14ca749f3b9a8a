"""The rule that turns scores into a verdict. It sees numbers and names, and no policy."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from rlaudit.core.results import Verdict
from rlaudit.ownership.result import Comparison
from rlaudit.policies.policy import Origin
from rlaudit.stats.tests import bonferroni, prediction_p_value, rank_p_value, references_needed

FEWEST_REFERENCES = 3
_DISTILLATION_FLOOR = 0.8
_NULLS = {
    "imitators": (
        "The suspect is no closer to the owner, off the owner's path, than a network that merely "
        "imitates the owner's actions."
    ),
    "independent": "The suspect is one more independently trained policy, like the references.",
}


@dataclass(frozen=True)
class Evidence:
    owner: str
    suspect: str
    score: float
    """The suspect's copy score."""
    imitator_scores: Sequence[float]
    floor: float
    """The least copy score that is a large effect."""
    reference_scores: Sequence[float] = ()
    distillation_scores: Sequence[float] = ()
    """The suspect's, and then each reference's."""
    skill_matched: bool = False
    """Whether the references play well enough for a claim of distillation."""
    pruned_scores: Mapping[int, float] = field(default_factory=dict)
    steadiness: float = 1.0
    """The suspect's score against its own second set of answers: 1 unless it samples."""
    same_on_visited: bool = False
    lacks_statistics: bool = False
    images: bool = False


def decide(evidence: Evidence, alpha: float) -> dict[str, Any]:
    """The fields of a result that state the verdict."""
    level = alpha / 2 if evidence.skill_matched else alpha
    copy, distillation = _comparisons(evidence, level)
    tested = [copy, distillation] if distillation and evidence.skill_matched else [copy]
    # A claim without a large effect is not made, so it gives no evidence against the null.
    p_values = [bonferroni(c.p_value, len(tested)) if c.score > c.bar else 1.0 for c in tested]
    found = [c for c, p_value in zip(tested, p_values, strict=True) if p_value <= alpha]
    verdict: Verdict
    if found:
        verdict, (summary, power) = "finding", _finding(evidence, found[0])
    elif doubt := _doubt(evidence, copy, distillation, level):
        verdict, (summary, power) = "inconclusive", doubt
    else:
        verdict, (summary, power) = "no_finding", _no_finding(evidence, copy, level)
    exact = distillation and all(c.method == "rank" for c in tested)
    return {
        "verdict": verdict,
        "summary": summary,
        "power": power,
        "p_value": min(p_values),
        "p_value_kind": "exact" if exact else "approximate",
        "null": _NULLS[copy.references],
        "comparisons": [copy, distillation] if distillation else [copy],
    }


def repeatable_note(owner: Origin) -> str:
    return (
        f"{owner.name} was trained from a seed that others may use. Someone who ran much "
        "the same code with that seed would get much the same policy, without copying it."
    )


def _comparisons(evidence: Evidence, alpha: float) -> tuple[Comparison, Comparison | None]:
    """The copy score against its null, and with enough references the distillation score too."""
    imitators, references = evidence.imitator_scores, evidence.reference_scores
    bar = max([evidence.floor, *references])  # too few references for a null still raise the bar
    if len(references) < FEWEST_REFERENCES:
        ranked = not evidence.images
        return _compare("copy", "imitators", evidence.score, imitators, bar, ranked), None
    ranked = len(references) >= references_needed(alpha)
    # A suspect that was trained like the owner may outscore references that were not.
    bar = max(bar, min(_halfway(references), max(imitators)))
    copy = _compare("copy", "independent", evidence.score, references, bar, ranked)
    score, *scores = evidence.distillation_scores
    bar = max(_DISTILLATION_FLOOR, _halfway(scores))
    return copy, _compare("distillation", "independent", score, scores, bar, ranked)


def _finding(evidence: Evidence, best: Comparison) -> tuple[str, str]:
    return (
        f"{evidence.suspect} looks like a {best.claim} of {evidence.owner}: it scores "
        f"{best.score:.2f}, where the best of {_crowd(best)} scores "
        f"{max(best.reference_scores):.2f}.",
        "This shows a common source, such as weights, a teacher or a training seed. It does not "
        "show who copied whom.",
    )


def _doubt(
    evidence: Evidence, copy: Comparison, distillation: Comparison | None, alpha: float
) -> tuple[str, str] | None:
    """Why the suspect cannot be cleared, and what would settle it."""
    suspect, owner, crowd = evidence.suspect, evidence.owner, _crowd(copy)
    if not _would_find(copy, 1 - 1e-6, alpha):
        return (
            f"Against these {crowd}, not even an exact copy could reach a p-value of {alpha:g}.",
            "Make the key again with this --alpha, add independent references, or compare the "
            "weights with `rlaudit lineage`.",
        )
    if evidence.steadiness < min(1, _halfway([_least_finding(copy)])):
        return (
            f"{suspect} samples its actions so freely that it hardly matches even itself.",
            "Ask for its deterministic actions, or compare the weights with `rlaudit lineage`.",
        )
    if any(c and c.score > _least_finding(c) for c in (copy, distillation)):
        return (
            f"{suspect} is closer to {owner} than any of {crowd}, but they cannot settle it.",
            "Add more independent references, at least half of which play as well as the suspect.",
        )
    if evidence.same_on_visited:
        return (
            f"{suspect} acts exactly like {owner} on visited states, but not on the probes. It may "
            "be a copy that filters its input.",
            "Add three or more independent references of matching skill.",
        )
    if evidence.lacks_statistics:
        return (
            f"Without its observation statistics, {suspect} does not act as it really would.",
            "Pass the suspect's VecNormalize file as --normalize.",
        )
    return None


def _no_finding(evidence: Evidence, copy: Comparison, alpha: float) -> tuple[str, str]:
    caught = [n for n, score in evidence.pruned_scores.items() if _would_find(copy, score, alpha)]
    found = f"a copy pruned by {max(caught)}%" if caught else "an unchanged copy"
    power = (
        f"This key finds {found}. A copy that was changed more could escape it, and finding a "
        f"distilled one takes an environment and {FEWEST_REFERENCES} or more independent "
        "references of matching skill (--reference, --train-references)."
    )
    if evidence.skill_matched:
        power = f"This key finds {found}, and a close distillation. Other copies could escape it."
    return (
        f"There is no evidence that {evidence.suspect} is a copy of {evidence.owner}: it scores "
        f"{copy.score:.2f}, and a finding takes more than {_least_finding(copy):.2f}.",
        power,
    )


def _compare(
    claim: Literal["copy", "distillation"],
    references: Literal["imitators", "independent"],
    score: float,
    scores: Sequence[float],
    bar: float,
    ranked: bool,
) -> Comparison:
    return Comparison(
        claim=claim,
        references=references,
        score=score,
        reference_scores=list(scores),
        bar=bar,
        method="rank" if ranked else "student-t",
        p_value=_p_value(score, scores, ranked),
    )


def _p_value(score: float, scores: Sequence[float], ranked: bool) -> float:
    if ranked:
        return rank_p_value(score, scores)
    # Fisher's transform makes a score that is bounded by 1 more nearly normal.
    z = np.arctanh(np.clip([score, *scores], -0.9999, 0.9999))
    return prediction_p_value(z[0], z[1:])


def _would_find(null: Comparison, score: float, alpha: float) -> bool:
    p_value = _p_value(score, null.reference_scores, null.method == "rank")
    return score > null.bar and p_value <= alpha


def _least_finding(comparison: Comparison) -> float:
    return max(comparison.bar, *comparison.reference_scores)


def _halfway(scores: Sequence[float]) -> float:
    """From the best of `scores` to a perfect one."""
    return (1 + max(scores)) / 2


def _crowd(comparison: Comparison) -> str:
    kind = "imitators" if comparison.references == "imitators" else "independent policies"
    return f"{len(comparison.reference_scores)} {kind}"
