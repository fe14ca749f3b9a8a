"""The weight code of a folder: faint noise in some secret rows of every weight matrix.

The key holds the unmarked values of just those rows, so it stays small for a model of any size.
"""

import hashlib
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from rlaudit.core.errors import InputError
from rlaudit.core.seeds import Seed
from rlaudit.ownership.marks.codes import CodeBook
from rlaudit.ownership.marks.weight_code import WEIGHT_CODE_DIMENSIONS
from rlaudit.policies.spaces import Array
from rlaudit.policies.weights import StoredTensor, Weights

MARKED_WEIGHTS = 2**21
"""About how many weights carry the code, if the model has more."""
MIN_ROWS = 16
"""The fewest rows of a matrix that are watermarked. They are enough to tell its columns apart."""
MIN_TENSOR_SIZE = 32
MAX_ROW_NOISE = 0.02
"""The limit on the noise in one row, relative to the row's root mean square."""
MIN_CORRELATION = 0.5
"""A suspect's tensor derives from the owner's if their rows have at least this mean cosine."""
ROUNDING_ERROR = 1e-6
"""A smaller relative change of a weight comes from float32 arithmetic."""
_MAX_RESIDUAL = 4.0
"""In standard deviations. Larger changes are clipped."""
_MAX_RUNNER_UP_RATIO = 0.5
"""Rows are reordered if each one's best match is this much nearer than its second best."""
_COLUMNS_AT_ONCE = 512
_EPSILONS = {"float16": 2.0**-10, "bfloat16": 2.0**-7}
"""The spacing of the numbers just above 1, for the types that would round the noise away."""


@dataclass(frozen=True, eq=False)
class MarkedRows:
    """The rows of one tensor that carry the code. A convolution has one row for each filter."""

    name: str
    dtype: str
    units: int
    """How many rows the whole tensor has."""
    rows: Array
    values: Array
    """Their unmarked weights, shape (rows, inputs)."""

    @property
    def shape(self) -> tuple[int, int]:
        """Of the whole tensor, as a matrix."""
        return self.units, self.values.shape[1]

    @cached_property
    def scales(self) -> Array:
        """Each row's root mean square, shape (rows, 1)."""
        return np.asarray(np.sqrt(np.square(self.values).mean(axis=1, keepdims=True)) + 1e-30)

    def row_noise(self, noise: float) -> float:
        """The relative noise in these rows that changes the whole tensor by `noise`."""
        return min(MAX_ROW_NOISE, noise * math.sqrt(self.units / len(self.rows)))


def choose_rows(weights: Weights, excluded: Sequence[str], seed: Seed) -> list[MarkedRows]:
    """Rows from every matrix, so that a moving average or a target network is watermarked too."""
    matrices = {
        name: tensor
        for name, tensor in weights.parameters.items()
        if _is_matrix(tensor) and name not in excluded
    }
    share = MARKED_WEIGHTS / max(1, sum(tensor.size for tensor in matrices.values()))
    chosen = []
    for name, tensor in matrices.items():
        matrix = _read_matrix(tensor)
        if not np.isfinite(matrix).all():
            raise InputError(
                f"{weights.origin.name} has NaN or infinite weights. Use a checkpoint from before "
                "its training diverged."
            )
        count = min(len(matrix), max(MIN_ROWS, math.ceil(share * len(matrix))))
        # Equal tensors, such as tied weights, get the same rows and so stay equal.
        rng = np.random.default_rng([*seed.integers(4), int(_digest(matrix[0]), 16)])
        rows = np.sort(rng.choice(len(matrix), count, replace=False))
        if matrix[rows].any():
            chosen.append(MarkedRows(name, tensor.dtype, len(matrix), rows, matrix[rows]))
    return chosen


class RowCode:
    """Spreads a code over the rows: each weight gets one entry and a sign, in every slot alike."""

    def __init__(self, tensors: Sequence[MarkedRows], codebook: CodeBook) -> None:
        self._tensors = tensors
        self._bits = [
            codebook.bits(x.values.size, "spread", _digest(x.values)).reshape(x.values.shape)
            for x in tensors
        ]

    def marked_values(self, code: Array, noise: float) -> Iterator[tuple[MarkedRows, Array]]:
        """Each tensor's rows with `code` added. `noise` is the relative change of a tensor."""
        for tensor, bits in zip(self._tensors, self._bits, strict=True):
            entries, signs = _spread(bits)
            change = tensor.row_noise(noise) * tensor.scales * code[entries] * signs
            if tensor.dtype in _EPSILONS:
                # With a dither of one step, rounding to 16 bits keeps the change on average.
                step = np.ldexp(_EPSILONS[tensor.dtype], np.frexp(tensor.values)[1] - 1)
                change += step * ((bits >> 16) / 2**16 - 0.5)
            # A weight that is zero may have been pruned for the hardware's sake.
            yield tensor, (tensor.values + change * (tensor.values != 0)).astype(np.float32)

    def estimate(self, suspect_rows: Mapping[MarkedRows, Array], min_noise: float) -> Array:
        """A matched filter, with each weight divided by the variance of its other changes.

        `min_noise` is that of the faintest copy. It limits the weight of a tensor that hardly
        changed, such as a public backbone that a thief has put back.
        """
        estimate = np.zeros(WEIGHT_CODE_DIMENSIONS)
        for tensor, bits in zip(self._tensors, self._bits, strict=True):
            if tensor not in suspect_rows:
                continue
            change = relative_change(tensor, suspect_rows[tensor]) / tensor.row_noise(min_noise)
            deviation = np.ones_like(change)
            for axis in (1, 0):  # Training moves some rows and columns far more than others.
                deviation *= np.sqrt(np.square(change / deviation).mean(axis, keepdims=True))
                deviation = deviation.clip(min=1)
            scores = (change / deviation).clip(-_MAX_RESIDUAL, _MAX_RESIDUAL) / deviation
            entries, signs = _spread(bits)
            estimate += np.bincount(entries.ravel(), (scores * signs).ravel(), len(estimate))
        return estimate


