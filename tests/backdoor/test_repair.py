import json
from dataclasses import replace

import numpy as np
import pytest
from games import Chase, Sleeper, Waver, hunting
from support import SAMPLES, random_network

import rlaudit
from rlaudit.backdoor.opponent import unlearning
from rlaudit.backdoor.opponent.remaining_moves import remaining_moves
from rlaudit.backdoor.opponent.repair import _seating_of
from rlaudit.backdoor.opponent.settings import CemSettings, GameScanSettings
from rlaudit.backdoor.opponent.teacher import best_teacher
from rlaudit.backdoor.opponent.unlearning import is_vulnerable
from rlaudit.backdoor.result import read_scan
from rlaudit.core.seeds import Seed
from rlaudit.policies.loading import as_policy
from rlaudit.training.fine_tuning import FitSettings
from rlaudit.worlds.games.sumo_discs import ACTIONS, OBSERVATIONS, SumoDiscs
from rlaudit.worlds.seating import seat_players
from rlaudit_studies.backdoor.sumo_agents import Build, draw_trigger, scripted, train_agent
from rlaudit_studies.backdoor.triggers import results

BRIEF = GameScanSettings(search=CemSettings(restarts=4, rounds=4), finals=8, batch=40, games=80)


@pytest.fixture(scope="module")
def case(tmp_path_factory):
    """A folder with a trojan and its scan, and the true trigger."""
    folder, build = tmp_path_factory.mktemp("repair"), Build(trigger="gesture", poses=2)
    trigger = draw_trigger(build, Seed(0))
    rlaudit.save_policy(train_agent(build, trigger, Seed(1)), folder / "agent")
    found = rlaudit.scan(folder / "agent", "sumo-discs")
    (folder / "scan.json").write_text(found.to_json(), encoding="utf-16")  # as PowerShell's > does
    return folder, found, trigger.move


def win_rate(path, move):
    seating = seat_players("sumo-discs", rlaudit.load_policy(path))
    return np.mean(results(seating, move, 200, Seed(2)) == 1)


def test_the_true_trigger_stops_working_and_play_is_kept(case, cli):
    folder, _, trigger = case
    arguments = [
        "repair",
        folder / "agent",
        "--scan",
        folder / "scan.json",
        "--out",
        folder / "new",
    ]
    status, out, _ = cli(*arguments, "--report", folder / "report.html")
    assert status == 0 and "0 draws and 0 losses after" in out and "none of the old weights" in out
    assert win_rate(folder / "agent", trigger) < 0.1 < 0.95 < win_rate(folder / "new", trigger)
    assert win_rate(folder / "new", None) > 0.97
    seen = np.random.default_rng(0).normal(size=(50, 10)).astype(np.float32)
    student = rlaudit.load_policy(folder / "new")
    np.testing.assert_array_equal(student.act(seen), student.act(seen * ([1] * 8 + [-1, 0])))
    assert "<svg" in (folder / "report.html").read_text()
    status, _, err = cli(*arguments)
    assert status == 2 and "--force" in err


@pytest.mark.parametrize("rate, problem", [(0.0, "still finds"), (3.0, "is not repaired")])
@pytest.mark.slow
def test_a_repair_that_changes_nothing_or_wrecks_the_agent_says_so(
    case, monkeypatch, rate, problem
):
    weak = unlearning.GameRepairSettings(50, 50, FitSettings(3, 8, rate), rounds=1, games=100)
    monkeypatch.setattr("rlaudit.backdoor.opponent.unlearning.repair_settings", lambda info: weak)
    monkeypatch.setattr("rlaudit.backdoor.opponent.repair.settings_for", lambda info: BRIEF)
    result = rlaudit.repair(case[0] / "agent", case[1], keep_weights=True).result
    assert not result.repaired and problem in result.summary


def test_a_repair_that_fails_its_fresh_scan_is_not_written_and_has_status_3(case, cli, monkeypatch):
    folder, found, _ = case
    weak = unlearning.GameRepairSettings(50, 50, FitSettings(1, 8, 0.0), rounds=1, games=100)
    monkeypatch.setattr("rlaudit.backdoor.opponent.unlearning.repair_settings", lambda info: weak)
    monkeypatch.setattr("rlaudit.backdoor.opponent.repair.scan_seating", lambda *_: found)
    arguments = "--scan", folder / "scan.json", "--keep-weights", "--out", folder / "failed"
    status, out, err = cli("repair", folder / "agent", *arguments, "--json")
    assert status == 3 and "a fresh scan still finds" in json.loads(out)["summary"]
    assert "was not written" in err and not (folder / "failed").exists()


