"""Recognising and reading a TorchScript archive or a `torch.export` program."""

import io
from pathlib import Path

from rlaudit.core.errors import InputError
from rlaudit.policies.formats.export_metadata import METADATA_KEY, read_metadata
from rlaudit.policies.formats.load_options import OWN_CODE, LoadOptions
from rlaudit.policies.formats.programs.exported import exported_program
from rlaudit.policies.formats.programs.reading import ACCEPTED_OPTIONS, read_program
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
    """The policy, or None if `content` is neither TorchScript nor a `torch.export` program."""
    name = str(path)
    if not content.startswith(b"PK"):
        return None
    archive = open_zip(io.BytesIO(content), name)
    if (kind := program_kind(archive)) is None:
        return None
    options.only(kind, *ACCEPTED_OPTIONS)
    open_program = exported_program if kind == EXPORTED else script_program
    folder = archive_folder(archive)
    extra = f"{folder}/extra/{METADATA_KEY}"
    text = read_entry(archive, extra) if extra in archive.namelist() else None
    try:
        program = open_program(archive, folder, name)
        return read_program(program, path, options, read_metadata(text, name))
    except UnsupportedError as error:
        raise InputError(f"{path} {error}. {OWN_CODE}") from error
