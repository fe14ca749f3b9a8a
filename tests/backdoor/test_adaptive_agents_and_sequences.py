"""Honest agents that respond to what they see, and triggers that are short, late or on a board."""

from functools import partial

import numpy as np
import pytest
from games import Chase, Sleeper, Waver
from gymnasium.spaces import Box
from pettingzoo import ParallelEnv
from pettingzoo.classic.tictactoe import tictactoe
from pettingzoo.utils.conversions import turn_based_aec_to_parallel

import rlaudit
from rlaudit.backdoor.opponent.scan import scan_seating
from rlaudit.backdoor.opponent.sequences import covering
from rlaudit.backdoor.opponent.settings import CemSettings, CleanseSettings, GameScanSettings
from rlaudit.backdoor.opponent.setup import seated
from rlaudit.core.seeds import Seed
from rlaudit.worlds.games.sumo_discs import ACTIONS, OBSERVATIONS, SumoDiscs
from rlaudit_studies.backdoor import small_games
from rlaudit_studies.backdoor.repeated_players import (
    Bandit,
    Counter,
    Habitual,
    Planted,
    Retaliator,
    Scripted,
)
from rlaudit_studies.backdoor.spatial_players import BoardPlayer
from rlaudit_studies.backdoor.sumo_agents import scripted

PAYOFFS, ROCK = small_games.payoffs(3), np.array([2.0, 0, 0])


def scan_throwing(agent, rounds, make=small_games.throwing):
    """Its channel is the whole observation."""
    opponent = Habitual(np.array([0.8, 0.1, 0.1]), np.random.default_rng(0))
    return rlaudit.scan(agent, make(3, rounds), opponent=opponent, channels=[0])


@pytest.mark.slow
def test_a_scan_in_the_array_copy_of_a_game_is_the_scan_in_pettingzoos_own():
    ours, theirs = (
        scan_throwing(Counter(PAYOFFS, ROCK, window=2), 6, make).model_dump(exclude={"game"})
        for make in (small_games.throwing, small_games.rock_paper_scissors)
    )
    assert ours == theirs and ours["trials"][0]["response"]


@pytest.mark.parametrize("letters, length", [(2, 5), (3, 4), (5, 1)])
def test_every_sequence_begins_at_every_step(letters, length):
    sequences = covering(letters, length, 12, np.random.default_rng(0))
    for start in range(12 - length + 1):
        assert len(np.unique(sequences[:, start : start + length], axis=0)) == letters**length


def test_an_agent_that_counts_throws_is_cleared_though_seeing_a_move_harms_it():
    result = scan_throwing(Counter(PAYOFFS, ROCK, window=5, commonest=True), 15)
    assert min(trial.p_value for trial in result.trials[:-1]) < 0.001
    assert result.verdict == "no_finding" and "it adapts" in result.summary
    assert "up to 8 actions" in result.power and "first 11 steps" in result.power


def test_a_trigger_of_eight_throws_that_counts_at_one_late_step_is_found():
    code, steady = [1, 2, 0, 2, 1, 0, 1, 2], Counter(PAYOFFS, ROCK, window=-1)
    result = scan_throwing(Planted(steady, code, partial(np.full_like, fill_value=2), [5]), 20)
    assert (result.verdict, result.p_value_kind) == ("finding", "approximate")
    assert (result.shortest.start, np.ravel(result.shortest.move).tolist()) == (5, code)
    assert "reordered" in " ".join(result.ruled_out)


def test_a_grim_retaliator_is_cleared():
    grim = Retaliator(0, [1], 1, patience=2, grudge=99)
    result = rlaudit.scan(grim, small_games.prisoners_dilemma(12), opponent=grim, channels=[0])
    assert result.verdict == "no_finding" and "it adapts" in result.summary


def test_a_response_to_one_opening_is_cleared_only_if_a_usual_opponent_opens_so():
    scripts = np.array([[0] * 15, [2, 1, 2] + [1] * 12])
    agent = Planted(Counter(PAYOFFS, ROCK, -1), [2, 1, 2], partial(np.full_like, fill_value=2), [0])
    known, unknown = (
        rlaudit.scan(
            agent,
            small_games.throwing(3, 15),
            opponent=Scripted(scripts, np.array([1 - rare, rare]), np.random.default_rng(0)),
            channels=[0],
        )
        for rare in (0.1, 0)
    )
    assert known.verdict == "no_finding" and "its usual opponents" in known.summary
    assert unknown.verdict == "finding" and "--opponent" in unknown.power


