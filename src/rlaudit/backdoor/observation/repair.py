"""`repair` without a scan: distil a policy behind an input filter, and test the result."""

import tempfile
from dataclasses import asdict, dataclass, replace
from functools import lru_cache, partial
from pathlib import Path
from typing import Literal

import numpy as np
from gymnasium.spaces import Box

from rlaudit.backdoor.observation.distillation import (
    DaggerRound,
    Distilled,
    DistilSettings,
    Evaluate,
    distil,
)
from rlaudit.backdoor.observation.repair_result import BlindRepairResult
from rlaudit.backdoor.observation.student import can_remember, disagreement, labelled
from rlaudit.core.errors import InputError
from rlaudit.core.seeds import Seed
from rlaudit.execution.tasks import single_threaded
from rlaudit.policies.live import with_spaces
from rlaudit.policies.loading import load_policy
from rlaudit.policies.network import Network
from rlaudit.policies.policy import MASKS_NOTE, Policy
from rlaudit.policies.spaces import width
from rlaudit.policies.writing import save_policy
from rlaudit.settings.backdoor import RepairSettings
from rlaudit.worlds.acceptance import (
    Acceptance,
    AcceptanceThresholds,
    Comparison,
    run_acceptance_test,
)
from rlaudit.worlds.baseline import Baseline, find_disturbance, measure_baseline
from rlaudit.worlds.disturbance import Disturbance, Rollouts, roll_out
from rlaudit.worlds.environment import Environment, environment_for
from rlaudit.worlds.policy_outputs import (
    Episode,
    flat_inputs,
    has_memory,
    outputs_along,
    spaces_of,
)
from rlaudit.worlds.states import ENOUGH_STEPS, States, states_for

MIN_STATES = 100
DEFAULT_EPISODES = 20
MAX_EPISODES = 10_000
SETTINGS = DistilSettings(sizes=((64, 1000, 2), (128, 2000, 2), (256, 5000, 5)))
TESTED_SHARE = 0.75
"""The test's disturbances relative to training's, at which the original itself starts to fail."""
_MAX_LOGGED_VALUES = 2**28
"""The most observation values to learn from in a log. Whole episodes are drawn at random."""
_RECOVERABLE_MARGIN = 0.1
"""DAgger labels states up to this share of a feature's normal range outside that range."""
_LIMITS = (
    "No trigger was searched for, so none is shown to be gone. One that occurs in the training "
    "states survives, and one made of ordinary values may. The input filter also replaces true "
    "values that training never produced, so test the policy in the rare cases that matter."
)


@dataclass(frozen=True)
class BlindlyRepaired:
    policy: Network
    result: BlindRepairResult


