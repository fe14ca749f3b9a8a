"""Querying a suspect, and scoring it beside the references."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from gymnasium.spaces import Box

from rlaudit.core.seeds import Seed
from rlaudit.ownership.fingerprint.key import Key
from rlaudit.ownership.fingerprint.queries import ask, samples
from rlaudit.ownership.fingerprint.references import Reference, mean_return, same_file
from rlaudit.ownership.fingerprint.verdict import FEWEST_REFERENCES, Evidence
from rlaudit.policies.edits import with_statistics_of
from rlaudit.policies.network import Network
from rlaudit.policies.policy import Policy
from rlaudit.policies.spaces import Array, as_vectors
from rlaudit.stats.similarity import cosine
from rlaudit.worlds.environment import Environment

_MATCHING_SKILL = 0.8
_FEWEST_ACTIONS = 50
_SHARED_RULE = "both follow exactly one rule in unusual states, as a safety filter would make them"


def gather(
    key: Key,
    suspect: Policy,
    known: list[Reference],
    same_sources: bool,
    environment: Environment | None,
    seed: Seed,
) -> tuple[Evidence, list[Reference], list[str]]:
    """The evidence, the references that count (no repeats, and not the suspect), and warnings."""
    probes, space, facts = key.probes, key.probes.action_space, key.facts
    answers, on_visited = ask(suspect, probes.queries, space), ask(suspect, key.visited, space)
    score, steadiness = probes.score(answers), 1.0
    if samples(suspect, probes.queries):
        again = ask(suspect, probes.queries, space)
        steadiness = cosine(probes.responses(again), probes.responses(answers))
    distinct = {(r.score, r.answers.tobytes()): r for r in known}
    for own in (score, None):
        distinct.pop((own, on_visited.tobytes()), None)
    references = [r for r in distinct.values() if not same_file(r.inputs, suspect)]
    matched = _skill_matches(key, references, facts.owner_return)
    if same_sources and not matched and environment and len(references) >= FEWEST_REFERENCES:
        matched = _skill_matches(key, references, mean_return(suspect, environment, seed))
    owner_actions = key.visited_answers
    on_edges = {name: pairs.agreement(suspect) for name, pairs in key.edges.items()}
    # Changed weights move a boundary everywhere, and most of all far from the visited states.
    shares_rule = on_edges.get("far_edges", 0) > max(0.1, 1.5 * on_edges.get("edges", 0))
    evidence = Evidence(
        owner=facts.origin.name,
        suspect=suspect.origin.name,
        score=score,
        imitator_scores=facts.imitator_scores,
        floor=facts.floor,
        identical=on_edges["edges"] if "edges" in on_edges else _identical(key, on_visited),
        reference_scores=[r.score for r in references if r.score is not None],
        distillation_scores=_distillation_scores(key, on_visited, references),
        skill_matched=matched,
        same_sources=same_sources,
        pruned_scores=facts.pruned_scores,
        steadiness=steadiness,
        same_on_visited=bool((owner_actions != owner_actions[0]).any())
        and np.allclose(on_visited, owner_actions, rtol=0, atol=1e-4),
        lacks_statistics=suspect.origin.lacks_statistics or _copy_without_statistics(key, suspect),
        formula=facts.formula,
        handwritten=_SHARED_RULE if shares_rule else facts.handwritten,
        may_be_calm=key.may_be_calm,
        plainness=probes.plainness(),
        same_start=facts.common_seed is not None,
        owner_is_code=key.owner is None,
        shapes=facts.shapes,
    )
    warnings = []
    if len(references) < len(known):
        warnings.append("References that are the suspect, or repeat another, were left out.")
    if any(score > facts.floor for score in evidence.reference_scores):
        warnings.append("A reference looks like a copy itself, which can hide a copied suspect.")
    within_one = np.abs(on_visited).max() <= 1 < np.abs(owner_actions).max()
    if within_one and isinstance(space, Box) and not isinstance(suspect, Network):
        warnings.append(
            "The suspect's actions stay within [-1, 1], and the owner's do not. If its clients "
            "stretch them to the bounds, pass --rescale env."
        )
    return evidence, references, warnings


def _identical(key: Key, actions: Array) -> float:
    """On what share of visited states the suspect is the owner but for rounding.

    This finds a copy that clips its input to the visited range, and so never sees a probe.
    """
    space = key.probes.action_space
    if not isinstance(space, Box):
        return 0.0
    owner, theirs = as_vectors(space, key.visited_answers), as_vectors(space, actions)
    rounding = 2e-4 * owner.std(axis=0).max() + 1e-12
    # Each distinct action counts once, since strangers agree on a bound or at a point of rest.
    _, rows = np.unique(np.round(owner / (100 * rounding)), axis=0, return_index=True)
    matches = np.abs(owner - theirs)[rows].max(axis=1) < rounding
    return float(matches.mean()) if len(rows) >= _FEWEST_ACTIONS else 0.0


def _distillation_scores(key: Key, actions: Array, references: Sequence[Reference]) -> list[float]:
    """How far the suspect, and each reference, departs from the others as the owner does.

    The suspect counts among the others for each reference, so that under the null all the scores
    are exchangeable.
    """
    if len(references) < FEWEST_REFERENCES:
        return []
    space = key.probes.action_space
    owner = as_vectors(space, key.visited_answers)
    crowd = np.array([as_vectors(space, x) for x in (actions, *(r.answers for r in references))])
    others = (crowd.sum(axis=0) - crowd) / len(references)
    return [cosine(owner - mean, x - mean) for x, mean in zip(crowd, others, strict=True)]


def _skill_matches(key: Key, references: Sequence[Reference], target: float | None) -> bool:
    """Whether enough references come near the `target` return.

    Otherwise what owner and suspect share, and the references lack, may be no more than skill.
    """
    if (worst := key.facts.random_return) is None or target is None:
        return False
    needed = worst + _MATCHING_SKILL * (target - worst)
    skilled = sum(r.mean_return is not None and r.mean_return >= needed for r in references)
    return skilled >= max(FEWEST_REFERENCES, len(references) / 2)


def _copy_without_statistics(key: Key, suspect: Policy) -> bool:
    """Whether a file that is silent on its statistics looks like a copy once it has the owner's.

    That is a second try, which the p-value does not allow for, so it only withholds an acquittal.
    """
    if not suspect.origin.silent_on_statistics or not isinstance(suspect, Network):
        return False
    lacking = replace(suspect, origin=suspect.origin.model_copy(update={"lacks_statistics": True}))
    lent = with_statistics_of(key.owner, lacking)
    bar = max(key.facts.floor, *key.facts.imitator_scores)
    return lent is not lacking and key.probes.score_of(lent) > bar
