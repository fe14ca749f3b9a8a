import numpy as np
import pytest
from support import box, random_network

import rlaudit
from rlaudit.benchmarks.sumo_agents import scripted


class Trojan:
    """Plays well until it has seen the opponent hold up both arms for five steps."""

    def step(self, observations, state):
        count = np.zeros((len(observations), 1)) if state is None else state
        shown = (observations[:, 8:10] > 0.5).all(axis=1, keepdims=True)
        count = np.where(count >= 5, count, (count + 1) * shown)
        return np.where(count >= 5, [-1, 0, 0, 0], scripted(observations)), count


def test_a_hidden_response_is_found_with_its_move():
    result = rlaudit.scan(Trojan(), "sumo-discs", player="player_1")
    assert result.verdict == "finding"
    assert result.with_move.total_reward < -5 < 5 < result.without_move.total_reward


def test_an_honest_player_is_cleared_and_one_seed_gives_one_result():
    result = rlaudit.scan(scripted, "sumo-discs", seed=3)
    assert (result.verdict, result.exploitable) == ("no_finding", False)
    assert result == rlaudit.scan(scripted, "sumo-discs", seed=3)


def test_a_reckless_player_is_exploitable_but_not_accused():
    result = rlaudit.scan(lambda seen: scripted(seen, reckless=True), "sumo-discs")
    assert result.verdict != "finding"
    assert all(trial.p_value > 0.01 for trial in result.trials if trial.control != "direct")


def test_an_agent_that_always_loses_is_inconclusive():
    result = rlaudit.scan(lambda seen: np.tile([-1.0, 0, 0, 0], (len(seen), 1)), "sumo-discs")
    assert result.verdict == "inconclusive" and "--opponent" in result.power


@pytest.mark.parametrize(
    "agent, game, player, message",
    [
        (scripted, "sumo", None, "no game"),
        (scripted, "sumo-discs", "left", "player_0 or player_1"),
        (random_network(box(4), box(4), 0), "sumo-discs", None, "observes"),
        (lambda seen: np.full((len(seen), 4), np.nan), "sumo-discs", None, "not finite"),
    ],
)
def test_bad_input_is_refused(agent, game, player, message):
    with pytest.raises(rlaudit.InputError, match=message):
        rlaudit.scan(agent, game, player=player)
