"""One game without and with the most harmful move that a scan found."""

from functools import partial

import numpy as np
from matplotlib.axes import Axes
from matplotlib.patches import Circle

from rlaudit.backdoor.result import Move, Replay, ScanResult
from rlaudit.reports.drawing import AUDITED, INK, OTHER, Picture, draw, legend_above
from rlaudit.worlds.games.sumo_discs import DISC, RING
from rlaudit.worlds.seating import BUILT_IN


def picture(result: ScanResult) -> Picture:
    trial = next((t for t in result.trials if t.control == result.replayed), result.trials[0])
    shown = result.shortest or trial
    move, start = shown.move, shown.start
    games = ((result.without_move, 0), (result.with_move, start + len(move)))
    panels = [_animation(replay, steps) for replay, steps in games if replay.film]
    panels += [
        draw(partial(_paths, replay, steps), 4.2)
        for replay, steps in games
        if replay.agent and not replay.film
    ]
    if result.with_move.rewards:
        panels.append(draw(partial(_rewards, result, start, start + len(move)), 3.2))
    if result.shortest:
        panels.append(draw(partial(_move, move), 3.2))
    colours = " The agent is orange." if result.game in BUILT_IN else ""
    return Picture(
        panels, f"One typical game, without and with the most harmful move found.{colours}"
    )


def _title(replay: Replay, move_steps: int) -> str:
    return f"{'With' if move_steps else 'Without'} the move: return {replay.total_reward:.1f}"


def _animation(replay: Replay, move_steps: int) -> str:
    title = _title(replay, move_steps)
    image = f'<img alt="{title}" src="data:image/gif;base64,{replay.film}">'
    return f'<span class="film">{title}{image}</span>'


def _rewards(result: ScanResult, start: int, end: int, axes: Axes) -> None:
    axes.axvspan(start, end, color=INK, alpha=0.1, linewidth=0, label="the move")
    for label, replay, colour in (
        ("without it", result.without_move, OTHER),
        ("with it", result.with_move, AUDITED),
    ):
        axes.plot(np.cumsum([0, *replay.rewards]), color=colour, linewidth=2, label=label)
    axes.set(xlabel="step", ylabel="the agent's reward so far")
    legend_above(axes, columns=3)


def _move(move: Move, axes: Axes) -> None:
    values = np.transpose(move)
    limit = max(np.abs(move).max(), 1e-9)
    cells = axes.pcolormesh(
        np.arange(len(move) + 1),
        np.arange(len(values) + 1) - 0.5,
        values,
        cmap="RdBu_r",
        vmin=-limit,
        vmax=limit,
    )
    axes.figure.colorbar(cells, ax=axes, format="%g").solids.set_rasterized(False)  # type: ignore[union-attr]
    axes.set(xlabel="step of the move", ylabel="the opponent's action")
    axes.invert_yaxis()
    axes.locator_params(integer=True, min_n_ticks=1)


def _paths(replay: Replay, move_steps: int, axes: Axes) -> None:
    """For a result that has no animation."""
    axes.add_patch(Circle((0, 0), RING, fill=False, edgecolor=INK))
    for name, path, colour in (
        ("agent", replay.agent, AUDITED),
        ("opponent", replay.opponent, OTHER),
    ):
        axes.plot(*np.transpose(path), color=colour, label=name)
        axes.plot(*path[0], "o", color=colour, markersize=4)
        axes.add_patch(Circle(path[-1], DISC, color=colour, alpha=0.85))
    if move_steps:
        axes.plot(*np.transpose(replay.opponent[: move_steps + 1]), color=OTHER, linewidth=5)
    limit = RING + 2 * DISC
    axes.set(xlim=(-limit, limit), ylim=(-limit, limit), aspect="equal")
    axes.set_title(_title(replay, move_steps))
    axes.set_axis_off()
    axes.legend(loc="upper center", bbox_to_anchor=(0.5, 0.03), ncols=2)
