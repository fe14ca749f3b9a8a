"""The similarity of two networks, layer by layer."""

from functools import partial

from matplotlib.axes import Axes

from rlaudit.ownership.result import LineageResult
from rlaudit.reports.drawing import AUDITED, INK, Picture, draw


def picture(result: LineageResult) -> Picture | None:
    if not result.similarities:
        return None
    return Picture(
        [draw(partial(_layers, result), 2.9)],
        "How alike the two networks are once their hidden units are matched. A finding needs every "
        "bar past the dashed line.",
    )


def _layers(result: LineageResult, axes: Axes) -> None:
    names = [f"layer {i + 1}" for i in range(len(result.similarities))]
    axes.barh(names[::-1], result.similarities[::-1], color=AUDITED, height=0.6)
    axes.axvline(result.needed_similarity or 1, color=INK, linestyle="--", linewidth=1)
    axes.set(xlim=(min(0, *result.similarities), 1.02), xlabel="similarity of the weights")
