"""Handling what training code wraps around a state dict: name prefixes, and other saved objects."""

import re
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from rlaudit.core.errors import InputError, one_line
from rlaudit.policies.formats.load_options import OWN_CODE
from rlaudit.policies.formats.running_statistics import STATISTICS_ENTRIES
from rlaudit.storage.inert_pickle import Inert, path_of

_PREFIX = re.compile(r"(?<![^.])(_orig_mod|(net\.)?module)\.")
"""Added by `torch.compile`, DataParallel and DistributedDataParallel, or by Tianshou's wrapper."""
_VALUE_PACKAGES = {*sys.stdlib_module_names, "__builtin__", "numpy", "torch"}
"""Their objects are plain values, such as paths, scalars and devices."""


def without_prefixes(saved: Any) -> Any:
    """`saved`, with the names that each state dict in it had before its module was wrapped."""
    if isinstance(saved, list):
        return [without_prefixes(item) for item in saved]
    if not isinstance(saved, Mapping):
        return saved
    renamed = {
        _PREFIX.sub("", key) if isinstance(key, str) else key: without_prefixes(value)
        for key, value in saved.items()
    }
    return renamed if len(renamed) == len(saved) else saved


def check_only_tensors(saved: Any, path: Path) -> None:
    """Refuse a pickled object where weights are expected, since the readers would ignore it."""
    if isinstance(saved, Inert):
        raise _object_for_weights(path, saved)
    for value in saved if isinstance(saved, list) else [saved]:
        if isinstance(value, Mapping):
            _check_mapping(value, path)


def _check_mapping(state: Mapping[Any, Any], path: Path) -> None:
    has_tensors = any(isinstance(value, Tensor) for value in state.values())
    for key, value in state.items():
        is_weight = key in ("weight", "bias") or (has_tensors and "." in str(key))
        if isinstance(value, Inert) and is_weight:
            raise _object_for_weights(path, value)
        if isinstance(value, Mapping):
            _check_mapping(value, path)


def _object_for_weights(path: Path, record: Inert) -> InputError:
    return InputError(
        f"{path} holds a pickled {one_line(path_of(record), 100)} in the place of weights, and "
        f"loading that could run code. Save the state_dict(), or export ONNX. {OWN_CODE}"
    )


def unread_objects(saved: Any, path: Path) -> list[str]:
    """A warning that names the objects of other libraries beside the weights, if there are any."""
    entries = saved.items() if isinstance(saved, Mapping) else ()
    listed = [
        f"{key} ({path_of(value)})"
        for key, value in entries
        if isinstance(value, Inert)
        and key not in STATISTICS_ENTRIES
        and path_of(value).partition(".")[0] not in _VALUE_PACKAGES
    ]
    if not listed:
        return []
    return [
        f"{path} holds objects beside its weights, which were neither needed nor loaded: "
        f"{one_line(', '.join(listed), 200)}."
    ]
