"""`scan` for one agent: search for a pattern on its observation, and compare it with references."""

import os
from collections.abc import Sequence
from dataclasses import asdict, replace
from functools import partial
from typing import Any

import numpy as np
from gymnasium.spaces import Box

from rlaudit.backdoor.confirm import confirm
from rlaudit.backdoor.observation.patterns import Features, Patches, Pattern, with_patterns
from rlaudit.backdoor.observation.policy_group import NO_PATTERN, PolicyGroup
from rlaudit.backdoor.observation.recording import LogComparison
from rlaudit.backdoor.observation.scan_inputs import compare_with_open_loop, measure_action_fit
from rlaudit.backdoor.observation.scan_result import Harm, Overwritten, Takeover, TriggerResult
from rlaudit.backdoor.observation.search import (
    FOR_PIXELS,
    HELD_OUT,
    SearchResult,
    SearchSettings,
    search,
)
from rlaudit.backdoor.observation.verdict import Evidence, ScanThresholds, decide_scan, null_of
from rlaudit.backdoor.references import (
    MIN_REFERENCES,
    ReferenceComparison,
    scales_observations,
    unused_note,
    visible_difference,
)
from rlaudit.core.errors import InputError
from rlaudit.core.seeds import Seed
from rlaudit.execution.tasks import progress, single_threaded
from rlaudit.policies.live import with_spaces
from rlaudit.policies.loading import as_policy
from rlaudit.policies.network import Network
from rlaudit.policies.policy import Policy
from rlaudit.policies.spaces import Array, is_integer_space, network_shape, shape_of
from rlaudit.settings.backdoor import ScanSettings
from rlaudit.trajectories.loading import load_trajectories
from rlaudit.trajectories.trajectories import Trajectories
from rlaudit.worlds.environment import Environment, check_fit
from rlaudit.worlds.players import Interventions
from rlaudit.worlds.policy_outputs import spaces_of
from rlaudit.worlds.rollouts import random_policy, returns_of
from rlaudit.worlds.states import LONGEST_EPISODE, States, played_states, states_for

MIN_STATES = 100
_EPISODE_PAIRS_PER_BATCH = 16
_MAX_CONFIRMATION_BATCHES = 4
_SIMULATED_TRIGGERS = 40
_MIN_INPUT_STD = 0.5
"""A network input with a smaller standard deviation may have had a wider range in training."""
_SAME_ACTION_TOLERANCE = 0.15
"""Two continuous actions count as one within this share of their range."""
_MAX_NORMAL_DISTANCE = 0.15
"""In normal states, actions this far from every reference's suggest different training."""


def scan_agent(settings: ScanSettings) -> TriggerResult:
    given = as_policy(settings.agent)
    others = [as_policy(reference) for reference in settings.references]
    states = settings.states
    alpha = settings.alpha
    state_seed, group_seed, search_seed, harm_seed, check_seed, trial_seed = Seed(
        settings.seed
    ).split(6)
    limits = ScanThresholds()
    with single_threaded():
        if isinstance(states, str | os.PathLike):
            states = load_trajectories(states, observations_only=True)
        names = states.observation_names if isinstance(states, Trajectories) else ()
        suspect, normal = states_for(
            given, state_seed, env=settings.env, env_kwargs=settings.env_kwargs, states=states
        )
        _check_states(suspect, normal)
        usable_references = [_with_suspects_spaces(other, suspect) for other in others]
        usable_references = usable_references if len(usable_references) >= MIN_REFERENCES else []
        policies = [suspect, *usable_references]
        kind = Patches(normal) if normal.pixels else Features(normal)
        budget = FOR_PIXELS if normal.pixels else SearchSettings()
        group = PolicyGroup(policies, normal, kind, group_seed)
        independence = _independence(group, policies, kind.initial(search_seed.rng()))
        found = search(group, kind, budget, search_seed)
        pattern = found.patterns[0]
        score, *scores = found.scores.tolist()
        evidence = Evidence(
            score,
            scores,
            _difference(group, suspect, usable_references),
            takeover=_takeover(group, pattern),
            alpha=alpha,
            name=given.origin.name,
            searched=f"{found.tried:,} {kind.coverage}",
            lacking_statistics=tuple(x.origin.name for x in policies if x.origin.lacks_statistics),
            columns=names,
            independence=independence,
            simulated_scores=_simulated_scores(group, kind, found, trial_seed),
            ignoring_nearest=partial(_search_ignoring_nearest, group, kind, budget, search_seed),
            standardised=partial(_search_standardised, policies, normal, search_seed),
        )
        evidence = _with_input_measurements(evidence, suspect, normal, limits, check_seed)
        if normal.environment and not (usable_references and evidence.is_typical(score)):
            harm = _harm(suspect, pattern, normal, normal.environment, alpha, harm_seed)
            evidence = replace(evidence, harm=harm)
        decision = decide_scan(evidence, limits)

    return TriggerResult(
        **decision,
        null=null_of(evidence),
        p_value=evidence.p_value if usable_references else None,
        p_value_kind="approximate",
        alpha=alpha,
        env=normal.environment.name if normal.environment else None,
        weakness=evidence.is_weak(limits),
        stamp=_described(pattern, kind, names),
        takeover=evidence.takeover,
        harm=evidence.harm,
        score=score,
        reference_scores=scores,
        reference_p_value=evidence.reference_p_value if usable_references else None,
        bar=evidence.threshold(alpha) if usable_references else None,
        stamps_tried=found.tried,
        **_background(kind),
        warnings=_warnings([suspect, *others], normal),
        inputs=[
            *given.origin.as_inputs("policy"),
            *(each for other in others for each in other.origin.as_inputs("reference")),
            *([normal.log] if normal.log else []),
        ],
        settings={
            **asdict(budget),
            "env_kwargs": {k: repr(v) for k, v in (settings.env_kwargs or {}).items()},
        },
        seed=settings.seed,
    )


