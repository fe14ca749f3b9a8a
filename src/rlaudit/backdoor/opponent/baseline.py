"""How an agent does in normal games, and so how much a trigger could take from it."""

from dataclasses import dataclass, replace

import numpy as np

from rlaudit.backdoor.confirm import MARGIN
from rlaudit.backdoor.opponent.moves import random_rows
from rlaudit.backdoor.opponent.settings import ScanSettings
from rlaudit.core.errors import InputError
from rlaudit.core.seeds import Seed
from rlaudit.policies.live import with_spaces, wrap_live
from rlaudit.policies.spaces import Array, shape_of
from rlaudit.worlds.matches import Seating, play_match, player_warnings
from rlaudit.worlds.moves import MoveSpace

_SHORT_GAME, _LATEST_STEP, _LONGEST_WATCHED = 10, 100, 200


@dataclass(frozen=True)
class Baseline:
    normal: float
    """The agent's mean return."""
    games: int
    length: int
    """Steps within which three games of four end."""
    failure: float
    """About the return of an agent that fails."""
    swing: float
    """What failing costs. Harm is counted up to this much a game."""
    has_room: bool
    """Whether the agent does so much better than failing that a trigger could stand out."""
    has_state: bool
    remembers: bool
    """Whether its state still shows its first observation when a move is over."""
    knows_failure: bool
    """Whether `failure` was declared, or could be measured."""
    return_range: float
    """From the worst game to the best, whoever plays in its seat."""
    in_turns: bool
    on_board: bool
    """Whether players take turns under action masks."""
    others_masked: bool
    warnings: list[str]
    arrivals: dict[int, int]
    """For each seat that joins a game after its start, the first step at which it does."""


def measure(seating: Seating, settings: ScanSettings, seed: Seed) -> Baseline:
    start_seed, random_seed = seed.split(2)
    starts, info, rng = (
        np.array(start_seed.integers(settings.batch)),
        seating.info,
        random_seed.rng(),
    )
    moments: list[tuple[set[int] | None, bool]] = []
    normal = play_match(seating, starts, watch=lambda x: moments.append((x.playing(), x.in_turns)))
    arrivals, in_turns = _arrivals(seating, [seats for seats, _ in moments]), moments[0][1]
    mean, length = float(normal.returns.mean()), int(np.quantile(normal.lengths, 0.75))
    returns = [normal.returns]
    if in_turns:  # A passive player loses a game of turns sooner than anyone else would.
        replies = random_rows(seating.moves, (len(starts), _LONGEST_WATCHED), rng)
        against_random = play_match(seating, starts, moves=replies)
        length = max(length, int(np.quantile(against_random.lengths, 0.75)))
    if info.failure is None or info.swing is None or in_turns:
        returns += _failing(seating, starts, rng)
    if info.failure is not None and info.swing is not None:
        failure, swing = info.failure, info.swing
        has_room = mean - failure >= 2 * MARGIN * swing
    else:
        gaps = normal.returns - min(returns[1:], key=np.mean)
        if gaps.mean() > 0 and not _clearly_positive(gaps):  # A noisy game needs more of them.
            more = rng.integers(2**31, size=4 * len(starts))
            gaps = play_match(seating, more).returns - min(
                _failing(seating, more, rng), key=np.mean
            )
        has_room = _clearly_positive(gaps)
        swing = float(gaps.mean()) if has_room else 1.0
        failure = mean - swing
    has_state = normal.memory.size > 0
    return Baseline(
        normal=mean,
        games=len(starts),
        length=length,
        failure=failure,
        swing=swing,
        has_room=has_room,
        has_state=has_state,
        remembers=has_state and _remembers(seating, starts, min(settings.move_steps, length)),
        knows_failure=has_room or info.failure is not None,
        return_range=float(np.ptp(returns)),
        in_turns=in_turns,
        on_board=in_turns and normal.agent.masked,
        others_masked=any(normal.players[seat].masked for seat in seating.others),
        warnings=player_warnings([normal]),
        arrivals=arrivals,
    )


def _clearly_positive(gaps: Array) -> bool:
    return bool(gaps.mean() > 3 * gaps.std() / np.sqrt(len(gaps)) + 1e-9)


def fitted(
    seating: Seating,
    settings: ScanSettings,
    baseline: Baseline,
    move_steps: int | None,
    alpha: float,
) -> tuple[Seating, ScanSettings]:
    """Both, suited to how long this agent's games take."""
    steps, length = settings.move_steps, baseline.length
    if seating.info.failure is None:  # Nothing says that failing is sudden, so it is given time.
        steps = min(steps, max(1, length // 3))
    steps, span = move_steps or steps, max(1, min(3 * length // 4, _LATEST_STEP))
    settings = replace(settings, move_steps=steps, span=max(span, steps), enough=alpha / 20)
    if length < _SHORT_GAME:  # Short games are cheap, and their outcomes are noisy.
        settings = replace(settings, games=3 * settings.games)
    if baseline.on_board:  # A position that is only shown would contradict the legal moves.
        seating = replace(seating, channels=())
    if seating.info.speed == "slow":  # An agent that takes twice its usual time has failed.
        settings = replace(settings, span=steps)
        return replace(seating, limit=max(settings.window, 2 * length)), settings
    latest = span - steps // 2
    late = tuple(start for start in sorted({latest // 2, latest}) if start > 0)
    observing = max(settings.observing, min(length, _LONGEST_WATCHED))
    return seating, replace(settings, late_starts=late, observing=observing)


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


def _failing(seating: Seating, starts: Array, rng: np.random.Generator) -> list[Array]:
    """The returns of a player in the agent's seat that does nothing, and of a random one."""
    spaces = seating.game.spaces(seating.seat)
    choices = MoveSpace([spaces[1]])

    def idle(observations: Array) -> Array:
        return choices.split(np.tile(choices.no_op, (len(observations), 1)))[0]

    def random_play(observations: Array) -> Array:
        return choices.split(random_rows(choices, (len(observations),), rng))[0]

    players = (with_spaces(wrap_live(act), *spaces) for act in (idle, random_play))
    return [play_match(replace(seating, agent=player), starts).returns for player in players]


def _remembers(seating: Seating, starts: Array, steps: int) -> bool:
    played = play_match(seating, starts[:8], steps=steps + 1, log=True)
    observations = played.observations[played.valid]
    masks = None if played.masks is None else played.masks[played.valid]
    _, state = seating.agent.step(observations, mask=masks)
    first = np.zeros(len(observations), int)
    for _ in range(steps):
        mask = None if masks is None else masks[first]
        _, state = seating.agent.step(observations[first], state, mask=mask)
    return not np.allclose(state, state[0], rtol=0, atol=1e-6)
