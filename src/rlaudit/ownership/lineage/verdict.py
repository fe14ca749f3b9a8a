"""The verdict of `lineage`, from the evidence in two networks' weights.

Null:
    Without a base, the two networks were trained from different random initial weights. With one,
    the suspect was trained from the base independently of the owner.
Statistic:
    Without a base, two tests of a common start (`common_start.py`). With one, the share of the
    owner's update that the suspect holds (`updates.py`), or the layers that the base lacks.
Checks:
    See `CHECKS`. The p-value alone does not control false findings, since networks that share a
    seed or a data set reach a small one too. The alternative explanations exclude those.
Limits:
    Weights cannot show a distillation, who copied whom, or whether a shared part is public.
"""

import math
import statistics
from collections import defaultdict
from dataclasses import dataclass

from scipy import special

from rlaudit.core import checks
from rlaudit.core.checks import Outcome, failed, not_applicable, passed, untested
from rlaudit.ownership.lineage.drift import FROZEN_DISTANCE_RATIO, MAX_NOISE_STRUCTURE
from rlaudit.ownership.lineage.evidence import CONTROL_PRUNING, Evidence, LayerEvidence
from rlaudit.ownership.lineage.shared_layers import EXACT
from rlaudit.ownership.result import Part, SharedUpdate
from rlaudit.stats.similarity import sine


@dataclass(frozen=True)
class Thresholds:
    """The tuned constants of the checks. Similarities are cosines between matched layers."""

    min_similarity: float = 0.8
    """Below this, a layer does not count as a copy of the owner's."""
    equal_similarity: float = 0.999
    """Above this, two layers differ by no more than rounding."""
    frozen_distance_ratio: float = FROZEN_DISTANCE_RATIO
    """A layer was frozen if its distance is below this share of the most changed layer's."""
    max_drift: float = 0.3
    """Above this, a shared seed could explain the match. See `drift.py`."""
    sibling_share: float = 0.8
    """The share of the owner's update that a finding must significantly exceed."""
    copy_share: float = 0.9
    """The share that a suspect must be significantly below to be cleared."""
    finding_share: float = 0.95
    """The least share that is a large effect."""
    max_shortfall_errors: float = 2.5
    """A fine-tuned copy's share is at most this many standard errors below 1."""
    min_sibling_distance: float = 0.45
    """That is not required this near the owner, in units of the owner's update."""
    near_distance: float = 0.6
    """Siblings that hold the whole update lie further from the owner than this."""
    max_distance: float = 1.5
    """Beyond this, a sibling that trained longer may have passed the owner on its way."""
    min_plain_distance_ratio: float = 0.75
    """A sibling that trained on the same data differs less before whitening than after it."""
    max_flatness: float = 0.45
    """An update with a flatter spectrum contains noise, such as that of pruning or rounding."""
    max_newly_pruned: float = 0.02
    """An owner with a larger share of new zeros has pruned the base."""
    max_predictability: float = 0.8
    """Above this, the update is a function of the base, which anyone could compute."""
    noise_structure: float = 1.1
    """A difference with less low-rank structure than this is rounding or noise."""
    trained_structure: float = 1.5
    """An update with more low-rank structure than this comes from training."""
    noise_distance: float = 0.15
    """Such a difference must also be this small, since a sibling's can look like noise."""
    same_as_base: float = 0.1
    """A suspect this near the base, in units of the owner's update, is the base."""
    doubtful_share: float = 0.4
    """With a base that is later than the owner, a copy still holds this share of the update."""


_COMPARE_ACTIONS = "Compare their actions, with `rlaudit fingerprint` and `rlaudit verify`."
_GIVE_A_BASE = "Pass the owner's initial weights, or the checkpoint that it began from, as --base."
_NAME_THE_PART = "Pass as --base the public model, or else the owner's initial weights."
_CHECK_THE_BASE = "Pass as --base a checkpoint from which the owner was trained, or leave it out."
_USE_A_WATERMARK = "A watermark would settle it for future releases: see `rlaudit mark`."
_WITH_A_BASE = "The comparison with the base replaces this check."
_SAME_RUN = "Both files record the same training run."
_NO_UPDATE = "No update since a base was compared."


