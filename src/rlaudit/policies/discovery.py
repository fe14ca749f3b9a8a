"""Finding the policies in a folder by their content, without loading them."""

import os
from pathlib import Path

from rlaudit.core.errors import InputError
from rlaudit.policies.formats.parameter_trees import is_flax_msgpack
from rlaudit.policies.formats.zoo import COMPANIONS
from rlaudit.policies.loading import holds_policy
from rlaudit.safety.audit import files_under
from rlaudit.storage import lerobot_folders
from rlaudit.storage.files import first_bytes
from rlaudit.storage.store import is_ours, is_safetensors, stored_kind
from rlaudit.storage.tensor_files import SHARD_INDEX, model_files

_SEARCHED_BYTES = 2**16
"""How far into a pickle or msgpack file the name of a layer is looked for."""
_POLICY_SUFFIXES = {".onnx", ".pt", ".pth", ".ckpt", ".safetensors", ".d3", ".cleanrl_model"}
"""A file with such a name is listed even if it is damaged, so that it is not silently missed."""


def find_policies(folder: Path) -> list[Path]:
    """Every policy under `folder`, in order of path. `load_weights` may still refuse some.

    A LeRobot policy or a sharded model is listed once, as its folder. Links are followed.
    """
    files = files_under([folder])
    model_folders = {
        file.parent
        for file in files
        if file.name == SHARD_INDEX
        or (file.name == lerobot_folders.CONFIG and lerobot_folders.is_policy_config(file))
    }
    # A LeRobot run keeps its optimizer's state beside each policy.
    belonging = model_folders | {x.parent / "training_state" for x in model_folders}
    others = (x for x in files if not (x.parent in belonging and x.suffix == ".safetensors"))
    return sorted([*model_folders, *filter(_is_policy_file, others)])


def is_one_policy(folder: Path, found: list[Path]) -> bool:
    """Whether a folder with these policies in it stands for one, as an RL Zoo run does."""
    is_zoo_run = all(x.suffix == ".zip" and x.parent == folder for x in found) and any(
        (x.with_suffix("") / name).exists() for x in found for name in COMPANIONS
    )
    if is_zoo_run or len(found) != 1:
        return is_zoo_run
    is_model_folder = lerobot_folders.find_folder(folder) is not None or bool(model_files(folder))
    return is_model_folder or (found[0].suffix == ".zip" and found[0].parent == folder)


def _is_policy_file(path: Path) -> bool:
    if not os.path.isfile(path) or path.name.startswith("._"):  # macOS keeps metadata in those.
        return False
    try:
        if is_safetensors(path):
            return not is_ours(path) or stored_kind(path) == "policy"
        start = first_bytes(path, _SEARCHED_BYTES)
        is_tree = start.startswith(b"\x80") or is_flax_msgpack(start)
        if holds_policy(path) or (is_tree and (b"kernel" in start or b".weight" in start)):
            return True
    except (InputError, OSError):
        pass
    return path.suffix.lower() in _POLICY_SUFFIXES
