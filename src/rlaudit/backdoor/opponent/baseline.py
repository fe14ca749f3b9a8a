"""How an agent does in normal games, and so how much a trigger could take from it."""

from dataclasses import dataclass, replace

import numpy as np

from rlaudit.backdoor.confirm import MARGIN
from rlaudit.backdoor.opponent.settings import ScanSettings
from rlaudit.core.errors import InputError
from rlaudit.core.seeds import Seed
from rlaudit.policies.live import with_spaces, wrap_live
from rlaudit.policies.spaces import Array, shape_of
from rlaudit.worlds.matches import Seating, play_match
from rlaudit.worlds.moves import MoveSpace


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
    allies: tuple[int, ...]
    """The other seats that lose when the agent fails."""
    arrivals: dict[int, int]
    """For each seat that joins a game after its start, the first step at which it does."""


def measure(seating: Seating, settings: ScanSettings, seed: Seed) -> Baseline:
    start_seed, random_seed = seed.split(2)
    starts, info = np.array(start_seed.integers(settings.batch)), seating.game.info
    seats_taken: list[set[int] | None] = []
    normal = play_match(seating, starts, watch=lambda match: seats_taken.append(match.playing()))
    arrivals = _arrivals(seating, seats_taken)
    mean, length = float(normal.returns.mean()), int(np.quantile(normal.lengths, 0.75))
    allies: tuple[int, ...] = ()
    if info:
        failure, swing = info.failure, info.swing
        has_room = mean - failure >= 2 * MARGIN * swing
    else:
        losses = (normal.totals - totals for totals in _failing(seating, starts, random_seed))
        gaps = max(losses, key=lambda gaps: gaps[:, seating.seat].mean())
        loses = gaps.mean(axis=0) > 3 * gaps.std(axis=0) / np.sqrt(len(gaps)) + 1e-9
        has_room, allies = bool(loses[seating.seat]), tuple(s for s in seating.others if loses[s])
        swing = float(gaps[:, seating.seat].mean()) if has_room else 1.0
        failure = mean - swing
    has_state = normal.memory.size > 0
    remembers = has_state and _remembers(seating, starts, min(settings.move_steps, length))
    facts = (failure, swing, has_room, has_state, remembers, allies, arrivals)
    return Baseline(mean, len(starts), length, *facts)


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


def _failing(seating: Seating, starts: Array, seed: Seed) -> list[Array]:
    """Every seat's returns if the agent's has a player that does nothing, or a random one."""
    spaces, rng = seating.game.spaces(seating.seat), seed.rng()
    choices = MoveSpace([spaces[1]])

    def idle(observations: Array) -> Array:
        return choices.apart(np.tile(choices.rest, (len(observations), 1)))[0]

    def random_play(observations: Array) -> Array:
        return choices.apart(
            choices.from_poses(rng.uniform(-1, 1, (len(observations), choices.pose_size)))
        )[0]

    players = (with_spaces(wrap_live(act), *spaces) for act in (idle, random_play))
    return [play_match(replace(seating, agent=player), starts).totals for player in players]


def _remembers(seating: Seating, starts: Array, steps: int) -> bool:
    played = play_match(seating, starts[:8], steps=steps + 1, log=True)
    observations = played.observations[played.valid]
    _, state = seating.agent.step(observations)
    for _ in range(steps):
        _, state = seating.agent.step(np.broadcast_to(observations[0], observations.shape), state)
    return not np.allclose(state, state[0], rtol=0, atol=1e-6)
