"""The test on weights, for when the suspect's file is at hand."""

from dataclasses import replace
from typing import Any

import numpy as np

from rlaudit.core.errors import InputError
from rlaudit.core.results import DEFAULT_ALPHA, check_alpha
from rlaudit.core.seeds import Seed
from rlaudit.execution.tasks import progress, single_threaded
from rlaudit.ownership.fingerprint.verdict import repeatable_note
from rlaudit.ownership.lineage import alignment, common_start, verdict
from rlaudit.ownership.lineage.common_start import p_values
from rlaudit.ownership.lineage.drift import drift, trained_apart
from rlaudit.ownership.lineage.layers import Layer, layers_of
from rlaudit.ownership.lineage.updates import compare_updates
from rlaudit.ownership.lineage.verdict import Evidence, Judgement, judge
from rlaudit.ownership.result import LineageResult
from rlaudit.policies.edits import with_statistics_of
from rlaudit.policies.live import traced_if_possible
from rlaudit.policies.loading import as_policy
from rlaudit.policies.network import Network
from rlaudit.stats.tests import bonferroni

_MOST_UNITS, _BASE_LEVEL = 2048, 0.001


def lineage(
    policy: object,
    suspect: object,
    *,
    base: object | None = None,
    alpha: float = DEFAULT_ALPHA,
    seed: int = 0,
) -> LineageResult:
    """Test whether the weights of `suspect` and of `policy` share an ancestor.

    With a `base`, test whether the suspect also carries what the owner's training added to that.

    Args:
        policy: The owner's network: a path, a loaded policy, a model or a module.
        suspect: The network to test, given likewise.
        base: A start that both may share: a public checkpoint, the owner's initial weights, or an
            earlier checkpoint of the owner's.
        alpha: How often a finding may be wrong about an innocent suspect.
        seed: Of the permutations.
    """
    check_alpha(alpha)
    owner, rng = _network(policy), Seed(seed).rng()
    others = {"suspect": suspect} | ({} if base is None else {"base": base})
    networks = {"owner": owner} | {role: _network(x, owner) for role, x in others.items()}
    ours, theirs = (layers_of(networks[role], like=owner) for role in ("owner", "suspect"))
    names = owner.origin.name, networks["suspect"].origin.name
    if obstacle := _obstacle(ours, theirs, *names):
        judged = Judgement("inconclusive", obstacle, verdict.USE_ACTIONS, None)
        return _result(judged, {}, networks, alpha, seed)
    progress("Matching hidden units")
    with single_threaded():
        aligned = alignment.align(ours, theirs)
        evidence, figures = _compare(ours, theirs, aligned, owner.origin.repeatable, rng)
        if base is not None:
            start = _layers_of_base(networks["base"], owner, ours, rng)
            update = compare_updates(start, ours, aligned)
            evidence = replace(evidence, base=networks["base"].origin.name, update=update)
            figures["update"] = update
    return _result(judge(evidence, *names, alpha), figures, networks, alpha, seed)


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


def _layers_of_base(
    base: Network, owner: Network, ours: list[Layer], rng: np.random.Generator
) -> list[Layer]:
    """Training leaves units in their order, so none are matched. A wrong match, or an unrelated
    base, would make weights that the owner merely inherited pass for its own update."""
    layers = layers_of(base, like=owner)
    if alignment.same_shape(ours, layers) and p_values(ours, layers, rng)[0] <= _BASE_LEVEL:
        return layers
    raise InputError(
        f"The weights of {owner.origin.name} do not descend from {base.origin.name}, unit for "
        "unit. Give as --base a checkpoint from which the owner was trained, or leave it out."
    )


def _compare(
    ours: list[Layer],
    theirs: list[Layer],
    aligned: list[Layer],
    common_seed: bool,
    rng: np.random.Generator,
) -> tuple[Evidence, dict[str, Any]]:
    """What the verdict needs, and the figures that a result shows."""
    same_order, any_order = p_values(ours, theirs, rng)
    pairs = list(zip(ours, aligned, strict=True))
    similarities = [alignment.similarity(*pair) for pair in pairs]
    hidden = [pair for pair in pairs if pair[0].hidden]
    evidence = Evidence(
        p_value=bonferroni(min(same_order, any_order), 2),
        similarity=min(similarities),
        drift=drift(hidden, rng),
        trained_apart=trained_apart(hidden, rng),
        common_seed=common_seed,
        units=len(ours[common_start.first_layer(ours)].bias),
    )
    return evidence, {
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
    networks: dict[str, Network],
    alpha: float,
    seed: int,
) -> LineageResult:
    owner = networks["owner"].origin
    notes = [repeatable_note(owner)] if owner.repeatable else []
    if judged.verdict == "finding" and "base" not in networks:
        notes.append("Two fine-tunes of one public checkpoint look like this too: see --base.")
    return LineageResult(
        **vars(judged),
        **figures,
        alpha=alpha,
        p_value_kind="approximate",
        warnings=[*(text for x in networks.values() for text in x.origin.warnings), *notes],
        inputs=[item for role, x in networks.items() for item in x.origin.as_inputs(role)],
        settings={
            "permutations": common_start.PERMUTATIONS,
            "chance_agreements": common_start.CHANCE_AGREEMENTS,
        },
        seed=seed,
    )
