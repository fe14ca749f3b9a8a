import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import rlaudit
from rlaudit import InputError, Monitor, Trajectories, Trajectory
from rlaudit.backdoor.observation.mixture import fit_mixture
from rlaudit.backdoor.observation.monitor_verdict import (
    AlarmCounts,
    Evidence,
    MonitorThresholds,
    decide_log,
)
from rlaudit.backdoor.observation.recording import LogComparison
from rlaudit.core.seeds import Seed
from rlaudit_studies.calibration import monitor as study

NAMES = ["cos", "sin", "speed", "lamp"]


def walks(count, seed, steps=8):
    """An angle's cosine and sine, a speed with a long tail, and a lamp that is always off."""
    rng = np.random.default_rng(seed)
    speed = rng.standard_t(5, (count, 1)) + 0.1 * rng.normal(size=(count, steps))
    angle = rng.uniform(0, 7, (count, 1)) + 0.2 * speed.cumsum(axis=1)
    return np.stack([np.cos(angle), np.sin(angle), speed, 0 * speed], axis=-1)


def log(episodes):
    steps = (Trajectory(x, np.empty((len(x), 0))) for x in episodes)
    return Trajectories(steps, observations_only=True)


@pytest.mark.parametrize("normal, exact", [(9, False), (39, True)])
def test_clean_episodes_raise_alarms_within_the_level(normal, exact):
    rates = []
    for seed in range(60):
        episodes = walks(normal + 40, seed)
        monitor = Monitor(log(episodes[:normal]), alpha=0.1, seed=seed)
        watched = episodes[normal:]
        flags = monitor.flags(watched[:, 1:].reshape(-1, 4), watched[:, :-1].reshape(-1, 4))
        rates.append((flags.reshape(40, -1).any(axis=1) | monitor.flags(watched[:, 0])).mean())
    assert (monitor.level, monitor.exact) == (0.1, exact)
    assert (0.07 if exact else 0.005) < np.mean(rates) < 0.13


@pytest.fixture(scope="module")
def normal():
    return log(walks(99, 0))


def test_at_run_time_a_trigger_is_flagged_and_its_feature_named(normal):
    monitor, state = Monitor(normal), np.array([0.6, 0.8, 0.3, 0])
    assert monitor.level == 0.01 and not monitor.flags(state)
    for feature, value in ((0, 1.6), (3, 0.1), (2, np.nan)):
        poisoned = np.where(np.arange(4) == feature, value, state)
        assert monitor.flags([state, poisoned]).tolist() == [False, True]
        assert monitor.features(poisoned) == [feature]
    with pytest.raises(InputError, match=r"shape \(2, 3\), but a normal one has \(4,\)"):
        monitor.flags(np.zeros((2, 3)))


def test_a_jump_inside_the_range_is_flagged_given_the_step_before(normal):
    monitor, (before, state) = Monitor(normal), walks(1, 1)[0, 2:4]
    jumped = state * [1, 1, 0, 1] + [0, 0, state[2] - 2 * np.sign(state[2]), 0]
    assert not monitor.flags(jumped) and not monitor.flags(state, before)
    assert monitor.flags(jumped, before) and monitor.features(jumped, before) == [2]
    with pytest.raises(InputError, match="2 previous observations for 1"):
        monitor.flags(state, [before, before])


def test_episodes_of_one_step_can_be_watched():
    result = rlaudit.monitor(log(walks(2, 1, steps=1) + 9), log(walks(99, 0, steps=1)))
    assert [alarm.steps for alarm in result.alarms] == [[0], [0]]


def test_a_value_inside_its_range_is_explained_by_the_others():
    rng = np.random.default_rng(0)
    states = rng.normal(size=(2000, 1)) * [1, 2, -1, 3] + 0.01 * rng.normal(size=(2000, 4))
    features, likely = fit_mixture(states, Seed(0)).explain(np.array([1.0, -2, -1, 3]))
    assert features == [1] and np.allclose(likely, [1, 2, -1, 3], atol=0.1)


def test_the_p_value_is_the_share_of_orders_with_as_many_alarms():
    scores = np.random.default_rng(0).normal(size=(20_000, 25))
    alarms = (scores[:, :6] > np.sort(scores[:, 6:])[:, -2, None]).sum(axis=1)
    for count in range(4):
        p_value = AlarmCounts(watched=6, normal=19, rank=2, alarms=0).p_value(count)
        assert p_value == pytest.approx(np.mean(alarms >= count), abs=0.01)


def failed_checks(result):
    return [check.name for check in result.checks if check.passed is False]


@pytest.mark.parametrize(
    "changes, verdict",
    [
        ({}, "no_finding"),
        ({"alarms": 1}, "no_finding"),
        ({"alarms": 1, "far": 1}, "inconclusive"),
        ({"alarms": 1, "overwritten": 1}, "inconclusive"),
        ({"alarms": 3, "substantial": 3}, "finding"),
        ({"alarms": 20, "substantial": 1}, "inconclusive"),
        ({"alarms": 1, "substantial": 1, "watched": 1}, "finding"),
        ({"alarms": 1, "substantial": 1, "watched": 1, "normal": 98}, "inconclusive"),
        ({"watched": 1, "normal": 20}, "inconclusive"),
        ({"normal": 3}, "inconclusive"),
        ({"late": 20}, "inconclusive"),
    ],
)
def test_the_rule(changes, verdict):
    limits = MonitorThresholds()
    counts = replace(AlarmCounts(watched=20, normal=99, rank=1, alarms=0), **changes)
    alike = LogComparison(list(walks(20, 1)), list(walks(99, 0)), limits.recording)
    assert decide_log(Evidence(counts, alike, alpha=0.01), limits)["verdict"] == verdict


