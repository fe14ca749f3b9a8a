"""Numbers as programs and spreadsheets write them into text."""

import math
import re
import unicodedata
from collections.abc import Sequence
from contextlib import suppress
from typing import Literal

import numpy as np

from rlaudit.trajectories.trajectories import Array

Mark = Literal[".", ","]

_WORDS = {
    **dict.fromkeys(("true", "yes"), 1.0),
    **dict.fromkeys(("false", "no"), 0.0),
    **dict.fromkeys(("", "na", "n/a", "#n/a", "null", "none"), math.nan),
}
_SPACERS = " '\N{RIGHT SINGLE QUOTATION MARK}"
_GROUPED = r"[-+]?[1-9]\d{{0,2}}(?:[{}]\d{{3}})+"
_EITHER_WAY = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")
_WITH_MARK = {
    mark: re.compile(
        rf"(?:{_GROUPED.format(other + _SPACERS)}|[-+]?\d*)(?:[{mark}]\d*)?(?:e[-+]?\d+)?"
    )
    for mark, other in (".,", ",.")
}
_WRAPPING = re.compile(r"dtype=[\w.]+|(?:np\.\w+|array|tensor)(?=\()|[\[\](),;]")


def is_vector(cell: str) -> bool:
    return re.match(r"\s*(?:\[|\(.*(?:\s|,\))|array\(|tensor\()", cell) is not None


def vector(cell: str) -> list[float]:
    """A list or an array as Python, NumPy or JSON prints it."""
    return [number(value, ".") for value in _WRAPPING.sub(" ", cell).split()]


def number(cell: str, mark: Mark) -> float:
    """NaN for an empty cell. Raises ValueError(cell) for one that is no number."""
    text = _plain(cell)
    if text in _WORDS:
        return _WORDS[text]
    if _WITH_MARK[mark].fullmatch(text):
        with suppress(ValueError):  # a sign or a mark with no digit
            return float(re.sub(rf"[^-+\de{mark}]", "", text).replace(",", "."))
    if text.lstrip("+-") in ("nan", "inf", "infinity"):
        return float(text)
    raise ValueError(cell)


def numbers(cells: Sequence[str], mark: Mark) -> Array:
    """`number` for each cell; most columns need none of its care."""
    joined = "\n".join(cells)
    if "_" not in joined and (mark == "." or "." not in joined):
        plain = cells if mark == "." else (cell.replace(",", ".") for cell in cells)
        with suppress(ValueError):
            return np.fromiter(map(float, plain), np.float64, len(cells))
    known = {cell: number(cell, mark) for cell in dict.fromkeys(cells)}
    return np.array([known[cell] for cell in cells])


def decimal_mark(cell: str) -> Mark | Literal["either"] | None:
    """What a cell shows of the decimal mark: `1,234` could be read either way."""
    if "." not in cell and "," not in cell:
        return None
    text = _plain(cell)
    if _EITHER_WAY.fullmatch(text):
        return "either"
    marks: tuple[Mark, ...] = (".", ",")
    if not any(map(str.isdigit, text)):
        return None
    return next((mark for mark in marks if _WITH_MARK[mark].fullmatch(text)), None)


def _plain(cell: str) -> str:
    text = " ".join(unicodedata.normalize("NFKC", cell).split()).lower()
    text = text.replace("\N{MINUS SIGN}", "-").removeprefix("'")
    negative = re.fullmatch(r"\((\d[\d.,]*)\)|(\d[\d., ]*)-", text)  # as accounts write it
    return f"-{negative[1] or negative[2]}" if negative else text
