"""The running observation statistics that training libraries store inside a checkpoint."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from torch import Tensor

from rlaudit.policies.formats.settings import Settings
from rlaudit.policies.network import Normalizer
from rlaudit.policies.spaces import Array
from rlaudit.storage.inert_pickle import Inert, as_array

STATISTICS_ENTRIES = (
    "obs_norm_state_dict",  # rsl_rl
    "running_mean_std",  # rl_games
    "observation_preprocessor",  # skrl 2, in which state_preprocessor is the critic's
    "state_preprocessor",
    "obs_rms",  # Tianshou, and many scripts
)
"""The entries of a checkpoint that are known to hold the policy's observation statistics."""
NON_OBSERVATION_STATISTICS = re.compile(
    r"valu|central|critic|privileged|teacher|rnd|rew|ret|amp|score|loss|grad", re.I
)
"""Matches the names of statistics that do not belong to the policy's observations."""
_LIKE_STATISTICS = re.compile(
    r"norm|rms|mean|std|moments|preprocess|stat(s|istics)|obs.*scal", re.I
)


def normalizer_of(moments: Any) -> Normalizer | None:
    """The normalisation that a library applies, recognised by the field names in `moments`."""
    fields = moments.state if isinstance(moments, Inert) else moments
    if not isinstance(fields, Mapping):
        return None

    def read(key: str) -> Array:
        return _flat(fields[key])

    with np.errstate(all="ignore"):  # `Network.checked` refuses what is not finite
        if "_std" in fields:  # rsl_rl
            return Normalizer(read("_mean"), read("_std") + 0.01)
        if "running_var" in fields:  # rl_games and Sample Factory
            return Normalizer(read("running_mean"), np.sqrt(read("running_var") + 1e-5), 5.0)
        if "current_count" in fields:
            return _skrl_scaler(fields, Settings())
        if "normalization_steps" in fields:  # ML-Agents keeps a sum of squares
            variance = read("running_variance") / read("normalization_steps")
            return Normalizer(read("running_mean"), np.sqrt(variance), 5.0)
        if "summed_variance" in fields:  # Brax
            return Normalizer(read("mean"), read("std"))
        if "clip_max" in fields:  # Tianshou
            clip = read("clip_max").item() if fields["clip_max"] else np.inf
            return Normalizer(read("mean"), np.sqrt(read("var") + read("eps")), clip)
        if "var" in fields:  # Gymnasium and Stable-Baselines3, with VecNormalize's usual clip
            return Normalizer(read("mean"), np.sqrt(read("var") + 1e-8), 10.0)
    return None


def known_statistics(saved: Any) -> Normalizer | None:
    """The statistics in the first of `STATISTICS_ENTRIES` that the checkpoint has."""
    if not isinstance(saved, Mapping):
        return None
    return next(filter(None, (normalizer_of(saved.get(key)) for key in STATISTICS_ENTRIES)), None)


def unrecognised_statistics(saved: Any) -> list[str]:
    """The entries of a checkpoint whose names suggest observation statistics."""
    # In a plain state dict, the statistics belong to the network's own modules.
    if not isinstance(saved, Mapping) or all(isinstance(x, Tensor) for x in saved.values()):
        return []
    return [
        key
        for key, value in saved.items()
        if isinstance(key, str)
        and isinstance(value, Mapping | Inert | Tensor | list)
        and _LIKE_STATISTICS.search(key)
        and not (NON_OBSERVATION_STATISTICS.search(key) or "." in key or key.endswith("log_std"))
    ]


def skrl_preprocessor(
    saved: Mapping[str, Any], settings: Settings, reads_states: bool = False
) -> tuple[Normalizer | None, bool]:
    """The scaler of a skrl policy's input, and whether the settings say that it has one.

    Version 1 calls observations states. Version 2 has a preprocessor for each, and renames the
    old setting unless the new one is present.
    """
    agent = settings.section("agent")
    observations, states = "observation_preprocessor", "state_preprocessor"
    version_2 = observations in agent or observations in saved
    entry = observations if version_2 and not reads_states else states
    key = entry if observations in agent else states
    if version_2 and reads_states and observations not in agent and states not in saved:
        return None, False  # the renamed setting scales only the observations
    agent.check_value(key, ["RunningStandardScaler"])
    arguments = agent.section(f"{key}_kwargs")
    arguments.check_keys(["size", "device", "epsilon", "clip_threshold"])
    scaler = _skrl_scaler(saved[entry], arguments) if saved.get(entry) else None
    return scaler, bool(agent.section(key))


def _skrl_scaler(fields: Mapping[str, Any], arguments: Settings) -> Normalizer:
    with np.errstate(all="ignore"):
        std = np.sqrt(_flat(fields["running_variance"])) + arguments.number("epsilon", default=1e-8)
    clip = arguments.number("clip_threshold", default=5.0)
    return Normalizer(_flat(fields["running_mean"]), std, clip)


def sample_factory_scaling(normalizer: Normalizer | None, settings: Settings) -> Normalizer | None:
    """`normalizer` after the fixed shift and scale that Sample Factory applies to the key "obs"."""
    shift = settings.number("obs_subtract_mean", default=0)
    divisor = settings.number("obs_scale", default=1)
    if (shift, divisor) == (0, 1):
        return normalizer
    scaled = normalizer or Normalizer(np.zeros(1), np.ones(1))
    return replace(scaled, mean=shift + divisor * scaled.mean, std=divisor * scaled.std)


def _flat(value: Any) -> Array:
    return np.ravel(value.double().numpy() if isinstance(value, Tensor) else as_array(value))
