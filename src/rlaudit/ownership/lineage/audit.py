"""The test on weights, for when the suspect's file is at hand."""

import math
from typing import Any

import numpy as np
from scipy import stats

from rlaudit.core.errors import InputError
from rlaudit.core.results import DEFAULT_ALPHA, Verdict, check_alpha
from rlaudit.core.seeds import Seed
from rlaudit.execution.tasks import progress, single_threaded
from rlaudit.ownership.fingerprint.verdict import repeatable_note
from rlaudit.ownership.lineage import alignment
from rlaudit.ownership.lineage.alignment import Weights, best_order, likeness
from rlaudit.ownership.lineage.drift import drift, trained_apart
from rlaudit.ownership.result import LineageResult
from rlaudit.policies.edits import with_statistics_of
from rlaudit.policies.loading import as_policy
from rlaudit.policies.network import Network
from rlaudit.policies.policy import Policy
from rlaudit.stats.tests import bonferroni, rank_p_value

_NEEDED_SIMILARITY = 0.8
_ALLOWED_DRIFT = 0.3
_PERMUTATIONS = 19_999
# Two unrelated matchings agree on one unit on average. Trained units differ in how typical they
# are, which raises that.
_CHANCE_AGREEMENTS = 3.0
_MOST_UNITS = 2048
_USE_ACTIONS = "Compare their actions, with `rlaudit fingerprint` and `rlaudit verify`."


def lineage(
    policy: object, suspect: object, *, alpha: float = DEFAULT_ALPHA, seed: int = 0
) -> LineageResult:
    """Test whether the weights of `suspect` descend from those of `policy`."""
    check_alpha(alpha)
    rng = Seed(seed).rng()
    owner = _network(as_policy(policy))
    accused = _network(with_statistics_of(owner, as_policy(suspect)))
    own, other = (alignment.weights_of(x, like=owner) for x in (owner, accused))
    names = owner.origin.name, accused.origin.name
    common: dict[str, Any] = {
        "alpha": alpha,
        "null": "The two networks were trained from different random initial weights.",
        "p_value_kind": "approximate",
        "warnings": [*owner.origin.warnings, *accused.origin.warnings],
        "inputs": [*owner.origin.as_inputs("owner"), *accused.origin.as_inputs("suspect")],
        "settings": {"permutations": _PERMUTATIONS, "chance_agreements": _CHANCE_AGREEMENTS},
        "seed": seed,
    }
    if (
        obstacle := _tangled(owner, own)
        or _tangled(accused, other)
        or _obstacle(own, other, *names)
    ):
        return LineageResult(
            verdict="inconclusive",
            summary=obstacle,
            power=_USE_ACTIONS,
            p_value=None,
            **common,
        )

    progress("Matching hidden units")
    with single_threaded():
        same_order = _same_order_p_value(own[0], other[0], rng)
        any_order = _any_order_p_value(own, other, rng)
        aligned = alignment.align(own, other)
        moved = drift(own, aligned, rng)
        rerun = owner.origin.repeatable and trained_apart(own, aligned, rng)
    close = moved is not None and moved <= _ALLOWED_DRIFT and not rerun
    if owner.origin.repeatable:
        common["warnings"].append(repeatable_note(owner.origin))
    similarities = [alignment.similarity(a, b) for a, b in zip(own, aligned, strict=True)]
    p_value = bonferroni(min(same_order, any_order), 2)
    return LineageResult(
        **_judge(p_value, min(similarities), close, len(own[0].bias), alpha, *names),
        p_value=p_value,
        same_order_p_value=same_order,
        any_order_p_value=any_order,
        similarities=tuple(similarities),
        needed_similarity=_NEEDED_SIMILARITY,
        drift=moved,
        allowed_drift=_ALLOWED_DRIFT,
        **common,
    )


def _network(policy: Policy) -> Network:
    if not isinstance(policy, Network):
        raise InputError(
            f"{policy.origin.name} is code, and shows no weights. Give its file, or compare "
            "actions with `rlaudit verify`."
        )
    return policy


