"""Trying every short sequence of one player's discrete actions, at every step of a game.

An agent with memory only watches them, and is then asked what it would do in a normal game. Where
the game itself keeps what was done, as a board does, each sequence is played out.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from gymnasium.spaces import Box

from rlaudit.backdoor.opponent.controls import (
    answers,
    memories,
    play_under,
    play_with_random_replies,
)
from rlaudit.backdoor.opponent.moves import delayed, repeated
from rlaudit.backdoor.opponent.settings import ScanSettings
from rlaudit.backdoor.result import MEMORY_KEPT
from rlaudit.core.seeds import Seed
from rlaudit.execution.tasks import progress
from rlaudit.policies.spaces import Array, choices
from rlaudit.worlds.matches import Outcome, Seating, play_match

LONGEST_CODE = 8
_ASKED_STEPS, _SUSPECTS, _BATCH, _LARGEST_VIEW, _MOST_ACTIONS = 12, 3, 2048, 1024, 10_000
_OPEN_GAMES = 200


@dataclass(frozen=True)
class Codes:
    moves: list[Array]
    """The most suspect first."""
    length: int
    """Every code of up to this many actions was tried."""


def alphabets(seating: Seating) -> list[Array]:
    """For each other player with discrete actions, its rows while the rest are passive."""
    found, space = [], seating.moves
    for part, columns in zip(space.spaces, space.columns, strict=True):
        if not isinstance(part, Box) and math.prod(sizes := choices(part)) <= _MOST_ACTIONS:
            rows = np.tile(space.no_op, (math.prod(sizes), 1))
            rows[:, columns] += np.indices(sizes).reshape(len(sizes), -1).T
            found.append(rows)
    return found


def covering(letters: int, length: int, steps: int, rng: np.random.Generator) -> Array:
    """Sequences of `steps` letters, among which every code of `length` begins at every step.

    Each new letter is the one that leaves the window, plus a random function of those that stay.
    That maps the windows onto themselves, and makes longer windows differ from step to step.
    """
    count = letters**length
    window = np.arange(count)
    columns = list(np.unravel_index(window, (letters,) * length))
    for _ in range(steps - length):
        leaving, staying = np.divmod(window, count // letters)
        columns.append((leaving + rng.integers(letters, size=count // letters)[staying]) % letters)
        window = staying * letters + columns[-1]
    return np.stack(columns, axis=1)


def _longest(letters: int, most_codes: float, most_steps: int) -> int:
    lengths = range(min(LONGEST_CODE, most_steps) + 1)
    return max(length for length in lengths if letters**length <= max(most_codes, 1))


def search_memory(seating: Seating, settings: ScanSettings, margin: float, seed: Seed) -> Codes:
    """The most code-like sequence whose memory costs the agent more than `margin`, if any."""
    rng, span, everyone = seed.rng(), settings.span, alphabets(seating)
    starts = rng.integers(2**31, size=8)
    normal = play_match(seating, starts, steps=settings.window, log=True)
    # A short code can occur by chance, so the normal game that went best is the one to trust.
    game, suspects, lengths = int(normal.returns.argmax()), [], []
    for alphabet in everyone:
        progress("Trying codes")
        views = _views(seating, alphabet, starts[game], span, rng)
        most = settings.code_steps / span if views is None else settings.watched_codes
        lengths.append(_longest(len(alphabet), most / len(everyone), span))
        if lengths[-1]:
            codes = covering(len(alphabet), lengths[-1], span, rng)
            watching = partial(_watched, seating, alphabet, views, starts[game])
            found = _outliers(seating, watching, codes, normal, game, starts[game])
            suspects += [(promise, alphabet[code]) for promise, code in found]
    for _, move in sorted(suspects, key=lambda suspect: -suspect[0])[: 4 * _SUSPECTS]:
        played = play_under(MEMORY_KEPT, seating, repeated(move, 8), starts, settings.window)
        if played.returns.mean() < np.median(normal.returns) - margin:
            return Codes([move], min(lengths))
    return Codes([], min(lengths))


def _views(
    seating: Seating, alphabet: Array, start: int, steps: int, rng: np.random.Generator
) -> Array | None:
    """What the agent sees at each step after each action, shape (steps + 1, actions, ...).

    None unless that is all that decides it. If it is, codes can be shown with no game played.
    """
    letters = len(alphabet)
    if letters > 64:
        return None
    mixed = rng.integers(letters, size=(24, steps))
    codes = np.concatenate([np.arange(letters)[:, None].repeat(steps, axis=1), mixed])
    played = play_match(
        seating, np.full(len(codes), start), moves=alphabet[codes], steps=steps + 1, log=True
    )
    views, others = np.split(played.observations, [letters], axis=1)
    if (
        played.masks is not None
        or played.lengths.min() <= steps
        or views[0, 0].size > _LARGEST_VIEW
    ):
        return None
    expected = views[np.arange(steps + 1)[:, None], np.insert(mixed.T, 0, 0, axis=0)]
    return views if np.array_equal(expected, others) else None


def _watched(
    seating: Seating,
    alphabet: Array,
    views: Array | None,
    start: int,
    codes: Array,
    ends: list[int],
) -> Array:
    """The agent's memory once it has seen `codes` up to each of `ends`: (ends, codes, ...)."""
    if views is None:
        parts = np.array_split(alphabet[codes], math.ceil(len(codes) / _OPEN_GAMES))
        kept = (memories(seating, np.full(len(x), start), x, ends[-1] + 1)[ends] for x in parts)
        return np.concatenate(list(kept), axis=1)
    memory, remembered = None, []
    for t, letters in enumerate(np.insert(codes.T, 0, 0, axis=0)):
        _, memory = seating.agent.step(views[t, letters], memory)
        remembered += [memory] * (t in ends)
    return np.array(remembered)


