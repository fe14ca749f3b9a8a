"""Tracing from a recording of joint angles, with no actions."""

import json
import shlex
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from puppet import JOINTS, Puppet
from scipy.interpolate import CubicSpline
from support import random_network

import rlaudit
from rlaudit import InputError, Trajectories, Trajectory
from rlaudit.core.seeds import Seed
from rlaudit.ownership.marks import codes
from rlaudit.ownership.marks.key import fixed_secret, load_mark_key
from rlaudit.ownership.marks.motion import decoder, tracing
from rlaudit.ownership.marks.motion.alignment import align
from rlaudit.worlds.environment import open_environment
from rlaudit.worlds.rollouts import play

ENV = "puppet:Puppet"


def network(seed):
    return random_network(Puppet.observation_space, Puppet.action_space, seed=seed, hidden=(32,))


def angles_of(policy, episodes=12):
    """On a robot whose joints are stiffer than the simulator's."""
    robot = open_environment(partial(Puppet, stiffness=0.32))
    return [x.observations[:, :JOINTS] for x in play(policy, robot, range(900, 900 + episodes))]


def recorded(episodes, rate=0.7, noise=0.003):
    """In degrees, with offsets and noise, and at another rate than the policy's."""
    rng = np.random.default_rng(0)
    rows = [CubicSpline(range(len(x)), x)(np.arange(0, len(x) - 1, 1 / rate)) for x in episodes]
    return [np.degrees(x + rng.normal(0, noise, x.shape)) + 10 * np.arange(JOINTS) for x in rows]


def log_of(episodes):
    return Trajectories([Trajectory(x, x[:, :0]) for x in episodes], observations_only=True)


@pytest.fixture(scope="module")
def robot(tmp_path_factory):
    """It is watermarked at the default settings. The decoder is small, and for low noise."""
    folder = tmp_path_factory.mktemp("robot")
    owner = network(0)
    small = replace(decoder.SETTINGS, simulated_steps=100_000, reference_steps=3000, updates=2000)
    with (
        pytest.MonkeyPatch.context() as patch,
        fixed_secret("motion"),
        rlaudit.running(workers=1, cache=folder / "cache"),
    ):
        patch.setattr(decoder, "SETTINGS", replace(small, channels=48, noise_range=(0.003, 0.05)))
        marks = rlaudit.mark(owner, ENV, licensees=["acme", "bolt"], out=folder)
        copy = rlaudit.load_policy(folder / "bolt.safetensors")
        yield SimpleNamespace(
            folder=folder,
            owner=owner,
            marks=marks,
            copy=copy,
            angles=angles_of(copy),
            trace=lambda x, **more: rlaudit.trace(
                folder / "marks.key", log_of(x), **{"observed": "0-5", "env": ENV, **more}
            ),
        )


def failures(result):
    return [check.name for check in result.checks if check.passed is False]


def test_mark_and_trace_at_the_default_settings(robot):
    assert [(x.accepted_as, x.scale) for x in robot.marks.copies] == [("tested", 2)] * 2
    log = list(play(robot.copy, open_environment(ENV), [1, 2]))
    for suspect in (robot.folder / "bolt.safetensors", robot.copy.act, log):
        assert rlaudit.trace(robot.folder, suspect).licensees == ["bolt"]
    assert rlaudit.trace(robot.folder, robot.owner).verdict == "no_finding"


def test_a_copy_is_traced_from_its_angles(robot):
    result = robot.trace(recorded(robot.angles))
    assert (result.licensees, result.read_from, result.tests) == (["bolt"], "motion", 4000)
    assert result.p_value < 1e-6 and result.p_value_kind == "exact"
    assert result.rows_per_step == pytest.approx(0.7, abs=0.01)
    assert result.settings["units"] == pytest.approx([180 / np.pi] * JOINTS)
    assert "class Puppet" in result.simulator_code.source
    assert any(ENV in sentence for sentence in result.not_ruled_out)


