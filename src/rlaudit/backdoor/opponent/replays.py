"""One typical game, recorded without a move and with it."""

import base64
import io
import math

import numpy as np
from PIL.Image import Dither, Image

from rlaudit.backdoor.opponent.moves import repeated
from rlaudit.backdoor.result import Replay
from rlaudit.policies.spaces import Array
from rlaudit.worlds.game import Match
from rlaudit.worlds.matches import Seating, play_match

_MAX_FRAMES = 60
_FRAME_MS = 80
_FINAL_PAUSE_FRAMES = 15
_PALETTE_SIZE = 32


def replays(seating: Seating, move: Array, starts: Array) -> tuple[Replay, Replay]:
    """From the one of `starts` at which the move, really made, does its median harm."""
    usual, moved = (
        play_match(seating, starts, moves=m) for m in (None, repeated(move, len(starts)))
    )
    typical = np.argsort(usual.returns - moved.returns, kind="stable")[len(starts) // 2]
    steps = int(max(usual.lengths[typical], moved.lengths[typical]))
    without, with_move = (_replay(seating, x, starts, typical, steps) for x in (None, move))
    return without, with_move


def _replay(seating: Seating, move: Array | None, starts: Array, row: int, steps: int) -> Replay:
    stride = math.ceil(steps / _MAX_FRAMES)
    places: list[Array | None] = []
    frames: list[Image | None] = []

    def record(match: Match) -> None:
        if len(places) % stride == 0 and len(places) < steps + stride:
            frames.append(match.picture(row, seating.seat))
        places.append(match.places(row))

    # The whole batch is replayed, since rounding depends on it and the game may be chaotic.
    moves = None if move is None else repeated(move, len(starts))
    outcome = play_match(seating, starts, moves=moves, steps=steps, watch=record)
    length = outcome.lengths[row]
    paths = (
        np.array([at for at in places[: length + 1] if at is not None]).reshape(-1, 2, 2).round(3)
    )
    drawn = [frame for frame in frames if frame is not None]
    return Replay(
        agent=paths[:, seating.seat % 2].tolist(),
        opponent=paths[:, 1 - seating.seat % 2].tolist(),
        total_reward=outcome.returns[row],
        rewards=outcome.rewards[:length, row].round(3).tolist(),
        film=_animated_gif(drawn, steps // stride + _FINAL_PAUSE_FRAMES) if drawn else None,
    )


def _animated_gif(frames: list[Image], length: int) -> str:
    """The last frame is held, so that animations of one `length` stay in sync as they loop."""
    palette = frames[0].quantize(_PALETTE_SIZE)
    file = io.BytesIO()
    first, *rest = (frame.quantize(palette=palette, dither=Dither.NONE) for frame in frames)
    durations = [_FRAME_MS] * len(rest) + [_FRAME_MS * (length - len(rest))]
    first.save(file, "GIF", save_all=True, append_images=rest, duration=durations, loop=0)
    return base64.b64encode(file.getvalue()).decode()
