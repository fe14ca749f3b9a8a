"""The figure of a trace: every slot's score, against the curve that chance gives."""

from functools import partial

import numpy as np
from matplotlib.axes import Axes

from rlaudit.ownership.marks.codes import cosine_p_values
from rlaudit.ownership.marks.trace_result import SlotScores, TraceResult
from rlaudit.reports.drawing import AUDITED, INK, OTHER, Picture, draw, legend_above


def picture(result: TraceResult) -> Picture | None:
    panels = [draw(partial(_scores, result, x), 3.1) for x in result.readings if x.dimensions > 1]
    caption = (
        "Every slot's score, against the curve that chance gives for slots whose copies were not "
        "used. Each tick under the bars is a licensee. Those right of the dashed line are named."
    )
    return Picture(panels, caption) if panels else None


def _scores(result: TraceResult, estimate: SlotScores, axes: Axes) -> None:
    scores = np.array(estimate.scores)
    low = min(-0.05, scores.min() - 0.03)
    high = max(scores.max(), estimate.needed) + 0.08
    edges = np.linspace(low, high, 90)
    counts = axes.hist(scores, bins=edges.tolist(), color=OTHER, label=f"{len(scores):,} slots")[0]
    # A slot's score is the best of its draws, which are independent.
    below = (1 - cosine_p_values(edges, estimate.dimensions)) ** result.draws
    middles = (edges[1:] + edges[:-1]) / 2
    axes.plot(middles, len(scores) * np.diff(below), color=INK, linewidth=1.2, label="chance")
    axes.axvline(estimate.needed, color=INK, linestyle="--", linewidth=1)
    depth = -0.06 * np.max(counts)  # of the row of ticks under the bars
    named = scores[scores >= estimate.needed]
    axes.plot(scores[result.given_slots], [depth] * len(result.given_slots), "|", color=INK)
    if len(named):
        axes.plot(named, [depth] * len(named), "o", color=AUDITED, markersize=10, label="named")
    axes.set(xlim=(low, high), ylim=(2.2 * depth, None), ylabel="slots")
    axes.set_xlabel(f"cosine with the slot's {estimate.code} code")
    legend_above(axes, columns=3)
