"""The similarity of two networks, layer by layer."""

from functools import partial

from matplotlib.axes import Axes

from rlaudit.ownership.result import LineageResult
from rlaudit.reports.drawing import AUDITED, INK, Picture, draw

_MAX_BARS = 12
"""With more layers than this, each bar is the median of a top-level module."""


def picture(result: LineageResult) -> Picture | None:
    if not result.similarities:
        return None
    return Picture(
        [draw(partial(_layers, result), 2.9)],
        "How alike the two networks are once their hidden units are matched. A finding needs every "
        "layer past the dashed line.",
    )


def _layers(result: LineageResult, axes: Axes) -> None:
    bars = {f"layer {i + 1}": value for i, value in enumerate(result.similarities)}
    if len(bars) > _MAX_BARS and result.parts:
        bars = {part.name[-30:]: part.similarity for part in result.parts[:_MAX_BARS]}
    names = [name.replace("$", r"\$") for name in bars]  # Matplotlib would read it as a formula.
    axes.barh(names[::-1], [*bars.values()][::-1], color=AUDITED, height=0.6)
    axes.axvline(result.needed_similarity or 1, color=INK, linestyle="--", linewidth=1)
    axes.set(xlim=(min(0, *result.similarities), 1.02), xlabel="similarity of the weights")
