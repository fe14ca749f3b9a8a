"""The verdict of `verify`. It reads the measurements in `evidence.py`.

Null:
    The suspect shares no more with the owner than an imitator of the owner's actions does, or than
    the independent references do.
Statistic:
    The copy score (`probes.py`), by Student's t against the scores of the imitators and of the
    references. A score must also be a large effect. Where both networks' weights can be seen, the
    test of `lineage` gets half of alpha. With `--same-sources` a distillation score is tested too,
    and shares the level of the copy score.
Checks:
    See `CHECKS`. Imitators only stand in for innocent policies, so the p-value is approximate.
Limits:
    A much changed copy can escape. Actions cannot show who copied whom, nor a shared part whose
    weights cannot be seen.
"""

from dataclasses import replace

import numpy as np

from rlaudit.core import checks
from rlaudit.core.checks import Outcome, failed, not_applicable, passed, untested
from rlaudit.ownership.fingerprint.evidence import Evidence, KeyEvidence, Thresholds
from rlaudit.ownership.fingerprint.significance import (
    comparisons,
    copy_p_value,
    effect_threshold,
    imitator_threshold,
    is_exact,
    matches_as_given,
    significant_claims,
    weights_show_a_copy,
)
from rlaudit.ownership.result import Comparison, Source
from rlaudit.stats.tests import bonferroni

_COMPARE_WEIGHTS = "With the suspect's file, `rlaudit lineage` shows how the weights compare."
_CHECK_READING = (
    "Check the suspect's --normalize, --activation and --rescale, and the order and units of its "
    "observations and actions."
)
_GIVE_A_BASE = "Pass the public model, or the owner's initial weights, as --base."
_USE_A_WATERMARK = "Put a watermark into the policy before you release it, with `rlaudit mark`."
_MATCHES = "The suspect matches the owner as it was given."


def decide(evidence: Evidence, thresholds: Thresholds) -> checks.Decision:
    significant = weights_show_a_copy(evidence) or bool(significant_claims(evidence, thresholds))
    if significant:
        summary = _finding_summary(evidence, thresholds)
        limits = "This points to a common origin of the two. It does not show who copied whom."
    else:
        summary, limits = _no_finding_wording(evidence, thresholds)
    return checks.decide(
        CHECKS, evidence, thresholds, significant=significant, summary=summary, limits=limits
    )


def decided_by(evidence: Evidence, thresholds: Thresholds) -> list[Source]:
    """For a finding: the kinds of evidence that would each have given it alone."""
    if not weights_show_a_copy(evidence):
        return ["actions"]
    actions_alone = decide(_without_weights(evidence), thresholds)
    return ["actions", "weights"] if actions_alone["verdict"] == "finding" else ["weights"]


def p_value(evidence: Evidence, thresholds: Thresholds, is_finding: bool) -> float | None:
    """Corrected for the number of tests. It is 1 for a small effect, or if a check overruled it.

    It is None if equal weights decided, for which there is no test.
    """
    tests = round(evidence.alpha / evidence.level)
    if is_finding and evidence.weights is not None and weights_show_a_copy(evidence):
        values = (
            [] if evidence.weights.p_value is None else [bonferroni(evidence.weights.p_value, 2)]
        )
        if "actions" in decided_by(evidence, thresholds):
            values.append(bonferroni(_claim(evidence, thresholds).p_value, tests))
        return min(values, default=None)
    if is_finding:
        return bonferroni(_claim(evidence, thresholds).p_value, tests)
    if significant_claims(evidence, thresholds):
        return 1.0
    tested = comparisons(evidence, thresholds)[: 2 if evidence.tests_distillation else 1]
    return min((bonferroni(x.p_value, tests) for x in tested if x.score > x.bar), default=1.0)


def null_hypothesis(evidence: Evidence, thresholds: Thresholds) -> str:
    if len(evidence.reference_scores) >= thresholds.min_references:
        return "The suspect is one more independently trained policy, like the references."
    return (
        "The suspect shares no more with the owner than a network that merely imitates the "
        "owner's actions."
    )


def key_weakness(key: KeyEvidence) -> Outcome | None:
    """Why an innocent policy could get a high score from this key, and what would settle it."""
    needs_more = key.low_coverage or _required_score(key, Thresholds()) > key.floor
    return _shared_code_risk(key) or (_low_coverage_failure(key) if needs_more else None)


def needs_returns(evidence: Evidence, thresholds: Thresholds) -> bool:
    """Whether only live episodes can show that the suspect gets the inputs that it expects."""
    return not _weights_exclude_a_copy(evidence) and evidence.agreement < thresholds.min_agreement


