"""Recognising the files that are neither models nor settings: code, and inert data.

Data is called inert if no library runs code when it loads it.
"""

import base64
import codecs
import re
from pathlib import PurePosixPath
from typing import Any

_CODE_NAMES = re.compile(
    r""".*\.(bash|bat|cmd|dll|dylib|exe|ipynb|jl|js|launch|lua|m|ps1|py|pyc|pyd|pyw|pyx|r|sh|xacro)
    |.*\.so(\.\d+)*|(docker|make)file""",
    re.VERBOSE | re.DOTALL,
)
_CODE_STARTS = (b"#!", b"\x7fELF", b"\xcf\xfa\xed\xfe", b"MZ\x90")
_XML_SUFFIXES = (".sdf", ".srdf", ".urdf", ".xml")
_XML_CODE = (b"<launch", b"xacro:", b"<plugin filename")
"""ROS launch files start programs, xacro evaluates Python, and Gazebo loads the named library."""

_SIGNATURES = {
    "image": rb"\x89PNG\r\n|\xff\xd8\xff|GIF8[79]a|RIFF....WEBP|BM....\0{4}|II\*\x00|MM\x00\*",
    "video or audio": rb"....ftyp|\x1a\x45\xdf\xa3|RIFF....(AVI |WAVE)|OggS",
    "mesh or scene": rb"glTF\x02|ply\r?\n|PXR-USDC|Kaydara FBX",
    "PDF": rb"%PDF-",
    "table": rb"PAR1|ARROW1|\xff\xff\xff\xff",
    "MATLAB data": rb"MATLAB [57]\.\d MAT-file",
    "recorded episodes": rb'\{"rlaudit": "episodes"',
    "macOS metadata": rb"\x00\x05\x16\x07|\x00\x00\x00\x01Bud1",
}
_TEXT_SUFFIXES = re.compile(
    r"""|\.(bib|cff|css|csv|dae|dat|err|html?|lock|log|md|metadata|mtl|obj|out|rst|sarif|sha256|stl
        |svg|tex|tsv|txt|urdf|xml|bvh|diff|dot|eps|example|markdown|md5|mjcf|off|patch|pcd|pgm|ply
        |rels|sdf|srdf|srt|tag|usda|vtt)""",
    re.VERBOSE,
)
_CONTROL_CHARACTERS = re.compile(rb"[\x00-\x06\x0e-\x1a\x1c-\x1f]")
"""Control characters that text does not contain. Whitespace and terminal escapes are allowed."""
_TEXT_SAMPLE_BYTES = 2**16
_RAW_DATA_NAMES = re.compile(
    r"""(.*/)?([^/]*\.(onnx[._]data|data-\d+-of-\d+|ckpt[^/]*\.index|ocdbt|stl|wandb
            |memmap|tfrecords?(-\d+-of-\d+)?)
        |events\.out\.tfevents\.[^/]*|d/[0-9a-f]{32})""",
    re.VERBOSE | re.DOTALL,
)
"""Files with no signature: arrays of ONNX, TensorFlow, Orbax and TensorDict, meshes and logs."""
_PICKLED_COLUMN = b"arrow.py_extension_type"


def is_code(content: Any, name: str) -> bool:
    if not content[:1]:
        return False
    if name.endswith(_XML_SUFFIXES) and any(content.find(tag, 0) >= 0 for tag in _XML_CODE):
        return True
    return _CODE_NAMES.fullmatch(name) is not None or content[:4].startswith(_CODE_STARTS)


def is_raw_data(path: str) -> bool:
    return _RAW_DATA_NAMES.fullmatch(path[-255:].lower()) is not None


def inert_kind(content: Any, name: str) -> str | None:
    """The kind of data that `content` is, if it is one that no loader executes."""
    if not (sample := bytes(content[:_TEXT_SAMPLE_BYTES])):
        return "empty file"
    for kind, signature in _SIGNATURES.items():
        if re.match(signature, sample, re.DOTALL):
            return kind
    is_text = sample.startswith(codecs.BOM_UTF16_LE) or not _CONTROL_CHARACTERS.search(sample)
    return "text" if is_text and _TEXT_SUFFIXES.fullmatch(PurePosixPath(name).suffix) else None


def has_pickled_column(table: Any) -> bool:
    """Whether an Arrow or Parquet table has a column type that old versions of PyArrow unpickle."""
    # Parquet stores the schema in base64, where the text has one form for each of three offsets.
    encoded = [base64.b64encode(_PICKLED_COLUMN[offset : offset + 21]) for offset in range(3)]
    return any(table.find(form, 0) >= 0 for form in (_PICKLED_COLUMN, *encoded))