def _tangled(policy: Network, weights: list[Weights]) -> str | None:
    if len(weights) < 2 and any(x.op in ("graph", "branches", "best") for x in policy.nodes):
        return f"{policy.origin.name} is not a plain chain of layers, so units cannot be matched."
    return None


def _obstacle(own: list[Weights], other: list[Weights], owner: str, suspect: str) -> str | None:
    if [x.matrix.shape for x in own] != [x.matrix.shape for x in other]:
        return f"{suspect} and {owner} have layers of different sizes, so units cannot be matched."
    if len(own) < 2:
        return f"{owner} has no hidden units, so there is nothing to match."
    if max(len(layer.bias) for layer in own[:-1]) > _MOST_UNITS:
        return f"{owner} has a layer of over {_MOST_UNITS} units, which is too many to match."
    return None


def _same_order_p_value(own: Weights, other: Weights, rng: np.random.Generator) -> float:
    """Exact: the order of hidden units is arbitrary, so unit i has no reason to be like unit i."""
    table, units = likeness(own.rows(), other.rows()), np.arange(len(own.bias))
    shuffled = [table[units, rng.permutation(units)].sum() for _ in range(_PERMUTATIONS)]
    return rank_p_value(np.trace(table) - 1e-9, shuffled)


def _any_order_p_value(own: list[Weights], other: list[Weights], rng: np.random.Generator) -> float:
    """Match one layer's units twice, on disjoint weights, and count where the matchings agree."""
    if len(own) == 2:  # on what flows into each unit, and on what flows out
        views = [(x[0].rows(), x[1].columns()) for x in (own, other)]
    else:
        first = alignment.matched(
            own[0], other[0], best_order(likeness(own[0].rows(), other[0].rows()))
        )
        half = rng.permutation(len(own[0].bias)) % 2 == 0
        views = [
            (x[:, half].reshape(len(x), -1), x[:, ~half].reshape(len(x), -1))
            for x in (own[1].matrix, alignment.after(other[1], first).matrix)
        ]
    tables = [likeness(a, b) for a, b in zip(*views, strict=True)]
    # The solver breaks ties, such as those of dead units, in order. Noise breaks them at random.
    one, another = (best_order(table + 1e-9 * rng.random(table.shape)) for table in tables)
    return float(stats.poisson.sf(np.sum(one == another) - 1, _CHANCE_AGREEMENTS))


def _judge(
    p_value: float,
    least: float,
    close: bool,
    units: int,
    alpha: float,
    owner: str,
    suspect: str,
) -> dict[str, Any]:
    verdict: Verdict = "inconclusive"
    alike = least >= _NEEDED_SIMILARITY
    power = _USE_ACTIONS
    if p_value <= alpha and alike and close:
        verdict = "finding"
        summary = (
            f"{suspect} has the weights of {owner}: once hidden units are matched, every layer "
            f"has a similarity of {math.floor(1000 * least) / 1000:.3f} or more."
        )
        power = (
            "This does not show who copied whom. Running the same code again with the same seed "
            "and settings also gives the same weights."
        )
    elif p_value <= alpha:
        summary = (
            f"{suspect} and {owner} seem to have started from the same weights, but a shared "
            "training seed could explain that."
        )
        power = (
            "Show that the owner's seed was secret, or that the suspect is closer to the owner's "
            "final weights than to its earlier checkpoints."
        )
    elif alike:
        summary = f"The weights of {suspect} resemble those of {owner}, but too few units match."
    elif 2 / min(math.factorial(units), _PERMUTATIONS) > alpha:
        summary = f"With {units} units in the first layer, the test cannot reach alpha {alpha:g}."
    else:
        verdict = "no_finding"
        summary = f"There is no evidence that the weights of {suspect} come from {owner}."
        power = (
            "This finds pruned, quantised, noised and fine-tuned copies, even with their hidden "
            "units reordered or rescaled. It cannot see a copy made by distillation."
        )
    return {"verdict": verdict, "summary": summary, "power": power}
