"""`trace --observed`: decode a recording of motion, and compare the code with every slot's."""

import json
import re
from collections.abc import Sequence
from dataclasses import asdict

from gymnasium.spaces import Box

from rlaudit.core.errors import InputError, one_line
from rlaudit.core.seeds import Seed
from rlaudit.execution.tasks import Arrays, run_cached
from rlaudit.ownership.marks.conclusion import Conclusion, KeyMismatchError, under_each_key
from rlaudit.ownership.marks.evidence import Suspect
from rlaudit.ownership.marks.inheritance import without_inherited_matches
from rlaudit.ownership.marks.key import MarkKey
from rlaudit.ownership.marks.key_folder import KeyVersion
from rlaudit.ownership.marks.matching import SlotTest
from rlaudit.ownership.marks.motion import decoder
from rlaudit.ownership.marks.motion.alignment import MAX_STEPS, align, check_shows_motion
from rlaudit.ownership.marks.motion.simulation import Simulator, Trial, simulate
from rlaudit.ownership.marks.motion.verdict import (
    MotionCase,
    MotionEvidence,
    MotionThresholds,
    decide_motion,
)
from rlaudit.ownership.marks.positive_control import TRIALS
from rlaudit.ownership.marks.trace_result import TraceResult, UserCode
from rlaudit.ownership.marks.user_code import code_name, environment_code, user_code_of
from rlaudit.policies.live import LivePolicy
from rlaudit.policies.spaces import describe, shape_of, width
from rlaudit.settings.marks import TraceSettings
from rlaudit.trajectories.trajectories import Trajectories
from rlaudit.worlds.environment import Environment, environment_for

MAX_COLUMNS = 256
CONTROL_STEPS = 3200
"""The steps that each trial watermark is simulated for. A longer recording repeats them."""
_RANGE = re.compile(r"([0-9]{1,6})(?:\s*-\s*([0-9]{1,6}))?")


def trace_motion(
    settings: TraceSettings, versions: Sequence[KeyVersion[MarkKey]], log: Suspect
) -> TraceResult:
    assert settings.observed is not None
    columns = parse_observed(settings.observed)
    if not isinstance(log, Trajectories):
        raise InputError("--observed describes a log, but the suspect is a policy. Leave it out.")
    if (found := log[0].observations[0].size) != len(columns):
        raise InputError(
            f"{log.name} has {found} observation columns, but --observed lists {len(columns)}. "
            "Correct --observed or --observation-columns."
        )
    check_shows_motion(log)  # before the long work
    simulator_code = environment_code(settings.env)
    evidence, warnings = under_each_key(
        versions, lambda version: _collect_evidence(version, log, columns, settings, simulator_code)
    )
    tests = [
        SlotTest.run(version, {"behaviour": found.estimate}, len(versions), settings.alpha)
        for version, found in evidence.items()
    ]
    tests, inheriting_keys, inherited_warnings = without_inherited_matches(tests, settings.alpha)
    user_code = user_code_of(log)
    cases = {
        test: MotionCase(
            test.version,
            evidence[test.version],
            test.matches,
            settings.alpha / test.comparisons,
            user_code,
            simulator_code,
            commitment_checked=bool(settings.commitment),
            inheriting_keys=inheriting_keys.get(test.version.name, ()),
            seed=Seed(settings.seed),
        )
        for test in tests
    }
    conclusion = Conclusion.of(
        tests, lambda test, matches: decide_motion(cases[test], matches, len(cases))
    )
    deciding = cases[conclusion.deciding].evidence
    simulator = deciding.simulator
    return conclusion.result(
        settings,
        versions,
        [log.as_input("suspect")],
        user_code=user_code,
        simulator_code=simulator_code,
        more_settings={
            "observed": columns,
            "env": _name_of(settings, simulator.environment),
            "env_kwargs": json.loads(json.dumps(dict(settings.env_kwargs or {}), default=repr)),
            "simulator_digest": simulator.identity,
            "units": deciding.recording.units.tolist(),
            "decoder": json.loads(json.dumps(asdict(decoder.SETTINGS))),
        },
        read_from="motion",
        steps=deciding.recording.steps,
        steps_needed=None,
        rows_per_step=deciding.recording.rate,
        warnings=[
            *warnings,
            *inherited_warnings,
            *log.warnings,
            *simulator.environment.notices,
            *_notes(deciding),
        ],
    )


