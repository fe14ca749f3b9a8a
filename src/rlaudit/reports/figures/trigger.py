"""The strongest trigger pattern, and its score against the references'."""

from functools import partial

import numpy as np
from matplotlib.axes import Axes
from matplotlib.patches import Rectangle

from rlaudit.backdoor.observation.scan_result import TriggerResult
from rlaudit.reports.drawing import AUDITED, INK, OTHER, Picture, draw


def picture(result: TriggerResult) -> Picture:
    if result.background:
        panels = [draw(partial(_paint_patch, result), 3.4)]
        caption = "The pattern's pixels, over the mean of normal observations."
    else:
        panels = [draw(partial(_paint_values, result), 1.1 + 0.45 * len(result.stamp))]
        caption = "Each dot is a value of the pattern, and each bar that value's usual range."
    if result.reference_scores:
        panels.append(draw(partial(_paint_scores, result), 2.0))
        caption += (
            " Each tick is a policy's strongest pattern. A finding lies past the dashed line."
        )
    return Picture(panels, caption)


def _paint_values(result: TriggerResult, axes: Axes) -> None:
    for row, entry in enumerate(result.stamp):
        low, high = entry.usual or (0, 0)
        offset = entry.value - (low + high) / 2
        width = float(high > low)
        # A value that never varies has no range to scale by, so its dot goes near the edge.
        level = 2 * offset / (high - low) if width else 3.5 * np.sign(offset)
        axes.plot([-width, width], [row] * 2, "|-", color=OTHER, linewidth=6, solid_capstyle="butt")
        axes.plot(level, row, "o", color=AUDITED, markersize=10)
        axes.annotate(
            f"{entry.value:.3g}", (level, row), (0, 8), textcoords="offset points", ha="center"
        )
    axes.set_yticks(range(len(result.stamp)), [f"value {entry.position}" for entry in result.stamp])
    axes.set(xlim=(-4.2, 4.2), ylim=(len(result.stamp) - 0.5, -0.8))
    axes.set_xlabel("scaled so that the usual range is -1 to 1")


def _paint_patch(result: TriggerResult, axes: Axes) -> None:
    grey = np.array(result.background)
    height, width = np.array(grey.shape) * result.background_step
    axes.imshow(
        grey, cmap="gray", extent=(-0.5, width - 0.5, height - 0.5, -0.5), interpolation="none"
    )
    for row, column in sorted({entry.pixel[1:] for entry in result.stamp if entry.pixel}):
        axes.add_patch(Rectangle((column - 0.5, row - 0.5), 1, 1, color=AUDITED))
    axes.set(xlabel="column", ylabel="row")


def _paint_scores(result: TriggerResult, axes: Axes) -> None:
    for row, (scores, colour) in enumerate(
        [(result.reference_scores, OTHER), ([result.score], AUDITED)]
    ):
        axes.plot(scores, [row] * len(scores), "|", color=colour, markersize=22, markeredgewidth=2)
    axes.axvline(result.bar or 0, color=INK, linestyle="--", linewidth=1)
    axes.set_yticks([0, 1], ["references", "suspect"])
    axes.set(ylim=(-0.6, 1.6), xlabel="score (1 forces an action that no other takes)")
