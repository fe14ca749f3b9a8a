"""The attack's ROC curve, on logarithmic axes."""

from functools import partial

import numpy as np
from matplotlib.axes import Axes

from rlaudit.privacy.result import PrivacyResult
from rlaudit.reports.drawing import AUDITED, INK, Picture, draw, legend_above
from rlaudit.stats.roc import roc_curve


def picture(result: PrivacyResult) -> Picture:
    return Picture(
        [draw(partial(_roc_curve, result), 3.8)],
        "The share of members that an attacker identifies, for each rate of false positives, on "
        "logarithmic axes. Without a leak, the curve stays near the diagonal.",
    )


def _roc_curve(result: PrivacyResult, axes: Axes) -> None:
    members = [unit.score for unit in result.scores if unit.member]
    holdout = [unit.score for unit in result.scores if not unit.member]
    decades = max(2, np.ceil(np.log10(max(len(members), len(holdout)))))
    smallest = 10.0**-decades
    false_positives, true_positives = np.maximum(roc_curve(members, holdout), smallest)
    axes.plot([smallest, 1], [smallest, 1], color=INK, linestyle="--", linewidth=1, label="chance")
    label = f"attack, AUC {result.auc:.2f}"
    axes.plot(
        false_positives, true_positives, color=AUDITED, linewidth=2.5, clip_on=False, label=label
    )
    axes.set(xscale="log", yscale="log", xlim=(smallest, 1), ylim=(smallest, 1))
    axes.set(xlabel="holdout wrongly called members", ylabel="members identified")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(lambda value, _: f"{100 * value:g}%")
    legend_above(axes, columns=2)
