"""HDF5 files: links to other files, and the pickles and settings that libraries keep in them."""

from typing import Any

from rlaudit.safety.archives import as_stream
from rlaudit.safety.pickle_files import check_if_pickle, check_pickles
from rlaudit.safety.problems import ProblemLog
from rlaudit.safety.settings import check_embedded_json

HDF5_MAGIC = b"\x89HDF\r\n\x1a\n"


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
                    _check_attributes(item := file[name], entry_log)
                    if isinstance(item, h5py.Dataset):
                        _check_dataset(item, entry_log)


def _check_attributes(item: Any, log: ProblemLog) -> None:
    """Keras keeps its model's configuration in an attribute, and PyTables unpickles any of them."""
    for name, value in item.attrs.items():
        if isinstance(value, str | bytes):
            _check_string(value, log.inside(name))


def _check_dataset(dataset: Any, log: ProblemLog) -> None:
    import h5py

    if dataset.is_virtual or dataset.external:
        log.finding("reads its values from another file")
    elif dataset.attrs.get("PSEUDOATOM") in (b"object", "object"):  # PyTables, and so pandas
        for row in _read(dataset, log):
            log.spend("unpacked bytes", row.nbytes)
            check_pickles(row.tobytes(), log)
    elif dataset.attrs.get("__data_type__", "ndarray") not in ("ndarray", "Tensor"):  # Tianshou
        check_pickles(_read(dataset, log).tobytes(), log)
    elif dataset.shape == () and h5py.check_string_dtype(dataset.dtype):
        _check_string(_read(dataset, log), log)


def _read(dataset: Any, log: ProblemLog) -> Any:
    log.spend("unpacked bytes", dataset.nbytes)
    return dataset[()]


def _check_string(value: str | bytes, log: ProblemLog) -> None:
    content = value.encode(errors="surrogateescape") if isinstance(value, str) else bytes(value)
    log.spend("unpacked bytes", len(content))
    check_if_pickle(content, log)
    check_embedded_json(content.decode(errors="replace"), log)
