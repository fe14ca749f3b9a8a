"""The unmarked folder, and writing a copy of it that holds only what LeRobot needs to act."""

import hashlib
import json
import os
import re
import shutil
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch

from rlaudit.core.errors import InputError, as_input_error, one_line
from rlaudit.policies.formats.redaction import Redactor, is_private
from rlaudit.policies.lerobot.policy import LeRobotPolicy
from rlaudit.policies.loading import holds_policy
from rlaudit.policies.spaces import Array
from rlaudit.policies.weight_loading import LEROBOT, is_weights_only, load_weights
from rlaudit.policies.weights import Weights
from rlaudit.storage.files import first_bytes
from rlaudit.storage.lerobot_folders import CONFIG, LeRobotFolder, read_folder
from rlaudit.storage.pickles import parse_json
from rlaudit.storage.store import is_safetensors
from rlaudit.storage.tensor_files import TensorEntry, list_tensors
from rlaudit.trajectories.formats.lerobot_features import inside

_PROVENANCE_SETTINGS = ("pretrained_path", "pretrained_revision", "repo_id", "tags")
"""These settings of config.json name the owner's runs and accounts, and LeRobot needs none."""
_MAX_VECTOR_SHARE = 0.2
"""A vector with more than this share of the weights may be the whole network, flattened."""
_CREDENTIAL_NAME = re.compile(
    r"password|secret|credential|api_?key|(hf|hub|auth)_token|wandb", re.I
)


class _SettingsRedactor(Redactor):
    """Goes by values, since a policy needs settings with names such as `base_model_path`."""

    def settings(self, value: Any, name: str = "") -> Any:
        if isinstance(value, str) and not (is_private(value) or _CREDENTIAL_NAME.search(name)):
            return value
        return super().settings(value, name)


