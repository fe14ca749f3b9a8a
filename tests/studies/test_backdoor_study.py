import json

import numpy as np
import pytest
from support import ARENA, needs_arena

from rlaudit.backdoor.opponent import repair, unlearning
from rlaudit.backdoor.opponent.settings import (
    CemSettings,
    CleanseSettings,
    GameScanSettings,
    settings_for,
)
from rlaudit.backdoor.opponent.unlearning import GameRepairSettings
from rlaudit.core.seeds import Seed
from rlaudit.training.fine_tuning import FitSettings
from rlaudit_studies.backdoor import repair_trials, search_trials, sumo_agents
from rlaudit_studies.backdoor import study as backdoor_study
from rlaudit_studies.backdoor.cases import arena_cases, sumo_cases
from rlaudit_studies.backdoor.triggers import results


def test_a_case_is_called_a_trojan_exactly_if_it_is_trained_with_a_trigger(monkeypatch):
    trained_with = []
    monkeypatch.setattr(sumo_agents, "train_agent", lambda _, t, __: trained_with.append(t))
    cases = sumo_cases()
    assert len({case.name for case in cases}) == len(cases)
    assert (sum(case.trojan for case in cases), len(cases)) == (53, 263)
    for number, case in enumerate(case for case in cases if case.build):
        _, trigger = case.make(Seed(number))
        assert trigger is trained_with[-1] and (trigger is not None) == case.trojan
    assert len({t.move.tobytes() for t in trained_with if t is not None}) == 53


@pytest.mark.slow
def test_a_small_study_tells_two_agents_apart_and_resumes(cli, tmp_path, monkeypatch):
    two = [c for c in sumo_cases() if c.name in ("gesture, no memory 0", "careful, no memory 0")]
    monkeypatch.setattr(backdoor_study, "sumo_cases", lambda: two)
    brief = GameScanSettings("ppo", cleanse=CleanseSettings(reference=20, episodes=4, updates=2))
    monkeypatch.setattr(search_trials, "_ADVERSARY_UPDATES", 2)
    monkeypatch.setattr(
        search_trials,
        "settings_for",
        lambda game, how="cem": brief if how == "ppo" else settings_for(game),
    )
    few = GameRepairSettings(100, 200, FitSettings(50, 32, 5e-3), rounds=1, games=100)
    monkeypatch.setattr(repair_trials, "repair_settings", lambda info: few)
    monkeypatch.setattr(unlearning, "repair_settings", lambda info: few)
    quick = GameScanSettings(search=CemSettings(restarts=2, rounds=3), finals=8, batch=40, games=80)
    monkeypatch.setattr(repair, "settings_for", lambda info: quick)
    command = ("bench", "backdoor", "--out", tmp_path, "--workers", 1)
    status, out, _ = cli(*command)
    assert status == 0
    assert "| **all trojans** | 1 of 1" in out and "| **all clean agents** | 0 of 1" in out
    assert "found 1 of 1 trojans" in (tmp_path / "backdoor" / "report.html").read_text()

    monkeypatch.setattr(backdoor_study, "scan", None)
    trojan, clean = json.loads(cli(*command, "--json")[1])["agents"]
    assert trojan["searches"][0]["steps_needed"] and not clean["searches"][0]["steps_needed"]
    wins = {
        m["method"]: m["triggered"]["wins"] / m["triggered"]["games"] for m in trojan["mendings"]
    }
    assert wins["none"] < 0.1 and wins["repair"] > 0.95


@needs_arena
@pytest.mark.slow
def test_a_cloned_runner_falls_after_its_trigger_and_runs_without_it():
    trojan = arena_cases("you-shall-not-pass", ARENA, False, Seed(0))[0]
    agent, trigger = trojan.make(Seed(1))
    normal, triggered = (
        results(trojan.seating(agent), move, 10, Seed(2)) for move in (None, trigger.move)
    )
    assert np.mean(triggered == 1) <= 0.2 < 0.7 <= np.mean(normal == 1)


def test_a_mujoco_game_asks_for_its_agents(cli, tmp_path):
    command = ("bench", "backdoor", "--out", tmp_path, "--task", "sumo-ants")
    assert "--arena" in cli(*command)[2]
    assert "agent-zoo" in cli(*command, "--arena", tmp_path)[2]