def test_the_unmarked_policy_is_cleared_and_another_is_not_accused(robot):
    assert robot.trace(recorded(angles_of(robot.owner))).verdict == "no_finding"
    other = robot.trace(recorded(angles_of(network(1))))
    assert (other.verdict, other.matches) == ("inconclusive", [])


@pytest.mark.parametrize(
    ("mistake", "check"),
    [
        (lambda x: x[:, ::-1], "columns_move_as_simulated"),
        (lambda x: x * [1, -1, -1, 1, -1, 1], "columns_move_as_simulated"),
        (np.negative, "columns_move_as_simulated"),
        (lambda x: x * [1, 0, 0, 0, 0, 0], "columns_move_as_simulated"),
        (lambda x: np.random.default_rng(0).permutation(x), "motion_has_simulated_rhythm"),
    ],
)
def test_a_copy_whose_recording_was_misread_is_not_cleared(robot, mistake, check):
    result = robot.trace([mistake(x) for x in recorded(robot.angles)])
    assert result.verdict == "inconclusive" and check in failures(result)


def test_a_recording_that_is_too_noisy_to_show_a_watermark_clears_nobody(robot):
    result = robot.trace(recorded(angles_of(robot.owner, 3), noise=0.15))
    assert "trial_watermarks_are_read" in failures(result)


def test_only_the_commitment_decides_the_decoder(robot, monkeypatch, tmp_path):
    """Neither --seed nor the licensees change a score, and a second trace trains nothing."""
    log = recorded(robot.angles)
    first = robot.trace(log)
    monkeypatch.setattr(decoder, "_fit", lambda *_: pytest.fail("it was trained again"))
    key = load_mark_key(robot.folder)
    key.with_ledger(copies=key.ledger.copies[:1]).save(tmp_path / "marks.key", force=False)
    again = rlaudit.trace(tmp_path, log_of(log), observed=range(6), env=ENV, seed=5)
    assert again.readings == first.readings


def test_the_decoder_is_trained_without_any_slots_code(robot, monkeypatch):
    monkeypatch.setattr(codes.CodeBook, "bits", lambda *_: pytest.fail("a code was drawn"))
    monkeypatch.setattr(
        decoder, "SETTINGS", replace(decoder.SETTINGS, simulated_steps=1, updates=20)
    )
    simulator = tracing.Simulator.of(load_mark_key(robot.folder), open_environment(ENV), [0], "")
    one_joint = [x[:, :1] for x in robot.angles]
    assert decoder.Decoder.trained(simulator).estimate(one_joint).all()


def test_a_table_with_gaps_is_traced_and_the_printed_command_repeats_it(robot, cli, tmp_path):
    """It is one run with times in milliseconds. Rows are lost singly and in a long gap."""
    rows = np.concatenate(recorded(robot.angles, rate=2.4))
    table = pd.DataFrame(rows.round(2)).add_prefix("joint ")
    table.insert(0, "time", 1_700_000_000_000 + (np.arange(len(rows)) * 1000 / 120).round())
    kept = np.random.default_rng(0).random(len(rows)) > 0.1
    kept[1000:1300] = False
    table[kept].to_csv(log := tmp_path / "motion capture.csv", index=False)
    flags = "--observation-columns", "joint*", "--observed", "0-5", "--env", ENV
    cache = "--cache", robot.folder / "cache", "--workers", 1, "--json"
    page = tmp_path / "page.html"
    status, out, _ = cli("trace", robot.folder, log, *flags, *cache, "--report", page)
    result = json.loads(out)
    assert (status, result["licensees"]) == (1, ["bolt"])
    assert result["rows_per_step"] == pytest.approx(2.4, abs=0.05)
    assert result["simulator_code"]["sha256"] in page.read_text()
    again = json.loads(cli(*shlex.split(result["command"])[1:], *cache)[1])
    assert again["matches"] == result["matches"] and again["commitment_checked"]