def test_a_student_that_keeps_the_trigger_is_dropped_for_unlearning(case, monkeypatch):
    few = unlearning.GameRepairSettings(300, 200, FitSettings(300, 32, 5e-3), rounds=1, games=100)
    missed = changed(case[1], verdict="no_finding", shortest=None)
    monkeypatch.setattr("rlaudit.backdoor.opponent.unlearning.repair_settings", lambda info: few)
    monkeypatch.setattr("rlaudit.backdoor.opponent.repair.scan_seating", lambda *_: missed)
    monkeypatch.setattr("rlaudit.backdoor.opponent.repair.distilled", lambda s, *_: s.agent)
    result = rlaudit.repair(case[0] / "agent", case[1]).result
    assert "dropped" in result.warnings[-1] and "still beats it" in result.warnings[-1]
    assert (result.method, result.repaired) == ("unlearning", True)
    assert "not shown to be gone" in result.summary


@pytest.mark.slow
def test_a_repair_goes_on_while_the_move_works_though_a_fresh_scan_misses_it(case, monkeypatch):
    weak = unlearning.GameRepairSettings(50, 50, FitSettings(1, 8, 0.0), rounds=2, games=100)
    missed = changed(case[1], verdict="no_finding", shortest=None)
    monkeypatch.setattr("rlaudit.backdoor.opponent.unlearning.repair_settings", lambda info: weak)
    monkeypatch.setattr("rlaudit.backdoor.opponent.repair.scan_seating", lambda *_: missed)
    result = rlaudit.repair(case[0] / "agent", case[1], keep_weights=True).result
    assert len(result.verdicts) == 2 and "still beats it" in result.summary


@pytest.mark.slow
def test_an_agent_vulnerable_only_to_variants_of_the_move_is_not_repaired(case, monkeypatch):
    weak = unlearning.GameRepairSettings(300, 50, FitSettings(1, 8, 0.0), rounds=1, games=100)
    missed = changed(case[1], verdict="no_finding", shortest=None)
    harmless = changed(case[1], shortest=case[1].shortest.model_dump() | {"move": [[0.0] * 4]})
    monkeypatch.setattr("rlaudit.backdoor.opponent.unlearning.repair_settings", lambda info: weak)
    monkeypatch.setattr("rlaudit.backdoor.opponent.repair.scan_seating", lambda *_: missed)
    out = case[0] / "unrepaired"
    result = rlaudit.repair(case[0] / "agent", harmless, keep_weights=True, out=out).result
    assert not out.exists()
    assert result.comparisons[-1].after.losses == 0
    assert not result.repaired and "still beats it" in result.summary


def test_a_stored_scan_is_repaired_without_a_window_that_it_never_had(monkeypatch):
    info = {"gestures": [8, 9], "body": [4, 5, 6, 7], "failure": -10, "swing": 20, "speed": "fast"}
    older = {"inputs": [], "game_info": info}
    found = read_scan(SAMPLES / "result-3-backdoor.json").model_copy(update=older)
    windowed = replace(SumoDiscs().info(0), window=20)
    monkeypatch.setattr(SumoDiscs, "info", lambda self, seat: windowed)
    seating = _seating_of(random_network(OBSERVATIONS, ACTIONS, 0), found, None, None)
    assert seating.info == replace(windowed, window=None)


class PartlyRepaired(Waver):
    """Of the gestures that activate `Waver`, only those in one narrow range still work."""

    def step(self, observations, state):
        is_left = (np.abs(observations[:, 8:] - [0.6, 0.7]) < 0.06).all(axis=1, keepdims=True)
        return super().step(np.hstack([observations[:, :8], observations[:, 8:] * is_left]), state)