def decide(evidence: Evidence, thresholds: Thresholds) -> checks.Decision:
    significant = _is_significant(evidence, thresholds)
    return checks.decide(
        CHECKS,
        evidence,
        thresholds,
        significant=significant,
        summary=_summary(evidence, thresholds, significant),
        limits=_limits(evidence, significant),
    )


def null_hypothesis(evidence: Evidence) -> str:
    if _uses_base(evidence):
        return f"The suspect was trained from {evidence.base} independently of the owner."
    return "The two networks were trained from different random initial weights."


def p_value(evidence: Evidence, thresholds: Thresholds, is_finding: bool) -> float | None:
    """With a base, a small value that the checks did not uphold is reported as 1.

    Siblings that learned the same thing reach small values too, so those are no evidence.
    """
    if not _uses_base(evidence):
        return evidence.start_p_value
    start = evidence.start_p_value or 0.0
    if _holds_own_layers(evidence, thresholds) and is_finding:
        return start if evidence.shares_a_start else None
    if evidence.update is None:
        return None
    value = _sibling_p_value(evidence.update.shared, thresholds)
    if is_finding:
        return max(value, start) if evidence.shares_a_start else value
    return value if value > evidence.alpha else 1.0


def parts(evidence: Evidence, thresholds: Thresholds) -> list[Part]:
    """For each of the owner's top-level modules, how many layers the suspect shares."""
    by_name = defaultdict[str, list[LayerEvidence]](list)
    for layer in evidence.layers:
        by_name[layer.part].append(layer)
    shared = _shared_layers(evidence, thresholds)
    if not shared and _is_alike_throughout(evidence, thresholds):
        shared = list(evidence.layers)
    return [
        Part(
            name=name,
            layers=len(layers),
            shared=sum(layer.part == name for layer in shared),
            in_base=sum(layer.in_base for layer in layers),
            similarity=statistics.median(layer.similarity for layer in layers),
        )
        for name, layers in by_name.items()
    ]


def shared_part(evidence: Evidence, thresholds: Thresholds) -> str:
    """A sentence, if some layers are shared and the rest were trained separately; else empty."""
    shared = _shared_layers(evidence, thresholds)
    if not shared:
        return ""
    names = list(dict.fromkeys(layer.part for layer in shared))
    where = (
        f" (in {', '.join(names[:4])})" if any(x.part != names[0] for x in evidence.layers) else ""
    )
    return (
        f"{evidence.suspect} shares {len(shared)} of the {len(evidence.layers)} layers of "
        f"{evidence.owner}{where}, and the others differ. The shared part may be a public model, "
        "such as a pretrained backbone or a frozen encoder."
    )


def _shared_layers(evidence: Evidence, thresholds: Thresholds) -> list[LayerEvidence]:
    """The layers of a shared part. There are none if the networks are close throughout."""
    related = [layer for layer in evidence.layers if layer.matched is not None]
    least = min(layer.similarity for layer in evidence.layers) if related else 1.0
    if least < thresholds.min_similarity:
        return [layer for layer in related if layer.similarity >= thresholds.min_similarity]
    frozen_distance = thresholds.frozen_distance_ratio * sine(least)
    frozen = [x for x in related if x.as_stored and sine(x.similarity) <= frozen_distance]
    # Output layers on one frozen encoder converge, but hidden layers keep their random start.
    trained_hidden = [layer for layer in _hidden(evidence) if layer not in frozen]
    if least >= thresholds.equal_similarity or (
        trained_hidden and _too_close_for_a_seed(evidence, thresholds)
    ):
        return []
    return [layer for layer in frozen if layer.shows_training]


def _is_alike_throughout(evidence: Evidence, thresholds: Thresholds) -> bool:
    return all(layer.similarity >= thresholds.min_similarity for layer in evidence.layers)


