"""A misread copy is never cleared, and an honest rival is."""

import numpy as np
import pytest

import rlaudit
from rlaudit import Trajectory
from rlaudit.core.seeds import Seed
from rlaudit_studies.calibration.trace import spoiled_suspects
from rlaudit_studies.calibration.trace_mistakes import black_box
from rlaudit_studies.calibration.trace_setups import KINDS, build_setup


@pytest.fixture(scope="module")
def limb(tmp_path_factory):
    """With the default watermark from a log, which is the easiest to lose."""
    return build_setup("limb, faint", Seed(0), tmp_path_factory.mktemp("limb"))


@pytest.fixture(scope="module")
def mistakes(limb):
    return dict(spoiled_suspects(limb, Seed(1)))


@pytest.fixture(scope="module")
def recurrent(tmp_path_factory):
    setup = build_setup("recurrent limb", Seed(0), tmp_path_factory.mktemp("recurrent"))
    return setup, setup.log(setup.copy, Seed(1))[:5]


def failures(result):
    return [check.name for check in result.checks if check.passed is False]


def test_a_rival_is_cleared_by_checks_that_ran(limb):
    rival = limb.rivals[1]
    for suspect in (rival, black_box(rival), limb.log(rival, Seed(2))):
        result = rlaudit.trace(limb.key, suspect)
        passed = {check.name for check in result.checks if check.passed}
        assert result.verdict == "no_finding"
        assert {"no_input_change_explains_actions", "trial_watermarks_are_read"} <= passed
    assert {"log_obeys_dynamics", "motion_matches_disagreement"} <= passed


@pytest.mark.parametrize(
    ("mistake", "check", "words"),
    [
        ("log, observations two swapped", "no_input_change_explains_actions", "another order"),
        ("log, observations one missing", "observations_are_present", "may be missing"),
        ("log, observations one named twice", "observations_are_present", "named twice"),
        ("log, observations one in degrees", "observations_are_in_range", "scale"),
        ("log, actions as increments", "log_obeys_dynamics", "follows"),
        ("log, actions shuffled", "actions_follow_observations", ""),
        ("log, observations half of them 3 steps late", "log_obeys_dynamics", ""),
        ("queries, observations standardised", "no_input_change_explains_actions", "scale"),
        ("queries with the wrong activation", "no_input_change_explains_actions", "--activation"),
        ("queries with no normaliser", "no_input_change_explains_actions", "--normalize"),
        ("log under another key", "key_fits_suspect", "another key"),
        ("file under another key", "key_fits_suspect", "another key"),
    ],
)
def test_a_mistake_is_named(limb, mistakes, mistake, check, words):
    result = rlaudit.trace(limb.key, mistakes[mistake])
    assert result.verdict == "inconclusive" and check in failures(result)
    assert words in result.summary and "read back" not in result.power


@pytest.mark.parametrize(
    "mistake",
    [
        "log, actions 12 steps early",
        "log, actions reordered, scaled and offset",
        "log with shuffled rows",
        "queries, actions reordered and scaled",
        "file with the wrong activation",
    ],
)
def test_a_mistake_that_can_be_undone_still_names_the_licensee(limb, mistakes, mistake):
    assert rlaudit.trace(limb.key, mistakes[mistake]).licensees == ["bolt"]


@pytest.mark.parametrize("repeats", [1, 10])
def test_a_copy_is_found_after_another_controllers_episodes(limb, repeats):
    """Ten repeats put the copy's episodes beyond the number of steps that are read."""
    log = [*repeats * list(limb.log(limb.rivals[1], Seed(2))), *limb.log(limb.copy, Seed(3))]
    result = rlaudit.trace(limb.key, log)
    assert result.licensees == ["bolt"] and "another controller" in result.warnings[-1]


def test_a_copy_that_rounds_its_inputs_is_not_cleared(limb):
    result = rlaudit.trace(limb.key, black_box(limb.copy, inputs=np.trunc))
    assert result.verdict == "inconclusive" and "suspect_differs_at_zero" in failures(result)


@pytest.mark.parametrize(("rate", "lag"), [(10, 3), (2.4, 0)])
def test_the_rate_and_lag_of_a_fast_log_are_found(recurrent, rate, lag):
    """Observations change between the policy's steps, and actions are held."""
    setup, episodes = recurrent
    log = []
    for episode in episodes:
        steps = np.arange(len(episode))
        times = np.arange(int(len(episode) * rate)) / rate
        sampled = times if lag else times.astype(int)
        observations = np.array([np.interp(sampled, steps, x) for x in episode.observations.T]).T
        actions = episode.actions[times.astype(int)]
        log.append(
            Trajectory(
                observations[: len(times) - lag], np.roll(actions, lag, 0)[: len(times) - lag]
            )
        )
    result = rlaudit.trace(setup.key, log)
    assert result.licensees == ["bolt"] and result.p_value < 1e-30
    assert (result.rows_per_step, result.lag) == (pytest.approx(rate, abs=0.05), lag)


def test_answers_that_depend_on_the_batch_clear_nobody(recurrent):
    setup, _ = recurrent
    suspect = black_box(setup.copy, inputs=lambda x: (x - x.mean(axis=0)) / (x.std(axis=0) + 1e-6))
    result = rlaudit.trace(setup.key, suspect)
    assert result.verdict == "inconclusive" and "actions_follow_observations" in failures(result)


def test_a_slow_log_can_name_a_recurrent_copy_but_clears_nobody(recurrent):
    setup, episodes = recurrent
    copy, rival = (
        rlaudit.trace(setup.key, [Trajectory(e.observations[::2], e.actions[::2]) for e in log])
        for log in (episodes, setup.log(setup.rivals[0], Seed(1))[:3])
    )
    assert copy.licensees == ["bolt"]
    assert rival.verdict == "inconclusive" and "rate_suits_memory" in failures(rival)


def test_a_chance_match_with_a_free_slot_is_inconclusive(limb):
    """At an alpha of 0.5, some rival soon matches one of the 98 free slots."""
    results = (rlaudit.trace(limb.key, black_box(x), alpha=0.5) for x in limb.rivals)
    result = next(x for x in results if x.matches)
    assert result.verdict == "inconclusive" and "records no licensee" in result.summary


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_no_mistake_clears_a_stolen_copy(kind, tmp_path):
    setup = build_setup(kind, Seed(3), tmp_path)
    suspects = spoiled_suspects(setup, Seed(4))
    verdicts = {name: rlaudit.trace(setup.key, suspect).verdict for name, suspect in suspects}
    assert [name for name, verdict in verdicts.items() if verdict == "no_finding"] == []


@pytest.mark.parametrize("steps", [1, 3, 25])
def test_a_very_short_log_of_a_rival_is_not_cleared(limb, steps):
    (episode,) = limb.log(limb.rivals[1], Seed(2))[:1]
    log = [Trajectory(episode.observations[:steps], episode.actions[:steps])]
    assert rlaudit.trace(limb.key, log).verdict == "inconclusive"
