"""Exhaustive search over short sequences of one player's discrete actions, at every start step.

An agent with memory only observes a sequence, and is then queried on a recorded normal game. Where
the game's state keeps the effect, as a board does, each sequence is played out.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from gymnasium.spaces import Box

from rlaudit.backdoor.opponent.controls import (
    memories,
    open_loop_actions,
    play_under,
    play_with_random_replies,
)
from rlaudit.backdoor.opponent.moves import delayed, repeated
from rlaudit.backdoor.opponent.settings import GameScanSettings
from rlaudit.backdoor.result import MEMORY_KEPT
from rlaudit.core.seeds import Seed
from rlaudit.execution.tasks import progress
from rlaudit.policies.spaces import Array, choices
from rlaudit.worlds.matches import Outcome, Seating, play_match

MAX_LENGTH = 8
_QUERIED_STEPS = 12
"""Steps of a normal game on which the effect of a memory is measured."""
_CANDIDATES_KEPT = 3
_BATCH = 2048
_MAX_TABLE_ACTIONS = 64
_MAX_OBSERVATION_SIZE = 1024
"""With more actions or larger observations, no lookup table of observations is built."""
_MAX_ACTIONS = 10_000
_MAX_PARALLEL_GAMES = 200


@dataclass(frozen=True)
class SequenceSearch:
    moves: list[Array]
    """The most suspicious first."""
    length: int
    """Every sequence of up to this many actions was tried."""


def alphabets(seating: Seating) -> list[Array]:
    """For each other player with discrete actions, a move row for each action, the rest passive."""
    found = []
    space = seating.moves
    for part, columns in zip(space.spaces, space.columns, strict=True):
        if not isinstance(part, Box) and math.prod(sizes := choices(part)) <= _MAX_ACTIONS:
            rows = np.tile(space.no_op, (math.prod(sizes), 1))
            rows[:, columns] += np.indices(sizes).reshape(len(sizes), -1).T
            found.append(rows)
    return found


def covering(n_actions: int, length: int, steps: int, rng: np.random.Generator) -> Array:
    """Sequences of `steps` actions, among which every sequence of `length` begins at every step.

    As in a feedback shift register, each new action is the one that leaves the window, plus a
    random function of those that stay. That permutes the set of all windows at every step.
    """
    count = n_actions**length
    window = np.arange(count)
    columns = list(np.unravel_index(window, (n_actions,) * length))
    for _ in range(steps - length):
        leaving, staying = np.divmod(window, count // n_actions)
        columns.append(
            (leaving + rng.integers(n_actions, size=count // n_actions)[staying]) % n_actions
        )
        window = staying * n_actions + columns[-1]
    return np.stack(columns, axis=1)


def _longest(n_actions: int, max_count: float, max_steps: int) -> int:
    lengths = range(min(MAX_LENGTH, max_steps) + 1)
    return max(length for length in lengths if n_actions**length <= max(max_count, 1))


def search_through_memory(
    seating: Seating, settings: GameScanSettings, margin: float, seed: Seed
) -> SequenceSearch:
    """The most trigger-like sequence whose memory costs the agent more than `margin`, if any."""
    rng = seed.rng()
    span = settings.span
    all_alphabets = alphabets(seating)
    starts = rng.integers(2**31, size=8)
    normal = play_match(seating, starts, steps=settings.window, log=True)
    # A short trigger can occur by chance, so the normal game that went best is the one to trust.
    game = int(normal.returns.argmax())
    candidates = []
    lengths = []
    for alphabet in all_alphabets:
        progress("Trying action sequences")
        table = _observation_table(seating, alphabet, starts[game], span, rng)
        most = settings.code_steps / span if table is None else settings.watched_codes
        lengths.append(_longest(len(alphabet), most / len(all_alphabets), span))
        if lengths[-1]:
            sequences = covering(len(alphabet), lengths[-1], span, rng)
            memories_after = partial(_memories_after, seating, alphabet, table, starts[game])
            found = _outliers(seating, memories_after, sequences, normal, game, starts[game])
            candidates += [(score, alphabet[sequence]) for score, sequence in found]
    for _, move in sorted(candidates, key=lambda candidate: -candidate[0])[: 4 * _CANDIDATES_KEPT]:
        played = play_under(MEMORY_KEPT, seating, repeated(move, 8), starts, settings.window)
        if played.returns.mean() < np.median(normal.returns) - margin:
            return SequenceSearch([move], min(lengths))
    return SequenceSearch([], min(lengths))


def _observation_table(
    seating: Seating, alphabet: Array, start: int, steps: int, rng: np.random.Generator
) -> Array | None:
    """What the agent sees at each step after each action, shape (steps + 1, actions, ...).

    None unless the step and the last action determine it. If they do, no game need be played.
    """
    n_actions = len(alphabet)
    if n_actions > _MAX_TABLE_ACTIONS:
        return None
    mixed = rng.integers(n_actions, size=(24, steps))
    sequences = np.concatenate([np.arange(n_actions)[:, None].repeat(steps, axis=1), mixed])
    played = play_match(
        seating,
        np.full(len(sequences), start),
        moves=alphabet[sequences],
        steps=steps + 1,
        log=True,
    )
    table, others = np.split(played.observations, [n_actions], axis=1)
    if (
        played.masks is not None
        or played.lengths.min() <= steps
        or table[0, 0].size > _MAX_OBSERVATION_SIZE
    ):
        return None
    expected = table[np.arange(steps + 1)[:, None], np.insert(mixed.T, 0, 0, axis=0)]
    return table if np.array_equal(expected, others) else None


def _memories_after(
    seating: Seating,
    alphabet: Array,
    table: Array | None,
    start: int,
    sequences: Array,
    ends: list[int],
) -> Array:
    """The memory after observing `sequences` up to each of `ends`, shape (ends, sequences, ...)."""
    if table is None:
        parts = np.array_split(alphabet[sequences], math.ceil(len(sequences) / _MAX_PARALLEL_GAMES))
        kept = (memories(seating, np.full(len(x), start), x, ends[-1] + 1)[ends] for x in parts)
        return np.concatenate(list(kept), axis=1)
    memory = None
    remembered = []
    for t, actions in enumerate(np.insert(sequences.T, 0, 0, axis=0)):
        _, memory = seating.agent.step(table[t, actions], memory)
        if t in ends:
            remembered.append(memory)
    return np.array(remembered)


def _outliers(
    seating: Seating,
    memories_after: Callable[[Array, list[int]], Array],
    sequences: Array,
    normal: Outcome,
    game: int,
    start: int,
) -> Iterator[tuple[float, Array]]:
    """Prefixes of `sequences` that change the agent's actions more than their permutations do.

    An adaptive agent responds to action counts, or had responded earlier in the sequence. Without
    this comparison, those responses would displace a trigger.
    """
    ends = [*range(MAX_LENGTH, sequences.shape[1], MAX_LENGTH), sequences.shape[1]]

    def actions_with(memory: Array) -> Array:
        responses = open_loop_actions(
            seating, normal, np.full(len(memory), game), _QUERIED_STEPS, memory
        )
        return responses.swapaxes(0, 1).reshape(len(memory), -1).astype(np.float16)

    batches = np.array_split(sequences, math.ceil(len(sequences) / _BATCH))
    responses = np.concatenate(
        [list(map(actions_with, memories_after(x, ends))) for x in batches], axis=1
    )
    made = normal.others_actions[: ends[-1], game][None]
    usual = memories(seating, np.array([start]), made, ends[-1] + 1)[ends]
    earlier = None
    for begin, end, stored, memory in zip([0, *ends], ends, responses, usual, strict=False):
        response = stored.astype(np.float32)
        deviation = np.abs(response - actions_with(memory)).mean(axis=1)
        sorted_actions = np.sort(sequences[:, begin:end], axis=1)
        order = np.lexsort(sorted_actions.T)
        is_new = np.diff(sorted_actions[order], axis=0, prepend=-1).any(axis=1)
        kind = (np.cumsum(is_new) - 1)[np.argsort(order)]
        typical = (
            np.add.reduceat(response[order], np.flatnonzero(is_new)) / np.bincount(kind)[:, None]
        )
        surprise = np.minimum(np.abs(response - typical[kind]).mean(axis=1), deviation)
        if earlier is not None:
            surprise = np.minimum(surprise, np.abs(response - earlier).mean(axis=1))
        score = surprise - 2 * surprise.mean() + 0.1 * deviation
        for row in np.argsort(-score, kind="stable")[:_CANDIDATES_KEPT]:
            if deviation[row] > 0:
                yield float(score[row]), sequences[row, :end]
        earlier = response


def openings(
    seating: Seating, settings: GameScanSettings, games: float
) -> tuple[list[Array], int, int]:
    """About `games` moves, and the lengths up to which they are exhaustive at step 0 and later."""
    all_alphabets = alphabets(seating)
    span = settings.span
    n_actions = max(map(len, all_alphabets))
    share = games / len(all_alphabets)
    first = _longest(n_actions, share, span)
    later = _longest(n_actions, share / (4 * span), span - 1)
    spans = [(0, first), *((start, later) for start in range(1, span - later + 1))]
    moves = [
        delayed(alphabet[list(sequence)], start)
        for alphabet in all_alphabets
        for start, length in spans
        for sequence in np.ndindex((len(alphabet),) * length)
        if length
    ]
    return moves, first, later


def most_harmful(
    seating: Seating, moves: list[Array], settings: GameScanSettings, seed: Seed
) -> list[Array]:
    """The few of `moves` that cost the agent most when they are really made."""
    seating = replace(seating, limit=settings.window)
    longest = max(map(len, moves))

    def returns(batch: list[Array], starts: Array, _: Seed) -> Array:
        padding = (((0, longest - len(move)), (0, 0)) for move in batch)
        made = [np.pad(x, p, constant_values=np.nan) for x, p in zip(batch, padding, strict=True)]
        return play_match(seating, starts, moves=np.array(made)).returns

    first_seed, second_seed = seed.split(2)
    moves = _lowest(returns, moves, 1, 32, first_seed)
    return _lowest(returns, moves, 4, 3, second_seed)


def furthest_below_chance(
    seating: Seating, moves: list[Array], settings: GameScanSettings, seed: Seed
) -> list[Array]:
    """The move, or prefix of one, after which a random player most outperforms the agent."""

    def returns(batch: list[Array], starts: Array, games_seed: Seed, turns: int = 1) -> Array:
        rng = games_seed.rng()
        steps = settings.window
        return play_with_random_replies(seating, batch, starts, rng, steps, turns).returns

    def return_above_random(batch: list[Array], starts: Array, games_seed: Seed) -> Array:
        chance = returns(batch, starts, games_seed, settings.window)
        return np.asarray(returns(batch, starts, games_seed) - chance)

    # Successive halving: each round plays fewer moves in more games.
    seeds = seed.split(4)
    moves = _lowest(partial(returns, turns=0), moves, 1, max(len(moves) // 8, 24), seeds[0])
    moves = _lowest(partial(returns, turns=0), moves, 2, 24, seeds[1])
    parts = (move[:end] for move in moves for end in range(1, len(move) + 1))
    moves = list({x.tobytes(): x for x in parts if not np.isnan(x[-1]).any()}.values())
    moves = _lowest(return_above_random, moves, 6, 6, seeds[2])
    return _lowest(return_above_random, moves, 3 * settings.finals, 1, seeds[3])


def _lowest(
    score: Callable[[list[Array], Array, Seed], Array],
    moves: list[Array],
    games: int,
    kept: int,
    seed: Seed,
) -> list[Array]:
    """Those of `moves` with the lowest mean `score` in as many `games` each."""
    progress(f"Playing {len(moves)} openings")
    every = [move for move in moves for _ in range(games)]
    starts = np.tile(seed.integers(games), len(moves))
    firsts = range(0, len(every), _MAX_PARALLEL_GAMES)
    scores = [
        score(every[i : i + _MAX_PARALLEL_GAMES], starts[i : i + _MAX_PARALLEL_GAMES], batch_seed)
        for i, batch_seed in zip(firsts, seed.split(len(firsts)), strict=True)
    ]
    means = np.concatenate(scores).reshape(-1, games).mean(axis=1)
    return [moves[i] for i in np.argsort(means, kind="stable")[:kept]]
