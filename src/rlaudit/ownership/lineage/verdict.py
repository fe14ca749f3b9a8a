"""From the evidence in two networks' weights to a verdict."""

import math
from dataclasses import dataclass

from rlaudit.core.results import Verdict
from rlaudit.ownership.lineage.common_start import PERMUTATIONS

NEEDED_SIMILARITY = 0.8
ALLOWED_DRIFT = 0.3
USE_ACTIONS = "Compare their actions, with `rlaudit fingerprint` and `rlaudit verify`."


@dataclass(frozen=True)
class Evidence:
    p_value: float
    """Against starts from different random weights."""
    similarity: float
    """Of the layer that is least alike, once units are matched."""
    drift: float | None
    """None if the owner's weights show no training."""
    maybe_rerun: bool
    """Whether the owner's seed is a common one, and the two differ as training would make them."""
    units: int
    """In the first hidden layer."""


@dataclass(frozen=True)
class Judgement:
    verdict: Verdict
    summary: str
    power: str


def judge(evidence: Evidence, owner: str, suspect: str, alpha: float) -> Judgement:
    related, alike = evidence.p_value <= alpha, evidence.similarity >= NEEDED_SIMILARITY
    close = evidence.drift is not None and evidence.drift <= ALLOWED_DRIFT
    if related and alike and close and not evidence.maybe_rerun:
        return Judgement(
            "finding",
            f"{suspect} has the weights of {owner}: once hidden units are matched, every layer "
            f"has a similarity of {math.floor(1000 * evidence.similarity) / 1000:.3f} or more.",
            "This does not show who copied whom. Running the same code again with the same seed "
            "and settings also gives the same weights.",
        )
    if related:
        return Judgement(
            "inconclusive",
            f"{suspect} and {owner} seem to have started from the same weights, but a shared "
            "training seed could explain that.",
            "Show that the owner's seed was secret, or that the suspect is closer to the owner's "
            "final weights than to its earlier checkpoints.",
        )
    if alike:
        summary = f"The weights of {suspect} resemble those of {owner}, but too few units match."
        return Judgement("inconclusive", summary, USE_ACTIONS)
    if 2 / min(math.factorial(evidence.units), PERMUTATIONS) > alpha:
        summary = f"With {evidence.units} units in the first layer, the test cannot reach alpha"
        return Judgement("inconclusive", f"{summary} {alpha:g}.", USE_ACTIONS)
    return Judgement(
        "no_finding",
        f"There is no evidence that the weights of {suspect} come from {owner}.",
        "This finds pruned, quantised, noised and fine-tuned copies, even with their hidden units "
        "reordered or rescaled. It cannot see a copy made by distillation.",
    )