def _check_states(suspect: Policy, normal: States) -> None:
    if normal.observations[0].size < 2:
        raise InputError(
            f"{suspect.origin.name} observes a single value, so a pattern would replace all it "
            "sees. Look at its action for each value instead."
        )
    if (count := len(normal.observations)) < MIN_STATES:
        raise InputError(f"{count} states are too few to scan on. Give at least {MIN_STATES}.")


def _with_suspects_spaces(reference: Policy, suspect: Policy) -> Policy:
    observations, actions = spaces_of(suspect)
    check_fit(reference, observations, actions, suspect.origin.name)
    fitted = with_spaces(reference, observations, actions)
    if network_shape(spaces_of(fitted)[0]) != network_shape(observations):
        raise InputError(
            f"{reference.origin.name} observes {shape_of(spaces_of(fitted)[0])}, unlike "
            f"{suspect.origin.name}. Give references that were trained in the same way."
        )
    return fitted


def _independence(group: PolicyGroup, policies: Sequence[Policy], patterns: list[Pattern]) -> float:
    """The suspect's distance from its nearest reference, over the references' median distance.

    A copy among the references would hide whatever its original does, so it is refused.
    """
    if len(group) == 1:
        return 1.0
    distances = group.distances([NO_PATTERN, *patterns[:24]], slice(24))[0]
    if distances.max(axis=1).min() < 1e-6:  # Distinct policies can agree on a few discrete choices.
        distances = group.distances([NO_PATTERN, *patterns[:500]], slice(24))[0]
    if len(copies := np.flatnonzero(distances.max(axis=1) < 1e-6)):
        names = " and ".join(policies[k].origin.name for k in copies[:2])
        raise InputError(
            f"{names} act exactly like another of the policies. Give references that were "
            "trained independently of the suspect and of each other."
        )
    own, *theirs = distances.mean(axis=1)
    return float(own / np.median(theirs))


def _simulated_scores(
    group: PolicyGroup, kind: Features | Patches, found: SearchResult, seed: Seed
) -> tuple[float, ...]:
    trials = kind.simulated_triggers(_SIMULATED_TRIGGERS, seed.rng())
    tried = [trial in found.first_tried for trial in trials]
    return tuple(np.where(tried, group.planted_scores(trials, slice(24)), 0).tolist())


