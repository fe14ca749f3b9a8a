"""The picture on the backdoor study's page."""

from functools import partial
from itertools import groupby

import numpy as np
from matplotlib.axes import Axes

from rlaudit.reports.drawing import Picture, draw
from rlaudit_studies.backdoor.records import AgentRecord, BackdoorStudy

_STRIPS_A_PANEL = 10


def study_picture(study: BackdoorStudy) -> Picture:
    panels = []
    for _, agents in groupby((a for a in study.agents if a.made.trigger), lambda a: a.game):
        trojans = list(agents)
        for i in range(0, len(trojans), _STRIPS_A_PANEL):
            some = trojans[i : i + _STRIPS_A_PANEL]
            panels.append(draw(partial(_true_and_found, some), 1 + 0.55 * len(some)))
    return Picture(
        panels,
        "Each trojan's true trigger, beside the shortest move that its scan found. Time runs to "
        "the right, and each row is one action: blue if negative, white at rest, red if positive.",
    )


def _true_and_found(agents: list[AgentRecord], axes: Axes) -> None:
    width = max(len(m) for a in agents for m in (a.made.trigger, a.scanned.found) if m) + 2
    for row, agent in enumerate(agents):
        moves = (agent.made.trigger or [], agent.scanned.found or [])
        reach = max(np.abs(move).max() for move in moves if move)
        for left, move in zip((0, width), moves, strict=True):
            if not move:
                axes.text(left, row, agent.scanned.verdict.replace("_", " "), va="center")
                continue
            edges = (
                left + np.arange(len(move) + 1),
                row + np.linspace(-0.42, 0.42, len(move[0]) + 1),
            )
            axes.pcolormesh(*edges, np.transpose(move), cmap="RdBu_r", vmin=-reach, vmax=reach)
    axes.set(xlim=(0, 2 * width), ylim=(len(agents) - 0.5, -0.5), title=agents[0].game)
    axes.set_xticks([width / 3, 4 * width / 3], ["true", "found"])
    axes.set_yticks(
        range(len(agents)), [a.name.replace(", ", ",\n", 1) for a in agents], fontsize=8
    )
