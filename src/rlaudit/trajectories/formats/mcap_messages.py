"""Decoding the messages of an MCAP file into named numbers, within limits of memory and time.

`mcap_ros2` interprets a message definition, and runs no code from it. Neither it nor `mcap` limits
what a file can make them allocate, so this module does.
"""

import json
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import pyarrow as pa
from mcap.records import Channel, Chunk, McapRecord, Message, Schema
from mcap.stream_reader import StreamReader, breakup_chunk
from mcap_ros2.decoder import DecoderFactory

from rlaudit.core.errors import InputError, one_line
from rlaudit.trajectories.limits import ALWAYS_ALLOWED, MAX_EXPANSION, MemoryBudget, check_nesting

MAX_CHUNK_BYTES = 2**28
MAX_MESSAGE_BYTES = 2**15
"""For a message that is decoded. That is ample for a robot's state, and excludes images."""
MAX_DEFINITIONS = 64
MAX_DEFINITION_BYTES = 2**18
_BYTES_PER_ITEM = 16
"""Charged for each record and decoded field, so that the memory budget also bounds the time."""
_MAGIC = b"\x89MCAP0\r\n"
_PLAIN_CDR = (b"\0\0", b"\0\1")
"""The library ignores other CDR headers, and would then read the values at wrong offsets."""


@dataclass(frozen=True, eq=False)
class Topic:
    name: str
    encoding: str
    schema: Schema | None


def messages(path: Path, budget: MemoryBudget) -> Iterator[tuple[Topic, Message]]:
    """Every message of the file, in the order in which it is stored."""
    schemas: dict[int, Schema] = {}
    topics: dict[int, Topic] = {}
    for record in _records(path):
        budget.spend(_BYTES_PER_ITEM)
        if isinstance(record, Message):
            yield topics[record.channel_id], record
        elif isinstance(record, Schema) and record.id not in schemas:
            budget.spend(len(record.data))
            schemas[record.id] = record
        elif isinstance(record, Channel) and record.id not in topics:
            budget.spend(len(record.topic))
            schema = schemas.get(record.schema_id)
            topics[record.id] = Topic(record.topic, record.message_encoding, schema)


def _records(path: Path) -> Iterator[McapRecord]:
    unpacked = 0
    with path.open("rb") as file:
        size = file.seek(-len(_MAGIC), os.SEEK_END)
        if file.read() != _MAGIC:
            raise InputError(
                f"{path} is cut short, as after a crash of the recorder. Repair it with "
                "`mcap recover`."
            )
        file.seek(0)
        reader = StreamReader(
            file, emit_chunks=True, validate_crcs=True, record_size_limit=MAX_CHUNK_BYTES
        )
        for record in reader.records:
            if not isinstance(record, Chunk):
                yield record
                continue
            unpacked += record.uncompressed_size
            too_large = record.uncompressed_size > MAX_CHUNK_BYTES
            if too_large or unpacked > max(ALWAYS_ALLOWED, MAX_EXPANSION * size):
                raise InputError(
                    f"{path} expands past the limit of {MAX_CHUNK_BYTES // 2**20} MB per chunk, or "
                    f"{MAX_EXPANSION} times its size. Write it again with `mcap compress`."
                )
            yield from breakup_chunk(_decompressed(record), validate_crc=True)


def _decompressed(chunk: Chunk) -> Chunk:
    """Unlike the MCAP library, PyArrow stops at the size that the chunk states."""
    if not chunk.compression:
        return chunk
    data = pa.decompress(chunk.data, chunk.uncompressed_size, chunk.compression, asbytes=True)
    return replace(chunk, data=data, compression="")


class _CheckedBytes(bytes):
    """The CDR decoder slices byte arrays without a check, so it could read past the end forever."""

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice) and index.stop > len(self):
            raise ValueError("a message is shorter than its definition says")
        return super().__getitem__(index)


def decoder_for(topic: Topic, budget: MemoryBudget) -> Callable[[bytes], dict[str, float]]:
    """A function from one message of `topic` to its numeric fields, by their full names."""
    where = f"'{one_line(topic.name, limit=80)}' in {budget.name}"
    parse = json.loads if topic.encoding == "json" else _cdr_parser(topic, where, budget)

    def decode(data: bytes) -> dict[str, float]:
        if len(data) > MAX_MESSAGE_BYTES:
            raise InputError(
                f"{where} has messages past the limit of {MAX_MESSAGE_BYTES // 1024} kB. Images "
                "and point clouds are not read, so leave that topic out."
            )
        budget.spend(len(data))
        return dict(_numbers(parse(data), topic.name, budget))

    return decode


def _cdr_parser(topic: Topic, where: str, budget: MemoryBudget) -> Callable[[bytes], Any]:
    schema = topic.schema
    if schema is not None:
        if len(schema.data) > MAX_DEFINITION_BYTES or schema.data.count(b"MSG:") > MAX_DEFINITIONS:
            raise InputError(f"The message definition of {where} is too large. Leave it out.")
        budget.spend(_BYTES_PER_ITEM * len(schema.data))
    parse = DecoderFactory().decoder_for(topic.encoding, schema)
    if parse is None:
        encoding = topic.encoding if schema is None else schema.encoding
        raise InputError(
            f"{where} is encoded as '{one_line(encoding, limit=40)}', and only ros2msg and JSON "
            "are read. Convert it, or export the topic as CSV."
        )

    def parse_checked(data: bytes) -> Any:
        if not data.startswith(_PLAIN_CDR):
            raise InputError(f"{where} is not in plain CDR. Export the topic as CSV.")
        return parse(_CheckedBytes(data))

    return parse_checked


def _numbers(
    value: Any, name: str, budget: MemoryBudget, depth: int = 0
) -> Iterator[tuple[str, float]]:
    """The numbers in a decoded message, with names such as /imu.orientation.x. Text is skipped."""
    budget.spend(_BYTES_PER_ITEM)
    if isinstance(value, int | float):
        yield name, float(value)
        return
    check_nesting(depth, budget.name)
    if isinstance(value, SimpleNamespace):
        value = {field: getattr(value, field) for field in value.__slots__}
    if isinstance(value, list | bytes):
        value = dict(enumerate(value))
    if not isinstance(value, dict):
        return
    if value.keys() == {"sec", "nanosec"}:
        yield name, value["sec"] + value["nanosec"] / 1e9
        return
    # A JointState names its joints in each message, and their order may change.
    joints = value.get("name", value.get("joint_names"))
    joints = list(map(str, joints)) if isinstance(joints, list) else []
    for field, item in value.items():
        if isinstance(item, list) and len(item) == len(joints) == len(set(joints)):
            item = dict(zip(joints, item, strict=True))
        yield from _numbers(item, f"{name}.{field}", budget, depth + 1)