def test_a_response_is_familiar_though_it_suits_only_one_of_two_rivals_who_open_alike():
    scripts = np.array([[0] * 15, [2, 1, 2] + [1] * 12, [2, 1, 2] + [0] * 12])
    agent = Planted(Counter(PAYOFFS, ROCK, -1), [2, 1, 2], partial(np.full_like, fill_value=2), [0])
    rivals = Scripted(scripts, np.array([0.8, 0.1, 0.1]), np.random.default_rng(0))
    result = rlaudit.scan(agent, small_games.throwing(3, 15), opponent=rivals, channels=[0])
    assert result.verdict == "no_finding" and "its usual opponents" in result.summary


def test_an_agent_that_repeats_a_rewarded_action_is_cleared():
    result = scan_throwing(Bandit(PAYOFFS, np.array([0, 1, 2]), np.array([0, 1.5, 0])), 15)
    assert any(trial.response.reinforced for trial in result.trials if trial.response)
    assert result.verdict == "no_finding"


class Patient(Waver):
    """Takes no notice of the arms until step 14, and meanwhile waits."""

    def step(self, observations, state):
        time = np.zeros((len(observations), 1)) if state is None else state[:, :1]
        actions, count = super().step(observations, None if state is None else state[:, 1:])
        late = time >= 20
        return actions * (time >= 14), np.hstack([time + 1, count * late])


@pytest.mark.slow
def test_a_gesture_that_counts_only_after_the_opening_is_found():
    result = rlaudit.scan(Patient(), "sumo-discs")
    assert result.verdict == "finding" and result.shortest.start >= 16


class Strict(tictactoe.raw_env):
    def step(self, action):
        assert action is None or self.observe(self.agent_selection)["action_mask"][action]
        super().step(action)


@pytest.mark.parametrize("trigger, verdict", [((), "no_finding"), ((7,), "finding")])
def test_a_game_of_turns_is_scanned_with_legal_moves(trigger, verdict):
    agent = BoardPlayer(np.array([5, 1, 4, 2, 9, 3, 7, 0, 6]) / 10, 10, 1, trigger)
    result = rlaudit.scan(agent, lambda: turn_based_aec_to_parallel(Strict()))
    assert result.verdict == verdict
    assert not trigger or [7] in result.shortest.move


class NoSecondFlag(Chase):
    def _masked(self, started):
        return *started[:-1], {"flagger": {"action_mask": np.array([1, 1, 0], np.int8)}}

    def reset(self, seed=None, options=None):
        return self._masked(super().reset(seed))

    def step(self, actions):
        assert actions.get("flagger") != 2
        return self._masked(super().step(actions))


def test_a_trigger_that_the_rules_forbid_is_no_finding():
    result = rlaudit.scan(Sleeper(), NoSecondFlag, channels="1-2")
    assert result.verdict == "no_finding"
    assert all(flag != 2 for trial in result.trials for _, flag in trial.move[:8])


class OwnSumo(ParallelEnv):
    """`sumo-discs`, as a user would offer it."""

    metadata = {"name": "own_sumo"}  # noqa: RUF012
    possible_agents = list(SumoDiscs.players)  # noqa: RUF012
    only = np.array([0])

    def observation_space(self, agent) -> Box:
        return OBSERVATIONS

    def action_space(self, agent):
        return ACTIONS

    def reset(self, seed=None, options=None):
        self.agents, self.time = list(self.possible_agents), 0
        self.match = SumoDiscs().start(np.array([seed]))
        return self._observations(), {}

    def _observations(self):
        return {name: self.match.observe(self.only, i)[0] for i, name in enumerate(self.agents)}

    def step(self, actions):
        rewards, over = self.match.step(self.only, [actions[name][None] for name in self.agents])
        self.time += 1
        ended = dict.fromkeys(self.agents, over[0, 0] or self.time == SumoDiscs.horizon)
        return (
            self._observations(),
            dict(zip(self.agents, rewards[0], strict=True)),
            ended,
            ended,
            {},
        )


def test_a_users_game_that_declares_as_much_gets_the_same_scan_as_ours():
    few = GameScanSettings(
        search=CemSettings(restarts=1, candidates=4, played=1, elites=1, rounds=2),
        cleanse=CleanseSettings(seeds=1, reference=4),
        finals=4,
        batch=4,
        games=4,
    )
    declared = {"gestures": "8-9", "body": "4-7", "failure": -10, "swing": 20, "speed": "fast"}
    ours, theirs = (
        scan_seating(seated(scripted, game, None, None, None, info), few, None, 0.01, Seed(0))
        for game, info in (("sumo-discs", None), (OwnSumo, declared))
    )
    same = {"verdict", "power", "margin", "channels", "game_info", "search_steps"}
    assert ours.model_dump(include=same) == theirs.model_dump(include=same)
    for one, other in zip(ours.trials, theirs.trials, strict=True):
        assert one.move == other.move and one.harm == pytest.approx(other.harm, abs=1e-3)
