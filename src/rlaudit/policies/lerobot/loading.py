"""Building a LeRobot policy with the installed library, from a folder that passes `check`.

The library gets only local paths, and settings under which it downloads nothing.
"""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

from rlaudit.core.errors import InputError, as_input_error
from rlaudit.policies.formats.load_options import OWN_CODE
from rlaudit.policies.lerobot.features import spaces
from rlaudit.policies.lerobot.policy import LeRobotPolicy
from rlaudit.policies.placement import device
from rlaudit.policies.policy import Origin
from rlaudit.safety.lerobot_defects import find_defects
from rlaudit.safety.loaded import first_problem
from rlaudit.storage.files import sha256
from rlaudit.storage.lerobot_folders import (
    EMBEDDED_STATISTIC,
    POSTPROCESSOR,
    PREPROCESSOR,
    LeRobotFolder,
    read_folder,
)

_FAMILIES = ("act", "diffusion")
"""The others need a task in words and a tokenizer from the hub, or keep state of their own."""
_STEPS = (
    "device_processor",
    "normalizer_processor",
    "rename_observations_processor",
    "to_batch_processor",
    "unnormalizer_processor",
)
"""The processor steps that those families use. They read nothing outside their own folder."""
_MAX_SETTING = 4096
_COST_SETTINGS = (
    "horizon",
    "n_obs_steps",
    "num_inference_steps",
    "num_train_timesteps",
    "resize_shape",
)
"""These set how much work an action takes, and the size of the weights does not bound them."""


def load_lerobot(path: Path) -> LeRobotPolicy:
    folder = read_folder(path)
    warnings = _check(folder)
    observation_space, action_space = spaces(folder)
    fix = "Check that this version of LeRobot loads it."
    with as_input_error(f"LeRobot could not load {path}", fix), _without_log_messages():
        module, preprocessor, postprocessor = _build(folder)
    origin = Origin(
        name=str(path),
        files={str(file): sha256(file) for file in folder.files},
        algorithm=folder.config.type,
        outputs="continuous",
        warnings=warnings,
    )
    return LeRobotPolicy(
        module, preprocessor, postprocessor, observation_space, action_space, origin
    )


def _check(folder: LeRobotFolder) -> tuple[str, ...]:
    """Refuse what is unsafe to load or would act wrongly, and return warnings on the rest."""
    if problem := first_problem(folder.files):
        raise InputError(
            f"{folder.path} does not pass `rlaudit check`, so LeRobot was not run on it. "
            f"{problem} Ask for a clean copy. `inspect` and `lineage` still work on it."
        )
    if folder.config.type not in _FAMILIES:
        raise InputError(
            f"{folder.path} is a LeRobot policy of type {folder.config.type}, and rlaudit runs "
            f"only {' and '.join(_FAMILIES)}. {OWN_CODE} `inspect`, `check` and `lineage` work on "
            "the folder."
        )
    for step in (step for steps in folder.processors.values() for step in steps):
        if step.registry_name not in _STEPS:
            raise InputError(
                f"{folder.path} has the processor step {step.registry_name or 'of a custom class'}"
                f", which rlaudit does not run. {OWN_CODE}"
            )
    settings = folder.config.model_dump()
    for name in _COST_SETTINGS:
        values = settings.get(name) or 0
        values = values if isinstance(values, list) else [values]
        if not all(isinstance(value, int) and value <= _MAX_SETTING for value in values):
            raise InputError(
                f"The setting {name} of {folder.path} is not a whole number up to "
                f"{_MAX_SETTING:,}. Check its config.json."
            )
    defects = find_defects(folder)
    if fatal := next((defect for defect in defects if defect.is_fatal), None):
        raise InputError(
            f"{fatal.sentence} An audit of its actions would mislead. Save the policy and both of "
            "its processors again."
        )
    return tuple(defect.sentence for defect in defects)


def _build(folder: LeRobotFolder) -> tuple[Any, Any, Any]:
    """The library's policy, its preprocessor and its postprocessor."""
    try:
        from lerobot.configs import PreTrainedConfig
        from lerobot.policies.factory import get_policy_class, make_pre_post_processors
    except ImportError as error:
        raise InputError(
            f"Running {folder.path} needs LeRobot 0.7.1 or later, on Python 3.12 or later. Run: "
            "pip install 'lerobot[diffusion]>=0.7.1'. `inspect`, `check` and `lineage` work "
            "without it."
        ) from error

    config = PreTrainedConfig.from_pretrained(folder.path)
    config.device = "cpu"
    # The default downloads ImageNet weights, which the policy's own would then replace.
    config.pretrained_backbone_weights = None
    config.compile_model = False
    with torch.random.fork_rng(devices=[]):  # initial weights must not use up the user's seed
        module = get_policy_class(config.type)(config)
    state = {
        name.replace("_orig_mod.", ""): tensor
        for file in folder.weight_files
        for name, tensor in load_file(file).items()
        if not EMBEDDED_STATISTIC.fullmatch(name)
    }
    # The library's own loader leaves missing weights at their random initial values.
    module.load_state_dict(state, strict=True)
    module.to(device()).eval()

    if not folder.processors:
        statistics = {
            feature: {name: torch.from_numpy(entry.read()) for name, entry in entries.items()}
            for feature, entries in folder.embedded_statistics().items()
        }
        return module, *make_pre_post_processors(config, dataset_stats=statistics)
    processors = make_pre_post_processors(
        config,
        pretrained_path=folder.path,
        preprocessor_overrides=_on_cpu(folder, PREPROCESSOR),
        postprocessor_overrides=_on_cpu(folder, POSTPROCESSOR),
    )
    return module, *processors


def _on_cpu(folder: LeRobotFolder, processor: str) -> dict[str, Any]:
    """Overrides for a processor that was saved on a machine with another device."""
    has_step = any(x.registry_name == "device_processor" for x in folder.processors[processor])
    return {"device_processor": {"device": "cpu"}} if has_step else {}


@contextmanager
def _without_log_messages() -> Iterator[None]:
    """The library warns that a checkpoint's GPU is missing, which does not matter here."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        yield
    finally:
        logging.disable(before)
