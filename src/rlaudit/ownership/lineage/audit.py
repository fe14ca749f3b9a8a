"""The test on weights, for when the suspect's file is at hand."""

from rlaudit.core.errors import InputError
from rlaudit.execution.tasks import progress, single_threaded
from rlaudit.ownership.lineage import common_start, verdict
from rlaudit.ownership.lineage.evidence import WeightComparison
from rlaudit.ownership.result import ERROR_RATE, LineageResult, common_seed_warning
from rlaudit.policies.edits import with_statistics_of
from rlaudit.policies.live import traced_if_possible
from rlaudit.policies.loading import as_policy
from rlaudit.policies.network import Network
from rlaudit.settings.declaration import with_settings
from rlaudit.settings.ownership import LineageSettings


@with_settings(LineageSettings)
def lineage(settings: LineageSettings) -> LineageResult:
    """Test whether the weights of `suspect` and of `policy` share an ancestor.

    With a `base`, test whether the suspect also carries what the owner's training added to that.
    """
    owner = as_network(settings.policy)
    networks = {"owner": owner, "suspect": as_network(settings.suspect, owner)}
    if settings.base is not None:
        networks["base"] = as_network(settings.base, owner)
    progress("Matching hidden units")
    with single_threaded():
        comparison = WeightComparison(
            owner, networks["suspect"], networks.get("base"), settings.alpha, settings.seed
        )
        evidence = comparison.evidence
    thresholds = verdict.Thresholds()
    decision = verdict.decide(evidence, thresholds)
    is_finding = decision["verdict"] == "finding"

    warnings = [warning for network in networks.values() for warning in network.origin.warnings]
    if owner.origin.repeatable:
        warnings.append(common_seed_warning(owner.origin.name))
    if is_finding and settings.base is None:
        warnings.append("Two fine-tunes of one public checkpoint look like this too: see --base.")
    return LineageResult(
        **decision,
        p_value=verdict.p_value(evidence, thresholds, is_finding),
        p_value_kind="approximate",
        error_rate=ERROR_RATE,
        null=verdict.null_hypothesis(evidence),
        alpha=settings.alpha,
        same_order_p_value=evidence.same_order_p_value,
        any_order_p_value=evidence.any_order_p_value,
        similarities=tuple(x.aligned for x in evidence.layers if x.aligned is not None),
        needed_similarity=thresholds.min_similarity,
        drift=evidence.drift,
        allowed_drift=thresholds.max_drift,
        update=None if evidence.update is None else evidence.update.shared,
        warnings=warnings,
        inputs=[item for role, x in networks.items() for item in x.origin.as_inputs(role)],
        settings={
            "permutations": common_start.PERMUTATIONS,
            "chance_agreements": common_start.CHANCE_AGREEMENTS,
        },
        seed=settings.seed,
    )


def as_network(source: object, owner: Network | None = None) -> Network:
    """Load a policy whose weights are needed. Missing statistics are taken from the `owner`."""
    policy = with_statistics_of(owner, traced_if_possible(as_policy(source)))
    if not isinstance(policy, Network):
        raise InputError(
            f"{policy.origin.name} is code, and shows no weights. Give its file, or compare "
            "actions with `rlaudit verify`."
        )
    return policy
