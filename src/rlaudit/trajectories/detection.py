"""Detecting the format of a trajectory file or folder from its content."""

import re
import zlib
from contextlib import suppress
from pathlib import Path

import h5py
import webencodings

from rlaudit.core.errors import InputError
from rlaudit.storage.files import existing, first_bytes
from rlaudit.storage.store import is_safetensors
from rlaudit.trajectories.formats import recorded

GZIP = b"\x1f\x8b"
_WORKBOOKS = (".xlsx", ".xlsm", ".xls", ".ods")
_ROW_OF_THREE_CELLS = re.compile(r"^(?:[^,;\t|\n]*[,;\t|]){2}|^[-+.\deE]+(?: +[-+.\deE]+){2}", re.M)
_SIGNATURES = {
    "parquet": rb"PAR1",
    "npz": rb"PK\x03\x04|PK\x05\x06",
    "mcap": rb"\x89MCAP",
    "npy": rb"\x93NUMPY",
    "recorded": re.escape(recorded.START),
}


def find_files(path: Path) -> tuple[str | None, list[Path]]:
    """The format of `path`, or None, and the files that hold its steps."""
    if not path.is_dir():
        return _file_format(path), [path]
    for data in (path / "data", path):
        if (data / "main_data.hdf5").exists():
            return "hdf5", [existing(data / "main_data.hdf5")]
        if (data / "metadata.json").is_file() and (data / "0").is_dir():
            raise InputError(
                f"{path} is a Minari dataset in Arrow or Parquet form. "
                "Save it with data_format='hdf5'."
            )
    if (path / "meta" / "info.json").is_file():
        return "lerobot", matching_files(path, "data/*/*.parquet")
    if files := matching_files(path, "*.mcap"):
        return "mcap", files
    for file in matching_files(path, "*.db3") + matching_files(path, "*.mcap.zstd"):
        _refuse_other_bags(file)
    files = matching_files(path, f"*{recorded.SUFFIX}")
    return "recorded" if files else None, files


def matching_files(folder: Path, pattern: str) -> list[Path]:
    """The sorted matches of `pattern`, without the `._NAME` attribute files that macOS adds."""
    return [existing(file) for file in sorted(folder.glob(pattern)) if file.name[:2] != "._"]


def _refuse_other_bags(path: Path) -> None:
    start = first_bytes(path)
    if start.startswith(b"#ROSBAG"):
        raise InputError(
            f"{path} is a ROS 1 bag, which is not read. Convert it to a ROS 2 bag in MCAP form, as "
            "`rosbags-convert` does, or export its topics as CSV."
        )
    if start.startswith(b"SQLite format 3") and path.suffix == ".db3":
        raise InputError(
            f"{path} is a ROS 2 bag in SQLite form, which is not read. Convert it to MCAP with "
            "`ros2 bag convert`."
        )
    if path.name.endswith((".mcap.zstd", ".db3.zstd")):
        raise InputError(f"{path} is a ROS 2 bag that is compressed whole. Run `zstd -d` on it.")


def _file_format(path: Path) -> str | None:
    _refuse_other_bags(path)
    start = first_bytes(path, 4096)
    if path.suffix.lower() in _WORKBOOKS and start.startswith((b"PK", b"\xd0\xcf")):
        raise InputError(f"{path} is a spreadsheet workbook. Save its sheet as CSV.")
    for kind, signature in _SIGNATURES.items():
        if re.match(signature, start):
            return kind
    if h5py.is_hdf5(path):
        return "hdf5"
    if is_safetensors(path):
        return "safetensors"
    if re.match(rb"\x80[\x02-\x05]", start):
        return "pickle"
    if start.startswith(GZIP):
        with suppress(zlib.error):
            start = zlib.decompressobj(wbits=31).decompress(first_bytes(path, 2**16), 4096)
            path = path.with_suffix("")
    text, _ = webencodings.decode(start, webencodings.UTF8, errors="replace")
    return "csv" if not start.startswith(GZIP) and _is_table(text, path) else None


def _is_table(start: str, path: Path) -> bool:
    """Whether the first few kilobytes of a file look like delimited text."""
    control_characters = len(re.findall(r"[\0-\x08]", start))
    if control_characters > len(start) // 200:
        return False
    if path.suffix.lower() in (".csv", ".tsv", ".tab"):
        return True
    if re.match(r"\s*[{\[<]", start):  # JSON or XML
        return False
    rows_needed = 1 if "obs" in start.lower() else 2
    return len(_ROW_OF_THREE_CELLS.findall(start)) >= rows_needed