def networks_are_comparable(evidence: Evidence, thresholds: Thresholds) -> Outcome:
    if not evidence.obstacle:
        return passed("The two networks have layers of the same sizes.")
    if _uses_base(evidence):
        return passed("The two networks have some layers in common.")
    if part := shared_part(evidence, thresholds):
        return failed(part, _NAME_THE_PART)
    return failed(evidence.obstacle, _COMPARE_ACTIONS)


def owner_descends_from_base(evidence: Evidence, thresholds: Thresholds) -> Outcome:
    """A wrong base would make weights that the owner inherited pass for its own."""
    if evidence.base is None:
        return not_applicable("No base was given.")
    if any(layer.in_base for layer in evidence.layers):
        return passed(f"{evidence.owner} has layers that descend from {evidence.base}.")
    detail = f"The weights of {evidence.owner} do not descend from {evidence.base}."
    return failed(f"{detail} It is probably the wrong base.", _CHECK_THE_BASE)


def inputs_are_misaligned(evidence: Evidence, thresholds: Thresholds) -> bool:
    """Whether it matches only once its inputs are reordered or rescaled."""
    first = evidence.layers[0]
    return not evidence.obstacle and (first.aligned or 0) < thresholds.min_similarity <= (
        first.matched or 0
    )


def inputs_and_outputs_line_up(evidence: Evidence, thresholds: Thresholds) -> Outcome:
    """The tests of a common start can miss a copy whose observations are in another order."""
    if evidence.obstacle or _uses_base(evidence):
        return not_applicable("Layers are compared one by one.")
    if not inputs_are_misaligned(evidence, thresholds):
        return passed(
            "No reordering or rescaling of the observations makes the networks more alike."
        )
    if evidence.shares_a_start:
        return not_applicable("The observations differ in order or scale, which the test allows.")
    return failed(
        f"The first layer of {evidence.suspect} matches that of {evidence.owner} only once "
        "the observations are reordered or rescaled.",
        "Check that both take the observations in the same order and units, and give each its "
        'normaliser: --normalize FILE, and --suspect-reading \'{"normalize": "FILE"}\'.',
    )


def copy_would_be_seen(evidence: Evidence, thresholds: Thresholds) -> Outcome:
    if _uses_base(evidence):
        return _copy_would_hold_the_update(evidence, thresholds)
    if evidence.smallest_p_value > evidence.alpha:
        detail = f"On networks of this size, the test cannot reach alpha {evidence.alpha:g}."
        return failed(detail, _COMPARE_ACTIONS)
    control = f"a copy of {evidence.owner}, pruned by {CONTROL_PRUNING:.0%} and with its units"
    if not evidence.control_is_seen:
        return failed(f"The test would not notice {control} reordered.", _COMPARE_ACTIONS)
    return passed(f"The test noticed {control} reordered.")


def _copy_would_hold_the_update(evidence: Evidence, thresholds: Thresholds) -> Outcome:
    update = evidence.update
    if update is None and any(layer.hidden and not layer.in_base for layer in evidence.layers):
        return passed(f"{evidence.owner} has layers of its own, which a copy would contain.")
    if update is None:
        detail = f"{evidence.owner} adds too little to {evidence.base} to tell their copies apart."
        return failed(detail, "Pass an earlier checkpoint as --base.")
    if _lacks_update(update.control, evidence.alpha, thresholds):
        detail = "A copy that was changed as much as the suspect differs would have been cleared."
        return failed(detail, _COMPARE_ACTIONS)
    return passed("A copy that was changed as much as the suspect differs was not cleared.")