def relative_change(tensor: MarkedRows, other: Array) -> Array:
    """How `other` differs from the unmarked rows, apart from pruning and a gain for each row."""
    kept = (other != 0) & (tensor.values != 0)
    own = tensor.values.astype(np.float64) * kept
    gains = (other * own).sum(axis=1) / (np.square(own).sum(axis=1) + 1e-300)
    usable = gains > 0
    change = np.zeros(own.shape)
    change[usable] = (other * kept)[usable] / gains[usable, None] - own[usable]
    change /= tensor.scales
    return change if np.abs(change).max() > ROUNDING_ERROR else np.zeros(own.shape)


@dataclass(frozen=True, eq=False)
class SuspectRows:
    """The key's rows as a suspect has them. Only the unmarked values are used to find them."""

    rows: Mapping[MarkedRows, Array]
    """For each tensor from which one of the suspect's derives."""
    comparable_share: float
    """The share of the key's tensors whose shape the suspect has."""

    @classmethod
    def find(cls, tensors: Sequence[MarkedRows], suspect: Weights) -> "SuspectRows":
        """Tensors are matched by shape and value, since a thief or an export may rename them."""
        by_shape = defaultdict(list)
        for tensor in tensors:
            by_shape[tensor.shape].append(tensor)
        comparable = set()
        found: dict[MarkedRows, tuple[float, Array]] = {}
        for name, stored in suspect.parameters.items():
            if not _is_matrix(stored):
                continue
            candidates = by_shape[stored.shape[0], stored.size // stored.shape[0]]
            comparable.update(candidates)
            matrix = np.nan_to_num(_read_matrix(stored), posinf=0, neginf=0) if candidates else None
            for tensor in candidates:
                assert matrix is not None
                rows = matrix[tensor.rows]
                similarity = _mean_cosine(tensor.values, rows)
                if similarity < MIN_CORRELATION and name.endswith(tensor.name):
                    rows = _in_owners_order(tensor, matrix)
                    similarity = _mean_cosine(tensor.values, rows)
                if similarity > found.get(tensor, (MIN_CORRELATION,))[0]:
                    found[tensor] = similarity, rows
        return cls({k: rows for k, (_, rows) in found.items()}, len(comparable) / len(tensors))


def _in_owners_order(tensor: MarkedRows, matrix: Array) -> Array:
    """The key's rows in a matrix whose rows and columns may have been permuted.

    A row is recognised by its sorted values, and then a column by its values in those rows.
    """
    if len(tensor.rows) < MIN_ROWS:
        return np.asarray(matrix[tensor.rows])
    distances = _squared_distances(np.sort(tensor.values, axis=1), np.sort(matrix, axis=1))
    best, runner_up = np.sqrt(np.partition(distances, 1, axis=1)[:, :2].clip(min=1e-30)).T
    if np.median(best / runner_up) > _MAX_RUNNER_UP_RATIO:
        return np.asarray(matrix[tensor.rows])
    rows = matrix[distances.argmin(axis=1)]
    columns = [
        _squared_distances(tensor.values.T[start : start + _COLUMNS_AT_ONCE], rows.T).argmin(axis=1)
        for start in range(0, rows.shape[1], _COLUMNS_AT_ONCE)
    ]
    return np.asarray(rows[:, np.concatenate(columns)])


def _squared_distances(ours: Array, theirs: Array) -> Array:
    lengths = [np.einsum("ij,ij->i", rows, rows) for rows in (ours, theirs)]
    return np.asarray(lengths[0][:, None] + lengths[1] - 2 * ours @ theirs.T)


def _mean_cosine(ours: Array, theirs: Array) -> float:
    """In double precision, which tells a tensor from its own moving average."""
    products, *squares = (
        np.einsum("ij,ij->i", a, b, dtype=np.float64)
        for a, b in ((ours, theirs), (ours, ours), (theirs, theirs))
    )
    return float((products / (np.sqrt(squares[0] * squares[1]) + 1e-300))[squares[0] > 0].mean())


def _is_matrix(tensor: StoredTensor) -> bool:
    return len(tensor.shape) >= 2 and tensor.size >= MIN_TENSOR_SIZE


def _read_matrix(tensor: StoredTensor) -> Array:
    return tensor.read().numpy().reshape(tensor.shape[0], -1)


def _spread(bits: Array) -> tuple[Array, Array]:
    """Each weight's entry of the code, and its sign."""
    return (bits >> 1) % WEIGHT_CODE_DIMENSIONS, np.where(bits & 1, 1.0, -1.0)


def _digest(values: Array) -> str:
    return hashlib.sha256(values.astype("<f4").tobytes()).hexdigest()
