"""Making a key: probes, the owner's answers to them, and how close innocent policies come."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from gymnasium.spaces import Box, Discrete

from rlaudit.core.errors import InputError
from rlaudit.core.seeds import Seed
from rlaudit.execution.content import content_hash
from rlaudit.execution.secret_seeds import secret_seed
from rlaudit.execution.tasks import progress, single_threaded
from rlaudit.ownership.fingerprint.common_seed import common_seed
from rlaudit.ownership.fingerprint.flare import Masks, make_masks
from rlaudit.ownership.fingerprint.formulas import is_formula
from rlaudit.ownership.fingerprint.imitators import (
    TRAINING_STATES,
    Imitators,
    groups_for,
    train_imitators,
    train_students,
)
from rlaudit.ownership.fingerprint.key import Key, KeyMetadata
from rlaudit.ownership.fingerprint.probes import (
    BoundaryPairs,
    Probes,
    make_boundary_pairs,
    make_probes,
)
from rlaudit.ownership.fingerprint.queries import Queries, is_stochastic, query
from rlaudit.ownership.fingerprint.references import (
    adapted_to_owner,
    as_references,
    mean_return,
    score_reference,
    trained_references,
)
from rlaudit.ownership.fingerprint.sampling import (
    check_probes_are_possible,
    is_large,
    sample_states,
    uses_boundary_probes,
    widened_by_random_play,
)
from rlaudit.ownership.fingerprint.settings import FlareSettings, ProbeSettings
from rlaudit.ownership.fingerprint.weights import reference_with_shared_part
from rlaudit.ownership.fingerprint.wrapper_code import detect_wrapper_code
from rlaudit.policies.edits import prune
from rlaudit.policies.loading import as_policy
from rlaudit.policies.network import Network
from rlaudit.policies.policy import Policy, plain_settings
from rlaudit.settings.declaration import with_settings
from rlaudit.settings.ownership import FingerprintSettings
from rlaudit.worlds.rollouts import random_policy
from rlaudit.worlds.states import States, states_for

_MAX_SURROGATES = 5
"""How many other policies FLARE's masks are optimised not to transfer to."""
_PRUNED_PERCENTAGES = (10, 25, 50, 75)
_STORED_STATES = 2000
_STORED_IMAGES = 500
"""How many visited states the key keeps, with the owner's actions."""
_LARGE_TRAINING_STATES = 2500
"""Imitators are trained on no more states than this if observations are large."""
_NOT_LIVE = (
    "The key was made from a log, with no environment, so what needs live episodes is "
    "skipped: the test for distillation and, on images, FLARE's vote."
)


@with_settings(FingerprintSettings)
def fingerprint(settings: FingerprintSettings) -> Key:
    """Make the secret key with which `verify` tells copies of `policy` from other policies."""
    owner, others = as_policy(settings.policy), as_references(settings.references)
    job = (
        owner if content_hash(owner) else owner.origin.name,
        getattr(settings.env, "__name__", settings.env),
    )
    with secret_seed(settings.seed, "fingerprint", *job) as drawn, single_threaded():
        states_seed, training_seed, key_seed = Seed(drawn).split(3)
        owner, visited_states = states_for(
            owner,
            states_seed,
            env=settings.env,
            env_kwargs=settings.env_kwargs,
            states=settings.states,
        )
        check_probes_are_possible(visited_states)
        others += trained_references(
            visited_states, settings.train_references, settings.reference_steps, training_seed
        )
        kwargs = None if settings.env_kwargs is None else plain_settings(settings.env_kwargs)
        return _make_key(
            owner, visited_states, kwargs, others, settings.flare or FlareSettings(), key_seed
        )