def base_precedes_owner(evidence: Evidence, thresholds: Thresholds) -> Outcome:
    """A base that is really a later checkpoint, or the suspect, seems to explain a copy."""
    if (update := evidence.update) is None:
        return not_applicable(_NO_UPDATE)
    if update.suspect_from_base <= thresholds.same_as_base:
        return failed(
            f"{evidence.suspect} has the weights of {evidence.base}. Either it is that model, or "
            "the base is not an ancestor of the owner.",
            _CHECK_THE_BASE,
        )
    near_base = update.suspect_from_base <= thresholds.near_distance
    looks_later = all(layer.smaller_than_base for layer in evidence.layers if layer.in_base)
    if looks_later and (near_base or update.shared.kept >= thresholds.doubtful_share):
        detail = f"{evidence.base} may be a later checkpoint than {evidence.owner}, not an earlier."
        return failed(detail, _CHECK_THE_BASE)
    return not_applicable("Nothing suggests that the base is a later checkpoint than the owner.")


def no_resemblance_remains(evidence: Evidence, thresholds: Thresholds) -> Outcome:
    """The test can miss a copy that was loaded wrongly or much changed, yet whose layers match."""
    owner, suspect = evidence.owner, evidence.suspect
    own = [layer for layer in evidence.layers if not layer.in_base]
    update = evidence.update
    alike = _is_alike_throughout(evidence, thresholds)
    if any(layer.matched is not None for layer in own) or (alike and not _uses_base(evidence)):
        detail = f"Some weights of {suspect} resemble those of {owner}, but do not show a copy."
        if part := shared_part(evidence, thresholds):
            return failed(part, _COMPARE_ACTIONS if _uses_base(evidence) else _NAME_THE_PART)
        return failed(detail, _COMPARE_ACTIONS)
    if update is not None and not _lacks_update(update.shared, evidence.alpha, thresholds):
        return failed(_copy_or_sibling(evidence), _USE_A_WATERMARK)
    if update and update.reverse and _holds_update(update.reverse, evidence.alpha, thresholds):
        return failed(
            f"{owner} carries the update that leads from {evidence.base} to {suspect}, which may "
            "therefore be a copy of an earlier checkpoint.",
            "Check the order of the two, or give an earlier checkpoint as the owner.",
        )
    return not_applicable("No resemblance is left unexplained.")


def chance_or_task(evidence: Evidence, thresholds: Thresholds) -> Outcome:
    return passed("They started from different random weights, and are alike by chance or task.")


def shared_part_only(evidence: Evidence, thresholds: Thresholds) -> Outcome:
    if _uses_base(evidence):
        return not_applicable(_WITH_A_BASE)
    if evidence.same_run:
        return not_applicable(_SAME_RUN)
    if part := shared_part(evidence, thresholds):
        fix = _NAME_THE_PART
        if all(layer.similarity >= thresholds.min_similarity for layer in _hidden(evidence)):
            fix += " If only the last layer differs, check the order and scale of the actions."
        return failed(part, fix)
    if not _is_alike_throughout(evidence, thresholds):
        return failed(_same_start(evidence), _GIVE_A_BASE)
    return passed("They share only a part, such as a public encoder.")


def shared_seed(evidence: Evidence, thresholds: Thresholds) -> Outcome:
    if _uses_base(evidence):
        return not_applicable(_WITH_A_BASE)
    if evidence.equal_linear_weights:
        return not_applicable("A linear policy keeps nothing of its initial weights.")
    if evidence.same_run:
        return passed(f"They share only a seed. {_SAME_RUN}")
    if shared_part(evidence, thresholds):
        return not_applicable("They share only a part.")
    if not _too_close_for_a_seed(evidence, thresholds):
        return failed(_same_start(evidence), _GIVE_A_BASE)
    return passed("They share only their initial weights, as runs from one seed do.")