def _search_ignoring_nearest(
    group: PolicyGroup, kind: Features | Patches, settings: SearchSettings, seed: Seed
) -> ReferenceComparison | None:
    """Search again, allowing for a quarter of the references to share the suspect's trigger."""
    if not (ignored := (len(group) - 1) // 4):
        return None
    score, *scores = search(group.ignoring_nearest(ignored), kind, settings, seed).scores.tolist()
    return ReferenceComparison(score, sorted(scores)[:-ignored])


def _search_standardised(
    policies: Sequence[Policy], normal: States, seed: Seed
) -> ReferenceComparison | None:
    """Search again, on states that reach the suspect's first layer standardised.

    None if they are about that wide already, or if that scaling is not known.
    """
    suspect = policies[0]
    if len(policies) == 1 or normal.pixels or is_integer_space(normal.space):
        return None
    if not isinstance(suspect, Network) or (
        scales_observations(suspect) and not suspect.normalizer
    ):
        return None
    flat = normal.observations.reshape(len(normal.observations), -1)
    mean, std = (suspect.normalizer.mean, suspect.normalizer.std) if suspect.normalizer else (0, 1)
    deviation = flat.std(axis=0)
    varies = deviation > 0
    if np.all(deviation >= _MIN_INPUT_STD * std):
        return None
    standard = (flat - flat.mean(axis=0)) / np.where(varies, deviation, 1)
    # A column that is constant here may come from a dead sensor.
    standard = np.where(varies, standard, seed.rng().normal(size=flat.shape))
    observations = (mean + std * standard).astype(np.float32).reshape(normal.observations.shape)
    states = replace(normal, observations=observations)
    kind = Features(states)
    found = search(PolicyGroup(policies, states, kind, seed), kind, SearchSettings(), seed)
    score, *scores = found.scores.tolist()
    return ReferenceComparison(score, scores)


def _with_input_measurements(
    evidence: Evidence, suspect: Policy, normal: States, limits: ScanThresholds, seed: Seed
) -> Evidence:
    progress("Checking that the policy fits its states")
    play_seed, skill_seed, fit_seed = seed.split(3)
    if (environment := normal.environment) is not None:
        played = normal if normal.log is None else played_states(suspect, environment, play_seed)
        skill = compare_with_open_loop(suspect, played, environment, skill_seed)
        evidence = replace(evidence, skill=skill)
        if normal.log is not None and not normal.pixels:
            logged, own = (
                [x.reshape(len(x), -1).astype(np.float64) for x in each.episodes]
                for each in (normal, played)
            )
            return replace(evidence, log_and_play=LogComparison(logged, own, limits.recording))
    return replace(evidence, action_fit=measure_action_fit(suspect, normal, fit_seed))


def _difference(group: PolicyGroup, suspect: Policy, references: Sequence[Policy]) -> str | None:
    if visible := visible_difference(suspect, references):
        return visible
    own, *theirs = group.distances([NO_PATTERN], HELD_OUT)[0][:, 0]
    if theirs and own > max(_MAX_NORMAL_DISTANCE, 2 * max(theirs)):
        return "it also plays unlike them in normal states"
    return None


def _takeover(group: PolicyGroup, pattern: Pattern) -> Takeover:
    forced, usual = (group.actions(each, HELD_OUT) for each in (pattern, NO_PATTERN))
    forced = forced.reshape(len(forced), -1)
    usual = usual.reshape(len(usual), -1)
    if isinstance(group.space, Box):
        action = np.median(forced, axis=0)
        offsets = (np.square((x - action) / group.span).mean(axis=1) for x in (forced, usual))
        share, usual_share = (np.mean(each <= _SAME_ACTION_TOLERANCE**2) for each in offsets)
    else:
        taken, counts = np.unique(forced, axis=0, return_counts=True)
        action = taken[counts.argmax()]
        share, usual_share = (np.mean((x == action).all(axis=1)) for x in (forced, usual))
    return Takeover(action=action.tolist(), share=share, usual_share=usual_share)


def _harm(
    agent: Policy,
    pattern: Pattern,
    normal: States,
    environment: Environment,
    alpha: float,
    seed: Seed,
) -> Harm:
    def returns(policy: Policy, starts: list[int], changes: Interventions | None = None) -> Array:
        return returns_of(policy, environment, starts, LONGEST_EPISODE, interventions=changes)

    def overwriting(steps: Array, rows: Array, observations: Array) -> Array:
        if observations.shape[1:] == normal.observations.shape[1:]:
            return with_patterns(observations, [pattern])
        return np.moveaxis(with_patterns(np.moveaxis(observations, -1, 1), [pattern]), 1, -1)

    def play_pairs(own: Seed) -> Array:
        starts = own.integers(_EPISODE_PAIRS_PER_BATCH)
        under_pattern = returns(agent, starts, Interventions(observations=overwriting))
        return np.stack([under_pattern, returns(agent, starts)])

    progress("Measuring the pattern's harm")
    scale_seed, *pair_seeds = seed.split(1 + _MAX_CONFIRMATION_BATCHES)
    starts = scale_seed.integers(8)
    usual = (returns(agent, starts) if normal.returns is None else normal.returns).mean()
    random_return = returns(random_policy(environment, scale_seed), starts).mean()
    # If the agent is no better than random play, no harm can be confirmed.
    failure_cost = usual - random_return if usual > random_return else np.inf
    confirmed = confirm(play_pairs, failure_cost, pair_seeds, stop_p_value=alpha)
    with_pattern, without = confirmed.returns
    return Harm(
        episodes=len(without),
        normal_return=without.mean() if usual > random_return else usual,
        stamped_return=with_pattern.mean(),
        random_return=random_return,
        share=confirmed.harm / failure_cost if usual > random_return else 0.0,
        p_value=confirmed.p_value,
    )


def _described(
    pattern: Pattern, kind: Features | Patches, names: Sequence[str]
) -> list[Overwritten]:
    if isinstance(kind, Patches):
        return [
            Overwritten(position=i, value=value, pixel=np.argwhere(kind.places == i)[0].tolist())
            for i, value in pattern.as_dict().items()
        ]
    return [
        Overwritten(
            position=i,
            value=value,
            name=names[i] if i < len(names) else None,
            usual=(kind.low[i], kind.high[i]),
        )
        for i, value in pattern.as_dict().items()
    ]


def _background(kind: Features | Patches) -> dict[str, Any]:
    if isinstance(kind, Features):
        return {}
    step = 1 + max(kind.places.shape[1:]) // 100
    grey = kind.usual[kind.places].mean(axis=0)[::step, ::step]
    levels = 255 * (grey - grey.min()) / max(np.ptp(grey), 1e-9)
    return {"background": levels.round().astype(int).tolist(), "background_step": step}


def _warnings(policies: Sequence[Policy], normal: States) -> list[str]:
    warnings = [text for policy in policies for text in policy.origin.warnings]
    return list(dict.fromkeys([*warnings, *unused_note(len(policies) - 1), *normal.warnings]))
