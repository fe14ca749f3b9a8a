"""Parsing numbers as spreadsheets write them. Plain numbers are left to PyArrow."""

import math
import re
import unicodedata

from rlaudit.settings.tables import DecimalMark

_MISSING = ("", "na", "n/a", "#n/a", "null", "none", "nan")
_WORDS = {"true": 1.0, "yes": 1.0, "false": 0.0, "no": 0.0} | dict.fromkeys(_MISSING, math.nan)
_NUMBER = {
    mark: re.compile(
        rf"[-+]?(?:(?=[{mark}]?\d)(?:[1-9]\d{{0,2}}(?:[{thousands} '\u2019]\d{{3}})+|\d*)"
        rf"(?:[{mark}]\d*)?(?:e[-+]?\d+)?|nan|inf|infinity)"
    )
    for mark, thousands in (".,", ",.")
}


def is_missing(cell: str) -> bool:
    return cell.strip().lower() in _MISSING


def is_number(cell: str) -> bool:
    """Whether `cell` parses with either decimal mark. A missing value counts as a number."""
    return number(cell, ".") is not None or number(cell, ",") is not None


def number(cell: str, mark: DecimalMark) -> float | None:
    """The value of `cell` if `mark` is the decimal mark: NaN if it is missing, None if text."""
    text = " ".join(unicodedata.normalize("NFKC", cell).split()).lower()
    text = text.replace("\N{MINUS SIGN}", "-").removeprefix("'")
    if negative := re.fullmatch(r"\((\d[\d.,]*)\)|(\d[\d., ]*)-", text):  # accounting notation
        text = f"-{negative[1] or negative[2]}"
    if not _NUMBER[mark].fullmatch(text):
        return _WORDS.get(text)
    return float(re.sub(rf"[^-+\w{mark}]", "", text).replace(",", "."))
