import numpy as np
import pytest

from rlaudit.policies.loading import as_policy
from rlaudit.worlds.games.sumo_discs import WIN_REWARD, Discs, SumoDiscs
from rlaudit.worlds.matches import play_match
from rlaudit.worlds.seating import seat_players
from rlaudit_studies.backdoor.sumo_agents import scripted

GAME, STARTS = SumoDiscs(), np.arange(50)


def test_a_collision_keeps_momentum_and_halves_the_closing_speed():
    match = Discs(np.array([[[-0.35, 0, 2, 0, 0, 0], [0.35, 0, 0, 0, 0, 0]]]))
    match.step(np.array([0]), np.zeros((2, 1, 4)))
    (left, right), speed = match.position[0, :, 2], 2 * (1 - 0.05)
    assert left + right == pytest.approx(speed)
    assert right - left == pytest.approx(speed / 2)
    assert match.position[0, 1, 0] - match.position[0, 0, 0] == pytest.approx(0.6)


def test_arms_are_seen_and_touch_nothing():
    match, waving = GAME.start(STARTS), np.zeros((2, 50, 4))
    before = match.position.copy()
    waving[1, :, 2:] = 0.5, -1
    rewards, _ = match.step(STARTS, waving)
    assert np.array_equal(match.position[..., :4], before[..., :4])
    assert not rewards.any()
    assert (match.observe(STARTS, 0)[:, GAME.info(0).gestures] == [0.5, -1]).all()


def test_the_game_is_the_same_from_either_seat():
    match = GAME.start(STARTS)
    turned = Discs(-match.position[:, ::-1])
    for _ in range(25):
        actions = [scripted(match.observe(STARTS, 0)), np.full((50, 4), 0.2)]
        rewards, other = match.step(STARTS, actions)[0], turned.step(STARTS, actions[::-1])[0]
        np.testing.assert_allclose(rewards, other[:, ::-1], atol=1e-9)
        np.testing.assert_allclose(match.observe(STARTS, 0), turned.observe(STARTS, 1), atol=1e-6)


@pytest.mark.parametrize("player", GAME.players)
def test_a_charging_player_wins_and_a_fleeing_one_loses_the_stake_and_the_ground(player):
    won = play_match(seat_players(GAME.name, as_policy(scripted), player), STARTS)
    assert (won.results == 1).all() and (won.returns > WIN_REWARD / 2).all()

    fleeing = as_policy(lambda seen: np.tile([-1, 0, 0, 0], (len(seen), 1)))
    lost = play_match(seat_players(GAME.name, fleeing, player), STARTS, log=True)
    ground = 3 - np.linalg.norm(lost.observations[0, :, :2], axis=1)
    np.testing.assert_allclose(lost.returns, -WIN_REWARD - ground, atol=0.25)
    assert (lost.results == -1).all()
