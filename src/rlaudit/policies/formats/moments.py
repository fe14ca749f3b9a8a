"""Observation statistics as training libraries keep them inside a checkpoint."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np
from torch import Tensor

from rlaudit.policies.formats.answers import SCALING, Answers
from rlaudit.policies.formats.bare import noting
from rlaudit.policies.network import Normalizer
from rlaudit.policies.policy import Origin
from rlaudit.policies.spaces import Array
from rlaudit.storage.inert_pickle import Inert, as_array

_ENTRIES = (
    "obs_norm_state_dict",  # rsl_rl
    "running_mean_std",  # rl_games
    "observation_preprocessor",  # skrl 2, where the next one is the critic's
    "state_preprocessor",
    "obs_rms",  # Tianshou, and many scripts
)
_LIKE_STATISTICS = re.compile(
    r"norm|rms|mean|std|moments|preprocess|stat(s|istics)|obs.*scal", re.I
)
_OF_OTHER_VALUES = re.compile(r"valu|central|critic|privileged|rew|ret|amp|score|loss|grad", re.I)


def normalizer_of(moments: Any) -> Normalizer | None:
    """What a library's module of running moments does, told by its names. None if it is unknown."""
    fields = moments.state if isinstance(moments, Inert) else moments
    if not isinstance(fields, Mapping):
        return None

    def read(key: str) -> Array:
        value = fields[key]
        return np.ravel(value.double().numpy() if isinstance(value, Tensor) else as_array(value))

    with np.errstate(all="ignore"):  # `Network.checked` refuses what is not finite
        if "_std" in fields:  # rsl_rl
            return Normalizer(read("_mean"), read("_std") + 0.01)
        if "running_var" in fields:  # rl_games and Sample Factory
            return Normalizer(read("running_mean"), np.sqrt(read("running_var") + 1e-5), 5.0)
        if "current_count" in fields:  # skrl
            return Normalizer(read("running_mean"), np.sqrt(read("running_variance")) + 1e-8, 5.0)
        if "normalization_steps" in fields:  # ML-Agents keeps a sum of squares
            variance = read("running_variance") / read("normalization_steps")
            return Normalizer(read("running_mean"), np.sqrt(variance), 5.0)
        if "clip_max" in fields:  # Tianshou
            clip = read("clip_max").item() if fields["clip_max"] else np.inf
            return Normalizer(read("mean"), np.sqrt(read("var") + read("eps")), clip)
        if "var" in fields:  # Gymnasium and Stable-Baselines3, with VecNormalize's usual clip
            return Normalizer(read("mean"), np.sqrt(read("var") + 1e-8), 10.0)
    return None


def kept_apart(saved: Any, origin: Origin, answers: Answers) -> tuple[Normalizer | None, Origin]:
    """The statistics in a checkpoint's own entry for them, unless the user has spoken of scaling.

    Any other entry that looks like statistics is named in a warning.
    """
    # In a plain state dict, the statistics belong to the network's own modules.
    flat = isinstance(saved, Mapping) and all(isinstance(x, Tensor) for x in saved.values())
    if flat or not isinstance(saved, Mapping) or set(SCALING) & set(answers.given):
        return None, origin
    if normalizer := next(filter(None, (normalizer_of(saved.get(key)) for key in _ENTRIES)), None):
        return normalizer, origin
    unused = [
        key
        for key, value in saved.items()
        if isinstance(key, str)
        and isinstance(value, Mapping | Inert | Tensor | list)
        and _LIKE_STATISTICS.search(key)
        and not (_OF_OTHER_VALUES.search(key) or "." in key or key.endswith("log_std"))
    ]
    note = (
        f"{origin.name} has the entries {', '.join(unused[:5])[:200]}, which were not used. If "
        "they are observation statistics, its actions are wrong: pass them as --normalize."
    )
    return None, noting(origin, note, lacks_statistics=True) if unused else origin
