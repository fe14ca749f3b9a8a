"""The test on weights, of one suspect's file or of every policy in a folder."""

from rlaudit.execution.tasks import progress, single_threaded
from rlaudit.ownership.lineage import common_start, verdict
from rlaudit.ownership.lineage.comparison import Model
from rlaudit.ownership.lineage.evidence import Evidence, WeightComparison
from rlaudit.ownership.result import (
    ERROR_RATE,
    LineageResult,
    LineageSearchResult,
    common_seed_warning,
)
from rlaudit.settings.declaration import with_settings
from rlaudit.settings.ownership import LineageSettings

_BASE_WARNING = "Two fine-tunes of one public checkpoint look like this too: see --base."


@with_settings(LineageSettings)
def lineage(settings: LineageSettings) -> LineageResult | LineageSearchResult:
    """Test whether the weights of `suspect` and of `policy` share an ancestor.

    With a `base`, test whether the suspect also carries what the owner's training added to that.
    """
    with single_threaded():
        owner = Model(settings.policy)
        base = None if settings.base is None else Model(settings.base, owner)
        suspect = settings.suspect
        suspect = Model(suspect, owner)
        progress("Matching hidden units")
        evidence = WeightComparison(owner, suspect, base, settings.alpha, settings.seed).evidence
    return _result(evidence, {"owner": owner, "suspect": suspect, "base": base}, settings.seed)


def _result(evidence: Evidence, models: dict[str, Model | None], seed: int) -> LineageResult:
    thresholds = verdict.Thresholds()
    decision = verdict.decide(evidence, thresholds)
    is_finding = decision["verdict"] == "finding"
    origins = {role: model.origin for role, model in models.items() if model is not None}
    warnings = [warning for origin in origins.values() for warning in origin.warnings]
    if evidence.common_seed and not evidence.same_run:
        warnings.append(common_seed_warning(evidence.owner))
    if is_finding and evidence.base is None:
        warnings.append(_BASE_WARNING)
    return LineageResult(
        **decision,
        p_value=verdict.p_value(evidence, thresholds, is_finding),
        p_value_kind="approximate",
        error_rate=ERROR_RATE,
        null=verdict.null_hypothesis(evidence),
        alpha=evidence.alpha,
        same_order_p_value=evidence.same_order_p_value,
        any_order_p_value=evidence.any_order_p_value,
        similarities=() if evidence.obstacle else tuple(x.similarity for x in evidence.layers),
        parts=tuple(verdict.parts(evidence, thresholds)),
        needed_similarity=thresholds.min_similarity,
        drift=evidence.drift,
        allowed_drift=thresholds.max_drift,
        update=None if evidence.update is None else evidence.update.shared,
        warnings=warnings,
        inputs=[item for role, origin in origins.items() for item in origin.as_inputs(role)],
        settings={
            "permutations": common_start.PERMUTATIONS,
            "chance_agreements": common_start.CHANCE_AGREEMENTS,
            "compared": "tensors" if evidence.from_tensors else "graphs",
        },
        seed=seed,
    )
