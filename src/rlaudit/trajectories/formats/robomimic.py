"""robomimic's HDF5, which Isaac Lab and MimicGen write too: a `data/demo_N` group per episode."""

import re
from pathlib import Path

import h5py
import numpy as np

from rlaudit.core.errors import InputError
from rlaudit.settings.tables import ReadOptions
from rlaudit.trajectories.formats.hdf5 import episode_label, read, read_parts
from rlaudit.trajectories.limits import MemoryBudget, check_episodes
from rlaudit.trajectories.parts import concatenate_parts
from rlaudit.trajectories.trajectories import ActionLocation, Array, Contents, Trajectory

_DEMO = re.compile(r"demo_(\d+)")


def is_robomimic(file: h5py.File) -> bool:
    data = file.get("data")
    return isinstance(data, h5py.Group) and any(_DEMO.fullmatch(name) for name in data)


def read_robomimic(file: h5py.File, path: Path, options: ReadOptions) -> Contents:
    names = sorted(filter(_DEMO.fullmatch, file["data"]), key=lambda name: int(name[5:]))
    check_episodes(len(names), path)
    budget = MemoryBudget(path, path)
    # A filter key, such as `train`, lists the demonstrations that belong to it.
    masks = {
        label: set(read(file[f"mask/{label}"].id, budget).astype("S64").tolist())
        for label in options.labels
        if f"mask/{label}" in file
    }
    keys = options.observation_columns
    if isinstance(keys, str):
        keys = [key.strip() for key in keys.split(",")]

    episodes = []
    for name in names:
        demo = file["data"][name]
        arrays = {
            key: read(demo[key].id, budget)
            for key in ("actions", "rewards", "dones")
            if isinstance(demo.get(key), h5py.Dataset)
        }
        observations = _observations(demo, list(keys or ()), budget)
        if "actions" not in arrays and not options.observations_only:
            raise InputError(f"{name} of {path} has no 'actions' array. Store one row per step.")
        labels = {
            label: str(name.encode() in masks[label]).lower()
            if label in masks
            else episode_label(demo, label, budget)
            for label in options.labels
        }
        episodes.append(
            Trajectory(
                observations,
                arrays.get("actions", np.empty((len(observations), 0))),
                arrays["rewards"].ravel() if "rewards" in arrays else None,
                id=name,
                labels=labels,
                terminated=bool(arrays["dones"][-1:].any()) if "dones" in arrays else False,
                layout_guessed=isinstance(demo["obs"], h5py.Group),
            )
        )
    warnings = []
    parts = file["data"][names[0]]["obs"]
    if not keys and isinstance(parts, h5py.Group) and len(parts) > 1:
        warnings.append(
            f"All {len(parts)} observation keys of {path} were joined, in alphabetical order. If "
            "the policy takes fewer, or another order, list them with --observation-columns."
        )
    location = ActionLocation([f"data/{name}/actions" for name in names])
    return Contents(episodes, warnings, has_columns=True, action_location=location)


def _observations(demo: h5py.Group, keys: list[str], budget: MemoryBudget) -> Array:
    if "obs" not in demo:
        raise InputError(
            f"{demo.name[6:]} of {budget.name} has no observations. Extract them with "
            "robomimic's dataset_states_to_obs.py."
        )
    present = list(demo["obs"]) if isinstance(demo["obs"], h5py.Group) else []
    if missing := [key for key in keys if key not in present]:
        raise InputError(
            f"{budget.name} has no observation '{missing[0]}'; it has "
            f"{', '.join(present[:20]) or 'one array'}. Choose with --observation-columns."
        )
    if not keys:
        return read_parts(demo["obs"].id, budget)
    parts = [read_parts(demo["obs"][key].id, budget, depth=1) for key in keys]
    return concatenate_parts(parts, budget) if len(parts) > 1 else parts[0]
