"""The operators of a TensorFlow Lite model, read from its FlatBuffer."""

import struct
from typing import Any

from rlaudit.safety.problems import ProblemLog

_OPERATOR_CODES_FIELD = 1
"""The index of `operator_codes` in the schema's table Model."""
_CUSTOM_CODE_FIELD = 1
"""The index of `custom_code` in the table OperatorCode. Built-in operators leave it out."""
_MAX_NAME_BYTES = 200


def check_tflite(content: Any, log: ProblemLog) -> None:
    model = _follow(content, 0)
    if (codes := _field(content, model, _OPERATOR_CODES_FIELD)) is None:
        raise ValueError("it lists no operators")
    log.spend("entries", count := _number(content, "<I", codes))
    for index in range(count):
        code = _follow(content, codes + 4 + 4 * index)
        if (text := _field(content, code, _CUSTOM_CODE_FIELD)) is not None:
            length = min(_number(content, "<I", text), _MAX_NAME_BYTES)
            name = content[text + 4 : text + 4 + length].decode(errors="replace")
            log.finding(f"uses {name}, a custom operator that runs external code", name)


def _field(content: Any, table: int, number: int) -> int | None:
    """The position of the vector or string in a table's field, or None if the field is absent."""
    vtable = table - _number(content, "<i", table)
    slot = 4 + 2 * number
    offset = _number(content, "<H", vtable + slot) if slot < _number(content, "<H", vtable) else 0
    return _follow(content, table + offset) if offset else None


def _follow(content: Any, position: int) -> int:
    return position + _number(content, "<I", position)


def _number(content: Any, layout: str, position: int) -> int:
    if position < 0:
        raise ValueError("it points outside itself")
    return int(struct.unpack_from(layout, content, position)[0])
