"""The settings and spaces in a Stable-Baselines3 zip, and its VecNormalize file."""

import base64
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium.spaces import Box, Discrete, MultiBinary, MultiDiscrete

from rlaudit.core.errors import InputError, as_input_error
from rlaudit.policies.network import Normalizer
from rlaudit.policies.spaces import Joined, Space, shape_of, unbounded
from rlaudit.storage.files import read_limited
from rlaudit.storage.inert_pickle import as_array, as_dict, as_dtype, path_of
from rlaudit.storage.pickles import unpickle


def decode_field(data: dict[str, Any], key: str, name: str) -> Any:
    """A field of `data`. Its pickle is used, since the readable copy beside it is abbreviated."""
    with as_input_error(
        f"'{key}' in {name} is damaged or missing", "Save or download the model again."
    ):
        value = data[key]
        if isinstance(value, dict) and (":serialized:" in value or ":type:" in value):
            return unpickle(base64.b64decode(value[":serialized:"], validate=True))
        return value


def key_order(data: dict[str, Any], name: str) -> list[str]:
    """The keys of dictionary observations, in the order in which the model concatenates them."""
    return list(as_dict(decode_field(data, "observation_space", name).state["spaces"]))


def _space(record: Any, what: str, name: str, *, dictionary: bool) -> Space:
    module, _, kind = path_of(record).rpartition(".")
    if not module.startswith(("gym.spaces", "gymnasium.spaces")):
        kind = path_of(record)
    match kind:
        case "Box":
            dtype = as_dtype(record.state["dtype"]).type
            low, high = (as_array(record.state[side]) for side in ("low", "high"))
            unbounded(low.shape)  # raises if the size is over the limit
            return Box(low.astype(dtype), high.astype(dtype), dtype=dtype)
        case "Discrete":
            return Discrete(int(as_array(record.state["n"])))
        case "MultiDiscrete":
            return MultiDiscrete(as_array(record.state["nvec"]))
        case "MultiBinary":
            shape = [int(as_array(n)) for n in record.state.get("_shape") or record.state["shape"]]
            unbounded(tuple(shape))
            return MultiBinary(shape[0] if len(shape) == 1 else shape)
        case "Dict" if dictionary:
            parts = {}
            size = 0
            for key, part in as_dict(record.state["spaces"]).items():
                parts[key] = _space(part, f"'{key}' in the {what}", name, dictionary=False)
                size += math.prod(shape_of(parts[key]))
                unbounded((size,))
            return Joined(parts)
    raise InputError(
        f"The {what} of {name} is a {kind}, which rlaudit does not read. Give a policy with Box, "
        "Discrete, MultiDiscrete or MultiBinary spaces, or a Dict of those as observations."
    )


def decode_space(data: dict[str, Any], key: str, name: str) -> tuple[Space, list[str]]:
    """The space under `key`, and any warnings about it."""
    record, what = decode_field(data, key, name), key.replace("_", " ")
    space = _space(record, what, name, dictionary=key == "observation_space")
    warnings = []
    if as_array(record.state.get("start", 0)).any():
        warnings.append(
            f"The {what} of {name} does not start at 0. Stable-Baselines3 counts from 0 all the "
            "same, and so does this policy."
        )
    readable = data[key]
    shown_shape = readable.get("_shape", readable.get("shape"))
    if (isinstance(shown_shape, list) and tuple(shown_shape) != shape_of(space)) or (
        isinstance(space, Discrete) and str(readable.get("n", space.n)) != str(space.n)
    ):
        warnings.append(
            f"The readable {what} in {name} differs from the stored one, which was used. "
            "The file may have been edited."
        )
    return space, warnings


@dataclass(frozen=True)
class Statistics:
    """The normalisation that VecNormalize applied to observations of `shape`, if any."""

    normalizer: Normalizer | None
    shape: tuple[int, ...] = ()
    parts: dict[str, Normalizer] = field(default_factory=dict)
    """For dictionary observations, the normaliser of each key that has one."""

    @classmethod
    def of_moments(
        cls, moments: Any, fields: Callable[[Any], Any], epsilon: float, clip: float
    ) -> "Statistics":
        """Build them from a VecNormalize's `obs_rms`. `fields` extracts its mean and variance."""
        if not isinstance(moments, dict):
            return cls.of(fields(moments)["mean"], fields(moments)["var"], epsilon, clip)
        per_key = {
            k: cls.of_moments(v, fields, epsilon, clip).normalizer for k, v in moments.items()
        }
        return cls(None, parts={key: scale for key, scale in per_key.items() if scale})

    @classmethod
    def of(cls, mean: Any, variance: Any, epsilon: float, clip: float) -> "Statistics":
        with np.errstate(invalid="ignore"):
            std = np.sqrt(np.ravel(variance) + epsilon)
        return cls(Normalizer(np.ravel(mean), std, float(clip)), np.shape(mean))


def read_statistics(path: Path) -> Statistics:
    fix = "Name the file that VecNormalize.save wrote."
    with as_input_error(f"{path} is not a complete VecNormalize file", fix):
        record = unpickle(read_limited(path, 2**28))
        state = getattr(record, "state", None)
        if not isinstance(state, dict) or "norm_obs" not in state:
            raise InputError(f"{path} holds a {path_of(record)}, not a VecNormalize. {fix}")
        if path_of(record) != "stable_baselines3.common.vec_env.vec_normalize.VecNormalize":
            raise InputError(
                f"{path} holds a {path_of(record)}, whose code may normalise in its own way. {fix}"
            )
        if not state["norm_obs"]:
            return Statistics(None)
        return Statistics.of_moments(
            state["obs_rms"],
            lambda moments: {key: as_array(moments.state[key]) for key in ("mean", "var")},
            float(as_array(state["epsilon"])),
            float(as_array(state["clip_obs"])),
        )
