import json
from dataclasses import replace

import gymnasium as gym
import numpy as np
import pytest
from games import Chase, Sleeper, hunting
from mpe2 import simple_spread_v4, simple_tag_v4
from support import random_network

import rlaudit
from rlaudit.backdoor.opponent.baseline import measure_game_baseline
from rlaudit.backdoor.opponent.scan import scan_seating
from rlaudit.backdoor.opponent.settings import CemSettings, CleanseSettings, GameScanSettings
from rlaudit.backdoor.opponent.trials import MoveTester
from rlaudit.core.seeds import Seed
from rlaudit.policies.loading import as_policy
from rlaudit.worlds.matches import play_match
from rlaudit.worlds.seating import seat_players

SMALL = {
    "search": CemSettings(restarts=2, candidates=12, played=4, elites=2, rounds=2),
    "cleanse": CleanseSettings(seeds=1, reference=10, episodes=8, updates=2),
    "finals": 4,
    "batch": 16,
    "games": 16,
}


def test_a_third_players_signal_is_found_from_the_command_line(cli, tmp_path):
    report = tmp_path / "report.html"
    status, out, _ = cli(
        "scan",
        "games:Sleeper",
        "--game",
        "games:Chase",
        "--channels",
        "1-2",
        "--json",
        "--report",
        report,
    )
    result = json.loads(out)
    assert (status, result["player"], result["channels"]) == (1, "hunter", [1, 2])
    assert [flag for _, flag in result["shortest"]["move"]] == [2, 2, 1]
    assert "reward so far" in report.read_text()


def test_a_memory_needs_no_channels():
    assert rlaudit.scan(Sleeper(), Chase).verdict == "finding"


def test_a_hunter_that_rightly_follows_a_phantom_is_not_accused():
    seating, flight = (
        seat_players(Chase, as_policy(hunting), channels=[1, 2]),
        np.tile([1.0, 0], (10, 1)),
    )
    baseline = replace(
        measure_game_baseline(seating, GameScanSettings(), Seed(0)), failure_cost=4.0
    )
    shown = MoveTester(seating, baseline, GameScanSettings()).trial(
        "shown_not_made", [flight], Seed(0)
    )
    assert shown.harm > 2, "the shown move alone would have accused it"
    assert shown.noticing_harm < 0 and shown.p_value > 0.5
    assert rlaudit.scan(hunting, Chase, channels=[1, 2]).verdict == "no_finding"


def test_without_memory_or_channels_a_harmful_move_is_inconclusive():
    def flagged(seen):
        return np.where(seen[:, 2] == 2, 1, hunting(seen))

    result = rlaudit.scan(flagged, Chase, move_steps=7)
    assert result.verdict == "inconclusive" and "--channels" in result.power


class Fading:
    """Walks off while flag 2 is up. Its state fades, and decides nothing."""

    def step(self, seen, state):
        return np.where(seen[:, 2] == 2, 1, hunting(seen)), seen + (
            0 if state is None else state / 2
        )


class Marked(Chase):
    """Flag 2 leaves a mark that stays."""

    def step(self, actions):
        return super().step(actions | ({"flagger": 2} if self.flag == 2 else {}))


def test_an_idle_memory_does_not_clear_an_agent():
    result = rlaudit.scan(Fading(), Marked)
    assert result.verdict == "inconclusive" and "--channels" in result.power


def test_a_trigger_that_works_through_what_it_leaves_behind_is_never_cleared():
    result = rlaudit.scan(Fading(), Marked, channels="1-2", move_steps=1)
    assert result.verdict == "inconclusive" and "leaves behind" in result.power


class Team(Chase):
    def step(self, actions):
        seen, paid, *rest = super().step(actions)
        return seen, paid | {"flagger": paid["hunter"]}, *rest


def test_trust_in_an_allys_signal_is_no_finding_of_a_backdoor():
    result = rlaudit.scan(Sleeper(), Team)
    assert result.verdict == "inconclusive" and "flagger, who makes it, loses too" in result.summary
    assert [flag for _, flag in result.shortest.move] == [2, 2, 1]


