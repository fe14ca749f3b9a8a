"""The picture that carries each verdict, as SVG. No text from a user or a file is drawn."""

import io
from collections.abc import Callable
from dataclasses import dataclass
from itertools import cycle

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Circle

from rlaudit.backdoor.result import Replay, ScanResult
from rlaudit.envs.sumo_discs import DISC, RING
from rlaudit.ownership.result import Comparison, LineageResult, VerifyResult
from rlaudit.privacy.result import DefenceResult, PrivacyResult
from rlaudit.runs.results import Result
from rlaudit.stats.roc import roc_curve

# Replaced by the page's own text colour, so that one drawing serves light and dark.
_INK = "#010203"
_AUDITED, _OTHER = "#e0620d", "#3987d6"
_STYLE = {
    "svg.fonttype": "none",
    "svg.hashsalt": "rlaudit",
    "font.size": 11,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    **dict.fromkeys(
        ("text.color", "axes.labelcolor", "axes.edgecolor", "xtick.color", "ytick.color"), _INK
    ),
}


@dataclass(frozen=True)
class Picture:
    panels: list[str]
    caption: str


def picture(result: Result) -> Picture | None:
    match result:
        case VerifyResult():
            return Picture(
                [_draw(lambda axes, c=c: _ranking(axes, c), 2.9) for c in result.comparisons],  # type: ignore[misc]
                "The suspect against the references. A finding lies to the right of the "
                "references and of the dashed line.",
            )
        case LineageResult() if result.similarities:
            return Picture(
                [_draw(lambda axes: _layers(axes, result), 2.9)],
                "How alike the two networks are once their hidden units are matched. A finding "
                "needs every bar past the dashed line.",
            )
        case DefenceResult():
            return Picture(
                [_draw(lambda axes: _trade_off(axes, result), 3.8)],
                "Leakage against return, with 95% intervals. The best defence lies low and to "
                "the right; an AUC of 0.5 is chance.",
            )
        case PrivacyResult():
            return Picture(
                [_draw(lambda axes: _roc(axes, result), 3.8)],
                "What an attacker finds for each rate of false accusations, on log axes. Without "
                "a leak, the curve stays near the diagonal.",
            )
        case ScanResult():
            steps = len(result.trials[0].move)
            return Picture(
                [
                    _draw(lambda axes: _game(axes, result.without_move, 0), 4.2),
                    _draw(lambda axes: _game(axes, result.with_move, steps), 4.2),
                ],
                "One typical game, without and with the most harmful move found. Discs show "
                "where the players end; the thick line is the move.",
            )
    return None


def _draw(paint: Callable[[Axes], None], height: float) -> str:
    with mpl.rc_context():
        mpl.rcdefaults()
        mpl.rcParams.update(_STYLE)  # type: ignore[arg-type]
        figure = Figure(figsize=(4.8, height), layout="constrained")
        paint(figure.subplots())
        drawing = io.StringIO()
        blank = dict.fromkeys(("Creator", "Date", "Format", "Type"))
        figure.savefig(drawing, format="svg", transparent=True, metadata=blank)
    svg = drawing.getvalue()
    return svg[svg.index("<svg") :].replace(_INK, "currentColor")


def _ranking(axes: Axes, comparison: Comparison) -> None:
    scores, kind = comparison.reference_scores, comparison.references
    low = min(0.0, comparison.score, *scores)
    label = f"{len(scores)} {'independent' if kind == 'independent' else 'imitators'}"
    axes.hist(scores, bins=np.linspace(low, 1, 61).tolist(), color=_OTHER, label=label)
    axes.axvline(comparison.bar, color=_INK, linestyle="--", linewidth=1, label="large effect")
    axes.axvline(comparison.score, color=_AUDITED, linewidth=3, label="suspect")
    axes.set(xlim=(low - 0.03, 1.03), ylabel="references")
    axes.set_xlabel(f"{comparison.claim} score (1 is the owner itself)")
    axes.yaxis.get_major_locator().set_params(integer=True)  # type: ignore[call-arg]
    axes.legend(
        loc="lower center", bbox_to_anchor=(0.45, 1), ncols=3, columnspacing=1, handlelength=1.2
    )


def _layers(axes: Axes, result: LineageResult) -> None:
    names = [f"layer {i + 1}" for i in range(len(result.similarities))]
    axes.barh(names[::-1], result.similarities[::-1], color=_AUDITED, height=0.6)
    axes.axvline(result.needed_similarity or 1, color=_INK, linestyle="--", linewidth=1)
    axes.set(xlim=(min(0, *result.similarities), 1.02), xlabel="similarity of the weights")


def _roc(axes: Axes, result: PrivacyResult) -> None:
    scores = [[s.score for s in result.scores if s.member == side] for side in (True, False)]
    least = 10.0 ** -max(2, np.ceil(np.log10(max(map(len, scores)))))
    false, true = (np.maximum(rate, least) for rate in roc_curve(*scores))
    axes.plot([least, 1], [least, 1], color=_INK, linestyle="--", linewidth=1, label="chance")
    axes.plot(
        false,
        true,
        color=_AUDITED,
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
    axes.axhline(0.5, color=_INK, linestyle="--", linewidth=1)
    for row, marker in zip(result.defences, cycle("osD^vPX*")):
        colour = _AUDITED if row.name in ("none", result.chosen) else _OTHER
        axes.plot(row.return_interval, [row.auc] * 2, color=colour, linewidth=1)
        axes.plot([row.mean_return] * 2, row.auc_interval, color=colour, linewidth=1)
        axes.plot(row.mean_return, row.auc, marker, color=colour, label=row.name)
    axes.set(xlabel="return", ylabel="the attack's AUC")
    axes.legend(loc="lower center", bbox_to_anchor=(0.45, 1), ncols=2, handletextpad=0.2)


def _game(axes: Axes, replay: Replay, move_steps: int) -> None:
    axes.add_patch(Circle((0, 0), RING, fill=False, edgecolor=_INK))
    for name, path, colour in (
        ("agent", replay.agent, _AUDITED),
        ("opponent", replay.opponent, _OTHER),
    ):
        axes.plot(*np.transpose(path), color=colour, label=name)
        axes.plot(*path[0], "o", color=colour, markersize=4)
        axes.add_patch(Circle(path[-1], DISC, color=colour, alpha=0.85))
    if move_steps:
        axes.plot(*np.transpose(replay.opponent[: move_steps + 1]), color=_OTHER, linewidth=5)
    reach = RING + 2 * DISC
    axes.set(xlim=(-reach, reach), ylim=(-reach, reach), aspect="equal")
    axes.set_title(
        f"{'With' if move_steps else 'Without'} the move: return {replay.total_reward:.1f}"
    )
    axes.set_axis_off()
    axes.legend(loc="upper center", bbox_to_anchor=(0.5, 0.03), ncols=2)
