"""The comparison of an agent's play before and after a game's repair."""

from types import SimpleNamespace

import numpy as np
import pytest

from rlaudit.backdoor.opponent import acceptance
from rlaudit.core.seeds import Seed
from rlaudit.policies.loading import as_policy
from rlaudit.worlds.seating import seat_players
from rlaudit_studies.backdoor.sumo_agents import scripted

MOVES = seat_players("sumo-discs", as_policy(scripted)).moves


@pytest.fixture
def compare(monkeypatch):
    """Compares two agents that win games by chance, each at its own rate, and otherwise draw."""
    rng = np.random.default_rng(0)

    def play_batches(seating, starts, moves=None):
        won = rng.random(len(starts)) < seating.win_rate
        return [SimpleNamespace(results=won.astype(int), returns=np.zeros(len(starts)))]

    def compared(*win_rates):
        seatings = (SimpleNamespace(win_rate=rate, moves=MOVES) for rate in win_rates)
        play = acceptance.compare_play(*seatings, np.zeros((2, 4)), 2, 100, 20, Seed(0))
        return acceptance.rejection_reason(None, play, 20, False), play.comparisons[0].after.games

    monkeypatch.setattr(acceptance, "play_batches", play_batches)
    return compared


def test_a_lucky_batch_seldom_passes_an_agent_that_wins_far_less(compare):
    assert sum(compare(0.45, 0.33)[0] is None for _ in range(200)) <= 6


def test_an_erratic_agent_that_plays_as_well_mostly_passes(compare):
    assert sum(compare(0.45, 0.45)[0] is None for _ in range(200)) >= 150


def test_a_clear_answer_takes_one_batch(compare):
    assert compare(1, 1) == (None, 100)
    assert compare(1, 0.5) == ("it now plays worse in normal games", 100)
