"""The files of a LeRobot policy, found and read without the library."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import BaseModel, Field, PositiveInt, ValidationError

from rlaudit.core.errors import InputError, as_input_error, one_line
from rlaudit.storage.files import first_bytes, read_limited
from rlaudit.storage.pickles import parse_json
from rlaudit.storage.tensor_files import (
    SHARD_INDEX,
    SINGLE_FILE,
    TensorEntry,
    file_beside,
    list_tensors,
    model_files,
)

CONFIG = "config.json"
PREPROCESSOR = "policy_preprocessor.json"
POSTPROCESSOR = "policy_postprocessor.json"
ACTION = "action"
EMBEDDED_STATISTIC = re.compile(r"(?:un)?normalize_(?:inputs|targets|outputs)\.buffer_(.+)\.(\w+)")
"""How checkpoints from before LeRobot 0.4 name a feature's statistic among their weights."""
Statistics = dict[str, dict[str, TensorEntry]]
"""By feature, and then by a name such as "mean"."""
_MAX_JSON_BYTES = 2**22
_FOLDERS_IN_A_RUN = ("pretrained_model", "checkpoints/last/pretrained_model")
"""Where the policy is in one checkpoint of a training run, and in the whole run."""


class Feature(BaseModel, frozen=True):
    """One named input or output."""

    type: str
    """Such as "STATE", "ENV", "VISUAL" or "ACTION"."""
    shape: tuple[PositiveInt, ...] = Field(max_length=8)

    @property
    def size(self) -> int:
        return math.prod(self.shape)


class PolicyConfig(BaseModel, frozen=True, extra="allow"):
    """The fields of config.json that every family of policies has."""

    type: str
    input_features: dict[str, Feature]
    output_features: dict[str, Feature]
    normalization_mapping: dict[str, str] | None = None
    """For each type of feature, a mode such as "MEAN_STD"."""
    n_obs_steps: PositiveInt = 1


class StepConfig(BaseModel, frozen=True):
    """The settings of the steps that normalise and rename features."""

    features: dict[str, Any] = {}
    norm_map: dict[str, str] = {}
    rename_map: dict[str, str] = {}


class ProcessorStep(BaseModel, frozen=True):
    registry_name: str | None = None
    config: StepConfig = StepConfig()
    state_file: str | None = None
    artifacts: dict[str, str] = {}
    """Further files or folders that the step needs, such as a tokenizer, as relative paths."""


class _Processor(BaseModel):
    steps: list[ProcessorStep]


@dataclass(frozen=True)
class LeRobotFolder:
    path: Path
    config: PolicyConfig
    weight_files: list[Path]
    processors: Mapping[str, list[ProcessorStep]]
    """The steps in each processor file that exists. Checkpoints from before LeRobot 0.4 have no
    such files, and keep their statistics among the weights."""

    def state_path(self, step: ProcessorStep) -> Path | None:
        """Where a step says that its tensors are. The file may be missing."""
        if step.state_file is None:
            return None
        return file_beside(self.path / CONFIG, step.state_file)

    def statistics(self, step: ProcessorStep) -> Statistics:
        path = self.state_path(step)
        statistics: Statistics = {}
        for key, entry in list_tensors(path).items() if path and path.exists() else ():
            feature, _, name = key.rpartition(".")
            statistics.setdefault(feature, {})[name] = entry
        return statistics

    def embedded_statistics(self) -> Statistics:
        features = (*self.config.input_features, *self.config.output_features)
        by_buffer = {feature.replace(".", "_"): feature for feature in features}
        statistics: Statistics = {}
        for key, entry in list_tensors(*self.weight_files).items():
            if (match := EMBEDDED_STATISTIC.fullmatch(key)) and match[1] in by_buffer:
                statistics.setdefault(by_buffer[match[1]], {})[match[2]] = entry
        return statistics

    @property
    def files(self) -> list[Path]:
        """Every file that LeRobot reads to run this policy, with the weights first."""
        states = [self.state_path(step) for steps in self.processors.values() for step in steps]
        settings = [self.path / name for name in (SHARD_INDEX, CONFIG, *self.processors)]
        found = [*self.weight_files, *settings, *states]
        return list(dict.fromkeys(path for path in found if path and path.exists()))


def is_policy_config(path: Path) -> bool:
    if path.name != CONFIG or not path.is_file():
        return False
    text = first_bytes(path, _MAX_JSON_BYTES)
    return b'"input_features"' in text and b'"output_features"' in text


def find_folder(path: Path) -> Path | None:
    """The LeRobot policy that `path` stands for: its folder, a file of it, or its training run."""
    if path.is_dir():
        folders = [path, *(path / name for name in _FOLDERS_IN_A_RUN)]
    else:
        folders = [path.parent] if path.name in (CONFIG, SINGLE_FILE, SHARD_INDEX) else []
    return next((folder for folder in folders if is_policy_config(folder / CONFIG)), None)


def read_folder(path: Path) -> LeRobotFolder:
    config = _read_json(path / CONFIG, PolicyConfig)
    weight_files = model_files(path)
    if not weight_files:
        raise InputError(
            f"{path} has LeRobot's {CONFIG}, but no {SINGLE_FILE}. Copy the whole folder, and "
            "merge a PEFT adapter into its base model."
        )
    names = [name for name in (PREPROCESSOR, POSTPROCESSOR) if (path / name).exists()]
    processors = {name: _read_json(path / name, _Processor).steps for name in names}
    return LeRobotFolder(path, config, weight_files, processors)


def _read_json(path: Path, model: type[BaseModel]) -> Any:
    fix = "Copy the folder again, as LeRobot saved it."
    with as_input_error(f"{path} is damaged", fix):
        try:
            return model.model_validate(parse_json(read_limited(path, _MAX_JSON_BYTES)))
        except ValidationError as error:
            first = error.errors()[0]
            field = one_line(".".join(map(str, first["loc"])), limit=100)
            raise InputError(f"{path} has an invalid '{field}' ({first['msg']}). {fix}") from error
