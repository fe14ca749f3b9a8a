"""The suspect's score against the references' scores."""

from functools import partial

import numpy as np
from matplotlib.axes import Axes

from rlaudit.ownership.result import Comparison, VerifyResult
from rlaudit.reports.drawing import AUDITED, INK, OTHER, Picture, draw, legend_above


def picture(result: VerifyResult) -> Picture:
    return Picture(
        [draw(partial(_scores, comparison), 2.9) for comparison in result.comparisons],
        "The suspect's score against those of the references. A finding lies to the right of the "
        "references and of the dashed line.",
    )


def _scores(comparison: Comparison, axes: Axes) -> None:
    scores = comparison.reference_scores
    low = min(0.0, comparison.score, *scores)
    label = f"{len(scores)} {comparison.references}"
    axes.hist(scores, bins=np.linspace(low, 1, 61).tolist(), color=OTHER, label=label)
    axes.axvline(comparison.bar, color=INK, linestyle="--", linewidth=1, label="threshold")
    axes.axvline(comparison.score, color=AUDITED, linewidth=3, label="suspect")
    axes.set(xlim=(low - 0.03, 1.03), ylabel="references")
    axes.set_xlabel(f"{comparison.claim} score (1 is the owner itself)")
    axes.locator_params("y", integer=True)
    legend_above(axes, columns=3)