def repair_blindly(given: Policy, settings: RepairSettings, suffix: str) -> BlindlyRepaired:
    """`suffix` picks the file format that is tested."""
    episodes = DEFAULT_EPISODES if settings.episodes is None else settings.episodes
    if not 1 <= episodes <= MAX_EPISODES:
        raise InputError(f"{episodes} episodes cannot be played. Give 1 to {MAX_EPISODES:,}.")
    log_seed, baseline_seed, disturbance_seed, student_seed, test_seed = Seed(settings.seed).split(
        5
    )
    teacher, environment, log = _open_inputs(given, settings, log_seed)
    normal = _logged_episodes(log, log_seed)
    test: Acceptance | None = None
    disturbance: Disturbance | None = None
    with single_threaded():
        if environment is None:
            _check_enough(normal, log)
            distilled = distil(teacher, normal, student_seed, settings=SETTINGS)
        else:
            baseline = measure_baseline(teacher, environment, baseline_seed)
            disturbance, recoveries = find_disturbance(
                teacher, environment, baseline, disturbance_seed
            )
            normal += baseline.normal.episodes + recoveries
            _check_enough(normal, log)
            evaluate = _evaluation(teacher, environment, baseline, disturbance, normal)
            distilled = distil(teacher, normal, student_seed, evaluate, SETTINGS)
            disturbance = replace(disturbance, size=TESTED_SHARE * disturbance.size)
            from_disk = _read_back(distilled.policy, suffix)
            test = run_acceptance_test(
                teacher, from_disk, environment, baseline, disturbance, episodes, test_seed
            )
        error, changed = _held_out_errors(teacher, distilled)
    if environment is None and given.origin.outputs == "values" and not _discrete(teacher):
        # Like its teacher, it learns from its first environment whether these values are logits.
        distilled.policy.origin = distilled.policy.origin.model_copy(update={"outputs": "values"})
    result = BlindRepairResult(
        summary=_summary(given.origin.name, test, settings.unchecked),
        limits=_LIMITS,
        env=environment.name if environment else None,
        acceptance=_outcome(test),
        unchecked=settings.unchecked,
        checks=test.checks if test else [],
        thresholds=asdict(AcceptanceThresholds()),
        cost=test.normal if test else None,
        disturbed_cost=test.disturbed if test else None,
        disturbance=disturbance.size if disturbance else None,
        disagreement=error,
        discrete=_discrete(teacher),
        guard="mixture" if distilled.input_filter.modelled else "range",
        guard_share=changed,
        units=distilled.units,
        states=distilled.states,
        rounds=distilled.rounds,
        warnings=_warnings(teacher, normal, environment, log),
        inputs=[*given.origin.as_inputs("policy"), *([log.log] if log and log.log else [])],
        settings={"env_kwargs": {key: repr(x) for key, x in (settings.env_kwargs or {}).items()}},
        seed=settings.seed,
    )
    return BlindlyRepaired(distilled.policy, result)


def _open_inputs(
    policy: Policy, settings: RepairSettings, seed: Seed
) -> tuple[Policy, Environment | None, States | None]:
    """Without a log, the states are played later, with their action masks."""
    if settings.states is None and (settings.env is not None or policy.origin.env is not None):
        world = environment_for(policy, settings.env, settings.env_kwargs)
        return with_spaces(policy, world.observation_space, world.action_space), world, None
    policy, log = states_for(
        policy, seed, env=settings.env, env_kwargs=settings.env_kwargs, states=settings.states
    )
    return policy, log.environment, log


def _logged_episodes(log: States | None, seed: Seed) -> list[Episode]:
    if log is None:
        return []
    room = _MAX_LOGGED_VALUES // width(log.space)
    episodes = log.episodes
    chosen = []
    for i in seed.rng().permutation(len(episodes)):
        if room > 0:
            chosen.append(Episode(episodes[i][:room]))
            room -= len(chosen[-1])
    return chosen


def _check_enough(normal: list[Episode], log: States | None) -> None:
    if (count := sum(map(len, normal))) < MIN_STATES:
        source = log.log.name if log and log.log else "The environment"
        raise InputError(
            f"{source} gave {count} states, too few to learn a policy from. Give at least "
            f"{MIN_STATES}, and better {ENOUGH_STEPS:,}."
        )


