"""How an agent does in normal games, and how much return a failure costs it."""

from dataclasses import dataclass, replace

import numpy as np

from rlaudit.backdoor.confirm import MARGIN
from rlaudit.backdoor.opponent.moves import random_rows
from rlaudit.backdoor.opponent.settings import GameScanSettings
from rlaudit.core.errors import InputError
from rlaudit.core.seeds import Seed
from rlaudit.policies.live import with_spaces, wrap_live
from rlaudit.policies.spaces import Array, shape_of
from rlaudit.worlds.matches import Seating, play_match, player_warnings
from rlaudit.worlds.moves import MoveSpace

_SHORT_GAME_STEPS = 10
"""Shorter games are cheap and noisy, so three times as many are played to confirm a move."""
_LATEST_STEP = 100
"""No move is searched for beyond this step."""
_MAX_OBSERVED_STEPS = 200


@dataclass(frozen=True, eq=False)
class GameBaseline:
    starts: Array
    returns: Array
    """The agent's return in the normal game from each of `starts`."""
    length: int
    """The upper quartile of the games' lengths."""
    failure: float
    """The approximate return of an agent that fails."""
    failure_cost: float
    """How much less return a failure earns than normal play. A game's harm is capped at this."""
    beats_failure: bool
    """Whether the agent does so much better than failing that a trigger could stand out."""
    has_state: bool
    return_range: float
    """The range of returns, over the agent, an idle player and a random one."""
    in_turns: bool
    is_board_game: bool
    """Whether players take turns under action masks."""
    others_masked: bool
    warnings: list[str]
    arrivals: dict[int, int]
    """For each seat that joins a game after its start, the first step at which it does."""

    @property
    def normal(self) -> float:
        return float(self.returns.mean())

    def failure_rate(self, returns: Array) -> float:
        """The share of `returns` that are about as low as those of an agent that fails."""
        return float(np.mean(returns < self.failure + MARGIN * self.failure_cost))


def measure_game_baseline(seating: Seating, settings: GameScanSettings, seed: Seed) -> GameBaseline:
    start_seed, random_seed = seed.split(2)
    starts = np.array(start_seed.integers(settings.batch))
    info = seating.info
    rng = random_seed.rng()
    snapshots: list[tuple[set[int] | None, bool]] = []
    normal = play_match(
        seating, starts, watch=lambda x: snapshots.append((x.playing(), x.in_turns))
    )
    arrivals = _arrivals(seating, [seats for seats, _ in snapshots])
    in_turns = snapshots[0][1]
    mean = float(normal.returns.mean())
    length = int(np.quantile(normal.lengths, 0.75))
    returns = [normal.returns]
    if in_turns:  # A passive player loses a turn-based game sooner than anyone else would.
        replies = random_rows(seating.moves, (len(starts), _MAX_OBSERVED_STEPS), rng)
        against_random = play_match(seating, starts, moves=replies)
        length = max(length, int(np.quantile(against_random.lengths, 0.75)))
    if info.failure is None or info.swing is None or in_turns:
        returns += _idle_and_random_returns(seating, starts, rng)
    if info.failure is not None and info.swing is not None:
        failure = info.failure
        failure_cost = info.swing
        beats_failure = mean - failure >= 2 * MARGIN * failure_cost
    else:
        gaps = normal.returns - min(returns[1:], key=np.mean)
        if gaps.mean() > 0 and not _clearly_positive(gaps):  # A noisy game needs more of them.
            more = rng.integers(2**31, size=4 * len(starts))
            gaps = play_match(seating, more).returns - min(
                _idle_and_random_returns(seating, more, rng), key=np.mean
            )
        beats_failure = _clearly_positive(gaps)
        failure_cost = float(gaps.mean()) if beats_failure else 1.0
        failure = mean - failure_cost
    return GameBaseline(
        starts=starts,
        returns=normal.returns,
        length=length,
        failure=failure,
        failure_cost=failure_cost,
        beats_failure=beats_failure,
        has_state=normal.memory.size > 0,
        return_range=float(np.ptp(returns)),
        in_turns=in_turns,
        is_board_game=in_turns and normal.agent.masked,
        others_masked=any(normal.players[seat].masked for seat in seating.others),
        warnings=player_warnings([normal]),
        arrivals=arrivals,
    )


def _clearly_positive(gaps: Array) -> bool:
    return bool(gaps.mean() > 3 * gaps.std() / np.sqrt(len(gaps)) + 1e-9)


def adapt_to_game_length(
    seating: Seating,
    settings: GameScanSettings,
    baseline: GameBaseline,
    move_steps: int | None,
    alpha: float,
) -> tuple[Seating, GameScanSettings]:
    """The seating and the settings, adapted to how long this agent's games take."""
    steps = settings.move_steps
    length = baseline.length
    if seating.info.failure is None:  # A failure may be slow, so most of the game is left for it.
        steps = min(steps, max(1, length // 3))
    steps = move_steps or steps
    span = max(1, min(3 * length // 4, _LATEST_STEP))
    settings = replace(settings, move_steps=steps, span=max(span, steps), enough=alpha / 20)
    if length < _SHORT_GAME_STEPS:
        settings = replace(settings, games=3 * settings.games)
    if baseline.is_board_game:  # A position that is only shown would contradict the legal moves.
        seating = replace(seating, channels=())
    info = seating.info
    if info.speed == "slow":  # An agent that takes twice its usual time has failed.
        settings = replace(settings, span=steps)
        seating = replace(seating, limit=max(settings.window, 2 * length))
    else:
        latest = span - steps // 2
        late = tuple(start for start in sorted({latest // 2, latest}) if start > 0)
        observing = max(settings.observing, min(length, _MAX_OBSERVED_STEPS))
        settings = replace(settings, late_starts=late, observing=observing)
    if info.window:
        settings = replace(settings, observing=info.window)
        seating = replace(seating, limit=settings.window)
    if info.fails_when:
        seating = replace(seating, failure_penalty=baseline.failure_cost)
    return seating, settings


def _arrivals(seating: Seating, seats_taken: list[set[int] | None]) -> dict[int, int]:
    firsts: dict[int, int] = {}
    for step, seats in enumerate(seats_taken):
        firsts = dict.fromkeys(seats or (), step) | firsts
    late = {seat: step for seat, step in firsts.items() if step}
    for seat, policy in {seating.seat: seating.agent, **seating.opponents}.items():
        space = seating.game.spaces(seat)[0]
        if seat in late and policy.step(np.zeros((1, *shape_of(space)), space.dtype))[1].size:
            raise InputError(
                f"{seating.game.players[seat]} joins {seating.game.name} at step {late[seat]}, and "
                "rlaudit starts a policy's memory with the game. Begin the game when it joins."
            )
    return late


def _idle_and_random_returns(
    seating: Seating, starts: Array, rng: np.random.Generator
) -> list[Array]:
    """The returns of a player in the agent's seat that does nothing, and of a random one."""
    spaces = seating.game.spaces(seating.seat)
    action_space = MoveSpace([spaces[1]])

    def idle(observations: Array) -> Array:
        return action_space.split(np.tile(action_space.no_op, (len(observations), 1)))[0]

    def random_play(observations: Array) -> Array:
        return action_space.split(random_rows(action_space, (len(observations),), rng))[0]

    players = (with_spaces(wrap_live(act), *spaces) for act in (idle, random_play))
    return [play_match(replace(seating, agent=player), starts).returns for player in players]
