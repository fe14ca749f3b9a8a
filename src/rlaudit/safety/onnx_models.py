"""The operators of an ONNX model, and the files that it takes weights from."""

from collections.abc import Iterator
from pathlib import Path, PureWindowsPath
from typing import Any

from rlaudit.safety.notes import Notes
from rlaudit.storage.protobufs import check_expansion

_STANDARD = ("", "ai.onnx", "ai.onnx.ml")
_RUNTIME_DOMAINS = ("com.microsoft", "ai.onnx")


def judge_onnx(content: bytes, path: Path | None, notes: Notes) -> None:
    """`path` is None for a model inside an archive."""
    try:
        import onnx
    except ImportError:
        notes.doubt("needs the onnx extra to be read. Run: pip install onnx")
        return
    notes.spend("unpacked bytes", check_expansion(content, onnx.ModelProto.DESCRIPTOR))
    model = onnx.ModelProto.FromString(content)
    if not model.HasField("graph"):
        raise ValueError("it has no graph")
    # A runtime prefers its own kernel to a model's function of the same name.
    functions = {
        (function.domain, function.name)
        for function in model.functions
        if not function.domain.startswith(_RUNTIME_DOMAINS)
    }
    for part in _messages(model):
        if isinstance(part, onnx.TensorProto):
            for entry in part.external_data:
                if entry.key in ("location", "basepath"):
                    _judge_location(entry.value, path, notes)
        elif isinstance(part, onnx.NodeProto) and (part.domain, part.op_type) not in functions:
            name = f"{part.domain or 'ai.onnx'}::{part.op_type}"
            if part.domain.startswith("com.microsoft") and part.op_type != "PythonOp":
                notes.doubt(f"uses {name}, one of ONNX Runtime's own operators")
            elif part.domain not in _STANDARD:
                notes.finding(f"uses {name}, a custom operator that runs outside code", name)
            elif not onnx.defs.has(part.op_type, "" if part.domain == "ai.onnx" else part.domain):
                notes.doubt(f"uses {name}, which is not in the installed ONNX standard")


def _messages(message: Any) -> Iterator[Any]:
    """At any depth, since subgraphs, functions and attributes all hold nodes and tensors."""
    yield message
    for field, value in message.ListFields():
        if field.message_type:
            for part in [value] if hasattr(value, "ListFields") else value:
                yield from _messages(part)


def _judge_location(location: str, path: Path | None, notes: Notes) -> None:
    named = PureWindowsPath(location)  # which understands both kinds of separator
    if named.anchor or ".." in named.parts:
        notes.finding(f"reads {location}, which is outside its folder", location)
    elif path is None:
        notes.doubt(f"reads {location}, which can be checked only once the archive is unpacked")
    else:
        # In a download cache, the model and its weights are both links into one other folder.
        folders = (path.absolute().parent.resolve(), path.resolve().parent)
        file = (path.parent / location).resolve()
        if not any(map(file.is_relative_to, folders)):
            notes.finding(f"reads {location}, a link that leads outside its folder", location)
        elif not file.is_file():
            notes.doubt(f"reads {location}, which is not there")
