"""Finding the pairs of policies that are worth comparing, by nearest-neighbour search."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np
from scipy.special import ndtri
from threadpoolctl import threadpool_limits

from rlaudit.execution.context import progress
from rlaudit.ownership.inventory.signatures import DIMENSIONS, SignatureKind
from rlaudit.policies.spaces import Array

Pair = tuple[int, int]

_NEIGHBOURS = 16
_SEARCHED_CELLS = 32
"""The index has about the square root of N cells, so the search is exact up to N = 1,024."""
_CHANCE_PAIRS = 30
_CHANCE_PAIRS_PER_SIGNATURE = 0.02
"""How many unrelated pairs of each kind may pass by chance, in all and for each signature."""
_MAX_THRESHOLD = 0.9
"""Chance alone can make tiny layers very similar, and their copies must still pass."""


def find_candidates(signatures: Sequence[Sequence[tuple[SignatureKind, Array]]]) -> list[Pair]:
    """Pairs of indices into `signatures`, which has a list for each policy. The best come first."""
    groups = defaultdict[SignatureKind, list[tuple[int, Array]]](list)
    for policy, own in enumerate(signatures):
        for kind, vector in own:
            groups[kind].append((policy, vector))
    scores = defaultdict[Pair, float](float)
    for kind, group in groups.items():
        progress(f"Searching {len(group):,} signatures")
        policies, vectors = zip(*group, strict=True)
        for (row, other), similarity in dict(_similar_rows(kind, vectors)).items():
            if policies[row] != policies[other]:
                scores[policies[row], policies[other]] += similarity
    return sorted(scores, key=lambda pair: (-scores[pair], pair))


def _similar_rows(kind: SignatureKind, rows: Sequence[Array]) -> Iterator[tuple[Pair, float]]:
    if len(rows) < 2:
        return
    similarities, neighbours = _nearest_neighbours(np.array(rows, dtype=np.float32))
    is_close = (neighbours >= 0) & (similarities >= _threshold(kind, len(rows)))
    for row, column in zip(*np.nonzero(is_close), strict=True):
        first, second = sorted((int(row), int(neighbours[row, column])))
        yield (first, second), float(similarities[row, column])


def _threshold(kind: SignatureKind, count: int) -> float:
    """The cosine that only the allowed number of unrelated pairs reach. Small groups have none."""
    allowed = _CHANCE_PAIRS + _CHANCE_PAIRS_PER_SIGNATURE * count
    tail = min(1.0, allowed / math.comb(count, 2))
    deviation = math.sqrt(1 / DIMENSIONS + 1 / (kind.units * kind.channels * kind.kernel_size))
    return min(_MAX_THRESHOLD, -float(ndtri(tail)) * deviation)


def _nearest_neighbours(vectors: Array) -> tuple[Array, Array]:
    """Each row's cosines with its nearest rows, and their indices, from an inverted file index."""
    import faiss

    index = faiss.IndexIVFFlat(
        faiss.IndexFlatIP(DIMENSIONS),
        DIMENSIONS,
        math.isqrt(len(vectors)),
        faiss.METRIC_INNER_PRODUCT,
    )
    index.nprobe = _SEARCHED_CELLS
    index.cp.min_points_per_centroid = 1  # Otherwise Faiss prints a warning for a small group.
    with threadpool_limits(1):  # The result must not depend on the number of cores.
        faiss.normalize_L2(vectors)  # They were stored in 16 bits.
        index.train(vectors)
        index.add(vectors)
        return index.search(vectors, _NEIGHBOURS + 1)