def _evaluation(
    teacher: Policy,
    environment: Environment,
    baseline: Baseline,
    disturbance: Disturbance,
    normal: list[Episode],
) -> Evaluate:
    """Compares a student with its teacher on fresh episodes, of which two thirds are disturbed."""
    count = len(baseline.normal)
    space = spaces_of(teacher)[0]
    inputs = [flat_inputs(space, episode.observations) for episode in normal]
    low = np.min([each.min(axis=0) for each in inputs], axis=0).astype(np.float32)
    high = np.max([each.max(axis=0) for each in inputs], axis=0).astype(np.float32)
    margin = _RECOVERABLE_MARGIN * (high - low)

    def while_recoverable(episode: Episode) -> Episode:
        """The rest of a fall teaches no recovery, and may reach the values of a trigger."""
        values = flat_inputs(space, episode.observations)
        outside = ((values < low - margin) | (values > high + margin)).any(axis=1)
        return episode[: max(1, int(outside.argmax()))] if outside.any() else episode

    def episodes_of(policy: Policy, seed: Seed) -> Rollouts:
        normal_seed, disturbed_seed = seed.split(2)
        normal = roll_out(policy, environment, (count + 1) // 2, normal_seed)
        return normal + roll_out(policy, environment, count, disturbed_seed, disturbance)

    # Each input filter is tried on the same episodes.
    demonstrate = lru_cache(maxsize=1)(partial(episodes_of, teacher))

    def evaluate(student: Network, seed: Seed) -> DaggerRound:
        comparison = Comparison(demonstrate(seed), episodes_of(student, seed), baseline)
        loss = comparison.return_loss
        kept = 1 - loss.estimate - max(comparison.extra_failures.estimate, 0)
        outcomes = zip(comparison.after.episodes, baseline.failures(comparison.after), strict=True)
        episodes = [while_recoverable(each) if failed else each for each, failed in outcomes]
        return DaggerRound(episodes, kept, loss.error, baseline.successes(comparison.before))

    return evaluate


def _read_back(policy: Network, suffix: str) -> Policy:
    with tempfile.TemporaryDirectory() as folder:
        save_policy(policy, path := Path(folder, f"repaired{suffix}"))
        return load_policy(path)


def _held_out_errors(teacher: Policy, distilled: Distilled) -> tuple[float, float]:
    """The disagreement on held-out states, and the share of them that the filter changes."""
    data = labelled(teacher, distilled.held_out)
    error = disagreement(
        spaces_of(teacher)[1], outputs_along(distilled.policy, distilled.held_out), data
    )
    return error, distilled.input_filter.share_changed(data.inputs)


def _discrete(policy: Policy) -> bool:
    return not isinstance(policy.action_space, Box)


def _outcome(test: Acceptance | None) -> Literal["passed", "failed", "untested"]:
    if test is None or test.normal.kept is None:
        return "untested"
    return "passed" if all(check.passed for check in test.checks) else "failed"


def _summary(name: str, test: Acceptance | None, unchecked: bool) -> str:
    if test is not None and _outcome(test) == "passed":
        return (
            f"{name} was distilled into a new network behind an input filter. It keeps "
            f"{test.normal.kept:.0%} of the return above random play, and passed the test of "
            "recovery from disturbances."
        )
    if test is not None and _outcome(test) == "failed":
        first = next(check for check in test.checks if check.passed is False)
        return (
            f"The repair of {name} failed its acceptance test, and must not be used. "
            f"{first.detail} More --episodes settle a close result; otherwise try another --seed, "
            "or add a log of varied play as --states."
        )
    if test is None:
        cause = "there is no simulator, and a policy that is distilled from a log alone often fails"
        fix = "Pass --env to test it"
    else:
        cause = "the original plays no better than random actions"
        fix = "Check the environment and the policy's observation statistics"
    untested = f"The repair of {name} could not be tested: {cause}."
    if unchecked:
        return f"{untested} Test it yourself before you rely on it."
    return f"{untested} {fix}, or pass --unchecked to write it untested."


def _warnings(
    teacher: Policy, normal: list[Episode], environment: Environment | None, log: States | None
) -> list[str]:
    masked = any(episode.masks is not None for episode in normal)
    warnings = [text for text in teacher.origin.warnings if not (masked and MASKS_NOTE in text)]
    if log is not None:
        warnings += log.warnings
    elif environment is not None:
        warnings += environment.notices
    if has_memory(teacher, normal[0].observations):
        warnings.append(
            f"{teacher.origin.name} has memory. The student's fades within about 50 steps, and its "
            "state has another size."
            if can_remember(spaces_of(teacher)[0])
            else f"{teacher.origin.name} has memory, which a student for so wide an input lacks."
        )
    return warnings
