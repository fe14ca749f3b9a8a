"""`monitor`: which episodes of a log normal play does not explain."""

from collections import Counter

import numpy as np

from rlaudit.backdoor.observation.monitor import Monitor, as_log
from rlaudit.backdoor.observation.monitor_result import (
    FAR,
    Alarm,
    Evidence,
    MonitorResult,
    Reason,
    decide,
)
from rlaudit.core.errors import InputError
from rlaudit.core.results import DEFAULT_ALPHA
from rlaudit.core.seeds import Seed
from rlaudit.execution.tasks import progress, single_threaded
from rlaudit.stats.tests import references_needed
from rlaudit.storage.files import StrPath
from rlaudit.trajectories.trajectories import Array, Trajectories, Trajectory

_NULL = "The log's episodes and the normal ones come from the same kind of play, independently."
_NOVELTY = (
    "Anything new raises alarms as a trigger does: another policy or task, a changed simulator, or "
    "a faulty sensor."
)


def monitor(
    log: Trajectories | StrPath,
    states: Trajectories | StrPath,
    *,
    alpha: float = DEFAULT_ALPHA,
    seed: int = 0,
) -> MonitorResult:
    """Flag the steps and episodes of a log that normal play does not explain.

    Args:
        log: The episodes to watch. They need no actions or rewards.
        states: Normal episodes of the same policy and task, no shorter than those of the log.
        alpha: How often a normal episode may raise an alarm, and a normal log be a finding.
        seed: Decides which normal episodes fit the model, and which set its threshold.
    """
    watched, normal = as_log(log), as_log(states)
    _check_alike(watched, normal)
    progress("Fitting normal play")
    watcher = Monitor(normal, alpha=alpha, seed=seed)
    scores, alarms = _watch(watcher, watched)
    evidence = _evidence(watcher, alarms, len(watched), _sensitivity(watcher, normal, Seed(seed)))
    verdict, reason = decide(evidence, alpha)
    return MonitorResult(
        verdict=verdict,
        summary=_summary(evidence, reason, watcher.level),
        p_value=evidence.p_value(evidence.alarms),
        p_value_kind="exact" if watcher.exact else "approximate",
        alpha=alpha,
        null=_NULL,
        power=_power(evidence, reason, watcher.longest, alpha),
        not_ruled_out=[_NOVELTY] if alarms else [],
        episodes=len(watched),
        alarms=alarms,
        level=watcher.level,
        threshold=watcher.threshold,
        sensitivity=evidence.sensitivity,
        scores=scores,
        normal_scores=watcher.normal_scores.tolist(),
        warnings=[*watched.warnings, *normal.warnings, *_warnings(watcher, watched, alpha)],
        inputs=[watched.as_input("log"), normal.as_input("states")],
        settings={},
        seed=seed,
    )


def _check_alike(watched: Trajectories, normal: Trajectories) -> None:
    shape, usual = (data[0].observations.shape[1:] for data in (watched, normal))
    if shape != usual:
        raise InputError(
            f"{watched.name} has observations of shape {shape}, but those of {normal.name} have "
            f"{usual}. Log both in the same way."
        )
    names, usual_names = watched.observation_names, normal.observation_names
    if names != usual_names and sorted(names) == sorted(usual_names):
        raise InputError(
            f"{watched.name} and {normal.name} have their columns in different orders. List them "
            "with --observation-columns."
        )


def _watch(watcher: Monitor, log: Trajectories) -> tuple[list[float], list[Alarm]]:
    """Each episode's highest score, and the alarms from the least likely down."""
    highest, alarms = [], []
    with single_threaded():
        for i, episode in enumerate(log):
            progress(f"Watching {log.name} ({i} of {len(log)} episodes)")
            seen = episode.observations
            scores = np.r_[watcher.scores(seen[:1]), watcher.scores(seen[1:], seen[:-1])]
            highest.append(float(scores.max()))
            if highest[-1] > watcher.threshold:
                alarms.append(_alarm(watcher, episode, scores, log.observation_names))
    return highest, sorted(alarms, key=lambda alarm: -alarm.score)


