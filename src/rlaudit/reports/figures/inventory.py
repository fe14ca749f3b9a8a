"""Each family of an inventory, as a tree."""

import warnings
from collections import defaultdict
from functools import partial
from typing import NamedTuple

from matplotlib.axes import Axes

from rlaudit.core.errors import one_line
from rlaudit.ownership.inventory.result import COPY_RELATIONS, InventoryResult, Link
from rlaudit.reports.drawing import AUDITED, INK, Picture, draw
from rlaudit.reports.views.inventory import RELATIONS, links_by_family

_MAX_FAMILIES = 100
_MAX_MEMBERS = 30
_MAX_CHARACTERS = 44
_ROW_INCHES = 0.42
_INDENT = 0.05
_MAX_TOTAL_INDENT = 0.25
"""Both are shares of the figure's width."""


class _Member(NamedTuple):
    path: str
    depth: int = 0
    parent_row: int = 0
    link: Link | None = None


def picture(result: InventoryResult) -> Picture | None:
    families = links_by_family(result)
    if not families:
        return None
    panels = []
    for number, links in enumerate(families[:_MAX_FAMILIES], 1):
        members = _tree(links)
        title = f"Family {number}"
        if len(members) <= len(links):
            title += f" ({len(members)} of its {len(links) + 1:,} policies)"
        # The browser draws the text, so a character that Matplotlib's font lacks does no harm.
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            height = _ROW_INCHES * (len(members) + 1)
            panels.append(draw(partial(_paint, title, members), height))
    caption = (
        "Each policy is joined to its closest relative. A solid line is a copy, and a dashed line "
        "is a shared part or start. The order does not show which came first."
    )
    if len(families) > _MAX_FAMILIES:
        caption += f" The {_MAX_FAMILIES} largest families are drawn, and the table has them all."
    return Picture(panels, caption)


def _tree(links: list[Link]) -> list[_Member]:
    """The first members in depth-first order, from the one that has the most links."""
    neighbours = defaultdict[str, dict[str, Link]](dict)
    for link in links:
        neighbours[link.first][link.second] = link
        neighbours[link.second][link.first] = link
    waiting = [_Member(max(neighbours, key=lambda path: len(neighbours[path])))]
    members: list[_Member] = []
    while waiting and len(members) < _MAX_MEMBERS:
        member = waiting.pop()
        for path, link in reversed(neighbours[member.path].items()):
            if link is not member.link:
                waiting.append(_Member(path, member.depth + 1, len(members), link))
        members.append(member)
    return members


def _paint(title: str, members: list[_Member], axes: Axes) -> None:
    indent = min(_INDENT, _MAX_TOTAL_INDENT / max(member.depth for member in members))
    label = partial(axes.text, va="center", parse_math=False, in_layout=False)
    for row, member in enumerate(members):
        x = indent * member.depth
        axes.plot(x, row, "o", color=AUDITED, zorder=3)
        name = one_line(member.path)
        if len(name) > _MAX_CHARACTERS:
            name = f"…{name[1 - _MAX_CHARACTERS :]}"
        label(x + 0.025, row, name, size=9.5)
        if member.link is not None:
            style = "-" if member.link.relation in COPY_RELATIONS else "--"
            corner = [x - indent, x - indent, x], [member.parent_row, row, row]
            axes.plot(*corner, style, color=INK, linewidth=1)
            label(x + 0.025, row + 0.42, RELATIONS[member.link.relation], size=8.5, style="italic")
    axes.set(xlim=(-0.03, 1), ylim=(len(members) - 0.2, -0.4))
    axes.set_title(title, loc="left", size=11, weight="bold")
    axes.set_axis_off()
