"""Reading the zip of a Stable-Baselines3 or sb3-contrib model."""

from dataclasses import replace
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch
from gymnasium.spaces import Box

from rlaudit.core.errors import InputError, as_input_error
from rlaudit.policies.formats.load_options import OWN_CODE
from rlaudit.policies.formats.sb3_data import (
    Statistics,
    decode_field,
    decode_space,
    key_order,
)
from rlaudit.policies.formats.sb3_extractors import part_chains
from rlaudit.policies.formats.sb3_layers import build_layers, family_of
from rlaudit.policies.formats.tensors import load_tensors, open_zip, read_entry
from rlaudit.policies.network import PIXEL_SCALE, Network
from rlaudit.policies.policy import ATARI_FIRE_RESET, MASKS_NOTE, MISSING_STATISTICS_NOTE, Origin
from rlaudit.policies.spaces import Array, Joined, Space, is_image, shape_of, width
from rlaudit.storage.inert_pickle import as_array, as_dict
from rlaudit.storage.pickles import parse_json

MAX_SETTINGS = 2**26  # bytes in the zip's `data` entry


def read_sb3(
    source: Path | IO[bytes],
    origin: Origin,
    statistics: Statistics | None,
    frames: int | None,
    module: object = None,
) -> Network:
    """The policy in a zip. `statistics` and `frames` are None if they are unknown."""
    name = origin.name
    with as_input_error(f"{name} is damaged or cut short", "Save or download the model again."):
        data, tensors = _open(source, name)
        stacked, notes = decode_space(data, "observation_space", name)
        action_space, action_notes = decode_space(data, "action_space", name)
        notes += action_notes
        family = family_of(decode_field(data, "policy_class", name), name)
        kwargs = as_dict(decode_field(data, "policy_kwargs", name))
        chains = {}
        if isinstance(stacked, Joined):
            scale_pixels = kwargs.get("normalize_images", True)
            chains = part_chains(stacked, key_order(data, name), statistics, scale_pixels, name)
        elif statistics and statistics.parts:
            raise InputError(
                f"The statistics are for dictionary observations, which {name} does not take. "
                "Name this policy's own file."
            )
        layers, squash, critic = build_layers(
            family, tensors, kwargs, (stacked, action_space), name, chains, module
        )

        if is_image(stacked):  # the environment stacks image frames
            frames = 1
        elif frames is None:
            frames = _frames_implied(stacked, statistics)
            if frames > 1:
                notes.append(f"The statistics of {name} cover one of {frames} stacked frames.")
        observation_space = _one_frame(stacked, frames, name)
        normalizer = statistics.normalizer if statistics else None
        if statistics and normalizer and statistics.shape != shape_of(observation_space):
            raise InputError(
                f"The observation statistics have shape {statistics.shape}, but {name} takes "
                f"{shape_of(observation_space)}. Name the file that was saved with this policy."
            )
        if is_image(stacked) and kwargs.get("normalize_images", True):
            normalizer = PIXEL_SCALE
        lacks_statistics = (
            statistics is None and not is_image(stacked) and _was_normalized(data, stacked)
        )
        if lacks_statistics:
            notes.append(
                f"{name} {MISSING_STATISTICS_NOTE} Unless only rewards were normalised, its "
                "actions are wrong: pass --normalize."
            )
        if family == "MaskablePPO":
            notes.append(f"{name} {MASKS_NOTE}")
        seed = data.get("seed")
        started = data.get("start_time")  # of the last call of learn(), to a microsecond or better
        # The library's Atari wrapper presses FIRE, so its agents never learn to.
        default_wrappers = (ATARI_FIRE_RESET,) if shape_of(stacked)[1:] == (84, 84) else ()
        update = {
            "algorithm": origin.algorithm or family,
            "warnings": (*origin.warnings, *notes),
            "seed": seed if isinstance(seed, int) else None,
            "run": repr(started) if isinstance(started, int | float) and started > 0 else None,
            "lacks_statistics": lacks_statistics,
            "wrappers": origin.wrappers or default_wrappers,
        }
        policy = Network(
            observation_space,
            action_space,
            tuple(layers),
            normalizer,
            frames,
            squash and isinstance(action_space, Box),
            origin.model_copy(update=update),
        ).checked()
        try:
            return replace(policy, critic=tuple(critic) if frames == 1 else ()).checked()
        except InputError:  # the policy works without its critic, which may have diverged
            return policy


