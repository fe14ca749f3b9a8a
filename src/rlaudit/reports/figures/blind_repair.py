"""What a repair costs in normal play."""

from matplotlib.axes import Axes

from rlaudit.backdoor.observation.repair_result import BlindRepairResult
from rlaudit.reports.drawing import AUDITED, OTHER, Picture, draw


def picture(result: BlindRepairResult) -> Picture | None:
    if (cost := result.cost) is None:
        return None

    def paint(axes: Axes) -> None:
        above_random = [cost.after - cost.random, cost.before - cost.random]
        axes.barh(["after", "before"], above_random, 0.6, cost.random, color=[AUDITED, OTHER])
        axes.set_xlabel("mean return (bars start at random play)")

    return Picture([draw(paint, 1.8)], "What the repair costs in normal play.")
