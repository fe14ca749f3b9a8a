"""Converting values of the supported Gymnasium spaces to and from a network's flat vectors."""

import json
import math
from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from rlaudit.core.errors import InputError

Array = NDArray[Any]
Space: TypeAlias = Box | Discrete[Any] | MultiDiscrete | MultiBinary
MAX_INPUTS = 2**22


class Joined(Box):
    """A dictionary of observations concatenated into one vector, as every audit sees it.

    The parts are in the order of their keys. An image has its channels first, and a discrete value
    is its index.
    """

    def __init__(self, parts: Mapping[str, Space]) -> None:
        self.parts = dict(sorted(parts.items()))
        ends = np.cumsum([math.prod(shape_of(part)) for part in self.parts.values()]).tolist()
        self.columns = dict(zip(self.parts, map(slice, [0, *ends], ends), strict=False))
        low = self.join({key: bounds(part)[0][None] for key, part in self.parts.items()})[0]
        high = self.join({key: bounds(part)[1][None] for key, part in self.parts.items()})[0]
        super().__init__(low, high, dtype=low.dtype.type)

    def join(self, batch: Mapping[str, Any]) -> Array:
        """Shape (batch, values), from a batch for each key."""
        if set(batch) != set(self.parts):
            raise InputError(
                f"The observations have the keys {', '.join(map(str, batch))}, but "
                f"{', '.join(self.parts)} are needed. Check the environment."
            )
        rows: list[Array] = []
        for key, part in self.parts.items():
            values = np.asarray(batch[key])
            own = network_shape(part)
            if is_image(part) and values.ndim == 4 and values.shape[1:] != own:
                values = np.moveaxis(values, -1, 1)
            if (
                values.ndim == 0
                or values.shape[1:] != own
                or (rows and len(values) != len(rows[0]))
            ):
                raise InputError(
                    f"The observations under '{key}' have shape {np.shape(batch[key])}, but one "
                    f"is {describe(part)}. Put the batch first, and check the environment."
                )
            rows.append(values.reshape(len(values), math.prod(own)))
        has_float64 = any(part.dtype == np.float64 for part in self.parts.values())
        return np.concatenate(rows, axis=1, dtype=np.float64 if has_float64 else np.float32)

    def split(self, batch: Array) -> dict[str, Array]:
        """The reverse of `join`. A perturbed integer is rounded to the nearest valid one."""
        parts = {}
        for key, part in self.parts.items():
            values = batch[:, self.columns[key]].reshape(len(batch), *network_shape(part))
            if network_shape(part) != shape_of(part):
                values = np.moveaxis(values, 1, -1)
            if is_integer_space(part):
                values = np.clip(np.rint(values), *bounds(part))
            parts[key] = values.astype(part.dtype)
        return parts


def supported(space: object, what: str, *, dictionary: bool = False) -> Space:
    if isinstance(space, Box | Discrete | MultiDiscrete | MultiBinary):
        return space
    if dictionary and isinstance(space, Dict) and {type(key) for key in space} == {str}:
        return Joined(
            {key: supported(part, f"{what} under '{key}'") for key, part in space.items()}
        )
    raise InputError(
        f"{what} is a {type(space).__name__} space. Flatten it: rlaudit takes Box, Discrete, "
        "MultiDiscrete and MultiBinary spaces, and one Dict of those as observations."
    )


def unbounded(shape: tuple[int, ...]) -> Box:
    if not 1 <= math.prod(shape) <= MAX_INPUTS or min(shape, default=1) < 1:
        raise ValueError(f"the shape {shape} is not 1 to {MAX_INPUTS:,} values")
    return Box(-np.inf, np.inf, shape, np.float32)


def bounds(space: Space) -> tuple[Array, Array]:
    """The least and the greatest value, each of the space's shape."""
    if isinstance(space, Box):
        return space.low, space.high
    low = np.zeros(shape_of(space), np.int64) + getattr(space, "start", 0)
    return np.asarray(low), np.asarray(low + np.reshape(choices(space), low.shape) - 1)


