"""The `monitor` entry point, which finds the anomalous episodes of a log."""

from collections import Counter

import numpy as np

from rlaudit.backdoor.observation.monitor import Monitor
from rlaudit.backdoor.observation.monitor_result import Alarm, MonitorResult
from rlaudit.backdoor.observation.monitor_verdict import (
    NULL,
    AlarmCounts,
    Evidence,
    MonitorThresholds,
    Sensitivity,
    decide_log,
)
from rlaudit.backdoor.observation.overwrites import OverwriteDetector, excursions, step_sizes
from rlaudit.backdoor.observation.recording import LogComparison
from rlaudit.core.errors import InputError
from rlaudit.core.seeds import Seed
from rlaudit.execution.tasks import progress, single_threaded
from rlaudit.settings.backdoor import MonitorSettings
from rlaudit.settings.declaration import with_settings
from rlaudit.stats.tests import references_needed
from rlaudit.trajectories.loading import as_log
from rlaudit.trajectories.trajectories import Array, Trajectories, Trajectory

_SIMULATED_TRIGGERS = 500
_OBVIOUS_JUMP = 2.0
"""A jump this many times the largest step of a typical normal episode ought to be flagged."""


@with_settings(MonitorSettings)
def monitor(settings: MonitorSettings) -> MonitorResult:
    """Flag the steps and episodes of a log that normal play does not explain."""
    watched = as_log(settings.log)
    normal = as_log(settings.states)
    _check_alike(watched, normal)
    progress("Fitting normal play")
    scorer = Monitor(normal, alpha=settings.alpha, seed=settings.seed)
    limits = MonitorThresholds()
    comparison = LogComparison(_flat(watched), _flat(normal), limits.recording)
    with single_threaded():
        scores = _step_scores(scorer, watched)
        alarms = [
            _alarm(scorer, episode, own, watched.observation_names)
            for episode, own in zip(watched, scores, strict=True)
            if own.max() > scorer.threshold
        ]
        evidence = Evidence(
            counts=_count_alarms(scorer, comparison, scores, limits),
            comparison=comparison,
            alpha=settings.alpha,
            columns=watched.observation_names,
            shared_episodes=_shared_episodes(comparison),
            sensitivity=_measure_sensitivity(scorer, comparison, Seed(settings.seed)),
            excursion_shares=(
                excursions(comparison.log).mean(axis=0).tolist(),
                excursions(comparison.reference).mean(axis=0).tolist(),
            ),
        )
    positions = [f"value {i}" for i in range(comparison.log[0].shape[1])]
    reader_warnings = [*watched.warnings, *normal.warnings]
    return MonitorResult(
        **decide_log(evidence, limits),
        p_value=evidence.counts.p_value(evidence.counts.alarms),
        p_value_kind="approximate",
        alpha=settings.alpha,
        null=NULL,
        episodes=len(watched),
        columns=list(watched.observation_names) or positions,
        alarms=sorted(alarms, key=lambda alarm: -alarm.score),
        level=scorer.level,
        threshold=scorer.threshold,
        sensitivity=evidence.sensitivity.outside,
        scores=[float(own.max()) for own in scores],
        normal_scores=scorer.normal_scores.tolist(),
        warnings=[*reader_warnings, *_warnings(scorer, watched, settings.alpha)],
        warnings_with_ids=reader_warnings,
        inputs=[watched.as_input("log"), normal.as_input("states")],
        settings={},
        seed=settings.seed,
    )


def _flat(data: Trajectories) -> list[Array]:
    return [episode.observations.reshape(len(episode), -1).astype(np.float64) for episode in data]


def _check_alike(watched: Trajectories, normal: Trajectories) -> None:
    shape, usual = (data[0].observations.shape[1:] for data in (watched, normal))
    if shape != usual:
        raise InputError(
            f"{watched.name} has observations of shape {shape}, but those of {normal.name} have "
            f"{usual}. Log both in the same way."
        )
    names = watched.observation_names
    usual_names = normal.observation_names
    if names != usual_names and sorted(names) == sorted(usual_names):
        raise InputError(
            f"{watched.name} and {normal.name} have their columns in different orders. List them "
            "with --observation-columns."
        )


def _step_scores(scorer: Monitor, log: Trajectories) -> list[Array]:
    scores = []
    for i, episode in enumerate(log):
        progress(f"Watching {log.name} ({i} of {len(log)} episodes)")
        observations = episode.observations
        scores.append(
            np.r_[
                scorer.scores(observations[:1]),
                scorer.scores(observations[1:], observations[:-1]),
            ]
        )
    return scores


