"""Each defence's leakage against its usefulness."""

from functools import partial
from itertools import cycle

from matplotlib.axes import Axes

from rlaudit.privacy.result import DefenceResult
from rlaudit.reports.drawing import AUDITED, INK, OTHER, Picture, draw, legend_above
from rlaudit.reports.views.defences import MEASURES, defence_name


def picture(result: DefenceResult) -> Picture:
    return Picture(
        [draw(partial(_trade_off, result), 3.8)],
        "Leakage against usefulness, with 95% intervals. The best defence lies low and to the "
        "right. The dashed line is chance.",
    )


def _trade_off(result: DefenceResult, axes: Axes) -> None:
    axes.axhline(0.5, color=INK, linestyle="--", linewidth=1)
    for defence, marker in zip(result.defences, cycle("osD^vPX*")):
        colour = AUDITED if defence.name in ("none", result.chosen) else OTHER
        held_out = defence.held_out
        usefulness = held_out.value if held_out else defence.mean_return or 0
        interval = held_out.interval if held_out else defence.return_interval or ()
        axes.plot(interval, [defence.auc] * 2, color=colour, linewidth=1)
        axes.plot([usefulness] * 2, defence.auc_interval, color=colour, linewidth=1)
        axes.plot(usefulness, defence.auc, marker, color=colour, label=defence_name(defence))
    axes.set(xlabel=MEASURES[result.measure].lower(), ylabel="the attack's AUC")
    axes.xaxis.set_inverted(result.measure == "error")
    legend_above(axes, columns=2)
