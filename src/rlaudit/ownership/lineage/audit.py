"""The test on weights, for when the suspect's file is at hand."""

from typing import Any

import numpy as np

from rlaudit.core.errors import InputError
from rlaudit.core.results import DEFAULT_ALPHA, check_alpha
from rlaudit.core.seeds import Seed
from rlaudit.execution.tasks import progress, single_threaded
from rlaudit.ownership.fingerprint.verdict import repeatable_note
from rlaudit.ownership.lineage import alignment, common_start, verdict
from rlaudit.ownership.lineage.drift import drift, trained_apart
from rlaudit.ownership.lineage.layers import Layer, layers_of
from rlaudit.ownership.lineage.verdict import Evidence, Judgement, judge
from rlaudit.ownership.result import LineageResult
from rlaudit.policies.edits import with_statistics_of
from rlaudit.policies.live import traced_if_possible
from rlaudit.policies.loading import as_policy
from rlaudit.policies.network import Network
from rlaudit.stats.tests import bonferroni

_MOST_UNITS = 2048


def lineage(
    policy: object, suspect: object, *, alpha: float = DEFAULT_ALPHA, seed: int = 0
) -> LineageResult:
    """Test whether the weights of `suspect` descend from those of `policy`.

    Args:
        policy: The owner's network: a path, a loaded policy, a model or a module.
        suspect: The network to test, given likewise.
        alpha: How often a finding may be wrong about an innocent suspect.
        seed: Of the permutations.
    """
    check_alpha(alpha)
    owner = _network(policy)
    accused = _network(suspect, owner)
    ours, theirs = (layers_of(network, like=owner) for network in (owner, accused))
    names = owner.origin.name, accused.origin.name
    if obstacle := _obstacle(ours, theirs, *names):
        judged = Judgement("inconclusive", obstacle, verdict.USE_ACTIONS)
        return _result(judged, {"p_value": None}, owner, accused, alpha, seed)
    progress("Matching hidden units")
    with single_threaded():
        evidence, figures = _compare(ours, theirs, owner.origin.repeatable, Seed(seed).rng())
    return _result(judge(evidence, *names, alpha), figures, owner, accused, alpha, seed)


def _network(thing: object, owner: Network | None = None) -> Network:
    policy = with_statistics_of(owner, traced_if_possible(as_policy(thing)))
    if not isinstance(policy, Network):
        raise InputError(
            f"{policy.origin.name} is code, and shows no weights. Give its file, or compare "
            "actions with `rlaudit verify`."
        )
    return policy


def _obstacle(ours: list[Layer], theirs: list[Layer], owner: str, suspect: str) -> str | None:
    units = [len(layer.bias) for layer in ours if layer.hidden]
    if not alignment.same_shape(ours, theirs):
        return f"{suspect} and {owner} have layers of different sizes, so units cannot be matched."
    if not units:
        return f"{owner} has no hidden units, so there is nothing to match."
    if max(units) > _MOST_UNITS:
        return f"{owner} has a layer of over {_MOST_UNITS} units, which is too many to match."
    return None


def _compare(
    ours: list[Layer], theirs: list[Layer], common_seed: bool, rng: np.random.Generator
) -> tuple[Evidence, dict[str, Any]]:
    """What the verdict needs, and the figures that a result shows."""
    # Only a layer that reads no other is the same whatever was done to the order of other units.
    inputs = [i for i, layer in enumerate(ours) if layer.hidden and not layer.sources]
    first = max(inputs, key=lambda i: ours[i].matrix.size)
    same_order = common_start.same_order_p_value(ours[first], theirs[first], rng)
    any_order = common_start.any_order_p_value(ours, theirs, first, rng)
    pairs = list(zip(ours, alignment.align(ours, theirs), strict=True))
    similarities = [alignment.similarity(*pair) for pair in pairs]
    hidden = [pair for pair in pairs if pair[0].hidden]
    evidence = Evidence(
        p_value=bonferroni(min(same_order, any_order), 2),
        similarity=min(similarities),
        drift=drift(hidden, rng),
        maybe_rerun=common_seed and trained_apart(hidden, rng),
        units=len(ours[first].bias),
    )
    return evidence, {
        "p_value": evidence.p_value,
        "same_order_p_value": same_order,
        "any_order_p_value": any_order,
        "similarities": tuple(similarities),
        "needed_similarity": verdict.NEEDED_SIMILARITY,
        "drift": evidence.drift,
        "allowed_drift": verdict.ALLOWED_DRIFT,
    }


def _result(
    judged: Judgement,
    figures: dict[str, Any],
    owner: Network,
    suspect: Network,
    alpha: float,
    seed: int,
) -> LineageResult:
    notes = [repeatable_note(owner.origin)] if owner.origin.repeatable else []
    return LineageResult(
        **vars(judged),
        **figures,
        alpha=alpha,
        null="The two networks were trained from different random initial weights.",
        p_value_kind="approximate",
        warnings=[*owner.origin.warnings, *suspect.origin.warnings, *notes],
        inputs=[*owner.origin.as_inputs("owner"), *suspect.origin.as_inputs("suspect")],
        settings={
            "permutations": common_start.PERMUTATIONS,
            "chance_agreements": common_start.CHANCE_AGREEMENTS,
        },
        seed=seed,
    )