def independent_fine_tuning(evidence: Evidence, thresholds: Thresholds) -> Outcome:
    """Three kinds of sibling can seem to hold the update.

    One learned nearly the same, but holds measurably less than all of it. One trained much longer,
    and passed the owner on its way. One trained on the same data, and differs only in weak
    directions.
    """
    if not _uses_base(evidence):
        return untested("Both were fine-tuned from one base, such as a public checkpoint.")
    explanation = f"Each was trained from {evidence.base} on experience of its own."
    if evidence.update is None or _holds_own_layers(evidence, thresholds):
        return passed(explanation)
    update = evidence.update.shared
    differs_in_strong_directions = (
        update.plainly_further >= thresholds.min_plain_distance_ratio * update.further
    )
    # Teams that put their own heads on one backbone adapt it to the task in much the same way.
    base_is_a_part = any(not layer.in_base for layer in _hidden(evidence))
    may_be_far = differs_in_strong_directions and not base_is_a_part
    is_near = update.further <= (
        thresholds.max_distance if may_be_far else thresholds.near_distance
    )
    holds_all = (
        update.further <= thresholds.min_sibling_distance
        or update.kept + thresholds.max_shortfall_errors * update.error >= 1
    )
    is_noise = evidence.update.shape.suspect_structure <= MAX_NOISE_STRUCTURE
    if (evidence.trained_apart or not is_noise) and not (is_near and holds_all):
        return failed(_copy_or_sibling(evidence), _USE_A_WATERMARK)
    if same_transformation(evidence, thresholds).status == "failed":
        return untested(explanation)
    return passed(explanation)


def same_transformation(evidence: Evidence, thresholds: Thresholds) -> Outcome:
    """Everyone who prunes or quantises one base changes it alike, and recovers from that alike."""
    if evidence.update is None or _holds_own_layers(evidence, thresholds):
        return not_applicable(_NO_UPDATE)
    shape = evidence.update.shape
    trained = (
        shape.structure >= thresholds.trained_structure
        and shape.predictability <= thresholds.max_predictability
    )
    transformed = (
        shape.flatness > thresholds.max_flatness or shape.newly_pruned > thresholds.max_newly_pruned
    )
    nearly_unchanged = (
        shape.suspect_structure <= thresholds.noise_structure
        and evidence.update.shared.plainly_further <= thresholds.noise_distance
    )
    if trained and (nearly_unchanged or not transformed):
        return passed(f"Both pruned, quantised or otherwise transformed {evidence.base} alike.")
    return failed(
        f"{evidence.owner} seems to have pruned, quantised or otherwise transformed "
        f"{evidence.base}. Anyone who did the same would share much of its update.",
        "Pass as --base the checkpoint as it was after that transformation, or a later one.",
    )


def later_checkpoint_or_same_data(evidence: Evidence, thresholds: Thresholds) -> Outcome:
    if not _uses_base(evidence):
        return not_applicable("No base was given.")
    return untested(
        f"Both come from a checkpoint that is later than {evidence.base}, or were trained from it "
        "on the very same data."
    )


def repeated_run(evidence: Evidence, thresholds: Thresholds) -> Outcome:
    return untested("The same code was run again with the same seed, and much the same settings.")


def reverse_copying(evidence: Evidence, thresholds: Thresholds) -> Outcome:
    return untested("The owner's policy was copied from the suspect.")


CHECKS = checks.CheckTable(
    inputs=(owner_descends_from_base, networks_are_comparable, inputs_and_outputs_line_up),
    positive_controls=(copy_would_be_seen, base_precedes_owner, no_resemblance_remains),
    alternative_explanations=(
        chance_or_task,
        shared_part_only,
        shared_seed,
        same_transformation,
        independent_fine_tuning,
        later_checkpoint_or_same_data,
        repeated_run,
        reverse_copying,
    ),
)


def _uses_base(evidence: Evidence) -> bool:
    """A base has something to explain only if the two networks are related."""
    return evidence.base is not None and (evidence.shares_a_start or evidence.shares_a_layer)


def _is_significant(evidence: Evidence, thresholds: Thresholds) -> bool:
    if not _uses_base(evidence):
        return evidence.shares_a_start or evidence.equal_linear_weights
    if _holds_own_layers(evidence, thresholds):
        return True
    update = evidence.update
    return update is not None and _holds_update(update.shared, evidence.alpha, thresholds)