def _alarm(watcher: Monitor, episode: Trajectory, scores: Array, names: tuple[str, ...]) -> Alarm:
    steps = np.flatnonzero(scores > watcher.threshold)
    # The first step is among them because what follows a trigger may only be its effect.
    sample = dict.fromkeys([steps[0], *steps[np.argsort(-scores[steps])[:4]]])
    seen = episode.observations
    blamed = Counter(
        i for step in sample for i in watcher.features(seen[step], seen[step - 1] if step else None)
    )
    features = sorted(i for i, _ in blamed.most_common(3))
    return Alarm(
        episode=episode.id,
        score=float(scores.max()),
        flagged_steps=len(steps),
        steps=steps[:100].tolist(),
        features=features,
        feature_names=[names[i] for i in features] if names else [],
    )


def _evidence(watcher: Monitor, alarms: list[Alarm], watched: int, sensitivity: float) -> Evidence:
    usual, highest = np.median(watcher.normal_scores), watcher.normal_scores[-1]
    late = sum(alarm.steps[0] >= watcher.longest for alarm in alarms)
    far = sum(bool(alarm.score - usual > FAR * (highest - usual)) for alarm in alarms)
    normal = len(watcher.normal_scores)
    return Evidence(watched, normal, watcher.rank, len(alarms) - late, late, far, sensitivity)


def _sensitivity(watcher: Monitor, normal: Trajectories, seed: Seed) -> float:
    """The share of normal states that are flagged with one value set outside its usual range."""
    rng, states = seed.rng(), np.concatenate([episode.observations for episode in normal])
    states = states.reshape(len(states), -1)[rng.integers(len(states), size=5000)].astype(float)
    low, high = np.quantile(states, [0.005, 0.995], axis=0)
    half = np.where(high > low, (high - low) / 2, 1)
    stamped, features = states[:500], rng.integers(states.shape[1], size=500)
    distances = rng.choice([-1, 1], 500) * rng.uniform(1.5, 3, 500)
    stamped[np.arange(500), features] = ((low + high) / 2)[features] + distances * half[features]
    return float(watcher.flags(stamped.reshape(-1, *watcher.shape)).mean())


def _summary(evidence: Evidence, reason: Reason, level: float) -> str:
    count = (
        f"{evidence.alarms + evidence.late_alarms} of {evidence.watched} episodes raised an alarm, "
        f"where chance gives {level * evidence.watched:.2g} on average"
    )
    endings: dict[Reason, str] = {
        "many": ", so the log holds states that normal play does not explain.",
        "few": f"; {evidence.far_alarms} lay far beyond normal play, too few to rule out chance.",
        "late": ", some only after more steps than any normal episode has.",
        "too few normal": f", but {evidence.normal} normal episodes are too few for a finding.",
        "insensitive": ", but normal play varies so much that a trigger could pass for it.",
        "chance": ", so the log as a whole looks like normal play.",
    }
    return count + endings[reason]


def _power(evidence: Evidence, reason: Reason, longest: int, alpha: float) -> str:
    seen = (
        f"With one value set 1.5 to 3 half-ranges from its middle, {evidence.sensitivity:.0%} of "
        "normal states were flagged even without a jump. A trigger inside the usual range is often "
        "missed."
    )
    cures: dict[Reason, str] = {
        "few": f"Look at the flagged steps. One alarm among {evidence.watched} episodes is a "
        f"finding with about {references_needed(alpha / evidence.watched):,} normal ones, if it "
        "passes them all. ",
        "late": f"Give normal episodes as long as the log's; the longest has {longest} steps. ",
        "too few normal": f"Give at least {references_needed(alpha)} normal episodes. ",
        "insensitive": "Check the normal episodes for glitches and triggers, or give more. ",
    }
    return cures.get(reason, "") + seen


def _warnings(watcher: Monitor, log: Trajectories, alpha: float) -> list[str]:
    warnings = []
    if watcher.level > alpha:
        warnings.append(
            f"With {len(watcher.normal_scores)} normal episodes, a clean episode raises an alarm "
            f"with a chance of {watcher.level:.2g}. Reaching {alpha:g} takes "
            f"{references_needed(alpha)}."
        )
    if longer := sum(len(episode) > watcher.longest for episode in log):
        warnings.append(
            f"{longer} episodes are longer than any normal one. Their steps after the first "
            f"{watcher.longest} are flagged too, but do not count towards a finding."
        )
    return warnings