def states_fit_owner(evidence: Evidence, thresholds: Thresholds) -> Outcome:
    """The owner's normaliser records what its observations looked like in training."""
    deviations = evidence.key.state_deviations
    if not deviations:
        return not_applicable("The owner has no normaliser to compare the key's states with.")
    if max(deviations) <= thresholds.max_deviation:
        return passed("The key's states fit the owner's normaliser.")
    if _has_direct_evidence(evidence, thresholds) or _weights_exclude_a_copy(evidence):
        return not_applicable("This result does not depend on the key's states.")
    return failed(
        f"The key's log or environment does not fit {evidence.key.owner}: observation "
        f"{np.argmax(deviations)} lies {max(deviations):.0f} standard deviations from the mean of "
        "its normaliser.",
        "Check --env, or the order and units of the log's columns, and make the key again.",
    )


def no_correction_reveals_a_copy(evidence: Evidence, thresholds: Thresholds) -> Outcome:
    if matches_as_given(evidence, thresholds):
        return not_applicable(_MATCHES)
    if evidence.out_of_queries:
        detail = "The query budget ran out before the suspect's inputs could be checked."
        return failed(detail, "Raise --max-queries.")
    for correction in evidence.corrections:
        # Some correction brings any two nearly linear policies close. Where their weights are
        # known to be unrelated, only the copy score counts.
        removes_most_error = (
            not _weights_exclude_a_copy(evidence)
            and correction.error_after < thresholds.max_corrected_error
            and correction.error_after < thresholds.max_error_ratio * correction.error_before
        )
        if removes_most_error or correction.score > imitator_threshold(evidence):
            return failed(
                f"{evidence.suspect} acts like {evidence.key.owner} once {correction.description}. "
                "It may be a copy that was given the wrong inputs.",
                f"{_CHECK_READING} Then run the test again.",
            )
    return passed("No reordering or rescaling of its observations or actions revealed a copy.")


def answers_are_independent(evidence: Evidence, thresholds: Thresholds) -> Outcome:
    if matches_as_given(evidence, thresholds):
        return not_applicable(_MATCHES)
    if evidence.batch_agreement >= thresholds.min_batch_agreement:
        return passed("The suspect's answer to an observation does not depend on the batch.")
    return failed(
        f"The answer of {evidence.suspect} to an observation depends on the rest of the batch.",
        "Put the model in evaluation mode, and check that it keeps the order of the rows.",
    )


def weights_agree_with_actions(evidence: Evidence, thresholds: Thresholds) -> Outcome:
    weights = evidence.weights
    if matches_as_given(evidence, thresholds):
        return not_applicable(_MATCHES)
    if weights is None:
        return not_applicable("The weights of one of the two cannot be seen.")
    if not (weights.loading_mismatch or weights.copied or weights.nearly_equal_layer):
        return passed("The suspect's weights do not show a copy either.")
    detail = f"{evidence.suspect} has weights like those of {evidence.key.owner}, but"
    if weights.loading_mismatch:
        return failed(
            f"{detail} {weights.loading_mismatch}.", f"{_CHECK_READING} {_COMPARE_WEIGHTS}"
        )
    if weights.shared_part:
        return failed(weights.shared_part, f"{_GIVE_A_BASE} {_CHECK_READING}")
    return failed(
        f"{detail} acts differently. It may be a copy that was changed, or read wrongly.",
        f"{_COMPARE_WEIGHTS} {_CHECK_READING}",
    )


def suspect_performs_the_task(evidence: Evidence, thresholds: Thresholds) -> Outcome:
    """Whatever the mistake, a policy that is given the wrong inputs seldom does its job."""
    suspect, owner, returns = evidence.suspect, evidence.key.owner, evidence.returns
    if matches_as_given(evidence, thresholds):
        return not_applicable(_MATCHES)
    if evidence.lacks_statistics:
        detail = f"Without its observation statistics, {suspect} does not act as it really would."
        return failed(detail, "Pass the suspect's VecNormalize file as --normalize.")
    if _weights_exclude_a_copy(evidence):
        return not_applicable("Its weights are unrelated to the owner's, however they are read.")
    if evidence.agreement >= thresholds.min_agreement:
        return passed("On the visited states, the suspect acts much as the owner does.")
    doubt = "It may expect other observations, or give its actions in another order or scale."
    if returns is None:
        return failed(
            f"{suspect} acts unlike {owner}, and nothing shows that it does the task. {doubt}",
            f"Pass --env, so that it can be played, or give both as files. {_CHECK_READING}",
        )
    owner_skill = returns.owner - returns.random
    suspect_skill = returns.suspect - returns.random
    detail = (
        f"{suspect} earns {returns.suspect:.4g}, where {owner} earns {returns.owner:.4g} and "
        f"random play {returns.random:.4g}."
    )
    if suspect_skill < thresholds.min_suspect_skill * owner_skill:
        return failed(f"{detail} {doubt}", _CHECK_READING)
    if owner_skill < thresholds.min_owner_skill * suspect_skill:
        return failed(
            f"{detail} The key may be from the wrong environment, or from a wrongly loaded owner.",
            "Check the owner's --env, --normalize and --activation, and make the key again.",
        )
    return passed(detail)


