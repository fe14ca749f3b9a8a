"""The settings and spaces in a Stable-Baselines3 zip, and its VecNormalize file."""

import base64
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium.spaces import Box, Discrete, MultiBinary, MultiDiscrete

from rlaudit.errors import InputError, blaming
from rlaudit.policies.network import Normalizer
from rlaudit.policies.spaces import Space, shape_of
from rlaudit.runs.files import read_limited
from rlaudit.runs.inert_pickle import as_array, as_dtype, decode, path_of


def decode_field(data: dict[str, Any], key: str, name: str) -> Any:
    """A field of `data`. Its pickle is the truth: the readable copy beside it is abbreviated."""
    with blaming(f"'{key}' in {name} is damaged or missing", "Save or download the model again."):
        value = data[key]
        if isinstance(value, dict) and (":serialized:" in value or ":type:" in value):
            return decode(base64.b64decode(value[":serialized:"], validate=True))
        return value


def decode_space(data: dict[str, Any], key: str, name: str) -> tuple[Space, list[str]]:
    """The space under `key`, and warnings on it."""
    record = decode_field(data, key, name)
    module, _, kind = path_of(record).rpartition(".")
    what = key.replace("_", " ")
    if not module.startswith(("gym.spaces", "gymnasium.spaces")):
        kind = path_of(record)
    space: Space
    match kind:
        case "Box":
            dtype = as_dtype(record.state["dtype"]).type
            low, high = (as_array(record.state[side]).astype(dtype) for side in ("low", "high"))
            space = Box(low, high, dtype=dtype)
        case "Discrete":
            space = Discrete(int(as_array(record.state["n"])))
        case "MultiDiscrete":
            space = MultiDiscrete(as_array(record.state["nvec"]))
        case "MultiBinary":
            shape = [int(as_array(n)) for n in record.state.get("_shape") or record.state["shape"]]
            space = MultiBinary(shape[0] if len(shape) == 1 else shape)
        case _:
            raise InputError(
                f"The {what} of {name} is a {kind}, which rlaudit does not read. "
                "Give a policy with Box, Discrete, MultiDiscrete or MultiBinary spaces."
            )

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
    """What a VecNormalize did to observations of `shape`: nothing, if `normalizer` is None."""

    normalizer: Normalizer | None
    shape: tuple[int, ...] = ()

    @classmethod
    def of(cls, mean: Any, variance: Any, epsilon: float, clip: float) -> "Statistics":
        with np.errstate(invalid="ignore"):
            std = np.sqrt(np.ravel(variance) + epsilon)
        return cls(Normalizer(np.ravel(mean), std, float(clip)), np.shape(mean))


def read_statistics(path: Path) -> Statistics:
    cure = "Name the file that VecNormalize.save wrote."
    with blaming(f"{path} is not a whole VecNormalize file", cure):
        record = decode(read_limited(path, 2**28))
        state = getattr(record, "state", None)
        if not isinstance(state, dict) or "norm_obs" not in state:
            raise InputError(f"{path} holds a {path_of(record)}, not a VecNormalize. {cure}")
        if path_of(record) != "stable_baselines3.common.vec_env.vec_normalize.VecNormalize":
            raise InputError(
                f"{path} holds a {path_of(record)}, whose code may normalise in its own way. {cure}"
            )
        if not state["norm_obs"]:
            return Statistics(None)
        if isinstance(state["obs_rms"], dict):
            raise InputError(f"{path} is for dictionary observations. Name this policy's own file.")
        moments = state["obs_rms"].state
        return Statistics.of(
            as_array(moments["mean"]),
            as_array(moments["var"]),
            float(as_array(state["epsilon"])),
            float(as_array(state["clip_obs"])),
        )
