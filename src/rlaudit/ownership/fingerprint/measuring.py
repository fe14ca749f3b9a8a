"""Querying a suspect, and measuring everything that the verdict of `verify` needs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
from gymnasium.spaces import Box

from rlaudit.core.seeds import Seed
from rlaudit.execution.tasks import progress
from rlaudit.ownership.fingerprint import significance, verdict
from rlaudit.ownership.fingerprint.corrections import agreement, find_corrections
from rlaudit.ownership.fingerprint.evidence import Evidence, Returns, Thresholds
from rlaudit.ownership.fingerprint.key import Key
from rlaudit.ownership.fingerprint.queries import Queries, is_stochastic, query, query_once
from rlaudit.ownership.fingerprint.references import Reference, mean_return, same_file
from rlaudit.ownership.fingerprint.sampling import is_large, perturb
from rlaudit.ownership.fingerprint.weights import WeightEvidence
from rlaudit.policies.policy import Policy
from rlaudit.policies.served.endpoint import OutOfQueriesError
from rlaudit.policies.spaces import Array, as_vectors, is_integer_space
from rlaudit.stats.similarity import cosine
from rlaudit.worlds.environment import Environment

ROUNDING = 2e-4
"""A difference in action below this share of the owner's standard deviation is rounding."""
MIN_DISTINCT_ACTIONS = 50
"""With fewer, agreement to within rounding could be chance."""
BATCH_CHECK_STATES = 100
SMALL_PERTURBATION = 0.005
"""In standard deviations: a change of state that coarse rounding hides, and float16 does not."""
SHARED_RULE_AGREEMENT, SHARED_RULE_RATIO = 0.1, 1.5
"""Changed weights move a decision boundary most where it is far from the visited states. A shared
rule shows as this much exact agreement far away, and this many times the agreement nearby."""


@dataclass(frozen=True, eq=False)
class ReturnBaseline:
    """An environment, and the returns that a suspect's is compared with."""

    environment: Environment
    random_return: float
    owner_return: float


@dataclass(frozen=True, eq=False)
class OwnerContext:
    """The inputs that are the same for every suspect."""

    key: Key
    references: list[Reference]
    same_sources: bool
    base: str | None
    benchmark: Callable[[], ReturnBaseline | None]
    """Opens the environment when it is first needed. None if there is none."""


def collect_evidence(
    owner: OwnerContext,
    suspect: Policy,
    weights: WeightEvidence | None,
    alpha: float,
    thresholds: Thresholds,
    seed: Seed,
) -> tuple[Evidence, list[Reference]]:
    """The evidence, and the references that count: neither repeats nor the suspect."""
    key, probes, space = owner.key, owner.key.probes, owner.key.probes.action_space
    answers = query(suspect, probes.queries, space)
    on_visited = query(suspect, key.visited, space)
    score = probes.score(answers)
    repeatability = 1.0
    if is_stochastic(suspect, probes.queries):
        again = query(suspect, probes.queries, space)
        repeatability = cosine(probes.responses(again), probes.responses(answers))
    boundary_agreement = {
        name: pairs.agreement(suspect) for name, pairs in key.boundary_pairs.items()
    }
    rule_agreement = max(
        SHARED_RULE_AGREEMENT, SHARED_RULE_RATIO * boundary_agreement.get("edges", 0)
    )
    references = _independent_references(owner.references, suspect, score, on_visited)
    enough_references = len(references) >= thresholds.min_references
    evidence = Evidence(
        key=key.evidence,
        suspect=suspect.origin.name,
        alpha=alpha,
        score=score,
        identical=boundary_agreement["edges"]
        if "edges" in boundary_agreement
        else _exact_match_rate(key, on_visited),
        agreement=agreement(space, on_visited, key.visited_answers),
        repeatability=repeatability,
        responsiveness=probes.responsiveness(answers),
        shares_a_rule=boundary_agreement.get("far_edges", 0) > rule_agreement,
        lacks_statistics=suspect.origin.lacks_statistics,
        reference_scores=[r.score for r in references if r.score is not None],
        same_sources=owner.same_sources,
        base=owner.base,
        weights=weights,
    )
    if enough_references:
        evidence = replace(
            evidence,
            distillation_scores=_distillation_scores(key, on_visited, references),
            skill_matched=_skill_is_matched(owner, suspect, references, thresholds, seed),
        )
    if not significance.matches_as_given(evidence, thresholds):
        try:
            evidence = _with_input_checks(evidence, owner, suspect, answers, thresholds, seed)
        except OutOfQueriesError:
            evidence = replace(evidence, out_of_queries=True)
    return evidence, references