def copy_would_be_found(evidence: Evidence, thresholds: Thresholds) -> Outcome:
    """The controls are the owner and its pruned copies, with the suspect's sampling noise."""
    key = evidence.key
    if key.formula and (risk := _shared_code_risk(key)):
        return risk

    def is_found(score: float) -> bool:
        significant = copy_p_value(score, evidence, thresholds) <= evidence.level
        return significant and score > effect_threshold(evidence)

    if not is_found(1 - 1e-6):
        return failed(
            f"Not even an exact copy could reach a p-value of {evidence.level:g} with this key.",
            f"Use a larger --alpha, or leave out any reference that is a copy. {_COMPARE_WEIGHTS}",
        )
    if evidence.repeatability < min(1, (1 + effect_threshold(evidence)) / 2):
        return failed(
            f"{evidence.suspect} samples its actions so freely that it hardly matches itself.",
            f"Ask for its deterministic actions. {_COMPARE_WEIGHTS}",
        )
    scores = {share: x * evidence.repeatability for share, x in key.pruned_scores.items()}
    if scores and evidence.weights is None and not any(map(is_found, scores.values())):
        return failed(
            f"This key would miss even a copy that was pruned by {min(scores)}%.",
            f"Make a new key with --env, or from a more varied log. {_COMPARE_WEIGHTS}",
        )
    found = [
        share
        for share, score in scores.items()
        if is_found(score) and score >= _required_score(key, thresholds) and not key.handwritten
    ]
    control = f"a copy pruned by {max(found)}%" if found else "an unchanged copy"
    return passed(f"This key finds {control}.")


def no_resemblance_remains(evidence: Evidence, thresholds: Thresholds) -> Outcome:
    suspect, owner = evidence.suspect, evidence.key.owner
    copy, *distillation = comparisons(evidence, thresholds)
    if copy.score > copy.bar:
        detail = f"{suspect} is closer to {owner} than any of {_describe_null(copy)}"
        return failed(f"{detail}, but not by enough to settle it.", _COMPARE_WEIGHTS)
    if copy.score > imitator_threshold(evidence):
        return failed(
            f"{suspect} resembles {owner} as a copy would, and so does a reference.",
            "Leave out any reference that is the owner, or a copy or a checkpoint of it.",
        )
    if evidence.same_sources and any(x.score > x.bar for x in distillation):
        return failed(
            f"{suspect} acts as a distillation of {owner} would, but "
            f"{_describe_null(distillation[0])} cannot settle it.",
            "Add more references, at least half of which play as well as the suspect in --env.",
        )
    unresponsive = (
        evidence.weights is None
        and evidence.agreement >= thresholds.min_agreement
        and evidence.responsiveness < thresholds.min_responsiveness
    )
    if evidence.agreement > 1 - 1e-6 or unresponsive:
        return failed(
            f"{suspect} acts like {owner} on visited states, but does not respond to the probes as "
            "it does. It may be a copy that filters or rounds its observations or actions.",
            f"Ask for its unfiltered actions. {_COMPARE_WEIGHTS}",
        )
    return not_applicable("No resemblance is left unexplained.")


def shared_teacher(evidence: Evidence, thresholds: Thresholds) -> Outcome:
    key = evidence.key
    explanation = "Both learned the same behaviour, from one task, teacher or data set."
    if weights_show_a_copy(evidence):
        return passed(f"{explanation} Separate training does not give such similar weights.")
    if _claims_distillation(evidence, thresholds):
        return passed(
            "Both learned from one source: on the user's word, the references had it too."
        )
    if is_exact(evidence, thresholds):
        return passed(f"{explanation} Separate training does not agree to within rounding.")
    if evidence.score >= _required_score(key, thresholds):
        return passed(
            f"{explanation} What {len(key.imitator_scores)} imitators of the owner share with it "
            f"was left out of the score. They were of {key.shapes}."
        )
    return _low_coverage_failure(key)


