"""LeRobot's policy types and processor steps, some of which download and run remote code."""

import re
from typing import Any

from rlaudit.safety.problems import ProblemLog

_LOCAL_POLICIES = ("act", "diffusion", "pi0", "pi05", "sac", "smolvla", "tdmpc", "vqbet", "xvla")
_REMOTE_POLICIES = ("groot", "pi0fast", "pi0_fast", "reward_classifier", "wall_x")
"""These call Transformers with `trust_remote_code=True`, as does "sac" with a vision encoder."""
_LOCAL_STEPS = re.compile(
    r"""(absolute_actions|delta_actions|relative_actions|device|image_crop_resize|libero|normalizer
        |numpy2torch_action|observation|pi0_new_line|rename_observations|smolvla_new_line
        |time_limit|tokenizer|torch2numpy_action|unnormalizer)_processor
    |to_batch_processor(_action|_observation|_complementary_data)?
    |(pi05|pi0_fast)_prepare_state_tokenizer_processor_step
    |xvla_(add_domain_id|image_scale|image_to_float|imagenet_normalize|rotation_6d_to_axis_angle)""",
    re.VERBOSE,
)
_REMOTE_STEPS = ("groot_eagle_collate_v3", "groot_eagle_encode_v3", "reward_classifier_processor")


def check_lerobot_object(settings: dict[Any, Any], log: ProblemLog) -> None:
    """Check one mapping of a settings file, if it is a processor step or a policy's settings."""
    if "registry_name" in settings:
        _check_step(str(settings["registry_name"]), settings.get("config"), log)
    kind = settings.get("type")
    if kind in _REMOTE_POLICIES or (kind == "sac" and settings.get("vision_encoder_name")):
        log.finding(f"is a LeRobot policy of type {kind}, which runs remote code", kind)
    elif kind and "input_features" in settings and kind not in _LOCAL_POLICIES:
        log.inconclusive(f"is a LeRobot policy of type {kind}, which rlaudit does not know")


def _check_step(name: str, config: Any, log: ProblemLog) -> None:
    if name == "action_tokenizer_processor":  # it trusts remote code by default
        runs_code = not isinstance(config, dict) or config.get("trust_remote_code") is not False
    elif name in _REMOTE_STEPS or _LOCAL_STEPS.fullmatch(name):
        runs_code = name in _REMOTE_STEPS
    else:
        log.inconclusive(f"has the processor step {name}, which rlaudit does not know", name)
        return
    if runs_code:
        log.finding(f"has the processor step {name}, which runs remote code", name)
