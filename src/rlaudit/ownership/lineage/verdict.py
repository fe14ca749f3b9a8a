"""From the evidence in two networks' weights to a verdict."""

import math
from dataclasses import dataclass, field

from scipy import special

from rlaudit.core.results import Verdict
from rlaudit.ownership.lineage.common_start import PERMUTATIONS
from rlaudit.ownership.result import SharedUpdate

NEEDED_SIMILARITY = 0.8
ALLOWED_DRIFT = 0.3
USE_ACTIONS = "Compare their actions, with `rlaudit fingerprint` and `rlaudit verify`."
NULL = "The two networks were trained from different random initial weights."

_SIBLINGS_KEEP, _COPIES_KEEP, _LEAST_FOR_A_FINDING = 0.8, 0.9, 0.95
"""Shares of the owner's update: the null of a finding, the null of an acquittal, a large effect."""
_NEAR, _FURTHEST, _OWN_WAY = 0.6, 1.5, 0.75
_CHANCE = (
    "They were trained from different random weights, and are alike by chance or by their task."
)
_RERUN = "The same code was run again with the same seed, and much the same settings."
_BACKWARDS = "The owner's policy was taken from the suspect."


@dataclass(frozen=True)
class Evidence:
    p_value: float
    """Against starts from different random weights."""
    similarity: float
    """Of the layer that is least alike, once units are matched."""
    drift: float | None
    """None if the owner's weights show no training."""
    trained_apart: bool
    """Whether the two differ as training would make them, and not only as rounding or noise do."""
    common_seed: bool
    """Whether the owner's file records a seed that others may use."""
    units: int
    """In the first hidden layer."""
    base: str | None = None
    """The name of a network from which the owner descends, if one was given."""
    update: SharedUpdate | None = None


@dataclass(frozen=True)
class Judgement:
    verdict: Verdict
    summary: str
    power: str
    p_value: float | None
    null: str = NULL
    ruled_out: list[str] = field(default_factory=list)
    not_ruled_out: list[str] = field(default_factory=list)


def judge(evidence: Evidence, owner: str, suspect: str, alpha: float) -> Judgement:
    p_value = evidence.p_value
    if p_value <= alpha:
        rule = _given_a_common_start if evidence.base is None else _given_a_base
        return rule(evidence, owner, suspect, alpha)
    if evidence.similarity >= NEEDED_SIMILARITY:
        summary = f"The weights of {suspect} resemble those of {owner}, but too few units match."
        return Judgement("inconclusive", summary, USE_ACTIONS, p_value)
    if 2 / min(math.factorial(evidence.units), PERMUTATIONS) > alpha:
        summary = f"With {evidence.units} units in the first layer, the test cannot reach alpha"
        return Judgement("inconclusive", f"{summary} {alpha:g}.", USE_ACTIONS, p_value)
    return Judgement(
        "no_finding",
        f"There is no evidence that the weights of {suspect} come from {owner}.",
        "This finds pruned, quantised, noised and fine-tuned copies, even with their hidden units "
        "reordered or rescaled. It cannot see a copy made by distillation.",
        p_value,
    )


def _given_a_common_start(evidence: Evidence, owner: str, suspect: str, alpha: float) -> Judgement:
    close = evidence.drift is not None and evidence.drift <= ALLOWED_DRIFT
    maybe_rerun = evidence.common_seed and evidence.trained_apart
    if evidence.similarity < NEEDED_SIMILARITY or not close or maybe_rerun:
        return Judgement(
            "inconclusive",
            f"{suspect} and {owner} seem to have started from the same weights, but a shared "
            "training seed or a shared base could explain that.",
            "Pass the owner's initial weights, or an earlier checkpoint, as --base.",
            evidence.p_value,
        )
    return Judgement(
        "finding",
        f"{suspect} and {owner} share an ancestor, which may be one of them or a base such as a "
        "public checkpoint. Once hidden units are matched, every layer has a similarity of "
        f"{math.floor(1000 * evidence.similarity) / 1000:.3f} or more.",
        "This does not show who copied whom, or that anyone did. If the owner's training began "
        "from a checkpoint that others can get, pass it as --base.",
        evidence.p_value,
        ruled_out=[_CHANCE, "They share only their untrained weights, as runs from one seed do."],
        not_ruled_out=[
            "Both were fine-tuned from one base, such as a public checkpoint.",
            _RERUN,
            _BACKWARDS,
        ],
    )


def _given_a_base(evidence: Evidence, owner: str, suspect: str, alpha: float) -> Judgement:
    base, update = evidence.base, evidence.update
    null = (
        f"The suspect was trained from {base} apart from the owner, and so holds at most "
        f"{_SIBLINGS_KEEP:.0%} of the owner's update."
    )
    if update is None:
        summary = f"{owner} adds too little to {base} to tell a copy of it from a copy of that."
        return Judgement("inconclusive", summary, "Give an earlier --base.", None, null)
    error, holds = max(update.error, 1e-9), f"holds {max(update.kept, 0):.0%} of"
    p_value = max(evidence.p_value, float(special.ndtr((_SIBLINGS_KEEP - update.kept) / error)))
    no_sibling = not evidence.trained_apart or _no_sibling_lies_there(update)
    if p_value <= alpha and update.kept >= _LEAST_FOR_A_FINDING and no_sibling:
        return Judgement(
            "finding",
            f"{suspect} carries the update that leads from {base} to {owner}: it {holds} it.",
            "This does not show who copied whom.",
            p_value,
            null,
            ruled_out=[_CHANCE, f"Each was trained from {base} on experience of its own."],
            not_ruled_out=[
                f"Both come from one checkpoint that is later than {base}.",
                f"Both were trained from {base} on the very same data.",
                _RERUN,
                _BACKWARDS,
            ],
        )
    if special.ndtr((update.kept - _COPIES_KEEP) / error) <= alpha:
        return Judgement(
            "no_finding",
            f"The shared base {base} explains why {suspect} is like {owner}: it {holds} the "
            "owner's own update, where a copy holds all of it.",
            "This finds pruned, quantised and fine-tuned copies of these very weights. It cannot "
            "see a distillation, a copy of an earlier checkpoint, or a blend with the base.",
            p_value,
            null,
        )
    return Judgement(
        "inconclusive",
        f"{suspect} and {owner} both descend from {base}, and the weights cannot tell a much "
        "changed copy from a sibling that learned the same thing.",
        "A mark would settle it for copies that you release from now on: see `rlaudit mark`.",
        p_value,
        null,
    )


def _no_sibling_lies_there(update: SharedUpdate) -> bool:
    """Two kinds of sibling can seem to hold the whole update. One trained much longer, and passed
    the owner on its way. The other trained on the same data, and differs only in weak directions.
    """
    its_own_way = update.plainly_further >= _OWN_WAY * update.further
    return update.further <= _NEAR or (update.further <= _FURTHEST and its_own_way)