def shared_code(evidence: Evidence, thresholds: Thresholds) -> Outcome:
    """A vendor's controller or safety filter runs in every customer's policy."""
    key = evidence.key
    settled = _has_direct_evidence(evidence, thresholds) or _claims_distillation(
        evidence, thresholds
    )
    if weights_show_a_copy(evidence) or (settled and not key.formula):
        return not_applicable("The evidence does not rest on the probes alone.")
    if risk := _shared_code_risk(key):
        return risk
    if evidence.shares_a_rule:
        return failed(
            "Both follow exactly one rule in unusual states, as a safety filter would make them.",
            "Fingerprint the network alone, and compare it with the suspect's network.",
        )
    if key.owner_is_code:
        return untested("The owner is code, and both run one published model or controller.")
    return passed("Both run one formula, controller or safety filter. The owner shows none.")


def shared_public_model(evidence: Evidence, thresholds: Thresholds) -> Outcome:
    """Weights cannot say whether a shared part is public. Only a base or a reference can."""
    key, weights, base = evidence.key, evidence.weights, evidence.base
    if base is not None:
        explanation = f"Both contain {base}, or were fine-tuned from it."
        if weights is not None and weights.related and not weights.copied:
            detail = f"{evidence.suspect} resembles {key.owner}, but {base} may explain that."
            return failed(detail, "Run `rlaudit lineage` with the same --base for the reason.")
        if key.owner_is_code and not is_exact(evidence, thresholds):
            detail = f"The owner is code, so what it owes to {base} cannot be measured."
            return failed(detail, "Make the key from the owner's file.")
        return passed(explanation)
    if not _has_direct_evidence(evidence, thresholds):
        if weights is not None and weights.shared_part:
            return failed(weights.shared_part, _GIVE_A_BASE)
        if key.shared_with:
            detail = f"{key.owner} has layers of the reference {key.shared_with}, as others may."
            return failed(detail, _GIVE_A_BASE)
    return untested("Both contain or descend from one public model. To test that, pass --base.")


def shared_seed(evidence: Evidence, thresholds: Thresholds) -> Outcome:
    if weights_show_a_copy(evidence) and evidence.base is None:
        return passed("They share only a seed. Their weights are closer than that explains.")
    if evidence.key.same_start:
        return passed("Both started from the owner's common seed, as some imitators did.")
    has_references = len(evidence.reference_scores) >= thresholds.min_references
    # Discrete actions on images cannot be exact, but they can agree on every probe.
    is_unchanged = (
        is_exact(evidence, thresholds) or evidence.score >= thresholds.predictable_owner_score
    )
    if evidence.key.owner_is_code and not (has_references or is_unchanged):
        return failed(
            f"The key does not hold the network of {evidence.key.owner}, so no imitator could be "
            "given its seed or its architecture. Independent policies that share those agree too.",
            "Make the key from the policy's own file or from an ONNX export, or give "
            f"{thresholds.min_references} or more references trained with the owner's recipe and "
            f"seed. {_COMPARE_WEIGHTS}",
        )
    return untested("Both started from the same initial weights, as one seed would give.")


def unusual_common_training(evidence: Evidence, thresholds: Thresholds) -> Outcome:
    if _claims_distillation(evidence, thresholds):
        return untested("Both learned from a source that the references did not have.")
    if _has_direct_evidence(evidence, thresholds):
        return untested("Both were trained by the same code, on the same data and seed.")
    return untested(
        "Both were trained by one recipe that is unlike every imitator's, or learned one teacher "
        "closely in states far beyond those that the key was made from."
    )


def reverse_copying(evidence: Evidence, thresholds: Thresholds) -> Outcome:
    return untested("The owner's policy was copied from the suspect.")


CHECKS = checks.CheckTable(
    inputs=(
        states_fit_owner,
        answers_are_independent,
        no_correction_reveals_a_copy,
        weights_agree_with_actions,
        suspect_performs_the_task,
    ),
    positive_controls=(no_resemblance_remains, copy_would_be_found),
    alternative_explanations=(
        shared_public_model,
        shared_code,
        shared_teacher,
        shared_seed,
        unusual_common_training,
        reverse_copying,
    ),
)