@dataclass(frozen=True, eq=False)
class SourceFolder:
    folder: LeRobotFolder
    weights: Weights
    redactor: Redactor = field(default_factory=_SettingsRedactor)

    @classmethod
    def find(cls, policy: object) -> "SourceFolder | None":
        """None unless `policy` is a LeRobot folder, its name on the hub, or was loaded from one."""
        if isinstance(policy, LeRobotPolicy):
            return cls._behind(policy)
        if not is_weights_only(policy) or (weights := load_weights(policy)).format != LEROBOT:
            return None
        entry = next(iter(weights.parameters.values())).entry
        assert entry is not None
        return cls(read_folder(entry.path.parent), weights)

    @classmethod
    def _behind(cls, policy: LeRobotPolicy) -> "SourceFolder":
        source = cls.find(policy.origin.source and policy.origin.source.path)
        state = policy.module.state_dict()
        if source is None or not all(
            tensor.read().equal(state[name].float().cpu())
            for name, tensor in source.weights.parameters.items()
            if name in state
        ):
            raise InputError(
                f"{policy.origin.name} is no longer the policy that its folder holds. Save it with "
                "LeRobot, and give that folder."
            )
        return source

    @property
    def digest(self) -> str:
        return folder_digest(self.weights)

    @property
    def hidden_twin(self) -> str | None:
        """The name of a tensor that is too large to leave unmarked, and is not a matrix."""
        limit = _MAX_VECTOR_SHARE * self.weights.size
        tensors = self.weights.tensors.items()
        return next((name for name, x in tensors if len(x.shape) == 1 and x.size > limit), None)

    @cached_property
    def artifacts(self) -> list[Path]:
        """The files that processor steps declare, such as a tokenizer's, relative to the folder."""
        root = self.folder.path
        steps = (step for steps in self.folder.processors.values() for step in steps)
        found = []
        for name in (name for step in steps for name in step.artifacts.values()):
            problem = f"A processor of {root} needs '{one_line(name, 100)}', which"
            path = root / name
            if Path(name).is_absolute() or ".." in Path(name).parts or not path.exists():
                raise InputError(f"{problem} is not in its folder. Give the whole folder.")
            for file in filter(Path.is_file, [path, *sorted(path.rglob("*"))]):
                with as_input_error(f"{problem} cannot be copied", "Save the processor again."):
                    if is_safetensors(inside(root, file)) or holds_policy(file):
                        raise ValueError(f"{file.name} could hold unmarked weights")
                found.append(file.relative_to(root))
        return found

    @property
    def notes(self) -> list[str]:
        """What the copies that were written do not hold."""
        needed = {file.name for file in self.folder.files} | {x.parts[0] for x in self.artifacts}
        left_out = sorted(set(os.listdir(self.folder.path)) - needed)  # noqa: PTH208
        notes = []
        if left_out:
            names = one_line(", ".join(left_out), limit=200)
            notes.append(f"The copies leave out {names}, which LeRobot does not need to act.")
        if self.redactor.removed:
            names = one_line(", ".join(self.redactor.removed), limit=200)
            notes.append(f"Private text was removed from these settings of the copies: {names}.")
        return notes

    def write_copy(self, path: Path, new_rows: Iterable[tuple[str, Array, Array]]) -> None:
        """`new_rows` gives a tensor's name, the indices of some of its rows, and their values."""
        try:
            path.mkdir()
            for file in self.artifacts:
                (path / file).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(self.folder.path / file, path / file)
            for file in self.folder.files:
                if is_safetensors(file):
                    _copy_without_metadata(file, path / file.name)
                else:
                    settings = self._public(parse_json(file.read_text("utf-8")), file.name)
                    (path / file.name).write_text(json.dumps(settings, indent=4), "utf-8")
            entries = list_tensors(*(path / file.name for file in self.folder.weight_files))
            for name, rows, values in new_rows:
                _overwrite_rows(entries[name], rows, values)
        except OSError as error:
            raise InputError(
                f"A copy could not be written to {path.parent.parent} ({error.strerror}). Free "
                "some space, and run the same command again."
            ) from error

    def has_same_settings(self, path: Path) -> bool:
        """Whether the copy in `path` has this policy's features, statistics and processors."""

        def essentials(folder: LeRobotFolder) -> LeRobotFolder:
            fields = folder.config.model_dump(include=set(type(folder.config).model_fields))
            return replace(
                folder, path=Path(), weight_files=[], config=type(folder.config)(**fields)
            )

        return essentials(read_folder(path)) == essentials(self.folder)

    def _public(self, settings: Mapping[str, Any], file_name: str) -> Any:
        settings = dict(settings)
        if "weight_map" in settings:  # Its keys are names of tensors, and may look like anything.
            return {"metadata": {}, "weight_map": settings["weight_map"]}
        for name in _PROVENANCE_SETTINGS if file_name == CONFIG else ():
            if settings.get(name):
                self.redactor.record(name)
                settings[name] = None
        return self.redactor.settings(settings)


def folder_digest(weights: Weights) -> str:
    """SHA-256 of the sorted SHA-256 digests of the files that LeRobot reads, one on each line."""
    lines = "".join(f"{digest}\n" for digest in sorted(weights.origin.files.values()))
    return hashlib.sha256(lines.encode()).hexdigest()


def _copy_without_metadata(source: Path, target: Path) -> None:
    """A safetensors file's metadata is free text, which a training script may have filled."""
    length = int.from_bytes(first_bytes(source, 8), "little")
    header = json.loads(first_bytes(source, 8 + length)[8:]) | {"__metadata__": {"format": "pt"}}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)  # which keeps the tensors aligned
    with source.open("rb") as old, target.open("wb") as new:
        old.seek(8 + length)
        new.write(len(text).to_bytes(8, "little") + text)
        shutil.copyfileobj(old, new)


def _overwrite_rows(entry: TensorEntry, rows: Array, values: Array) -> None:
    types = {"F64": torch.float64, "F32": torch.float32, "F16": torch.half, "BF16": torch.bfloat16}
    stored = torch.from_numpy(np.ascontiguousarray(values)).to(types[entry.dtype])
    content = stored.reshape(len(rows), -1).view(torch.uint8).numpy()
    with entry.path.open("r+b") as file:
        for row, data in zip(rows.tolist(), content, strict=True):
            file.seek(entry.offset + row * len(data))
            file.write(data.tobytes())