def _with_input_checks(
    evidence: Evidence,
    owner: OwnerContext,
    suspect: Policy,
    answers: Array,
    thresholds: Thresholds,
    seed: Seed,
) -> Evidence:
    progress("Checking the suspect's inputs")
    key, space = owner.key, owner.key.probes.action_space
    if not is_stochastic(suspect, key.visited):
        rows = seed.rng().permutation(len(key.visited))[:BATCH_CHECK_STATES]
        # The probes lie far from the visited states, so they change any statistics of the batch.
        mixed = Queries.joined([key.visited[rows], key.probes.queries[:BATCH_CHECK_STATES]])
        alone, among_probes = (
            query_once(suspect, x)[: len(rows)] for x in (key.visited[rows], mixed)
        )
        if not np.allclose(alone, among_probes, atol=1e-5):
            evidence = replace(evidence, batch_agreement=agreement(space, among_probes, alone))
        if evidence.weights is None:
            perturbed = _sensitivity(key, suspect, key.visited[rows], alone, seed.rng())
            evidence = replace(evidence, responsiveness=min(evidence.responsiveness, perturbed))
    evidence = replace(evidence, corrections=find_corrections(key, suspect, answers, seed.rng()))
    if verdict.needs_returns(evidence, thresholds) and (benchmark := owner.benchmark()):
        earned = mean_return(suspect, benchmark.environment, seed)
        returns = Returns(benchmark.random_return, benchmark.owner_return, earned)
        evidence = replace(evidence, returns=returns)
    return evidence


def _sensitivity(
    key: Key, suspect: Policy, queries: Queries, actions: Array, rng: np.random.Generator
) -> float:
    """The share of continuous actions, off their bounds, that a tiny change of state moves.

    It is near 1 for a network, and near 0 if observations or actions are rounded coarsely.
    """
    states = key.visited_states
    inside = (actions > actions.min(axis=0)) & (actions < actions.max(axis=0))
    is_continuous = isinstance(key.probes.action_space, Box) and not is_integer_space(states.space)
    if not is_continuous or is_large(states) or not inside.any():
        return 1.0
    perturbed = query_once(
        suspect, queries.at(perturb(states, queries.observations, SMALL_PERTURBATION, rng))
    )
    return float((perturbed != actions)[inside].mean())


def _independent_references(
    references: Sequence[Reference], suspect: Policy, score: float, on_visited: Array
) -> list[Reference]:
    distinct = {(r.score, r.answers.tobytes()): r for r in references}
    for own_score in (score, None):
        distinct.pop((own_score, on_visited.tobytes()), None)
    return [r for r in distinct.values() if not same_file(r.inputs, suspect)]


def _exact_match_rate(key: Key, actions: Array) -> float:
    """The share of visited states on which the suspect is the owner but for rounding.

    This finds a copy that clips its input to the visited range, and so never sees a probe.
    """
    space = key.probes.action_space
    if not isinstance(space, Box):
        return 0.0
    owner, theirs = as_vectors(space, key.visited_answers), as_vectors(space, actions)
    rounding = ROUNDING * owner.std(axis=0).max() + 1e-12
    # Each distinct action counts once, since unrelated policies agree on a bound or at rest.
    _, rows = np.unique(np.round(owner / (100 * rounding)), axis=0, return_index=True)
    matches = np.abs(owner - theirs)[rows].max(axis=1) < rounding
    return float(matches.mean()) if len(rows) >= MIN_DISTINCT_ACTIONS else 0.0


def _distillation_scores(key: Key, actions: Array, references: Sequence[Reference]) -> list[float]:
    """How far the suspect, and each reference, departs from the others as the owner does.

    The suspect counts among the others for each reference, so that under the null all the scores
    are exchangeable.
    """
    space = key.probes.action_space
    owner = as_vectors(space, key.visited_answers)
    everyone = np.array([as_vectors(space, x) for x in (actions, *(r.answers for r in references))])
    others = (everyone.sum(axis=0) - everyone) / len(references)
    return [cosine(owner - mean, x - mean) for x, mean in zip(everyone, others, strict=True)]


def _skill_is_matched(
    owner: OwnerContext,
    suspect: Policy,
    references: Sequence[Reference],
    thresholds: Thresholds,
    seed: Seed,
) -> bool:
    """Whether enough references come near the owner's return, or else the suspect's.

    Otherwise what owner and suspect share, and the references lack, may be no more than skill.
    """
    facts = owner.key.facts
    if (worst := facts.random_return) is None or facts.owner_return is None:
        return False

    def enough_reach(target: float) -> bool:
        needed = worst + thresholds.matching_skill * (target - worst)
        skilled = sum(r.mean_return is not None and r.mean_return >= needed for r in references)
        return skilled >= max(thresholds.min_references, len(references) / 2)

    if enough_reach(facts.owner_return):
        return True
    benchmark = owner.benchmark() if owner.same_sources else None
    return benchmark is not None and enough_reach(mean_return(suspect, benchmark.environment, seed))