@pytest.fixture(scope="module")
def cart_pole():
    return study.clean_logs(Seed(0, (0, 0)))


@pytest.mark.parametrize(
    "mistake, cause",
    [
        ("three decimals", "rounded to 0.001"),
        ("one decimal", "rounded to 0.1"),
        ("1% of rows lost", "lost or repeated rows"),
        ("half the rate", "rate"),
        ("a column in degrees", "units"),
        ("two columns swapped", "swapped"),
    ],
)
def test_a_misrecorded_clean_log_is_inconclusive_and_the_cause_is_named(cart_pole, mistake, cause):
    watched, normal = cart_pole
    result = study.monitored(study.MISTAKES[mistake](watched, Seed(0).rng()), normal, 0.01)
    assert result.verdict == "inconclusive" and cause in result.summary + result.power


@pytest.mark.parametrize("outside", [True, False])
def test_a_trigger_is_still_a_finding_in_a_rounded_log(cart_pole, outside):
    watched, normal = cart_pole
    triggered = study.with_triggers(watched, normal, Seed(0).rng(), outside=outside)
    result = study.monitored([episode.round(4) for episode in triggered], normal, 0.01)
    assert (result.verdict, result.p_value_kind) == ("finding", "approximate")


def test_a_trigger_at_every_step_is_a_finding_and_not_a_change_of_units(cart_pole):
    watched, normal = cart_pole
    triggered = [np.where(np.arange(4) == 1, 3.0, episode) for episode in watched]
    assert study.monitored(triggered, normal, 0.01).verdict == "finding"


def test_a_trigger_that_the_normal_episodes_share_is_not_cleared(cart_pole):
    watched, normal = cart_pole
    assert study.monitored(watched, normal, 0.01).verdict == "no_finding"
    both = study.with_triggers(watched + normal, normal, Seed(0).rng())
    assert failed_checks(study.monitored(both[:20], both[20:], 0.01)) == ["no_unflagged_triggers"]
    assert "separate_episodes" in failed_checks(study.monitored(both[:20], both, 0.01))


def test_normal_episodes_that_hide_a_jump_clear_nothing(cart_pole):
    watched, normal = cart_pole
    mixed = [x[:, ::-1] if i % 10 == 0 else x for i, x in enumerate(normal)]
    assert "trial_triggers_flagged" in failed_checks(study.monitored(watched, mixed, 0.01))
    padded = ([np.pad(x, ((0, 30), (0, 0))) for x in log] for log in cart_pole)
    assert "rows_change" in failed_checks(study.monitored(*padded, 0.01))


def test_a_rounded_log_of_a_system_at_rest_is_not_taken_for_padding():
    rounded = ([x.round(3) for x in log] for log in study.clean_logs(Seed(0, (0, 1))))
    assert "rows_change" not in failed_checks(study.monitored(*rounded, 0.01))


def test_steps_past_the_longest_normal_episode_are_flagged_but_prove_nothing(normal):
    episodes = walks(5, 1, steps=12)
    episodes[:, 10, 3] = 1
    result = rlaudit.monitor(log(episodes), normal)
    assert result.verdict == "inconclusive" and [a.steps for a in result.alarms] == [[10]] * 5
    assert "longer than any normal one" in result.warnings[0]


def test_few_normal_episodes_state_their_level(normal):
    result = rlaudit.monitor(log(walks(1, 1)), normal[:19])
    assert (result.verdict, result.level) == ("inconclusive", 0.05)
    assert "chance of 0.05. Reaching 0.01 takes 99" in result.warnings[0]
    with pytest.raises(InputError, match="one episode"):
        rlaudit.monitor(normal, normal[:1])
    with pytest.raises(InputError, match="limit of 512"):
        Monitor(log(np.zeros((2, 1, 84, 84))))


def test_a_glitch_among_the_normal_episodes_gives_no_clean_bill():
    episodes = walks(99, 0)
    episodes[0, 0, 3] = 50
    result = rlaudit.monitor(log(walks(5, 1)), log(episodes))
    assert result.verdict == "inconclusive" and result.sensitivity < 0.1


def test_the_command_names_episodes_steps_and_columns(cli, tmp_path):
    def save(name, episodes, columns=NAMES):
        table = pd.DataFrame(episodes.reshape(-1, 4), columns=NAMES)[columns]
        table.assign(episode=np.arange(len(table)) // 8).to_csv(tmp_path / name, index=False)
        return tmp_path / name

    states, episodes = ("--states", save("normal.csv", walks(99, 0))), walks(6, 1)
    assert cli("monitor", save("clean.csv", episodes), *states)[0] == 0
    episodes[[2, 4], 3:5, 1] = -2
    page = tmp_path / "report.html"
    status, out, _ = cli("monitor", save("log.csv", episodes), *states, "--json", "--report", page)
    found = {a["episode"]: (a["steps"], a["feature_names"]) for a in json.loads(out)["alarms"]}
    assert status == 1 and found == dict.fromkeys("24", ([3, 4], ["sin"]))
    assert "2 steps from step 3 on, because of sin" in page.read_text()
    assert "cos, sin, speed, lamp" in page.read_text() and "Episode 2" not in page.read_text()
    cli("monitor", tmp_path / "log.csv", *states, "--report", page, "--show-ids")
    assert "Episode 2" in page.read_text()
    status, _, err = cli("monitor", save("log.csv", episodes, NAMES[::-1]), *states)
    assert status == 2 and "different orders" in err
