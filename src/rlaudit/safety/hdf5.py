"""HDF5 files: links to other files, and the pickles and settings that libraries keep in them."""

from typing import Any

import numpy as np

from rlaudit.safety.archives import as_stream
from rlaudit.safety.pickle_files import check_if_pickle, check_pickles
from rlaudit.safety.problems import ProblemLog
from rlaudit.safety.settings import check_embedded_json
from rlaudit.safety.stored_strings import check_stored_strings

HDF5_MAGIC = b"\x89HDF\r\n\x1a\n"
_PYTABLES_STRINGS = (b"vlstring", b"vlunicode")
"""PyTables, and so pandas, unpickles a dataset whose attribute PSEUDOATOM has another value."""
_TIANSHOU_ARRAYS = (b"ndarray", b"Tensor")
"""Tianshou unpickles a dataset whose attribute __data_type__ has any other value."""


def has_user_block(content: Any) -> bool:
    """Whether HDF5 data follows other bytes. Its offset is then a power of two, from 512."""
    offsets = (2**power for power in range(9, len(content).bit_length()))
    return any(content[offset : offset + len(HDF5_MAGIC)] == HDF5_MAGIC for offset in offsets)


def check_hdf5(content: Any, log: ProblemLog) -> None:
    import h5py

    with h5py.File(as_stream(content), "r") as file:
        names: list[str] = []

        def add(name: str) -> None:
            log.spend("entries", 1)
            names.append(name)

        file.visit_links(add)
        _check_attributes(file, log)
        for name in names:
            with (entry_log := log.inside(name)).reading("part of an HDF5 file"):
                link = file.get(name, getlink=True)
                if isinstance(link, h5py.ExternalLink):
                    entry_log.finding(f"links to the file {link.filename}", link.filename)
                elif isinstance(link, h5py.HardLink):
                    attributes = _check_attributes(item := file[name], entry_log)
                    if isinstance(item, h5py.Dataset):
                        _check_dataset(item, attributes, entry_log)


def _check_attributes(item: Any, log: ProblemLog) -> dict[str, bytes]:
    """Check the attributes that are strings, and return them.

    Keras keeps a model's configuration in one, and PyTables unpickles any of them.
    """
    import h5py

    strings = {}
    for name in item.attrs:
        attribute = item.attrs.get_id(name)
        stored_type = attribute.get_type()
        if stored_type.get_class() != h5py.h5t.STRING or attribute.shape != ():
            continue
        if stored_type.is_variable_str():
            strings[name] = item.attrs[name].encode(errors="surrogateescape")
        else:
            # Read as stored, because h5py would end the string at a zero byte and PyTables not.
            log.spend("unpacked bytes", size := stored_type.get_size())
            attribute.read(buffer := np.zeros((), f"V{size}"), mtype=stored_type)
            strings[name] = buffer.tobytes().rstrip(b"\0")
        _check_string(name, strings[name], log.inside(name))
    return strings


def _check_dataset(dataset: Any, attributes: dict[str, bytes], log: ProblemLog) -> None:
    import h5py

    if dataset.is_virtual or dataset.external:
        log.finding("reads its values from another file")
    elif "PSEUDOATOM" in dataset.attrs and attributes.get("PSEUDOATOM") not in _PYTABLES_STRINGS:
        for row in _read(dataset, log):
            log.spend("unpacked bytes", row.nbytes)
            check_pickles(row.tobytes(), log)
    elif (
        "__data_type__" in dataset.attrs and attributes.get("__data_type__") not in _TIANSHOU_ARRAYS
    ):
        check_pickles(_read(dataset, log).tobytes(), log)
    elif dataset.shape == () and h5py.check_string_dtype(dataset.dtype):
        _check_string(dataset.name.rpartition("/")[2], bytes(_read(dataset, log)), log)


def _read(dataset: Any, log: ProblemLog) -> Any:
    log.spend("unpacked bytes", dataset.nbytes)
    return dataset[()]


def _check_string(key: str, content: bytes, log: ProblemLog) -> None:
    log.spend("unpacked bytes", len(content))
    check_if_pickle(content, log)
    if not check_embedded_json(text := content.decode(errors="replace"), log):
        check_stored_strings([(key, text)], log)