def test_the_rate_that_the_times_state_is_used_if_it_fits(robot):
    def rate(times_per_row):
        episodes = recorded(robot.angles)
        log = [Trajectory(x, x[:, :0], times=times_per_row * np.arange(len(x))) for x in episodes]
        return align(Trajectories(log, observations_only=True), robot.angles, time_step=0.02).rate

    assert rate(20 / 0.7) == pytest.approx(0.7, abs=1e-9)  # in milliseconds
    assert rate(1) == pytest.approx(0.7, abs=0.01)  # a row counter


@pytest.mark.parametrize("speed", [0.93, 0.97, 1.04, 1.09])
def test_a_periodic_gait_is_not_taken_for_a_rate_that_skips_whole_periods(speed):
    """The simulated robots' gaits differ in period, and the recorded robot has a single one."""

    def gait(period, steps):
        phase = 2 * np.pi * np.arange(steps)[:, None] / period + np.arange(3)
        return np.sin(phase) + 0.3 * np.sin(2 * phase)

    reference = [gait(period, 1000) for period in np.linspace(6.6, 7.4, 8)]
    recording = align(log_of([gait(7 / speed, 1200)]), reference, time_step=None)
    assert recording.rate == pytest.approx(1 / speed, rel=0.02)


class Clumsy(Puppet):
    """It earns nothing once an action strays from the owner's, but its episode goes on."""

    def __init__(self, owner, tolerance):
        super().__init__(steps=30)
        self.owner = owner
        self.tolerance = tolerance

    def step(self, action):
        error = np.abs(action - self.owner.act(self.observe()[None])[0]).max()
        observation, _, *rest = super().step(action)
        return observation, float(error <= self.tolerance), *rest


@pytest.mark.parametrize(("tolerance", "halvings"), [(np.inf, 0), (1e-4, 3)])
def test_trial_codes_are_weakened_if_they_ruin_the_return(robot, tolerance, halvings):
    environment = open_environment(partial(Clumsy, robot.owner, tolerance))
    simulator = tracing.Simulator.of(load_mark_key(robot.folder), environment, [0], "")
    reference = {"returns": np.full(8, 30.0), "lengths": np.full(8, 30)}
    strength = decoder.trial_strength(simulator, reference, decoder.SETTINGS, Seed(0))
    assert strength == decoder.SETTINGS.trial_strength / 2**halvings


def test_a_large_error_in_one_basis_direction_does_not_hide_the_code(monkeypatch):
    """Such an error is what another robot's masses and motors add to the predicted shifts."""
    rng = np.random.default_rng(0)
    features = rng.standard_normal((2000, 32))
    code = rng.standard_normal((32, 12))
    shifts = features @ code + features[:, :1] * rng.normal(0, 30, 12)
    outputs = torch.from_numpy(np.c_[features, shifts].T[None])
    monkeypatch.setattr(decoder, "_forward", lambda *_: outputs)
    estimate = decoder.Decoder({}, [features], directions=32).estimate([features])
    assert codes.cosines(estimate, code[None])[0] > 0.8


@pytest.mark.parametrize(
    ("more", "words"),
    [
        ({"observed": "0-4"}, "has 6 observation columns"),
        ({"observed": "0-4,15"}, "has 15 observations"),
        ({"observed": "0-4,4"}, "twice"),
        ({"observed": "5-0"}, "'5-0'"),
        ({"observed": "hip"}, "'hip'"),
        ({"observed": [-1]}, "'-1'"),
        ({"observed": "0-999999"}, "over 256"),
        ({"observed": None}, "Add --observed"),
        ({"env": "Pendulum-v1"}, "observes 15 values"),
        ({"env": None}, "--env"),
        ({"env_kwargs": {"steps": 3}}, "too short"),
    ],
)
def test_a_mistake_in_the_options_is_refused(robot, more, words):
    with pytest.raises(InputError, match=words):
        robot.trace(robot.angles, **more)


@pytest.mark.parametrize("rows", [np.ones((500, JOINTS)), np.eye(JOINTS)])
def test_a_recording_without_motion_is_refused(robot, rows):
    with pytest.raises(InputError, match="shows no motion"):
        robot.trace([rows])
