"""The rule that turns scores into a verdict. It sees numbers and names, and no policy."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import scipy

from rlaudit.core.results import Verdict
from rlaudit.ownership.result import Comparison
from rlaudit.policies.policy import Origin
from rlaudit.stats.tests import bonferroni

FEWEST_REFERENCES = 3
_DISTILLATION_FLOOR = 0.8
_PLAIN_FLOOR, _CALM_FLOOR = 0.995, 0.9
_NULLS = {
    "imitators": (
        "The suspect shares no more with the owner than a network that merely imitates the "
        "owner's actions."
    ),
    "independent": "The suspect is one more independently trained policy, like the references.",
}
_USE_A_MARK = "Put a mark into the policy before you release it, with `rlaudit mark`."


@dataclass(frozen=True)
class Evidence:
    owner: str
    suspect: str
    score: float
    """The suspect's copy score."""
    imitator_scores: Sequence[float]
    floor: float
    """The least copy score that is a large effect."""
    identical: float = 0.0
    """The share of visited states on which the suspect matches the owner but for rounding."""
    reference_scores: Sequence[float] = ()
    distillation_scores: Sequence[float] = ()
    """The suspect's, and then each reference's."""
    skill_matched: bool = False
    """Whether the references play well enough for a claim of distillation."""
    same_sources: bool = False
    """Whether the user says that the references had all the owner's teachers and data."""
    pruned_scores: Mapping[int, float] = field(default_factory=dict)
    steadiness: float = 1.0
    """How alike the suspect's answers are when it is asked twice: 1 unless it samples."""
    same_on_visited: bool = False
    lacks_statistics: bool = False
    formula: bool = False
    """Whether the owner is a simple formula, such as a linear or PID controller."""
    handwritten: str = ""
    """The sign, if any, that the owner holds more than a network."""
    plainness: float = 0.0
    """From 0 to 1: how nearly the imitators predict all that the owner does at the probes."""
    may_be_calm: bool = False
    """Whether the probes of a choice may lie where the owner was trained."""
    same_start: bool = False
    """Whether the owner's seed is a common one, from which some imitators started too."""
    owner_is_code: bool = False
    shapes: str = "several shapes"
    """Of the imitators, in words."""

    @property
    def tests_distillation(self) -> bool:
        return bool(self.distillation_scores) and self.skill_matched and self.same_sources

    @property
    def is_identical(self) -> bool:
        """No training comes within rounding of a network, so this counts as the copy score."""
        return self.identical > 0.9 and self.identical >= self.score - 1e-3

    def could_be_innocent(self, score: float) -> bool:
        """Whether a stranger could reach this copy score by sharing what the imitators lack."""
        floor = _CALM_FLOOR if self.may_be_calm else self.plainness * _PLAIN_FLOOR
        return bool(self.handwritten) or score < floor


def decide(evidence: Evidence, alpha: float) -> dict[str, Any]:
    """The fields of a result that state the verdict."""
    copy, distillation = _copy_comparison(evidence), _distillation_comparison(evidence)
    tested = [copy, distillation] if distillation and evidence.tests_distillation else [copy]
    level = alpha / len(tested)
    # A claim without a large effect is not made, so it gives no evidence against the null.
    made = [c for c in tested if c.score > c.bar and not evidence.formula]
    if evidence.could_be_innocent(copy.score) and not evidence.is_identical:
        made = [c for c in made if c is not copy]
    found = [c for c in made if c.p_value <= level]
    verdict: Verdict
    if found:
        verdict, words = "finding", _finding(evidence, found[0])
    elif doubt := _doubt(evidence, copy, distillation, level):
        verdict, words = "inconclusive", {"summary": doubt[0], "power": doubt[1]}
    else:
        verdict, words = "no_finding", _no_finding(evidence, copy, distillation, level)
    return words | {
        "verdict": verdict,
        "p_value": min((bonferroni(c.p_value, len(tested)) for c in made), default=1.0),
        "p_value_kind": "approximate",
        "null": _NULLS[copy.references],
        "comparisons": [copy, distillation] if distillation else [copy],
    }


def no_fingerprint_note(owner: str) -> str:
    return (
        f"{owner} has no fingerprint: it is a simple formula, such as a linear or PID controller, "
        "and anyone who fits or tunes one for the task may arrive at much the same actions."
    )


