"""Telling the two kinds of program from other zips, and reading either."""

import io
from pathlib import Path

from rlaudit.core.errors import InputError
from rlaudit.policies.formats.description import KEY, read_description
from rlaudit.policies.formats.load_options import OWN_CODE, LoadOptions
from rlaudit.policies.formats.programs.exported import exported_program
from rlaudit.policies.formats.programs.reading import USABLE, read_program
from rlaudit.policies.formats.programs.torchscript import script_program
from rlaudit.policies.formats.tensors import (
    EXPORTED,
    archive_folder,
    open_zip,
    program_kind,
    read_entry,
)
from rlaudit.policies.graph.translation import UnsupportedError
from rlaudit.policies.network import Network


def read_archive(content: bytes, path: Path, options: LoadOptions) -> Network | None:
    """None unless `content` is TorchScript or a `torch.export` program."""
    name = str(path)
    if not content.startswith(b"PK"):
        return None
    archive = open_zip(io.BytesIO(content), name)
    if (kind := program_kind(archive)) is None:
        return None
    options.only(kind, *USABLE)
    opened = exported_program if kind == EXPORTED else script_program
    folder = archive_folder(archive)
    extra = f"{folder}/extra/{KEY}"
    text = read_entry(archive, extra) if extra in archive.namelist() else None
    try:
        program = opened(archive, folder, name)
        return read_program(program, path, options, read_description(text, name))
    except UnsupportedError as error:
        raise InputError(f"{path} {error}. {OWN_CODE}") from error
