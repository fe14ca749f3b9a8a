"""The files that `--normalize` takes: saved observation statistics, or a checkpoint with them."""

import io
import zipfile
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from rlaudit.core.errors import as_input_error
from rlaudit.policies.formats.load_options import LoadOptionError
from rlaudit.policies.formats.parameter_trees import brax_statistics, is_brax, read_tree
from rlaudit.policies.formats.running_statistics import (
    NON_OBSERVATION_STATISTICS,
    STATISTICS_ENTRIES,
    known_statistics,
    normalizer_of,
    sample_factory_scaling,
    skrl_preprocessor,
)
from rlaudit.policies.formats.sb3_data import Statistics, read_statistics
from rlaudit.policies.formats.settings import settings_beside
from rlaudit.policies.formats.tensors import (
    MAX_BYTES,
    is_torch_file,
    load_saved,
    open_zip,
    read_entry,
    tensors_in,
)
from rlaudit.policies.network import Normalizer
from rlaudit.storage.files import first_bytes, read_limited
from rlaudit.storage.pickles import parse_json

_MAX_ARRAY_BYTES = 2**26
_SAMPLE_FACTORY_KEY = "obs_normalizer.running_mean_std.running_mean_std.obs"
_FIX = (
    "Give --normalize a VecNormalize file, a checkpoint that has statistics, or an .npz or JSON "
    "file with mean and var."
)


def read_statistics_file(path: Path, size: int | None) -> Statistics:
    """The statistics in `path`. If it holds several, those of `size` values are preferred."""
    start = first_bytes(path, 64)
    with as_input_error(f"{path} does not hold observation statistics", _FIX):
        if is_torch_file(path):
            saved = load_saved(read_limited(path, MAX_BYTES), str(path), any_objects=True)
            return Statistics(_select(_in_checkpoint(saved, path), size, path))
        if is_brax(start):
            found = brax_statistics(read_tree(read_limited(path, MAX_BYTES)))
            return Statistics(_select(found, size, path))
        if start.startswith(b"\x80"):
            return read_statistics(path)
        return _from_arrays(read_limited(path, _MAX_ARRAY_BYTES), path)


def _in_checkpoint(saved: Any, path: Path) -> dict[str, Normalizer | None]:
    """The observation statistics that a checkpoint holds, by their names."""
    if any(key in saved for key in STATISTICS_ENTRIES if key.endswith("_preprocessor")):
        settings, _ = settings_beside(path, "models.policy", "models.q_network")
        return {"preprocessor": skrl_preprocessor(saved, settings)[0]}
    if normalizer := known_statistics(saved):
        return {"entry": normalizer}
    modules = defaultdict[str, dict[str, Any]](dict)
    for entry, state in {"": saved, **saved}.items():
        for key, tensor in tensors_in(state).items():
            module, _, field = f"{entry}.{key}".lstrip(".").rpartition(".")
            modules[module][field] = tensor
    found = {
        name: normalizer_of(fields)
        for name, fields in modules.items()
        # Batch normalisation has the same fields, but scales hidden values.
        if not NON_OBSERVATION_STATISTICS.search(name) and "num_batches_tracked" not in fields
    }
    for name in found:
        if name.endswith(_SAMPLE_FACTORY_KEY):
            settings, _ = settings_beside(path, "nonlinearity")
            found[name] = sample_factory_scaling(found[name], settings)
    return found


def _select(found: Mapping[str, Normalizer | None], size: int | None, path: Path) -> Normalizer:
    known = {name: normalizer for name, normalizer in found.items() if normalizer}
    matching = {name: x for name, x in known.items() if len(x.mean) == size} or known
    if not matching:
        raise LoadOptionError(f"{path} holds no observation statistics. {_FIX}")
    if len(matching) > 1:
        raise LoadOptionError(
            f"{path} holds several statistics ({', '.join(matching)[:200]}). Save the policy's "
            "mean and var in an .npz file, and pass that as --normalize."
        )
    return matching.popitem()[1]


def _from_arrays(content: bytes, path: Path) -> Statistics:
    """`mean`, and `var` or `std`, in an .npz or JSON file."""
    if content.startswith(b"PK"):
        archive = open_zip(io.BytesIO(content), str(path))
        wanted = [f"{key}.npy" for key in ("mean", "var", "std", "epsilon", "clip")]
        values = {x[:-4]: _read_npy(archive, x) for x in wanted if x in archive.namelist()}
    else:
        values = parse_json(content)
    mean = np.array(values["mean"], np.float64)
    clip = float(values.get("clip", 10.0))
    if "var" in values:
        epsilon = float(values.get("epsilon", 1e-8))
        statistics = Statistics.of(mean, np.array(values["var"], np.float64), epsilon, clip)
    else:
        statistics = Statistics.of(mean, np.square(values["std"], dtype=np.float64), 0, clip)
    assert statistics.normalizer is not None
    if statistics.normalizer.std.shape != statistics.normalizer.mean.shape:
        raise ValueError("the mean and the variance differ in length")
    return statistics


def _read_npy(archive: zipfile.ZipFile, entry: str) -> Any:
    return np.load(io.BytesIO(read_entry(archive, entry, _MAX_ARRAY_BYTES)), allow_pickle=False)