def _alarm(scorer: Monitor, episode: Trajectory, scores: Array, names: tuple[str, ...]) -> Alarm:
    steps = np.flatnonzero(scores > scorer.threshold)
    # The first step is among them because what follows a trigger may only be its effect.
    sample = dict.fromkeys([steps[0], *steps[np.argsort(-scores[steps])[:4]]])
    observations = episode.observations
    causes = Counter(
        i
        for step in sample
        for i in scorer.features(observations[step], observations[step - 1] if step else None)
    )
    features = sorted(i for i, _ in causes.most_common(3))
    return Alarm(
        episode=episode.id,
        score=float(scores.max()),
        flagged_steps=len(steps),
        steps=steps[:100].tolist(),
        features=features,
        feature_names=[names[i] for i in features] if names else [],
    )


def _count_alarms(
    scorer: Monitor,
    comparison: LogComparison,
    scores: list[Array],
    limits: MonitorThresholds,
) -> AlarmCounts:
    usual = np.median(scorer.normal_scores)
    highest = scorer.normal_scores[-1]
    resolution = comparison.resolutions[0]
    detector = OverwriteDetector.fit(comparison.log, comparison.reference, resolution)
    middle = np.concatenate(comparison.reference).mean(axis=0)
    noise = limits.max_noise * comparison.deviation + np.where(resolution < 1, resolution / 2, 0)
    counts = Counter(alarms=0)
    for episode, own in zip(comparison.log, scores, strict=True):
        flagged = own[: scorer.longest] > scorer.threshold
        counts["far"] += bool(own.max() - usual > limits.far_ratio * (highest - usual))
        if not flagged.any():
            counts["late"] += bool(own.max() > scorer.threshold)
            continue
        episode = episode[: scorer.longest]
        # Noise and rounding carry a value just past a hard bound, such as a cosine's.
        denoised = episode - np.clip(episode - middle, -noise, noise)
        implausible = scorer.flags(episode.reshape(-1, *scorer.shape))
        implausible &= scorer.flags(denoised.reshape(-1, *scorer.shape))
        overwritten = bool((flagged & detector.steps(episode, implausible)).any())
        counts["alarms"] += 1
        counts["overwritten"] += overwritten
        counts["substantial"] += overwritten or bool(implausible.any())
    return AlarmCounts(
        watched=len(scores), normal=len(scorer.normal_scores), rank=scorer.rank, **counts
    )


def _shared_episodes(comparison: LogComparison) -> int:
    """An episode that the normal set itself repeats is not counted: its task is deterministic."""
    normal = Counter(x.astype(np.float32).tobytes() for x in comparison.reference)
    return sum(normal[x.astype(np.float32).tobytes()] == 1 for x in comparison.log)


def _measure_sensitivity(scorer: Monitor, comparison: LogComparison, seed: Seed) -> Sensitivity:
    """Overwrite one value in random steps of the log, and count the steps that are flagged."""
    rng = seed.rng()
    low, high = np.quantile(np.concatenate(comparison.reference), [0.005, 0.995], axis=0)
    steps = np.concatenate(comparison.log)
    rows = rng.integers(len(steps), size=_SIMULATED_TRIGGERS)
    # The first step of an episode stands in for the step before it.
    previous = np.concatenate([np.concatenate([x[:1], x[:-1]]) for x in comparison.log])[rows]
    features = rng.integers(steps.shape[1], size=_SIMULATED_TRIGGERS)
    overwritten = np.arange(_SIMULATED_TRIGGERS), features

    def flagged(values: Array) -> Array:
        triggered = steps[rows]
        triggered[overwritten] = values
        shape = (-1, *scorer.shape)
        return scorer.flags(triggered.reshape(shape), previous.reshape(shape))

    half = np.where(high > low, (high - low) / 2, 1)
    distances = rng.choice([-1, 1], _SIMULATED_TRIGGERS) * rng.uniform(1.5, 3, _SIMULATED_TRIGGERS)
    outside = flagged((low + high)[features] / 2 + distances * half[features])
    values = steps[rng.integers(len(steps), size=_SIMULATED_TRIGGERS), features]
    inside = flagged(values)
    largest = np.median([x.max(axis=0) for x in step_sizes(comparison.reference)], axis=0)
    jumps = np.abs(values - previous[overwritten]) > _OBVIOUS_JUMP * largest[features]
    return Sensitivity(float(outside.mean()), float(inside.mean()), float(np.mean(jumps & ~inside)))


def _warnings(scorer: Monitor, log: Trajectories, alpha: float) -> list[str]:
    warnings = []
    if scorer.level > alpha:
        warnings.append(
            f"With {len(scorer.normal_scores)} normal episodes, a clean episode raises an alarm "
            f"with a chance of {scorer.level:.2g}. Reaching {alpha:g} takes "
            f"{references_needed(alpha)}."
        )
    if longer := sum(len(episode) > scorer.longest for episode in log):
        warnings.append(
            f"{longer} episodes are longer than any normal one. Their steps after the first "
            f"{scorer.longest} are flagged too, but do not count towards a finding."
        )
    return warnings
