"""Scanning a protobuf message before it is decoded, to check that it stays within limits."""

from typing import Any

from rlaudit.storage.pickles import MAX_DEPTH, LimitExceededError

MAX_FIELDS = 300_000
_VARINT, _LENGTH_DELIMITED = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}
"""Protobuf's wire types, and the sizes of those that have a fixed one."""
_PACKED_GROWTH = 16
"""One byte of packed integers can decode to eight, in an array that doubles as it grows."""


def check_expansion(content: bytes, descriptor: Any) -> int:
    """Estimate the message's size once decoded, which can be many times its encoded size."""
    offset = fields = size = 0

    def varint() -> int:
        nonlocal offset
        value = 0
        for shift in range(0, 70, 7):
            value, offset = value | (content[offset] & 127) << shift, offset + 1
            if content[offset - 1] < 128:
                break
        return value

    open_messages = [(len(content), descriptor)]
    while offset < len(content):
        while offset >= open_messages[-1][0]:
            open_messages.pop()
        field, wire_type = divmod(varint(), 8)
        field_descriptor = open_messages[-1][1].fields_by_number.get(field)
        length = varint() if wire_type in (_VARINT, _LENGTH_DELIMITED) else _FIXED_BYTES[wire_type]
        if wire_type == _LENGTH_DELIMITED and field_descriptor and field_descriptor.message_type:
            open_messages.append((offset + length, field_descriptor.message_type))
        elif wire_type != _VARINT:
            offset += length
            is_packed_integers = field_descriptor and field_descriptor.type in (
                field_descriptor.TYPE_INT32,
                field_descriptor.TYPE_INT64,
                field_descriptor.TYPE_UINT64,
            )
            size += _PACKED_GROWTH * length if is_packed_integers else length
        if (fields := fields + 1) > MAX_FIELDS:
            raise LimitExceededError(f"it is over the limit of {MAX_FIELDS:,} fields")
        if len(open_messages) > MAX_DEPTH:
            raise LimitExceededError(f"it nests past the limit of {MAX_DEPTH} levels")
    if offset > len(content):
        raise ValueError("it ends in the middle of a field")
    return size