def is_integer_space(space: Space) -> bool:
    return np.dtype(space.dtype).kind != "f"


def network_shape(space: Space) -> tuple[int, ...]:
    """The space's shape, with an image's channels first. The channel axis is the shorter end."""
    shape = shape_of(space)
    return (shape[2], *shape[:2]) if is_image(space) and shape[2] < shape[0] else shape


def shape_of(space: Space) -> tuple[int, ...]:
    return tuple(map(int, space.shape or ()))


def describe(space: Space) -> str:
    """The space in words, for example "11 values"."""
    if isinstance(space, Joined):
        parts = (
            f"{key}: {describe(unbounded(network_shape(x)) if is_image(x) else x)}"
            for key, x in space.parts.items()
        )
        return f"a dictionary ({'; '.join(parts)})"
    shape = " x ".join(map(str, shape_of(space))) or "1"
    if isinstance(space, Box):
        return f"{shape} value{'' if shape == '1' else 's'}"
    if isinstance(space, MultiBinary):
        return f"{shape} on-off switches"
    return f"a choice among {' and '.join(map(str, choices(space)))}"


def same_kind_and_shape(a: Space, b: Space) -> bool:
    """Whether values of one space can stand for the other's. Bounds may differ."""
    return type(a) is type(b) and describe(a) == describe(b)


def is_image(space: Space) -> bool:
    return (
        isinstance(space, Box)
        and len(space.shape) == 3
        and space.dtype == np.uint8
        and bool((space.low == 0).all() and (space.high == 255).all())
    )


def choices(space: Space) -> list[int]:
    """How many options each component of a discrete value has."""
    if isinstance(space, Discrete):
        return [int(space.n)]
    if isinstance(space, MultiDiscrete):
        return [int(n) for n in space.nvec.flat]
    return [2] * math.prod(shape_of(space))


def width(space: Space) -> int:
    """The size of one value as a flat vector, in which discrete components are one-hot."""
    if isinstance(space, Discrete | MultiDiscrete):
        return sum(choices(space))
    return math.prod(shape_of(space))


def indices(space: Space, values: Array, what: str) -> Array:
    """Discrete `values` as zero-based indices, shape (batch, components)."""
    zero_based = values.reshape(len(values), -1) - np.asarray(getattr(space, "start", 0)).ravel()
    is_fraction = zero_based.dtype.kind == "f" and zero_based != np.round(zero_based)
    if np.count_nonzero((zero_based < 0) | (zero_based >= choices(space)) | is_fraction):
        raise InputError(
            f"{what} run from {values.min():g} to {values.max():g}, which does not fit "
            f"{describe(space)}. Check that they come from the policy's environment."
        )
    return np.asarray(zero_based, dtype=np.int64)


def features(space: Space, observations: Array) -> Array:
    """Observations as flat network inputs, shape (batch, width): choices become one-hot."""
    if not isinstance(space, Discrete | MultiDiscrete):
        return observations.reshape(len(observations), width(space))
    one_hot = np.zeros((len(observations), width(space)), dtype=np.float32)
    offsets = np.cumsum([0, *choices(space)[:-1]])
    np.put_along_axis(one_hot, indices(space, observations, "The observations") + offsets, 1, 1)
    return one_hot


def as_vectors(space: Space, actions: Array) -> Array:
    """(N, ...) actions as (N, values): scaled to [-1, 1] if continuous, else one-hot."""
    if isinstance(space, Box):
        low, high = (side.ravel().astype(np.float64) for side in (space.low, space.high))
        bounded = np.isfinite(low) & np.isfinite(high) & (low < high)
        low, high = np.where(bounded, low, -1), np.where(bounded, high, 1)
        return np.asarray((2 * actions.reshape(len(actions), -1) - low - high) / (high - low))
    chosen = indices(space, actions, "The actions")
    return np.concatenate([np.eye(n)[chosen[:, i]] for i, n in enumerate(choices(space))], axis=1)


