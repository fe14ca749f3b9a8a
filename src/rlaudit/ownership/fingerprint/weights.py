"""What the weights add to `verify`, when the key holds the owner's and the suspect is a file."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from rlaudit.core.errors import InputError
from rlaudit.ownership.lineage import verdict
from rlaudit.ownership.lineage.comparison import Model, compare
from rlaudit.ownership.lineage.evidence import Evidence, WeightComparison
from rlaudit.policies.edits import with_statistics_of
from rlaudit.policies.live import traced_if_possible
from rlaudit.policies.loading import as_policy
from rlaudit.policies.network import Network
from rlaudit.policies.policy import Policy


@dataclass(frozen=True)
class WeightEvidence:
    related: bool = False
    """Whether any layer of the suspect resembles one of the owner's by more than chance."""
    copied: bool = False
    """Whether `lineage` gives a finding, at half of alpha."""
    p_value: float | None = None
    summary: str = "No layer of the suspect resembles one of the owner's by more than chance."
    """The p-value and the summary are those of `lineage`."""
    nearly_equal_layer: bool = False
    """Whether the suspect has a layer of the owner's, but for rounding, that no base has."""
    shared_part: str = ""
    """A sentence, if some layers are shared and the rest were trained separately."""
    loading_mismatch: str = ""
    """A phrase, if the layers are alike but the two networks were loaded differently."""


def as_network(source: object, owner: Network | None) -> Network:
    """Load a base, from which imitators are trained. Missing statistics are the `owner`'s."""
    policy = with_statistics_of(owner, traced_if_possible(as_policy(source)))
    if not isinstance(policy, Network):
        raise InputError(f"{policy.origin.name} is code, and shows no weights. Give its file.")
    return policy


def compare_weights(
    owner: Network | None,
    suspect: Policy,
    base: Network | None,
    *,
    common_seed: bool,
    alpha: float,
    seed: int,
) -> WeightEvidence | None:
    """None if the weights of either policy cannot be seen.

    `common_seed` says that the owner's initial weights come from a seed that others may use.
    """
    suspect = traced_if_possible(suspect)
    if owner is None or not isinstance(suspect, Network):
        return None
    ours, theirs = Model(owner), Model(suspect)
    weights = WeightComparison(ours, theirs, None if base is None else Model(base), alpha, seed)
    if not any(weights.comparison.matches):
        # Unrelated layers exclude a copy only if they hold most of each network's numbers.
        shows_weights = 2 * ours.actor_size >= owner.size and 2 * theirs.actor_size >= suspect.size
        return WeightEvidence() if shows_weights else None
    evidence = replace(weights.evidence, common_seed=common_seed or owner.origin.repeatable)
    thresholds = verdict.Thresholds()
    decision = verdict.decide(evidence, thresholds)
    copied = decision["verdict"] == "finding"
    own = [layer.matched or 0 for layer in evidence.layers if not layer.in_base]
    alike = max(layer.matched or 0 for layer in evidence.layers) >= thresholds.min_similarity
    return WeightEvidence(
        related=True,
        copied=copied,
        p_value=verdict.p_value(evidence, thresholds, copied),
        summary=decision["summary"],
        nearly_equal_layer=max(own, default=0) >= thresholds.equal_similarity,
        shared_part=verdict.shared_part(evidence, thresholds),
        loading_mismatch=_loading_mismatch(owner, suspect, evidence) if alike else "",
    )


def reference_with_shared_part(owner: Policy | None, references: Sequence[Policy]) -> str:
    """The name of an independent policy that has some of the owner's layers; else empty."""
    threshold = verdict.Thresholds().equal_similarity
    for reference in map(traced_if_possible, references):
        if isinstance(owner, Network) and isinstance(reference, Network):
            matches = compare(Model(owner), Model(reference))[0].matches
            equal = [match is not None and match.similarity >= threshold for match in matches]
            if any(equal) and not all(equal):
                return reference.origin.name
    return ""


def _loading_mismatch(owner: Network, suspect: Network, evidence: Evidence) -> str:
    ours, theirs = (network.hidden_layers()[1] for network in (owner, suspect))
    if ours != theirs:
        return f"its activation is {theirs}, where the owner's is {ours} (see --activation)"
    if (owner.normalizer is None) != (suspect.normalizer is None):
        return "only one of the two has an observation normaliser (see --normalize)"
    if verdict.inputs_are_misaligned(evidence, verdict.Thresholds()):
        return "it seems to take its observations in another order or scale"
    return ""