def parse_observed(observed: str | Sequence[int]) -> list[int]:
    """The entries in a list such as "3-5,9-20", in the order given. Ranges are inclusive."""
    text = observed if isinstance(observed, str) else ",".join(map(str, observed))
    columns: list[int] = []
    for part in text.split(","):
        match = _RANGE.fullmatch(part.strip())
        if match is None or int(match[1]) > int(match[2] or match[1]):
            raise InputError(
                f"--observed holds '{one_line(part, limit=40)}'. List entries of the observation, "
                "counting from 0, as in 3-5,9-20."
            )
        columns += range(int(match[1]), int(match[2] or match[1]) + 1)
        if len(columns) > MAX_COLUMNS:
            raise InputError(f"--observed lists over {MAX_COLUMNS} entries. Give fewer columns.")
    if len(set(columns)) < len(columns):
        raise InputError("--observed lists an entry twice. List each one once.")
    return columns


def _collect_evidence(
    version: KeyVersion[MarkKey],
    log: Trajectories,
    columns: Sequence[int],
    settings: TraceSettings,
    code: UserCode | None,
) -> MotionEvidence:
    key = version.key
    environment = _environment(key, columns, settings)
    description = repr((_name_of(settings, environment), settings.env_kwargs, code and code.sha256))
    simulator = Simulator.of(key, environment, columns, description)
    trained = decoder.Decoder.trained(simulator)
    recording = align(log, trained.reference, simulator.time_step)
    estimate = trained.estimate(recording.episodes)
    return MotionEvidence(simulator, trained, recording, estimate, _controls(version, simulator))


def _environment(key: MarkKey, columns: Sequence[int], settings: TraceSettings) -> Environment:
    owner = key.design.head.network
    shape = shape_of(owner.observation_space)
    if len(shape) != 1 or not isinstance(owner.action_space, Box):
        raise KeyMismatchError(
            "--observed needs a policy with a vector of observations and continuous actions. Trace "
            "a log of all its observations and its actions."
        )
    if max(columns) >= shape[0]:
        raise KeyMismatchError(
            f"--observed lists entry {max(columns)}, but the policy has {shape[0]} observations, "
            f"which are counted from 0 to {shape[0] - 1}."
        )
    # A key that was made from a log may not know the bounds of the actions.
    known = owner.action_space if owner.action_space.is_bounded() else None
    policy = LivePolicy(owner.step, owner.origin, owner.observation_space, known)
    try:
        environment = environment_for(policy, settings.env, settings.env_kwargs)
    except InputError as error:
        raise KeyMismatchError(str(error)) from error
    actions = environment.action_space
    if not isinstance(actions, Box) or width(actions) != width(owner.action_space):
        raise KeyMismatchError(
            f"{key.ledger.name} acts with {describe(owner.action_space)}, but {environment.name} "
            f"takes {describe(actions)}. Check --env."
        )
    return environment


def _controls(version: KeyVersion[MarkKey], simulator: Simulator) -> list[Arrays]:
    """They are played even for a finding, so that the next recording need not wait for them."""
    weakest = min((copy.scale for copy in version.copies), default=1.0)
    strength = MotionThresholds.control_strength * weakest * simulator.key_strength
    control_seed = simulator.seed.split(5)[4]  # The first four train the decoder.
    trials = [Trial(strength, CONTROL_STEPS, seed) for seed in control_seed.split(TRIALS)]
    return run_cached(simulate, simulator, trials, "Playing trial watermarks", threads=False)


def _name_of(settings: TraceSettings, environment: Environment) -> str:
    return code_name(settings.env) if callable(settings.env) else environment.name


def _notes(evidence: MotionEvidence) -> list[str]:
    notes = []
    if not evidence.simulator.is_reproducible:
        notes.append(
            "The environment gives different episodes for one seed, so another machine will get "
            "another p-value. Draw all of its random numbers from self.np_random."
        )
    if evidence.recording.steps >= MAX_STEPS:
        notes.append(f"Only the first {MAX_STEPS:,} steps were read.")
    return notes