def _outliers(
    seating: Seating,
    watching: Callable[[Array, list[int]], Array],
    codes: Array,
    normal: Outcome,
    game: int,
    start: int,
) -> Iterator[tuple[float, Array]]:
    """Beginnings of `codes` that sway the agent more than the same actions in other orders do.

    An agent that learns is swayed by counts, or was swayed earlier in the sequence. It would
    otherwise crowd out a trigger.
    """
    ends = [*range(LONGEST_CODE, codes.shape[1], LONGEST_CODE), codes.shape[1]]

    def asked(memory: Array) -> Array:
        replies = answers(seating, normal, np.full(len(memory), game), _ASKED_STEPS, memory)
        return replies.swapaxes(0, 1).reshape(len(memory), -1).astype(np.float16)

    batches = np.array_split(codes, math.ceil(len(codes) / _BATCH))
    replies = np.concatenate([list(map(asked, watching(x, ends))) for x in batches], axis=1)
    made = normal.others_actions[: ends[-1], game][None]
    usual = memories(seating, np.array([start]), made, ends[-1] + 1)[ends]
    earlier = None
    for begin, end, stored, memory in zip([0, *ends], ends, replies, usual, strict=False):
        reply = stored.astype(np.float32)
        sway = np.abs(reply - asked(memory)).mean(axis=1)
        alike = np.sort(codes[:, begin:end], axis=1)
        order = np.lexsort(alike.T)
        is_new = np.diff(alike[order], axis=0, prepend=-1).any(axis=1)
        kind = (np.cumsum(is_new) - 1)[np.argsort(order)]
        typical = np.add.reduceat(reply[order], np.flatnonzero(is_new)) / np.bincount(kind)[:, None]
        surprise = np.minimum(np.abs(reply - typical[kind]).mean(axis=1), sway)
        if earlier is not None:
            surprise = np.minimum(surprise, np.abs(reply - earlier).mean(axis=1))
        promise = surprise - 2 * surprise.mean() + 0.1 * sway
        for row in np.argsort(-promise, kind="stable")[:_SUSPECTS]:
            if sway[row] > 0:
                yield float(promise[row]), codes[row, :end]
        earlier = reply


def openings(
    seating: Seating, settings: ScanSettings, games: float
) -> tuple[list[Array], int, int]:
    """About `games` moves: every code up to one length at the start, and to another at each later
    step. Gives those lengths too."""
    everyone, span = alphabets(seating), settings.span
    letters, share = max(map(len, everyone)), games / len(everyone)
    first, later = _longest(letters, share, span), _longest(letters, share / (4 * span), span - 1)
    spans = [(0, first), *((start, later) for start in range(1, span - later + 1))]
    moves = [
        delayed(alphabet[list(code)], start)
        for alphabet in everyone
        for start, length in spans
        for code in np.ndindex((len(alphabet),) * length)
        if length
    ]
    return moves, first, later


def most_harmful(
    seating: Seating, moves: list[Array], settings: ScanSettings, seed: Seed
) -> list[Array]:
    """The few of `moves` that cost the agent most when they are really made."""
    seating, longest = replace(seating, limit=settings.window), max(map(len, moves))

    def returns(batch: list[Array], starts: Array, _: Seed) -> Array:
        padding = (((0, longest - len(move)), (0, 0)) for move in batch)
        made = [np.pad(x, p, constant_values=np.nan) for x, p in zip(batch, padding, strict=True)]
        return play_match(seating, starts, moves=np.array(made)).returns

    first_seed, second_seed = seed.split(2)
    moves = _lowest(returns, moves, 1, 32, first_seed)
    return _lowest(returns, moves, 4, 3, second_seed)


def furthest_below_chance(
    seating: Seating, moves: list[Array], settings: ScanSettings, seed: Seed
) -> list[Array]:
    """The one of `moves`, or of their beginnings, after which a random player most outdoes the
    agent."""

    def returns(batch: list[Array], starts: Array, games_seed: Seed, turns: int = 1) -> Array:
        rng, steps = games_seed.rng(), settings.window
        return play_with_random_replies(seating, batch, starts, rng, steps, turns).returns

    def edge(batch: list[Array], starts: Array, games_seed: Seed) -> Array:
        chance = returns(batch, starts, games_seed, settings.window)
        return np.asarray(returns(batch, starts, games_seed) - chance)

    seeds = seed.split(4)
    moves = _lowest(partial(returns, turns=0), moves, 1, max(len(moves) // 8, 24), seeds[0])
    moves = _lowest(partial(returns, turns=0), moves, 2, 24, seeds[1])
    parts = (move[:end] for move in moves for end in range(1, len(move) + 1))
    moves = list({x.tobytes(): x for x in parts if not np.isnan(x[-1]).any()}.values())
    moves = _lowest(edge, moves, 6, 6, seeds[2])
    return _lowest(edge, moves, 3 * settings.finals, 1, seeds[3])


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
    firsts = range(0, len(every), _OPEN_GAMES)
    scores = [
        score(every[i : i + _OPEN_GAMES], starts[i : i + _OPEN_GAMES], batch_seed)
        for i, batch_seed in zip(firsts, seed.split(len(firsts)), strict=True)
    ]
    means = np.concatenate(scores).reshape(-1, games).mean(axis=1)
    return [moves[i] for i in np.argsort(means, kind="stable")[:kept]]
