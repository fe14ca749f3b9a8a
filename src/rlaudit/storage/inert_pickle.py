"""Decoding a pickle into inert records, without importing or calling anything that it names."""

import math
import pickle
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray


class Inert:
    """A record of a pickle's call, with its arguments and state. The call is never made."""

    path: ClassVar[str]
    args: tuple[Any, ...]
    state: Any
    items: dict[Any, Any]

    def __new__(cls, *args: Any, **kwargs: Any) -> "Inert":
        record = super().__new__(cls)
        record.args, record.state, record.items = args, None, dict(kwargs)
        return record

    def __call__(self, *args: Any) -> "Inert":
        return self

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        self.items[key] = value

    def append(self, value: Any) -> None:
        self.items[len(self.items)] = value


class InertUnpickler(pickle.Unpickler):
    """Use it only after `pickles.scan_pickle`, which bounds the time and memory that it needs."""

    def find_class(self, module: str, name: str) -> type[Inert]:
        return type("Inert", (Inert,), {"path": f"{module}.{name}"})


def path_of(value: Any) -> str:
    """The dotted name of the class or function that a decoded value stands for."""
    return str(getattr(value, "path", type(value).__name__))


def as_dict(value: Any) -> dict[str, Any]:
    """A dictionary, an OrderedDict, a defaultdict or Flax's FrozenDict, as a dictionary."""
    if isinstance(value, dict):
        return value
    match path_of(value):
        case "collections.OrderedDict":
            return {**dict(*value.args), **value.items}
        case "collections.defaultdict":
            return dict(value.items)
        case "flax.core.frozen_dict.FrozenDict" if value.args:
            return as_dict(value.args[0])
        case "flax.core.frozen_dict.FrozenDict":  # older versions pickle its slots
            slots = value.state[1] if isinstance(value.state, tuple) else value.state
            return as_dict(slots["_dict"])
    raise ValueError(f"expected a dictionary, found {path_of(value)}")


def as_dtype(record: Inert) -> np.dtype[Any]:
    code, order = record.args[0], record.state[1]
    if not isinstance(code, str) or code[0] not in "biuf" or not code[1:].isdigit():
        raise ValueError("an array is not numeric")
    return np.dtype(code).newbyteorder(order)


def as_array(value: Any) -> NDArray[Any]:
    """A NumPy array or scalar from any of the forms in which NumPy and JAX pickle them."""
    if isinstance(value, bool | int | float):
        return np.array(value)
    match path_of(value).rpartition(".")[2]:
        case "_reconstruct":
            *_, shape, dtype, fortran, data = value.state
            order = "F" if fortran else "C"
        case "_reconstruct_array" | "reconstruct_device_array":  # JAX wraps NumPy's state
            *_, shape, dtype, fortran, data = value.args[2]
            order = "F" if fortran else "C"
        case "_frombuffer":
            data, dtype, shape, order = value.args[:4]
        case "scalar":
            (dtype, data), shape, order = value.args, (), "C"
        case _:
            raise ValueError(f"expected an array, found {path_of(value)}")
    if path_of(data) == "_codecs.encode":  # protocol 2 stores bytes as text
        data = data.args[0].encode("latin1")
    flat = np.frombuffer(data, dtype=as_dtype(dtype), count=math.prod(shape))
    return flat.reshape(shape, order="F" if order == "F" else "C").astype(flat.dtype.type)