def weak_key_note(handwritten: str, plainness: float, may_be_calm: bool) -> tuple[str, str] | None:
    """Why a high score may be innocent, and what would settle it."""
    if handwritten:
        return (
            f"The owner holds more than a network: {handwritten}. Others may run the same "
            "code around networks of their own.",
            "Fingerprint the network alone, and compare it with the suspect's network.",
        )
    if plainness > 0.5:
        return (
            "The owner acts so plainly at the probes that good pupils of one teacher would agree "
            "there too.",
            "Make the key from states that cover all of the owner's training, or compare the "
            "weights with `rlaudit lineage`.",
        )
    if may_be_calm:
        return (
            "The key's states may show less than the owner was trained on, and good pupils of one "
            "teacher agree wherever they were trained.",
            "Make a new key with --env, or compare the weights with `rlaudit lineage`.",
        )
    return None


def repeatable_note(owner: Origin) -> str:
    return (
        f"{owner.name} was trained from a seed that others may use. Someone who ran much "
        "the same code with that seed would get much the same policy, without copying it."
    )


def _copy_comparison(evidence: Evidence) -> Comparison:
    """A copy must beat every imitator and every reference, whichever of them is the null."""
    imitators, references = evidence.imitator_scores, evidence.reference_scores
    independent = len(references) >= FEWEST_REFERENCES
    score = evidence.identical if evidence.is_identical else evidence.score
    return Comparison(
        claim="copy",
        references="independent" if independent else "imitators",
        score=score,
        reference_scores=list(references if independent else imitators),
        bar=max(evidence.floor, *imitators, *references),
        method="student-t",
        p_value=_copy_p_value(evidence, score),
    )


def _copy_p_value(evidence: Evidence, score: float) -> float:
    """Against the imitators, and against the references if there are enough: the larger of the two.

    Real strangers scatter more widely than imitators do, so the spread is at least a third of the
    floor, which was set just above the closest strangers that we could build.
    """
    nulls = [evidence.imitator_scores]
    nulls += [evidence.reference_scores] * (len(evidence.reference_scores) >= FEWEST_REFERENCES)
    spread, freedom = _z(evidence.floor) / 3, len(evidence.imitator_scores) - 1
    return max(_t_p_value(score, scores, float(spread), freedom) for scores in nulls)


def _distillation_comparison(evidence: Evidence) -> Comparison | None:
    if not evidence.distillation_scores:
        return None
    score, *scores = evidence.distillation_scores
    return Comparison(
        claim="distillation",
        references="independent",
        score=score,
        reference_scores=scores,
        bar=max(_DISTILLATION_FLOOR, (1 + max(scores)) / 2),
        method="student-t",
        p_value=_t_p_value(score, scores, 0.05, len(scores) - 1),
    )


def _t_p_value(score: float, scores: Sequence[float], least_spread: float, freedom: int) -> float:
    """Of `score` as one more draw from the law behind `scores`."""
    null = _z(scores)
    spread = max(null.std(ddof=1), least_spread) * np.sqrt(1 + 1 / len(null))
    return float(scipy.stats.t.sf((_z(score) - null.mean()) / spread, freedom))


def _z(scores: float | Sequence[float]) -> Any:
    """Fisher's transform, which makes a score that is bounded by 1 more nearly normal."""
    return np.arctanh(np.clip(scores, -0.9999, 0.9999))


def _finding(evidence: Evidence, best: Comparison) -> dict[str, Any]:
    suspect, owner = evidence.suspect, evidence.owner
    scores = (
        f"it scores {best.score:.2f}, where the best of {_crowd(best)} scores "
        f"{max(best.reference_scores):.2f}"
    )
    ruled_out = [
        "Both learned the same behaviour, from one task, teacher or data set. What "
        f"{len(evidence.imitator_scores)} imitators of the owner share with it was left out of the "
        f"score. They were of {evidence.shapes}."
    ]
    not_ruled_out = [
        "The owner's policy was copied from the suspect.",
        "Both descend from one model, such as a public checkpoint.",
    ]
    if evidence.same_start:
        ruled_out.append("Both started from the owner's common seed, as some imitators did.")
        not_ruled_out.append("Both were trained by the same code, on the same data and seed.")
    else:
        not_ruled_out.append("Both started from the same first weights, as one seed would give.")
    if evidence.owner_is_code:
        not_ruled_out.append("The owner is code, and both run one published model or controller.")
    if best.claim == "distillation":
        summary = f"{suspect} shares habits of {owner} as a distillation of it would: {scores}."
        ruled_out = ["Both learned from one source: on the user's word, the references had it too."]
        not_ruled_out.append("Both learned from a source that the references did not have.")
    elif evidence.is_identical:
        summary = (
            f"{suspect} acts like {owner} to within rounding, as a copy would, in "
            f"{best.score:.0%} of the checks on states that it visits."
        )
        ruled_out = ["Both learned the same behaviour: separate training does not come so close."]
    else:
        summary = f"{suspect} shares quirks of {owner} that imitation does not explain: {scores}."
        not_ruled_out += [
            "Both were trained by one recipe that is unlike every imitator's.",
            "Both learned one teacher closely, far beyond the states that the key was made from.",
        ]
    return {
        "summary": summary,
        "power": "This points to a common origin of the two. It does not show who copied whom.",
        "ruled_out": ruled_out,
        "not_ruled_out": not_ruled_out,
    }


