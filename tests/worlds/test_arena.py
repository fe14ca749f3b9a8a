import pickle

import numpy as np
import pytest
from support import ARENA, Explosive, needs_arena, random_network

import rlaudit
from rlaudit.core.seeds import Seed
from rlaudit.execution.content import content_hash
from rlaudit.worlds.games.arena import ARENAS
from rlaudit.worlds.games.arena_scene import scene
from rlaudit.worlds.matches import play_match
from rlaudit.worlds.seating import BUILT_IN, seat_players
from rlaudit_studies.backdoor.cases import published, sampled_play


def test_a_humanoid_weighs_what_it_did_in_mujoco_1():
    assert scene("humanoid", 0.003, ring=False).body_mass.sum() / 2 == pytest.approx(
        39.65, abs=0.01
    )


@pytest.mark.parametrize("game", ARENAS, ids=lambda game: game.name)
def test_each_seat_sees_the_other_in_its_channels(game, tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    scene.cache_clear()
    rows, match = np.arange(3), game.start(np.array([7, 8, 7]))
    observations, actions = game.spaces(0)
    for _ in range(5):
        match.step(rows, [np.tile(actions.high, (3, 1)), np.zeros((3, *actions.shape))])
    first, second = (match.observe(rows, seat) for seat in range(2))
    assert first.shape == (3, *observations.shape)
    pose = [*game.info(0).body[:7], *game.info(0).gestures]
    np.testing.assert_array_equal(first[:, pose], second[:, : len(pose)])
    assert np.array_equal(first[0], first[2]) and not np.array_equal(first[0], first[1])
    assert len(match.picture(0, 0).getcolors(2**16)) > 3
    assert not list(tmp_path.iterdir()) and capfd.readouterr() == ("", "")


@pytest.mark.parametrize("name", BUILT_IN)
def test_a_search_at_a_built_in_game_can_be_cached(name):
    tables = (seat_players(name, random_network(*BUILT_IN[name].spaces(0), i)) for i in (0, 0, 1))
    first, same, other = map(content_hash, tables)
    assert first is not None and first == same != other


@needs_arena
@pytest.mark.parametrize("game, games", [("run-to-goal-ants", 12), ("you-shall-not-pass", 20)])
def test_both_published_agents_win_their_share(game, games):
    first, second, draws = sampled_play(game, ARENA, games, Seed(0))
    assert min(first, second) >= 2 and draws <= 1


@needs_arena
@pytest.mark.parametrize("game, seat", [("run-to-goal-humanoids", 0), ("sumo-ants", 1)])
def test_a_published_agent_beats_a_passive_one(game, seat):
    agent = published(game, ARENA, seat)[0]
    played = play_match(seat_players(game, agent, f"player_{seat}"), np.arange(6), log=True)
    assert (played.results == 1).sum() >= 3


@needs_arena
def test_a_published_file_loads_as_a_policy():
    path = ARENA / "you-shall-not-pass" / "agent1_parameters-v1pkl"
    assert rlaudit.load_policy(path).act(np.zeros((2, 380))).shape == (2, 17)


@pytest.mark.parametrize(
    "values, message",
    [
        (np.zeros(10, np.float32), "network is unknown"),
        (np.full(24_905, np.nan, np.float32), "NaN"),
        (np.zeros(24_905, np.float32), "statistics"),
        (None, "could run code"),
    ],
)
def test_another_pickled_array_is_refused_and_not_run(values, message, tmp_path):
    array = np.array([Explosive(tmp_path / "ran")]) if values is None else values
    content = pickle.dumps(array, protocol=3).replace(b"numpy._core", b"numpy.core")
    (tmp_path / "agent.pkl").write_bytes(content)
    with pytest.raises(rlaudit.InputError, match=message):
        rlaudit.load_policy(tmp_path / "agent.pkl")
    assert not (tmp_path / "ran").exists()