def as_targets(space: Space, actions: Array) -> Tensor:
    """(N, ...) actions as training targets: flat if continuous, and else `indices`."""
    if isinstance(space, Box):
        return torch.tensor(actions.reshape(len(actions), -1), dtype=torch.float32)
    return torch.from_numpy(indices(space, actions, "The actions"))


def greedy_actions(space: Space, outputs: Tensor, *, squash: bool = False) -> Array:
    """The actions for network `outputs` of shape (..., width)."""
    values = (outputs.tanh() if squash else outputs).numpy()
    shape = (*values.shape[:-1], *shape_of(space))
    if isinstance(space, Box):
        values = values.reshape(shape)
        if squash:
            values = space.low + 0.5 * (values + 1) * (space.high - space.low)
        return np.asarray(np.minimum(np.maximum(values, space.low), space.high))
    if isinstance(space, MultiBinary):
        return np.asarray(values > 0, dtype=np.int8).reshape(shape)
    if isinstance(space, Discrete):  # the usual case, which a rollout meets at every step
        return np.asarray(values.argmax(axis=-1) + space.start)
    parts = np.split(values, np.cumsum(choices(space))[:-1], axis=-1)
    best = np.stack([part.argmax(axis=-1) for part in parts], axis=-1)
    return np.asarray(best.reshape(shape) + space.start)


def negative_log_likelihood(space: Space, logits: Tensor, chosen: Tensor) -> Tensor:
    """Minus the log-probability of `chosen` indices (..., components), shape (...)."""
    if isinstance(space, MultiBinary):
        targets = chosen.to(logits.dtype)
        losses = functional.binary_cross_entropy_with_logits(logits, targets, reduction="none")
        return losses.sum(-1)
    parts = [
        part.log_softmax(-1).gather(-1, chosen[..., i : i + 1])
        for i, part in enumerate(torch.split(logits, choices(space), dim=-1))
    ]
    return -torch.cat(parts, dim=-1).sum(-1)


def space_to_arrays(space: Space, name: str) -> dict[str, Array]:
    """A space as arrays, since JSON has no infinity. "switches" is a MultiBinary's shape."""
    if isinstance(space, Joined):
        keys = json.dumps(list(space.parts)).encode()
        arrays = {f"{name}.keys": np.frombuffer(keys, np.uint8)}
        for i, part in enumerate(space.parts.values()):
            arrays |= space_to_arrays(part, f"{name}.{i}")
        return arrays
    if isinstance(space, Box):
        return {f"{name}.low": space.low, f"{name}.high": space.high}
    if isinstance(space, MultiBinary):
        return {f"{name}.switches": np.array(shape_of(space), dtype=np.int64)}
    counts = np.array(choices(space), dtype=np.int64).reshape(shape_of(space))
    return {f"{name}.choices": counts, f"{name}.start": np.array(space.start, dtype=np.int64)}


def space_from_arrays(arrays: Mapping[str, Array], name: str) -> Space:
    if f"{name}.keys" in arrays:
        keys = json.loads(arrays[f"{name}.keys"][: 2**16].tobytes())
        parts = {str(key): space_from_arrays(arrays, f"{name}.{i}") for i, key in enumerate(keys)}
        unbounded((sum(math.prod(shape_of(part)) for part in parts.values()),))
        return Joined(parts)
    if f"{name}.low" in arrays:
        low = arrays[f"{name}.low"]
        return Box(low, arrays[f"{name}.high"], dtype=low.dtype.type)
    if f"{name}.switches" in arrays:
        shape = arrays[f"{name}.switches"].tolist()
        unbounded(tuple(shape))
        return MultiBinary(shape[0] if len(shape) == 1 else shape)
    counts, start = arrays[f"{name}.choices"], arrays[f"{name}.start"]
    if counts.ndim == 0:
        return Discrete(int(counts), start=int(start))
    return MultiDiscrete(counts, start=start)