def _shared_code_risk(key: KeyEvidence) -> Outcome | None:
    if key.formula:
        return failed(
            f"{key.owner} has no fingerprint: it is a simple formula, such as a linear or PID "
            "controller, and anyone who fits or tunes one may arrive at much the same actions.",
            _USE_A_WATERMARK,
        )
    if key.handwritten:
        return failed(
            f"{key.owner} seems to have code around its network: {key.handwritten}. Others may "
            "run the same code around networks of their own.",
            "Fingerprint the network alone, and compare it with the suspect's network.",
        )
    return None


def _low_coverage_failure(key: KeyEvidence) -> Outcome:
    return failed(
        f"The probes may lie where {key.owner} was trained, and good students of one teacher "
        "agree wherever they were trained.",
        "Make a new key with --env, or from states that cover all of the owner's training. "
        f"{_COMPARE_WEIGHTS}",
    )


def _required_score(key: KeyEvidence, thresholds: Thresholds) -> float:
    """What a student of the owner's teacher could score, if the probes lie in the training data."""
    if key.low_coverage:
        return thresholds.low_coverage_score
    if key.student_score is not None and key.student_score < key.floor:
        return key.predictability * thresholds.unlearned_owner_score
    return key.predictability * thresholds.predictable_owner_score


def _has_direct_evidence(evidence: Evidence, thresholds: Thresholds) -> bool:
    """Whether evidence other than the probes shows that the trained network itself is shared."""
    return is_exact(evidence, thresholds) or weights_show_a_copy(evidence)


def _weights_exclude_a_copy(evidence: Evidence) -> bool:
    """A distillation has none of the owner's weights, so this does not hold when one is sought."""
    weights = evidence.weights
    return weights is not None and not weights.related and not evidence.tests_distillation


def _claim(evidence: Evidence, thresholds: Thresholds) -> Comparison:
    """The significant claim to report: a copy, unless only distillation can pass the checks."""
    claims = significant_claims(evidence, thresholds)
    doubtful = (
        evidence.score < _required_score(evidence.key, thresholds)
        or evidence.key.handwritten
        or evidence.shares_a_rule
    )
    return claims[-1] if doubtful and not _has_direct_evidence(evidence, thresholds) else claims[0]


def _claims_distillation(evidence: Evidence, thresholds: Thresholds) -> bool:
    if weights_show_a_copy(evidence):
        return False
    return _claim(evidence, thresholds).claim == "distillation"


def _without_weights(evidence: Evidence) -> Evidence:
    """The test of the actions alone, at the level that it has beside that of the weights."""
    return replace(evidence, weights=None, alpha=evidence.alpha / 2)


def _describe_null(comparison: Comparison) -> str:
    kind = "imitators" if comparison.references == "imitators" else "independent policies"
    return f"{len(comparison.reference_scores)} {kind}"


def _finding_summary(evidence: Evidence, thresholds: Thresholds) -> str:
    if (weights := evidence.weights) and decided_by(evidence, thresholds) == ["weights"]:
        reason = f", perhaps because {weights.loading_mismatch}" if weights.loading_mismatch else ""
        return f"{weights.summary} Its actions alone do not show that{reason}."
    suspect, owner, claim = evidence.suspect, evidence.key.owner, _claim(evidence, thresholds)
    scores = (
        f"it scores {claim.score:.2f}, where the best of {_describe_null(claim)} scores "
        f"{max(claim.reference_scores):.2f}"
    )
    if claim.claim == "distillation":
        return f"{suspect} acts like {owner} as a distillation of it would: {scores}."
    if is_exact(evidence, thresholds):
        return (
            f"{suspect} acts like {owner} to within rounding, as a copy would, in "
            f"{claim.score:.0%} of the checks on states that it visits."
        )
    return f"{suspect} matches {owner} in unusual states, beyond what imitation explains: {scores}."


def _no_finding_wording(evidence: Evidence, thresholds: Thresholds) -> tuple[str, str]:
    """The summary, and the limits."""
    copy, *distillation = comparisons(evidence, thresholds)
    summary = (
        f"There is no evidence that {evidence.suspect} is a copy of {evidence.key.owner}: it "
        f"scores {copy.score:.2f}, and a finding needs more than {copy.bar:.2f}."
    )
    limits = "A copy that was changed more could escape it"
    if evidence.tests_distillation:
        return summary, f"{limits}, and so could a loose distillation."
    if any(x.score > x.bar for x in distillation):
        summary += (
            " It does act like the owner on visited states, as both a distillation of the owner "
            "and a student of the owner's teacher would."
        )
    return summary, (
        f"{limits}. Distillation was not tested: that takes `rlaudit mark`, or "
        f"{thresholds.min_references} or more references of matching skill that had the owner's "
        "sources (--same-sources)."
    )
