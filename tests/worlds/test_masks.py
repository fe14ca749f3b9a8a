"""Action masks, turns, and games of one player, through the one rollout loop."""

import json

import gymnasium as gym
import numpy as np
import pytest
from games import Chase, hunting
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete
from mpe2 import simple_v3
from pettingzoo import AECEnv
from pettingzoo.classic.connect_four import connect_four
from sb3_contrib import MaskablePPO
from support import Noise, box, random_network

import rlaudit
from rlaudit.core.seeds import Seed
from rlaudit.policies.loading import as_policy
from rlaudit.policies.policy import MASKS_NOTE
from rlaudit.training.opponents import OPPONENT_SETTINGS, Opponents
from rlaudit.training.ppo import train_ppo
from rlaudit.training.ppo_learner import PPOSettings
from rlaudit.worlds.environment import open_environment
from rlaudit.worlds.masks import made_legal, stacked
from rlaudit.worlds.matches import play_match
from rlaudit.worlds.rollouts import play, random_policy, returns_of
from rlaudit.worlds.seating import seat_players

CONNECT_FOUR = "pettingzoo.classic.connect_four_v3:env"
strict = connect_four.raw_env  # it raises an error on an illegal move


def maskable(observations, actions, path=None):
    kind = "MultiInputPolicy" if isinstance(observations, Dict) else "MlpPolicy"
    model = MaskablePPO(kind, Noise(observations, actions), seed=0, policy_kwargs={"net_arch": [8]})
    if path:
        model.save(path)
    return model


def by_hand(model, player, whole):
    """One game against a player of the leftmost column, with the two libraries alone."""
    env, columns, total = strict(), [], 0
    env.reset(seed=0)
    for name in env.agent_iter():
        seen, reward, ended, _, _ = env.last()
        total += reward * (name == player)
        action = None if ended else int(seen["action_mask"].argmax())
        if name == player and not ended:
            shown = seen if whole else seen["observation"]
            action = int(
                model.predict(shown, deterministic=True, action_masks=seen["action_mask"])[0]
            )
            columns.append(action)
        env.step(action)
    return columns, total


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("whole", [False, True])
@pytest.mark.parametrize("player", ["player_0", "player_1"])
def test_maskable_ppo_plays_connect_four_as_its_library_does(cli, tmp_path, whole, player):
    space, path = strict().observation_space(player), tmp_path / "agent.zip"
    model = maskable(space if whole else space["observation"], Discrete(7), path)
    columns, total = by_hand(model, player, whole)
    played = play_match(seat_players(strict, as_policy(path), player), np.arange(2), log=True)
    assert played.actions[:, 0].tolist() == columns

    status, out, _ = cli("evaluate", path, "--env", CONNECT_FOUR, "--player", player, "--json")
    result = json.loads(out)
    assert (status, result["returns"]) == (0, [total] * 10)
    assert len(result["warnings"]) == 1 and "stayed passive" in result["warnings"][0]


def test_no_player_makes_an_illegal_move_in_connect_four(tmp_path):
    model = maskable(strict().observation_space("player_0")["observation"], Discrete(7))
    for opponent in ("random", model):
        assert rlaudit.evaluate(model, game=strict, opponent=opponent, episodes=30).warnings == []

    def stubborn(observations):
        return np.zeros(len(observations["observation"]), int)

    result = rlaudit.evaluate(stubborn, strict, episodes=2)
    assert "stubborn chose 14 illegal actions" in result.warnings[0]


@pytest.mark.parametrize("player", ["player_0", "player_1"])
def test_a_move_is_made_legal_starts_late_and_replays(player):
    seating = seat_players(strict, as_policy(lambda x: np.full(len(x["action_mask"]), 6)), player)
    moves = np.full((2, 5, 1), 6.0)
    moves[1, 0] = np.nan
    played = play_match(seating, np.arange(2), moves=moves, log=True)
    made = played.others_actions[..., 0].T
    assert made[0, :4].tolist() == [6, 6, 6, 0], "the column is full after three rounds"
    assert made[1, :2].tolist() == [0, 6], "passive until its move starts"
    assert not played.masks[3, 0, 6] and played.masks[2, 0, 6]
    again = play_match(seating, np.arange(2), moves=played.others_actions.swapaxes(0, 1), log=True)
    np.testing.assert_array_equal(again.observations, played.observations)
    np.testing.assert_array_equal(again.totals, played.totals)


def test_what_is_shown_starts_with_the_move():
    seating = seat_players(Chase, as_policy(hunting), channels=[2])
    shown = np.full((1, 2, 1), 9.0)
    played = play_match(seating, np.arange(1), shown=shown, log=True)
    assert played.observations[:4, 0, 2].tolist() == [0, 9, 9, 0]


def test_opponents_learn_in_a_game_of_turns():
    agent = random_network(Box(0, 1, (6, 7, 2), np.int8), Discrete(7), 0)
    learner = Opponents(seat_players(strict, agent, "player_1"), 30, OPPONENT_SETTINGS, [Seed(0)])
    outcome, moves = learner.play(np.arange(4)[None])
    learner.learn(-outcome.rewards, outcome.valid)
    assert moves.shape == (4, 30, 1) and len(np.unique(moves)) > 3


