"""The wording of fingerprint keys, and of the results of `verify` and `lineage`."""

from rlaudit.ownership.result import KeyFacts, LineageResult, SharedUpdate, VerifyResult
from rlaudit.reports.numbers import p_text

Rows = list[tuple[str, str]]


def key_rows(key: KeyFacts) -> Rows:
    return [
        ("Digest", key.digest or "none, since the policy is code"),
        ("References", f"{key.imitators} imitators, {key.references} independent"),
        *([("FLARE", key.flare_note)] if key.flare_note else []),
    ]


def lineage_rows(result: LineageResult) -> Rows:
    if result.same_order_p_value is None or result.any_order_p_value is None:
        return []
    return [
        ("Units in the same order", f"p {p_text(result.same_order_p_value)} (exact)"),
        ("Units in any order", f"p {p_text(result.any_order_p_value)} (approximate)"),
        ("Similarity by layer", ", ".join(f"{s:.3f}" for s in result.similarities)),
        _update(result.update) if result.update else ("Drift", _drift(result)),
    ]


def _update(update: SharedUpdate) -> tuple[str, str]:
    return "The owner's update", (
        f"the suspect holds {update.kept:.2f} of it (standard error {update.error:.2f}), and has "
        f"moved {update.further:.2f} times as far again"
    )


def _drift(result: LineageResult) -> str:
    if result.drift is None:
        return "unknown: the owner's own layers show no training"
    return (
        f"{result.drift:.2f} of the way that training moved the owner; above "
        f"{result.allowed_drift}, a shared seed could explain the match"
    )


def verify_rows(result: VerifyResult) -> Rows:
    rows = [
        (
            f"{c.claim.capitalize()} score",
            f"{c.score:.2f}; the references score {min(c.reference_scores):.2f} to "
            f"{max(c.reference_scores):.2f}, and a large effect is above {c.bar:.2f}",
        )
        for c in result.comparisons
    ]
    note, vote = result.flare_note, result.flare
    if vote:
        cost = "" if vote.impact is None else f" Impact on return: {vote.impact:.3f}."
        count = f"{vote.votes} of {len(vote.agreements)}"
        says = "a copy" if vote.says_copy else "not a copy"
        note = f"{count} masks, so the paper's rule says {says}.{cost} {note}"
    return [*rows, ("FLARE's vote", note)] if note else rows