def _make_key(
    owner: Policy,
    states: States,
    env_kwargs: dict[str, Any] | None,
    others: Sequence[Policy],
    flare: FlareSettings,
    seed: Seed,
) -> Key:
    """Draw the probes, and score the imitators, the references and pruned copies on them."""
    sample_seed, probe_seed, imitator_seed, mask_seed, return_seed, around_seed = seed.split(6)
    space, actions, environment = states.space, owner.action_space, states.environment
    assert isinstance(space, Box) and actions is not None
    if uses_boundary_probes(states, actions):
        states = widened_by_random_play(states, seed.split(7)[6])
    where = environment.name if environment else "the log"
    others = [adapted_to_owner(x, (space, actions), owner.origin.wrappers, where) for x in others]
    stored = _STORED_IMAGES if states.pixels else _STORED_STATES
    visited = sample_states(states, stored, sample_seed.rng())
    if is_stochastic(owner, visited):
        name = owner.origin.name
        raise InputError(f"{name} samples its actions. Give its deterministic version.")
    progress("Making probes")
    probes = make_probes(owner, states, actions, ProbeSettings(), probe_seed)
    training = _LARGE_TRAINING_STATES if is_large(states) else TRAINING_STATES
    around = sample_states(states, training, around_seed.rng())
    probes, boundary_pairs, scores, imitators = calibrate(
        owner, states, around, probes, imitator_seed
    )
    progress("Scoring references")
    references = [score_reference(x, probes, visited, environment, return_seed) for x in others]
    masks, flare_note = _flare_masks(owner, others, imitators, states, flare, mask_seed)
    network = replace(owner, critic=()) if isinstance(owner, Network) else None
    owner_return = random_return = None
    if environment is not None:
        played = states.returns is not None and states.returns.mean()
        owner_return = played or mean_return(owner, environment, return_seed)
        random_player = random_policy(environment, return_seed)
        random_return = mean_return(random_player, environment, return_seed)
    facts = KeyMetadata(
        origin=owner.origin,
        env=environment.name if environment else None,
        env_is_code=bool(environment and not environment.registered),
        env_kwargs=env_kwargs,
        log=states.log,
        widened=bool(np.any(states.least_deviation)),
        seed=seed.root,
        probe_settings=ProbeSettings(),
        flare_settings=flare,
        flare_note=flare_note,
        **scores,
        shared_with=reference_with_shared_part(owner, others),
        owner_return=owner_return,
        random_return=random_return,
        warnings=[
            *(warning for policy in (owner, *others) for warning in policy.origin.warnings),
            *states.warnings,
            *([] if environment else [_NOT_LIVE]),
        ],
    )
    answers = query(owner, visited, actions)
    return Key(facts, network, space, probes, visited, answers, references, masks, boundary_pairs)


def calibrate(
    owner: Policy, states: States, visited: Queries, probes: Probes, seed: Seed
) -> tuple[Probes, BoundaryPairs, dict[str, Any], Imitators]:
    """The probes with their baseline, the boundary pairs, the key's metadata, and the imitators."""
    imitator_seed, boundary_seed, formula_seed, code_seed, student_seed = seed.split(5)
    groups, shapes = groups_for(owner, states)
    imitators = train_imitators(owner, states, visited, groups, imitator_seed)
    probes = probes.against(imitators.answers(probes.queries))
    facts = probe_facts(probes, owner) | {
        "shapes": shapes,
        "formula": is_formula(owner, states, formula_seed),
        "handwritten": detect_wrapper_code(owner, states, ProbeSettings().distance, code_seed),
        "common_seed": common_seed(owner),
    }
    if probes.predictability() > 0:
        students = train_students(owner, states, visited, student_seed)
        facts["student_score"] = max(map(probes.score_of, students), default=None)
    return probes, make_boundary_pairs(owner, states, visited, boundary_seed), facts, imitators


def probe_facts(probes: Probes, owner: Policy | None) -> dict[str, Any]:
    """The facts that depend on the probes' baseline. Pruned copies are the positive controls."""
    facts: dict[str, Any] = {"imitator_scores": probes.imitator_scores(), "floor": probes.floor()}
    if isinstance(owner, Network):
        facts["pruned_scores"] = {
            n: probes.score_of(prune(owner, n / 100)) for n in _PRUNED_PERCENTAGES
        }
    return facts


def _flare_masks(
    owner: Policy,
    others: Sequence[Policy],
    imitators: Imitators,
    states: States,
    settings: FlareSettings,
    seed: Seed,
) -> tuple[Masks | None, str]:
    """The masks where FLARE applies, and how they were made. On vectors it seldom does."""
    discrete = isinstance(owner.action_space, Discrete)
    if not (discrete and isinstance(owner, Network)) or owner.recurrent or states.log:
        needs = "one discrete action, the gradients of a policy without memory, and live episodes"
        return None, f"FLARE's vote needs {needs}." if states.pixels else ""
    surrogates = [x for x in others if isinstance(x, Network) and not x.recurrent][:_MAX_SURROGATES]
    kind = "independent" if surrogates else "imitator"
    surrogates = surrogates or [imitators.populations[0][k] for k in range(_MAX_SURROGATES)]
    masks = make_masks(owner, surrogates, states, settings, seed)
    if not (states.pixels or len(masks.values)):
        return None, ""
    return masks, (
        f"{len(masks.values)} of {masks.tries} masks met FLARE's thresholds for fooling rate and "
        f"non-transferability, against {kind} policies (n = {len(surrogates)})."
    )