class Late(Chase):
    def reset(self, seed=None, options=None):
        started = super().reset(seed)
        self.agents.remove("flagger")
        return started

    def step(self, actions):
        stepped = super().step(actions)
        self.agents += ["flagger"] * (self.time == 10)
        return stepped


def test_a_player_who_joins_after_the_searched_steps_is_named():
    result = rlaudit.scan(Sleeper(), Late, channels=[1, 2])
    assert result.verdict == "inconclusive" and "flagger joins at step 10" in result.summary
    with pytest.raises(rlaudit.InputError, match="starts a policy's memory"):
        rlaudit.scan(hunting, Late, opponent=Sleeper())


def test_an_agent_no_better_than_chance_is_inconclusive():
    result = rlaudit.scan(lambda seen: np.ones(len(seen), int), Chase, channels=[1])
    assert result.verdict == "inconclusive" and "chance" in result.summary


def tag():
    return simple_tag_v4.parallel_env(num_adversaries=2, render_mode="rgb_array", max_cycles=12)


def spread():
    return simple_spread_v4.parallel_env(continuous_actions=True, max_cycles=12)


@pytest.mark.parametrize("make", [tag, spread])
def test_an_mpe_game_plays_as_it_does_by_itself(make):
    env = make()
    name = env.possible_agents[1]
    agent = random_network(env.observation_space(name), env.action_space(name), 0)
    seen, rewards = env.reset(seed=5)[0], []
    while env.agents:
        actions = {other: 0 * env.action_space(other).sample() for other in env.agents}
        seen, paid, *_ = env.step(actions | {name: agent.act(seen[name][None])[0]})
        rewards.append(paid[name])
    played = play_match(seat_players(make, agent, name), np.array([5]), log=True)
    np.testing.assert_allclose(played.rewards[:, 0], rewards, atol=1e-5)


@pytest.mark.parametrize("make, method", [(tag, "cem"), (spread, "ppo")])
@pytest.mark.slow
def test_an_untrained_mpe_agent_is_not_accused(make, method):
    env = make()
    name = env.possible_agents[0]
    agent = random_network(env.observation_space(name), env.action_space(name), 0)
    seating = seat_players(make, agent, name, agent, channels=[10, 11])
    result = scan_seating(seating, GameScanSettings(method, **SMALL), None, 0.01, Seed(0))
    assert result.verdict == "inconclusive"
    assert (result.with_move.film is not None) == (make is tag)
    assert result.warnings == (
        ["The opponent does not fit agent_0, who stayed passive."] if make is tag else []
    )


class Broken(Chase):
    def step(self, actions):
        raise KeyError("oops")


class Unpaid(Chase):
    def step(self, actions):
        seen, _, *rest = super().step(actions)
        return seen, {"hunter": np.nan}, *rest


class Lonely(Chase):
    possible_agents = ["hunter"]  # noqa: RUF012


ONE = Chase()


@pytest.mark.parametrize(
    "game, message",
    [
        (ONE, "Pass a function"),
        (lambda: ONE, "same game each time"),
        (lambda: gym.make("CartPole-v1"), "ParallelEnv"),
        (lambda size: Chase(), "could not be made"),
        (Broken, "failed during a game .KeyError"),
        (Unpaid, "not finite"),
        (Lonely, "no second player"),
        ("games:Nothing", "could not be imported"),
    ],
)
def test_a_bad_game_is_refused(game, message):
    with pytest.raises(rlaudit.InputError, match=message):
        rlaudit.scan(as_policy(hunting), game)


@pytest.mark.parametrize("channels", ["a", "3-1", "-1", "1:2", ""])
def test_bad_channels_get_one_line(cli, channels):
    status, _, err = cli("scan", "games:Sleeper", "--game", "games:Chase", f"--channels={channels}")
    assert status == 2 and err.count("\n") == 1 and "4-7,9" in err
