"""The picture on the calibration study's page."""

from functools import partial

import numpy as np
from matplotlib.axes import Axes
from scipy.stats import binom

from rlaudit.reports.drawing import AUDITED, INK, OTHER, Picture, draw
from rlaudit_studies.calibration.records import Calibration, Case


def p_value_picture(study: Calibration) -> Picture:
    return Picture(
        [draw(partial(_p_values, name, cases), 3.4) for name, cases in study.by_test().items()],
        "How many innocent cases get a p-value of at most each level. A test keeps its promise "
        "while its curve stays on or under the diagonal; the band is what chance allows "
        "independent cases.",
    )


def _p_values(name: str, cases: list[Case], axes: Axes) -> None:
    p_values = np.sort([case.p_value for case in cases if case.p_value is not None])
    levels, count = np.linspace(0, 1, 201), max(1, len(p_values))
    low, high = binom.interval(0.95, count, levels)
    axes.fill_between(levels, low / count, high / count, color=OTHER, alpha=0.25, linewidth=0)
    axes.plot([0, 1], [0, 1], color=INK, linestyle="--", linewidth=1)
    shares = np.arange(len(p_values) + 1) / count
    axes.step(
        [0, *p_values, 1], [*shares, 1], where="post", color=AUDITED, linewidth=2.5, clip_on=False
    )
    axes.set(xlim=(0, 1), ylim=(0, 1), xlabel="level", ylabel="share of p-values")
    axes.set_title(f"{name}\n{len(p_values)} cases")
