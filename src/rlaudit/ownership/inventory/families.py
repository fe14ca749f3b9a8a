"""Joining policies into families with few comparisons: about one for each member."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple, get_args

from scipy.cluster.hierarchy import DisjointSet

from rlaudit.ownership.inventory.candidates import Pair
from rlaudit.ownership.inventory.result import COPY_RELATIONS, LinkRelation

_ROUNDS = 4
"""Each round compares fewer pairs than there are policies, so this bounds the whole cost."""


class Related(NamedTuple):
    relation: LinkRelation
    similarity: float


def confirm(
    count: int,
    candidates: Sequence[Pair],
    compare: Callable[[list[Pair]], Sequence[Related | None]],
) -> dict[Pair, Related | None]:
    """The outcome for each pair that was compared. `candidates` has the most similar pair first.

    Each round compares a maximum spanning forest of the candidates that are left. Pairs that are
    already joined through copies need no comparison.
    """
    outcomes: dict[Pair, Related | None] = {}
    for _ in range(_ROUNDS):
        copies = [pair for pair, x in outcomes.items() if x and x.relation in COPY_RELATIONS]
        joined = _joined(count, copies)
        pairs = [pair for pair in candidates if pair not in outcomes and joined.merge(*pair)]
        outcomes.update(zip(pairs, compare(pairs), strict=True))
    return outcomes


def closest_links(count: int, related: Mapping[Pair, Related]) -> list[Pair]:
    """A spanning forest that prefers the closest relations (Kruskal's algorithm)."""
    order = get_args(LinkRelation)
    ranked = sorted(related, key=lambda x: (order.index(related[x][0]), -related[x][1], x))
    joined = DisjointSet(range(count))
    return [pair for pair in ranked if joined.merge(*pair)]


def families_of(count: int, links: Iterable[Pair]) -> list[list[int]]:
    families = (sorted(members) for members in _joined(count, links).subsets() if len(members) > 1)
    return sorted(families, key=lambda members: (-len(members), members))


def _joined(count: int, pairs: Iterable[Pair]) -> "DisjointSet[int]":
    joined = DisjointSet(range(count))
    for pair in pairs:
        joined.merge(*pair)
    return joined