def _open(source: Path | IO[bytes], name: str) -> tuple[dict[str, Any], dict[str, torch.Tensor]]:
    with open_zip(source, name) as archive:
        entries = archive.namelist()
        if any(entry.endswith(".npy") for entry in entries):
            raise InputError(
                f"{name} holds arrays, not a policy. Check the order of the arguments."
            )
        # Unzipping a model and zipping it again puts its files into a folder.
        folders = [e.removesuffix("policy.pth") for e in entries if Path(e).name == "policy.pth"]
        if len(folders) != 1 or f"{folders[0]}data" not in entries:
            raise InputError(
                f"{name} is a zip, but not a Stable-Baselines3 model. "
                "Give the file that model.save wrote."
            )
        data = parse_json(read_entry(archive, f"{folders[0]}data", MAX_SETTINGS))
        return data, load_tensors(read_entry(archive, f"{folders[0]}policy.pth"), name)


def _was_normalized(data: dict[str, Any], space: Space) -> bool:
    """Whether the last training observations in the zip show that VecNormalize was used."""
    if data.get("_last_original_obs") is None:
        return False
    if "buffer_size" not in data:
        return True
    # Off-policy algorithms always fill that field, so it is compared with the network's input.
    try:
        scaled, raw = (decode_field(data, k, "") for k in ("_last_obs", "_last_original_obs"))
        if isinstance(space, Joined):
            scaled, raw = (
                space.join({k: as_array(v) for k, v in as_dict(x).items()}) for x in (scaled, raw)
            )
        else:
            scaled, raw = as_array(scaled), as_array(raw)
        inside = [
            isinstance(space, Box) and (x == x.clip(space.low, space.high)).all()
            for x in (scaled, raw)
        ]
    except (ValueError, TypeError, AttributeError):  # acting does not need these fields
        return False
    return bool(scaled.dtype != raw.dtype or (inside[1] and not inside[0]))


def _frames_implied(stacked: Space, statistics: Statistics | None) -> int:
    if statistics is None or len(statistics.shape) != 1 or not isinstance(stacked, Box):
        return 1
    frames, rest = divmod(width(stacked), statistics.shape[0])
    if rest or len(stacked.shape) != 1:
        return 1
    # Only repeating bounds distinguish a frame stack from the statistics of another environment.
    bounds = _frame_bounds(stacked, frames)
    return frames if bounds is not None and len(np.unique(bounds, axis=1).T) > 1 else 1


def _frame_bounds(stacked: Box, frames: int) -> Array | None:
    """The low and high bounds of one frame, if those of the stack repeat them.

    Frames follow each other (a, b, a, b), but VecFrameStack lays their bounds out as (a, a, b, b).
    """
    bounds = np.stack([stacked.low, stacked.high])
    for layout in (bounds.reshape(2, -1, frames).swapaxes(1, 2), bounds.reshape(2, frames, -1)):
        if (layout == layout[:, :1]).all():
            return np.asarray(layout[:, 0])
    return None


def _one_frame(stacked: Space, frames: int, name: str) -> Space:
    if frames == 1:
        return stacked
    if isinstance(stacked, Joined):
        raise InputError(f"{name} stacks frames of a dictionary, which is not read. {OWN_CODE}")
    if not isinstance(stacked, Box) or len(stacked.shape) != 1 or width(stacked) % frames:
        raise InputError(
            f"{name} takes observations of shape {shape_of(stacked)}, which are not {frames} "
            "stacked vectors. Check frame_stack in its config.yml."
        )
    bounds = _frame_bounds(stacked, frames)
    if bounds is None:
        bounds = np.tile([[stacked.low.min()], [stacked.high.max()]], width(stacked) // frames)
    return Box(bounds[0], bounds[1], dtype=stacked.low.dtype.type)
