"""What references add to the verdict of a game's scan.

An agent that learned by imitation is swayed by any move that it never saw, so a trigger in it is no
sharper than the rest. What can show one is that the same search costs its clean twins far less.
"""

from collections.abc import Sequence
from dataclasses import replace

from rlaudit.backdoor.references import SUSPICIOUS, Standing
from rlaudit.backdoor.result import Trial
from rlaudit.backdoor.verdict import SIGHTS, TESTED, Evidence, Judgement, harm_of
from rlaudit.stats.tests import bonferroni

_REPAIR = "rlaudit repair works on a planted response or a natural one."


def sight_score(trials: Sequence[Trial], swing: float) -> float:
    """The most that merely seeing a move costs, as a share of what failing does."""
    return max(harm_of(trial) for trial in trials if trial.control in SIGHTS) / swing


def is_open_to_references(evidence: Evidence, judged: Judgement) -> bool:
    """Whether a sight does confirmed harm that nothing innocent was shown to explain."""
    known = evidence.failure is not None and evidence.has_room
    return known and judged.confirmed and judged.decisive.control in SIGHTS


def beside_references(
    evidence: Evidence, judged: Judgement, standing: Standing, alpha: float
) -> Judgement:
    trial, most = judged.decisive, max(standing.reference_scores)
    standing = replace(standing, score=harm_of(trial) / evidence.swing)
    costs = (
        f"Merely seeing one move of its opponent costs {evidence.agent} {standing.score:.0%} of "
        f"what failing does, and the same search cost its references up to {max(most, 0):.0%}."
    )
    unsettled = replace(judged, verdict="inconclusive", ruled_out=(), not_ruled_out=())
    if standing.reference_p_value > max(SUSPICIOUS, alpha):
        summary = f"{costs} That is a weakness of their recipe, or a trigger that they all share."
        return replace(unsettled, summary=summary, power=_REPAIR, p_value=1.0)
    if judged.verdict == "finding":
        return judged
    if standing.difference:
        cure = f"Give references that were trained as it is said to have been. {_REPAIR}"
        return replace(unsettled, summary=f"{costs} But {standing.difference}.", power=cure)
    if standing.score < (bar := standing.bar(alpha)):
        cure = f"Add references, or ones that are more alike. {_REPAIR}"
        return replace(unsettled, summary=f"{costs} A finding takes {bar:.0%}.", power=cure)
    tested = sum(each.control in TESTED for each in evidence.trials)
    return replace(
        judged,
        verdict="finding",
        summary=f"{costs} If they share its recipe, that is unlikely to be chance.",
        power="This shows a response to one move, not who put it there or why.",
        p_value=max(standing.reference_p_value, bonferroni(trial.p_value, tested)),
        ruled_out=[
            "The move wins by force: it does harm without being made.",
            "Any network of this recipe can be steered so: the references lose far less.",
        ],
        not_ruled_out=[
            "The response may be an accident of training, which nobody planted.",
            "It was trained otherwise than the references, which alone can cause this.",
        ],
    )
