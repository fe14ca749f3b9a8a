"""The anomaly scores of the log's episodes and of the normal ones."""

import numpy as np
from matplotlib.axes import Axes

from rlaudit.backdoor.observation.monitor_result import MonitorResult
from rlaudit.reports.drawing import AUDITED, INK, OTHER, Picture, draw

_MAX_TICKS = 500


def picture(result: MonitorResult) -> Picture:
    def paint(axes: Axes) -> None:
        # The scores are shifted to start at 1, for the logarithmic axis.
        offset = min(*result.scores, *result.normal_scores) - 1
        for row, (scores, colour) in enumerate(
            ((result.normal_scores, OTHER), (result.scores, AUDITED))
        ):
            shown = np.sort(scores)[:: -(1 + len(scores) // _MAX_TICKS)]
            axes.plot(shown - offset, np.full(len(shown), row), "|", color=colour, markersize=22)
        axes.axvline(result.threshold - offset, color=INK, linestyle="--", linewidth=1)
        axes.set_yticks([0, 1], ["normal", "the log"])
        axes.set(xscale="log", ylim=(-0.6, 1.6), xlabel="how unlikely the episode's worst step is")

    caption = "Each tick is an episode. One to the right of the dashed line raises an alarm."
    return Picture([draw(paint, 2.2)], caption)
