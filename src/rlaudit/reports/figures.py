"""The picture that carries each verdict, as SVG. No text from a user or a file is drawn."""

from itertools import cycle

import numpy as np
from matplotlib.axes import Axes

from rlaudit.backdoor.observation.monitor_result import MonitorResult
from rlaudit.backdoor.observation.repair_result import BlindRepairResult
from rlaudit.backdoor.observation.scan_result import TriggerResult
from rlaudit.backdoor.result import RepairResult, ScanResult
from rlaudit.core.results import Result
from rlaudit.ownership.marks.trace_result import TraceResult
from rlaudit.ownership.result import Comparison, LineageResult, VerifyResult
from rlaudit.privacy.result import DefenceResult, PrivacyResult
from rlaudit.reports.backdoor_figures import repair_picture, scan_picture
from rlaudit.reports.drawing import AUDITED, INK, OTHER, Picture, draw
from rlaudit.reports.monitor_figures import monitor_picture
from rlaudit.reports.trace_figures import trace_picture
from rlaudit.reports.trigger_figures import blind_repair_picture, trigger_picture
from rlaudit.stats.roc import roc_curve


def picture(result: Result) -> Picture | None:
    match result:
        case VerifyResult():
            return Picture(
                [draw(lambda axes, c=c: _ranking(axes, c), 2.9) for c in result.comparisons],  # type: ignore[misc]
                "The suspect against the references. A finding lies to the right of the "
                "references and of the dashed line.",
            )
        case LineageResult() if result.similarities:
            return Picture(
                [draw(lambda axes: _layers(axes, result), 2.9)],
                "How alike the two networks are once their hidden units are matched. A finding "
                "needs every bar past the dashed line.",
            )
        case DefenceResult():
            return Picture(
                [draw(lambda axes: _trade_off(axes, result), 3.8)],
                f"Leakage against {result.measure}, with 95% intervals. The best defence lies low "
                "and to the right; an AUC of 0.5 is chance.",
            )
        case PrivacyResult():
            return Picture(
                [draw(lambda axes: _roc(axes, result), 3.8)],
                "What an attacker finds for each rate of false accusations, on log axes. Without "
                "a leak, the curve stays near the diagonal.",
            )
        case TraceResult():
            return trace_picture(result)
        case ScanResult():
            return scan_picture(result)
        case TriggerResult():
            return trigger_picture(result)
        case BlindRepairResult():
            return blind_repair_picture(result)
        case MonitorResult():
            return monitor_picture(result)
        case RepairResult():
            return repair_picture(result)
    return None


def _ranking(axes: Axes, comparison: Comparison) -> None:
    scores, kind = comparison.reference_scores, comparison.references
    low = min(0.0, comparison.score, *scores)
    label = f"{len(scores)} {'independent' if kind == 'independent' else 'imitators'}"
    axes.hist(scores, bins=np.linspace(low, 1, 61).tolist(), color=OTHER, label=label)
    axes.axvline(comparison.bar, color=INK, linestyle="--", linewidth=1, label="large effect")
    axes.axvline(comparison.score, color=AUDITED, linewidth=3, label="suspect")
    axes.set(xlim=(low - 0.03, 1.03), ylabel="references")
    axes.set_xlabel(f"{comparison.claim} score (1 is the owner itself)")
    axes.yaxis.get_major_locator().set_params(integer=True)  # type: ignore[call-arg]
    axes.legend(
        loc="lower center", bbox_to_anchor=(0.45, 1), ncols=3, columnspacing=1, handlelength=1.2
    )


def _layers(axes: Axes, result: LineageResult) -> None:
    names = [f"layer {i + 1}" for i in range(len(result.similarities))]
    axes.barh(names[::-1], result.similarities[::-1], color=AUDITED, height=0.6)
    axes.axvline(result.needed_similarity or 1, color=INK, linestyle="--", linewidth=1)
    axes.set(xlim=(min(0, *result.similarities), 1.02), xlabel="similarity of the weights")


def _roc(axes: Axes, result: PrivacyResult) -> None:
    scores = [[s.score for s in result.scores if s.member == side] for side in (True, False)]
    least = 10.0 ** -max(2, np.ceil(np.log10(max(map(len, scores)))))
    false, true = (np.maximum(rate, least) for rate in roc_curve(*scores))
    axes.plot([least, 1], [least, 1], color=INK, linestyle="--", linewidth=1, label="chance")
    axes.plot(
        false,
        true,
        color=AUDITED,
        linewidth=2.5,
        clip_on=False,
        label=f"attack, AUC {result.auc:.2f}",
    )
    axes.set(xscale="log", yscale="log", xlim=(least, 1), ylim=(least, 1))
    axes.set(xlabel="holdout wrongly called members", ylabel="members found")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(lambda value, _: f"{100 * value:g}%")
    axes.legend(loc="lower right")


def _trade_off(axes: Axes, result: DefenceResult) -> None:
    axes.axhline(0.5, color=INK, linestyle="--", linewidth=1)
    for row, marker in zip(result.defences, cycle("osD^vPX*")):
        colour = AUDITED if row.name in ("none", result.chosen) else OTHER
        worth = row.held_out.value if row.held_out else row.mean_return or 0
        interval = row.held_out.interval if row.held_out else row.return_interval or ()
        axes.plot(interval, [row.auc] * 2, color=colour, linewidth=1)
        axes.plot([worth] * 2, row.auc_interval, color=colour, linewidth=1)
        axes.plot(worth, row.auc, marker, color=colour, label=row.name)
    axes.set(xlabel=result.measure, ylabel="the attack's AUC")
    axes.xaxis.set_inverted(result.measure == "error")
    axes.legend(loc="lower center", bbox_to_anchor=(0.45, 1), ncols=2, handletextpad=0.2)