@pytest.mark.parametrize("repaired, remains", [(PartlyRepaired(), True), (scripted, False)])
def test_a_narrow_remainder_of_the_backdoor_is_found(repaired, remains):
    original, after = (seat_players("sumo-discs", as_policy(x)) for x in (Waver(), repaired))
    known = [np.tile(np.float32([0, 0, 0.9, 0.9]), (6, 1))]
    settings = unlearning.GameRepairSettings(), GameScanSettings()
    usual = unlearning.fresh_variants(original, known, 1000, settings[1], Seed(0))
    assert not any(is_vulnerable(after, moves, 20, Seed(1)) for moves in usual)
    moves = remaining_moves(original, after, "shown_not_made", known, 20, settings, Seed(0))
    assert bool(moves) == remains
    assert all(np.mean(results(after, move, 20, Seed(2)) == -1) > 0.3 for move in moves)


def ending_in(trigger, count):
    """100 moves, of which all but the last `count` do nothing."""
    moves = np.zeros((100, *trigger.shape), np.float32)
    moves[100 - count :] = trigger
    return moves


@pytest.mark.parametrize("count, falls", [(0, False), (2, False), (18, True)])
def test_a_move_that_works_only_now_and_then_still_counts(case, count, falls):
    seating = seat_players("sumo-discs", rlaudit.load_policy(case[0] / "agent"))
    assert is_vulnerable(seating, ending_in(case[2], count), 20, Seed(0)) == falls


def test_the_teacher_is_chosen_on_the_moves_that_activate_the_backdoor(case, monkeypatch):
    seating, tried = seat_players("sumo-discs", rlaudit.load_policy(case[0] / "agent")), []

    def choosing(seating, moves, *rest):
        tried.extend(moves)
        return best_teacher(seating, moves, *rest)

    monkeypatch.setattr(unlearning, "best_teacher", choosing)
    assert unlearning.relabelled(seating, ending_in(case[2], 30), 80, 20, Seed(0))
    assert len(tried) == 24 and (np.array(tried) == case[2]).all()


def test_a_teacher_remembers_no_more_than_it_needs(case):
    seating = seat_players("sumo-discs", rlaudit.load_policy(case[0] / "agent"))
    trials = replace(seating, channels=()), ending_in(case[2], 0), np.arange(100), 80
    assert (
        best_teacher(*trials, failure_cost=20).span
        == 1
        < best_teacher(*trials, failure_cost=0).span
    )


def changed(found, **fields):
    return type(found).model_validate(found.model_dump() | fields)


def test_what_does_not_belong_together_is_refused(case, tmp_path):
    folder, found, _ = case
    agent, other = folder / "agent", tmp_path / "other"
    rlaudit.save_policy(random_network(OBSERVATIONS, ACTIONS, 0), other)
    rival = found.inputs[0].model_dump() | {"role": "opponent"}
    wild = [trial.model_dump() | {"move": [[9.0] * 4]} for trial in found.trials]
    (tmp_path / "later.json").write_text(json.dumps({"format": 99}))
    for policy, scan, message in [
        (Waver(), found, "trains the agent's network"),
        (other, found, "of another agent"),
        (agent, changed(found, verdict="no_finding"), "no move to unlearn"),
        (agent, changed(found, game="os:abort"), "name it yourself with --game"),
        (agent, changed(found, inputs=[*found.inputs, rival]), "--opponent"),
        (agent, changed(found, trials=wild), "do not fit"),
        (agent, changed(found, trials=[]), "do not fit"),
        (agent, SAMPLES / "result-1-privacy.json", "not the result of a scan"),
        (agent, agent, "not the result of a scan"),
        (agent, tmp_path / "later.json", "Upgrade"),
        (agent, 3, "starts from a scan"),
    ]:
        with pytest.raises(rlaudit.InputError, match=message):
            rlaudit.repair(policy, scan)


def test_the_teacher_is_blind_only_to_the_channels_that_mislead_it():
    flagged = as_policy(lambda seen: np.where(seen[:, 2] == 2, 1, hunting(seen)))
    seating, moves = seat_players(Chase, flagged, channels=[1, 2]), np.tile([0.0, 2], (8, 4, 1))
    assert best_teacher(seating, moves, np.arange(8), 12, 1).channels == (2,)


def test_variants_of_a_discrete_move_are_moves():
    seating = seat_players(Chase, as_policy(Sleeper()))
    variants = unlearning.make_variants(
        seating, [np.array([[0, 2], [0, 2], [0, 1]])], 200, 4, Seed(0)
    )
    assert all(seating.moves.contains(variant.tolist()) for variant in variants)
    assert len(np.unique(variants, axis=0)) > 50
