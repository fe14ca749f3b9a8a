"""The text of what `verify` returns."""

from rlaudit.ownership.result import Comparison, VerifyResult
from rlaudit.reports.view import Row, View, audit_view

_AFTER_A_FINDING = "Ask how the suspect was trained, before you accuse anyone."


def view(result: VerifyResult) -> View:
    scores = [_score(comparison) for comparison in result.comparisons]
    flare = [("FLARE's vote", text)] if (text := _flare_vote(result)) else []
    weights = [("Weights", result.weights or "not compared, since they cannot be seen")]
    if result.decided_by:
        scores.insert(0, ("Decided by", " and ".join(f"the {x}" for x in result.decided_by)))
    brief = scores + flare if result.flare else scores
    return audit_view(
        result,
        "Ownership",
        brief=brief,
        full=scores + weights + flare,
        after_finding=_AFTER_A_FINDING,
    )


def _score(comparison: Comparison) -> Row:
    references = comparison.reference_scores
    return f"{comparison.claim.capitalize()} score", (
        f"{comparison.score:z.2f}; the references score {min(references):z.2f} to "
        f"{max(references):z.2f}, and a finding needs more than {comparison.bar:.2f}"
    )


def _flare_vote(result: VerifyResult) -> str:
    if (vote := result.flare) is None:
        return result.flare_note
    says = "a copy" if vote.says_copy else "not a copy"
    text = f"{vote.votes} of {len(vote.agreements)} masks, so the paper's rule says {says}."
    if vote.impact is not None:
        text += f" The masks cost {vote.impact:.1%} of the return."
    return f"{text} {result.flare_note}"