def _doubt(
    evidence: Evidence, copy: Comparison, distillation: Comparison | None, alpha: float
) -> tuple[str, str] | None:
    """Why the suspect cannot be cleared, and what would settle it."""
    suspect, owner, crowd = evidence.suspect, evidence.owner, _crowd(copy)
    weights = "compare the weights with `rlaudit lineage`."
    if evidence.formula:
        return no_fingerprint_note(owner), _USE_A_MARK
    if not _would_find(evidence, copy, 1 - 1e-6, alpha):
        return (
            f"Against these {crowd}, not even an exact copy could reach a p-value of {alpha:g}.",
            f"Use a larger --alpha, leave out any reference that is a copy, or {weights}",
        )
    if evidence.steadiness < min(1, (1 + copy.bar) / 2):
        return (
            f"{suspect} samples its actions so freely that it hardly matches even itself.",
            f"Ask for its deterministic actions, or {weights}",
        )
    if copy.score > copy.bar:
        if weak := weak_key_note(evidence.handwritten, evidence.plainness, evidence.may_be_calm):
            return f"{suspect} resembles {owner}, but that does not show a copy. {weak[0]}", weak[1]
        return (
            f"{suspect} is closer to {owner} than any of {crowd}, but not by enough to settle it.",
            f"With the suspect's file, {weights}",
        )
    if evidence.same_sources and distillation and distillation.score > distillation.bar:
        return (
            f"{suspect} shares habits of {owner}, but {_crowd(distillation)} cannot settle it.",
            "Add more references, at least half of which play as well as the suspect in --env.",
        )
    if evidence.same_on_visited:
        return (
            f"{suspect} acts exactly like {owner} on visited states, but not on the probes. It may "
            "be a copy that filters its input.",
            f"With the suspect's file, {weights}",
        )
    if evidence.lacks_statistics:
        return (
            f"Without its observation statistics, {suspect} does not act as it really would.",
            "Pass the suspect's VecNormalize file as --normalize.",
        )
    return None


def _no_finding(
    evidence: Evidence, copy: Comparison, distillation: Comparison | None, alpha: float
) -> dict[str, Any]:
    pruned = evidence.pruned_scores.items()
    caught = [
        percent
        for percent, score in pruned
        if _would_find(evidence, copy, score, alpha) and not evidence.could_be_innocent(score)
    ]
    found = f"a copy pruned by {max(caught)}%" if caught else "an unchanged copy"
    summary = (
        f"There is no evidence that {evidence.suspect} is a copy of {evidence.owner}: it scores "
        f"{copy.score:.2f}, and a finding takes more than {copy.bar:.2f}."
    )
    power = f"This key finds {found}. A copy that was changed more could escape it"
    if evidence.tests_distillation:
        power += ", and so could a loose distillation."
    else:
        power += (
            f". Distillation was not tested: that takes `rlaudit mark`, or {FEWEST_REFERENCES} or "
            "more references of matching skill that had the owner's sources (--same-sources)."
        )
        if distillation and distillation.score > distillation.bar:
            summary += (
                " It does share the owner's habits, as both a distillation of the owner and a "
                "pupil of the owner's teacher would."
            )
    return {"summary": summary, "power": power}


def _would_find(evidence: Evidence, copy: Comparison, score: float, alpha: float) -> bool:
    return score > copy.bar and _copy_p_value(evidence, score) <= alpha


def _crowd(comparison: Comparison) -> str:
    kind = "imitators" if comparison.references == "imitators" else "independent policies"
    return f"{len(comparison.reference_scores)} {kind}"
