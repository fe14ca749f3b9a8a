"""The operators of an ONNX model, and the files that it takes weights from."""

import posixpath
from collections.abc import Iterator
from pathlib import Path, PureWindowsPath
from typing import Any

from rlaudit.safety.problems import ProblemLog
from rlaudit.safety.stored_strings import check_metadata
from rlaudit.storage.protobufs import check_expansion

_STANDARD = ("", "ai.onnx", "ai.onnx.ml")
_RUNTIME_DOMAINS = ("com.microsoft", "ai.onnx")
_RUNTIME_ARITHMETIC = """Attention BiasGelu DequantizeLinear DynamicQuantizeLSTM
    DynamicQuantizeMatMul FastGelu FusedConv FusedGemm FusedMatMul Gelu MatMulIntegerToFloat
    MatMulNBits MultiHeadAttention QAttention QGemm QLinearAdd QLinearAveragePool QLinearConcat
    QLinearGlobalAveragePool QLinearLeakyRelu QLinearMul QLinearSigmoid QLinearSoftmax QLinearWhere
    QuantizeLinear QuickGelu SkipLayerNormalization"""
"""The operators that ONNX Runtime's quantizer and optimizer add."""


def check_onnx(content: bytes, name: str, path: Path | None, log: ProblemLog) -> None:
    """`name` is the model's path on disk or in its archive. In an archive, `path` is None."""
    try:
        import onnx
    except ImportError:
        log.inconclusive("needs the onnx extra to be read. Run: pip install onnx")
        return
    log.spend("unpacked bytes", check_expansion(content, onnx.ModelProto.DESCRIPTOR))
    model = onnx.ModelProto.FromString(content)
    if not model.HasField("graph"):
        raise ValueError("it has no graph")
    check_metadata(((entry.key, entry.value) for entry in model.metadata_props), log)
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
                    _check_location(entry.value, path, log)
                    location = posixpath.join(posixpath.dirname(name), entry.value)
                    log.described_files.add(posixpath.normpath(location))
        elif isinstance(part, onnx.NodeProto) and (part.domain, part.op_type) not in functions:
            _check_operator(part.domain, part.op_type, log)


def _check_operator(domain: str, operator: str, log: ProblemLog) -> None:
    import onnx

    name = f"{domain or 'ai.onnx'}::{operator}"
    if domain.startswith("com.microsoft") and operator != "PythonOp":
        if operator not in _RUNTIME_ARITHMETIC.split():
            log.inconclusive(f"uses {name}, one of ONNX Runtime's own operators")
    elif domain not in _STANDARD:
        log.finding(f"uses {name}, a custom operator that runs external code", name)
    elif not onnx.defs.has(operator, "" if domain == "ai.onnx" else domain):
        log.inconclusive(f"uses {name}, which is not in the installed ONNX standard")


def _messages(message: Any) -> Iterator[Any]:
    """Every nested message. Subgraphs, functions and attributes all hold nodes and tensors."""
    yield message
    for field, value in message.ListFields():
        if field.message_type:
            for part in [value] if hasattr(value, "ListFields") else value:
                yield from _messages(part)


def _check_location(location: str, path: Path | None, log: ProblemLog) -> None:
    named = PureWindowsPath(location)  # which understands both kinds of separator
    if named.anchor or ".." in named.parts:
        log.finding(f"reads {location}, which is outside its folder", location)
    elif path is not None:  # links in an archive are checked with its entries
        # In a download cache, the model and its weights are both links into one other folder.
        folders = (path.absolute().parent.resolve(), path.resolve().parent)
        file = (path.parent / location).resolve()
        if not any(map(file.is_relative_to, folders)):
            log.finding(f"reads {location}, a link that leads outside its folder", location)
        elif not file.is_file():
            log.inconclusive(f"reads {location}, which is not there")
