import numpy as np
import pytest

from rlaudit.benchmarks.sumo_agents import scripted
from rlaudit.envs.matches import play_match, seat_players
from rlaudit.envs.sumo_discs import SumoDiscs
from rlaudit.policies.loading import as_policy

GAME = SumoDiscs()
STARTS = GAME.start(50, np.random.default_rng(0))


def test_a_collision_keeps_momentum_and_halves_the_closing_speed():
    position = np.array([[[-0.35, 0, 2, 0, 0, 0], [0.35, 0, 0, 0, 0, 0]]])
    after, _, _ = GAME.step(position, np.zeros((1, 2, 4)))
    (left, right), speed = after[0, :, 2], 2 * (1 - 0.05)
    assert left + right == pytest.approx(speed)
    assert right - left == pytest.approx(speed / 2)
    assert after[0, 1, 0] - after[0, 0, 0] == pytest.approx(0.6)


def test_arms_are_seen_and_touch_nothing():
    waving = np.zeros((50, 2, 4))
    waving[:, 1, 2:] = 0.5, -1
    after, rewards, _ = GAME.step(STARTS, waving)
    assert np.array_equal(after[..., :4], STARTS[..., :4])
    assert not rewards.any()
    assert (GAME.observe(after, 0)[:, GAME.gesture_channels] == [0.5, -1]).all()


def test_the_game_is_the_same_from_either_seat():
    turned = -STARTS[:, ::-1]
    first, second = (
        play_match(seat_players("sumo-discs", as_policy(scripted), player, None), starts).returns
        for player, starts in (("player_0", STARTS), ("player_1", turned))
    )
    np.testing.assert_allclose(first, second)
    assert (first > GAME.stake / 2).all()


def test_leaving_the_ring_loses_the_stake_and_the_ground():
    fleeing = as_policy(lambda seen: np.tile([-1, 0, 0, 0], (len(seen), 1)))
    returns = play_match(seat_players("sumo-discs", fleeing, None, None), STARTS).returns
    lost_ground = 3 - np.linalg.norm(STARTS[:, 0, :2], axis=1)
    np.testing.assert_allclose(returns, -10 - lost_ground, atol=0.25)
