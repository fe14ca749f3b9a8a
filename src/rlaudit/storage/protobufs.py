"""Reading ahead in a protobuf message, to see whether decoding it would stay within limits."""

from typing import Any

from rlaudit.storage.pickles import MAX_DEPTH, LimitExceededError

MAX_FIELDS = 300_000


def check_expansion(content: bytes, descriptor: Any) -> int:
    """About how many bytes the message takes once decoded, where two can become a hundred."""
    at = fields = size = 0

    def number() -> int:
        nonlocal at
        value = 0
        for shift in range(0, 70, 7):
            value, at = value | (content[at] & 127) << shift, at + 1
            if content[at - 1] < 128:
                break
        return value

    inside = [(len(content), descriptor)]
    while at < len(content):
        while at >= inside[-1][0]:
            inside.pop()
        field, wire = divmod(number(), 8)
        known = inside[-1][1].fields_by_number.get(field)
        length = {1: 8, 5: 4}[wire] if wire not in (0, 2) else number()
        if wire == 2 and known and known.message_type:
            inside.append((at + length, known.message_type))
        elif wire != 0:
            at += length
            whole = known and known.type in (known.TYPE_INT32, known.TYPE_INT64, known.TYPE_UINT64)
            size += 16 * length if whole else length
        if (fields := fields + 1) > MAX_FIELDS:
            raise LimitExceededError(f"it is over the limit of {MAX_FIELDS:,} fields")
        if len(inside) > MAX_DEPTH:
            raise LimitExceededError(f"it nests past the limit of {MAX_DEPTH} levels")
    if at > len(content):
        raise ValueError("it ends in the middle of a field")
    return size
