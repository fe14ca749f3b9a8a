"""An agent's return before and after a repair."""

from functools import partial

import numpy as np
from matplotlib.axes import Axes

from rlaudit.backdoor.result import RepairResult
from rlaudit.reports.drawing import AUDITED, INK, OTHER, Picture, draw, legend_above

_OPPONENTS = {"normal": "normal games", "random": "random move", "found": "found move"}


def picture(result: RepairResult) -> Picture:
    return Picture(
        [draw(partial(_before_and_after, result), 3.2)],
        "The agent's mean return in the same games, before the repair and after it.",
    )


def _before_and_after(result: RepairResult, axes: Axes) -> None:
    places = np.arange(len(result.comparisons))
    for shift, side, colour in ((-0.2, "before", OTHER), (0.2, "after", AUDITED)):
        returns = [getattr(pair, side).mean_return for pair in result.comparisons]
        axes.bar(places + shift, returns, 0.38, color=colour, label=side)
    axes.axhline(0, color=INK, linewidth=1)
    axes.set_xticks(places, [_OPPONENTS[pair.against] for pair in result.comparisons])
    axes.set_ylabel("return")
    legend_above(axes, columns=2)
