"""Reading an ONNX file within size limits, with external weights only from its own folder."""

import math
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from rlaudit.core.errors import InputError
from rlaudit.policies.formats.tensors import MAX_BYTES, too_large
from rlaudit.storage.files import first_bytes, read_limited
from rlaudit.storage.protobufs import check_expansion

if TYPE_CHECKING:
    import onnx

_SECOND_FIELD_TAGS = (0x12, 0x1A, 0x22, 0x28, 0x32, 0x3A, 0x42)  # protobuf fields 2 to 8


def is_onnx(path: Path) -> bool:
    """Whether a file starts like a ModelProto, with a small IR version and then another field."""
    start = first_bytes(path, 3).ljust(3)
    return start[0] == 8 and start[1] < 64 and start[2] in _SECOND_FIELD_TAGS


def import_onnx(needed_by: str) -> Any:
    try:
        import onnx
    except ImportError as error:
        raise InputError(f"{needed_by} needs the onnx extra. Run: pip install onnx") from error
    return onnx


def read_model(path: Path) -> Any:
    onnx = import_onnx(str(path))
    content = read_limited(path, MAX_BYTES)
    if check_expansion(content, onnx.ModelProto.DESCRIPTOR) > MAX_BYTES:
        raise too_large(str(path))
    return onnx.ModelProto.FromString(content)


class Weights:
    """Reads a model's tensors, and tracks their total size and the files that they came from."""

    def __init__(self, path: Path) -> None:
        self._path, self._bytes = path, 0
        self.files: set[Path] = set()

    def reserve(self, tensors: Any) -> None:
        """Refuse a model that is too large before any of it is read."""
        if self._bytes + sum(map(_size, tensors)) > MAX_BYTES:
            raise too_large(str(self._path))

    def check_size(self, constants: Iterable[Tensor]) -> None:
        """Refuse constants that are too large once each view of a weight has become a copy."""
        if sum(t.numel() * t.element_size() for t in constants) > MAX_BYTES:
            raise too_large(str(self._path))

    def read(self, proto: "onnx.TensorProto") -> Tensor:
        from onnx import helper, numpy_helper

        self.reserve([proto])
        self._bytes += _size(proto)
        dtype = helper.tensor_dtype_to_np_dtype(proto.data_type)
        if proto.data_location == proto.EXTERNAL:
            content = self._external_data(proto, math.prod(proto.dims) * dtype.itemsize)
            array = np.frombuffer(content, dtype).reshape(tuple(proto.dims))
        else:
            array = numpy_helper.to_array(proto)
        if dtype.kind in "biu":
            return torch.from_numpy(array.astype(bool if dtype.kind == "b" else np.int64))
        with np.errstate(over="ignore", invalid="ignore"):
            return torch.from_numpy(array.astype(np.float32))

    def _external_data(self, proto: "onnx.TensorProto", size: int) -> bytes:
        fields = {entry.key: entry.value for entry in proto.external_data}
        folder = self._path.absolute().parent.resolve()
        named = Path(fields["location"])
        # The path is checked as text first, so that nothing outside the folder is touched. It is
        # then checked again with symbolic links resolved.
        if (
            named.is_absolute()
            or ".." in named.parts
            or (not (file := (folder / named).resolve()).is_relative_to(folder))
        ):
            raise InputError(
                f"{self._path} takes weights from '{named}', which is outside its folder. "
                "Copy the weights beside the model, or export it as one file."
            )
        if not file.is_file():
            raise InputError(f"{self._path} needs its weights, {named}. Put that file beside it.")
        with file.open("rb") as stream:
            stream.seek(int(fields.get("offset", 0)))
            content = stream.read(size)
        if len(content) != size or int(fields.get("length", size)) != size:
            raise InputError(f"{file} is cut short, or is another model's. Copy it again.")
        self.files.add(self._path.parent / named)
        return content


def _size(proto: "onnx.TensorProto") -> int:
    """The tensor's bytes in memory. FLOAT (1), FLOAT16 (10) and BFLOAT16 (16) become float32."""
    if len(proto.dims) > 8 or min(proto.dims, default=0) < 0:
        raise ValueError("a tensor's shape is negative, or has too many dimensions")
    return math.prod(proto.dims) * (4 if proto.data_type in (1, 10, 16) else 8)