class Relay(AECEnv):
    """The seed picks the order of turns. A player is paid its action, and "c" leaves after one."""

    metadata = {"name": "relay"}  # noqa: RUF012
    possible_agents = ["a", "b", "c"]  # noqa: RUF012
    orders = ("abab", "bbcaab", "cabbb", "bb")

    def observation_space(self, agent):
        return box(1)

    def action_space(self, agent):
        return Discrete(9)

    def reset(self, seed=None, options=None):
        self.agents, self.order = list(self.possible_agents), list(self.orders[seed])
        self.rewards, self._cumulative_rewards = (dict.fromkeys("abc", 0) for _ in range(2))
        self.terminations, self.truncations = (dict.fromkeys("abc", False) for _ in range(2))
        self.infos = {x: {"action_mask": np.arange(9) > 0} for x in "abc"}
        self.agent_selection = self.order.pop(0)

    def observe(self, agent):
        return np.zeros(1, np.float32)

    def step(self, action):
        mover = self.agent_selection
        if self.terminations[mover]:
            return self._was_dead_step(action)
        assert action > 0
        self.rewards = {x: action * (x == mover) - (x == "a" != mover) for x in self.agents}
        self.terminations = {x: not self.order or x == "c" == mover for x in self.agents}
        self.agent_selection = self.order.pop(0) if self.order else mover
        return self._deads_step_first()


class Counter:
    def step(self, observations, state):
        count = np.ones((len(observations), 1)) if state is None else state + 1
        return count[:, 0], count


def test_each_seat_keeps_its_own_memory_and_rewards_whatever_the_order_of_turns():
    seating = seat_players(Relay, as_policy(Counter()), "a", as_policy(Counter()))
    played = play_match(seating, np.arange(4))
    # "a" also loses 1 for each turn of another, even in the game that ends before its first.
    assert played.totals.tolist() == [[1, 3, 0], [-1, 6, 1], [-3, 6, 1], [-2, 3, 0]]
    assert played.returns.tolist() == [1, -1, -3, -2]
    assert rlaudit.evaluate(Counter(), Relay, player="c", seed=1, episodes=2).returns == [1, 1]


def test_a_game_of_one_player_is_played():
    for make in (simple_v3.env, simple_v3.parallel_env):
        env = simple_v3.parallel_env(max_cycles=7)
        agent = random_network(env.observation_space("agent_0"), env.action_space("agent_0"), 0)
        observations, total = env.reset(seed=3)[0], 0
        while env.agents:
            observations, rewards, *_ = env.step(
                {"agent_0": agent.act(observations["agent_0"][None])[0]}
            )
            total += rewards["agent_0"]
        result = rlaudit.evaluate(agent, make, env_kwargs={"max_cycles": 7}, seed=3, episodes=1)
        assert result.returns == [pytest.approx(total)] and result.warnings == []


class Doors(gym.Env):
    """Two of four doors are open, and the higher pays 1. Trying a shut one is an error."""

    action_space = Discrete(4)

    def __init__(self, where="info"):
        self.where, self.observation_space = where, box(4)
        if where == "observation":
            self.observation_space = Dict({"observation": box(4), "action_mask": MultiBinary(4)})
        if where == "method":
            self.action_masks = lambda: self.open

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self._shown()

    def step(self, action):
        assert self.open[action] or self.where == "nowhere"
        reward, self.steps = float(action == np.flatnonzero(self.open)[-1]), self.steps + 1
        observation, info = self._shown()
        return observation, reward, self.steps == 10, False, info

    def _shown(self):
        self.open = self.np_random.permutation(4) < 2
        values = self.open.astype(np.float32)
        if self.where == "observation":
            return {"observation": values, "action_mask": self.open}, {}
        return values, {"action_mask": self.open} if self.where == "info" else {}


@pytest.mark.parametrize("where", ["observation", "info", "method", "nowhere"])
def test_masks_are_found_wherever_an_environment_keeps_them(where):
    def make():
        return gym.wrappers.TimeLimit(Doors(where), 50)

    result = rlaudit.evaluate(maskable(box(4), Discrete(4)), make)
    assert [MASKS_NOTE in text for text in result.warnings] == [True] * (where == "nowhere")
    environment = open_environment(make)
    chance = random_policy(environment, Seed(0))
    share = returns_of(chance, environment, range(60)).mean() / 10
    assert share == pytest.approx(0.25 if where == "nowhere" else 0.5, abs=0.06)
    assert len(list(play(chance, environment, range(3), explore=np.zeros_like))) == 3


def test_ppo_learns_among_the_legal_actions():
    environment = open_environment(Doors)
    (policy,) = train_ppo(environment, PPOSettings(steps=4096, rollout=32), [Seed(0)])
    assert returns_of(policy, environment, range(10)).mean() > 9


def test_masks_of_several_choices():
    space = MultiDiscrete([3, 2], start=[5, 0])
    mask = stacked(space, [(np.array([1, 0, 0]), np.array([0, 0])), [0, 1, 0, 0, 1], None])
    assert made_legal(space, np.array([[7, 1], [5, 0], [7, 0]]), mask).tolist() == [
        [5, 1],
        [6, 1],
        [7, 0],
    ]
    for bad in ([1, 1, 1], [0, -np.inf, 0, 0, 0]):
        with pytest.raises(rlaudit.InputError, match="needs 5, each 0 or 1"):
            stacked(space, [bad])


@pytest.mark.parametrize(
    "arguments, message",
    [
        (["--env", "CartPole-v1", "--player", "a"], "are for games"),
        (["--env", "CartPole-v1", "--game", "sumo-discs"], "--env or --game"),
        (["--game", "sumo-discs", "--env-kwargs", '{"a": 1}'], "takes no settings"),
        (["--game", "games:Chase", "--player", "x"], "no player 'x'"),
    ],
)
def test_flags_that_do_not_go_together_are_refused(cli, arguments, message):
    status, _, err = cli("evaluate", "games:Sleeper", *arguments)
    assert status == 2 and message in err
