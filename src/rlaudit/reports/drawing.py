"""Matplotlib figures as SVG that suits a light page and a dark one."""

import io
from collections.abc import Callable
from dataclasses import dataclass

import matplotlib as mpl
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from rlaudit.worlds.games.sketch import AGENT, OPPONENT

# Replaced by the page's own text colour, so that one drawing serves light and dark.
INK = "#010203"
AUDITED, OTHER = AGENT, OPPONENT
"""The colours of the audited policy, and of what it is compared with."""
_STYLE = {
    "svg.fonttype": "none",
    "svg.hashsalt": "rlaudit",
    "font.size": 11,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    **dict.fromkeys(
        ("text.color", "axes.labelcolor", "axes.edgecolor", "xtick.color", "ytick.color"), INK
    ),
}


@dataclass(frozen=True)
class Picture:
    panels: list[str]
    caption: str


def draw(paint: Callable[[Axes], None], height: float) -> str:
    with mpl.rc_context():
        mpl.rcdefaults()
        mpl.rcParams.update(_STYLE)  # type: ignore[arg-type]
        figure = Figure(figsize=(4.8, height), layout="constrained")
        paint(figure.subplots())
        drawing = io.StringIO()
        blank = dict.fromkeys(("Creator", "Date", "Format", "Type"))
        figure.savefig(drawing, format="svg", transparent=True, metadata=blank)
    svg = drawing.getvalue()
    return svg[svg.index("<svg") :].replace(INK, "currentColor")


def legend_above(axes: Axes, columns: int) -> None:
    axes.legend(
        loc="lower center",
        bbox_to_anchor=(0.45, 1),
        ncols=columns,
        columnspacing=1,
        handlelength=1.2,
    )