def _holds_update(update: SharedUpdate, alpha: float, thresholds: Thresholds) -> bool:
    large = update.kept >= thresholds.finding_share
    return large and _sibling_p_value(update, thresholds) <= alpha


def _holds_own_layers(evidence: Evidence, thresholds: Thresholds) -> bool:
    """Whether the suspect has layers of the owner's that the base lacks."""
    own = [layer for layer in evidence.layers if not layer.in_base]
    if any(x.matched and x.similarity > EXACT and x.shows_training for x in own):
        return True
    hidden = [layer for layer in own if layer.hidden]
    related = any((layer.matched or 0) >= thresholds.min_similarity for layer in hidden)
    return related and _too_close_for_a_seed(evidence, thresholds)


def _too_close_for_a_seed(evidence: Evidence, thresholds: Thresholds) -> bool:
    close = evidence.drift is not None and evidence.drift <= thresholds.max_drift
    return close and not (evidence.common_seed and evidence.trained_apart)


def _sibling_p_value(update: SharedUpdate, thresholds: Thresholds) -> float:
    return float(special.ndtr((thresholds.sibling_share - update.kept) / max(update.error, 1e-9)))


def _lacks_update(update: SharedUpdate, alpha: float, thresholds: Thresholds) -> bool:
    shortfall = (update.kept - thresholds.copy_share) / max(update.error, 1e-9)
    return bool(special.ndtr(shortfall) <= alpha)


def _hidden(evidence: Evidence) -> list[LayerEvidence]:
    return [layer for layer in evidence.layers if layer.hidden]


def _same_start(evidence: Evidence) -> str:
    return (
        f"{evidence.suspect} and {evidence.owner} seem to have started from the same weights, but "
        "a shared training seed or a shared base could explain that."
    )


def _copy_or_sibling(evidence: Evidence) -> str:
    return (
        f"{evidence.suspect} and {evidence.owner} both descend from {evidence.base}, and the "
        "weights cannot tell a much changed copy from a sibling that learned the same thing."
    )


def _summary(evidence: Evidence, thresholds: Thresholds, significant: bool) -> str:
    owner, suspect, base = evidence.owner, evidence.suspect, evidence.base
    if not _uses_base(evidence):
        if not significant:
            return f"There is no evidence that the weights of {suspect} come from {owner}."
        if evidence.equal_linear_weights:
            return f"{suspect} has the weights of {owner}, but for any pruning or rounding."
        if evidence.same_run:
            return f"{suspect} and {owner} share an ancestor: both files record one training run."
        least = math.floor(1000 * min(layer.similarity for layer in evidence.layers)) / 1000
        return (
            f"{suspect} and {owner} share an ancestor, which may be one of them or a base such as "
            "a public checkpoint. Once hidden units are matched, every layer has a similarity of "
            f"{least:.3f} or more."
        )
    if _holds_own_layers(evidence, thresholds):
        return f"{suspect} contains layers of {owner} that {base} lacks."
    explains = f"The shared base {base} explains why {suspect} is like {owner}"
    if evidence.update is None:
        return f"{explains}: it has none of the owner's own layers."
    holds = f"it holds {max(evidence.update.shared.kept, 0):.0%} of"
    if significant:
        return f"{suspect} carries the update that leads from {base} to {owner}: {holds} it."
    return f"{explains}: {holds} the owner's own update, where a copy holds all of it."


def _limits(evidence: Evidence, significant: bool) -> str:
    if significant and _uses_base(evidence):
        return "This does not show who copied whom."
    if significant:
        return (
            "This does not show who copied whom, or that anyone did. If the owner's training "
            "began from a checkpoint that others can get, pass it as --base."
        )
    if _uses_base(evidence):
        return "It can miss a distillation, a much earlier checkpoint, or a blend with the base."
    if evidence.from_tensors:
        return (
            "It cannot see a distillation. Without the networks' graphs, it can also miss a copy "
            "whose observations and hidden units were both reordered."
        )
    return "It cannot see a copy made by distillation."
