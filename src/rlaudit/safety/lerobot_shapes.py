"""The shapes that a LeRobot policy's settings give its main layers, for the common families."""

from typing import Any

from rlaudit.core.errors import as_input_error
from rlaudit.storage.lerobot_folders import ACTION, CONFIG, LeRobotFolder, PolicyConfig

Shapes = dict[str, tuple[int, ...] | None]
"""By the tensor's name. None means that it must be absent."""
_MAX_LAYERS = 1000
_RESNET_CONV1_SHAPE = (64, 3, 7, 7)


def expected_shapes(folder: LeRobotFolder) -> Shapes:
    """Empty for a family whose layers rlaudit does not know."""
    family = _FAMILIES.get(folder.config.type)
    problem = f"{folder.path / CONFIG} has a missing or invalid setting"
    with as_input_error(problem, "Copy the folder again, as LeRobot saved it."):
        return family(folder.config) if family else {}


def _act(config: Any) -> Shapes:
    width = config.dim_model
    state = _input_size(config, "STATE")
    environment = _input_size(config, "ENV")
    shapes: Shapes = {
        "action_head.weight": (config.output_features[ACTION].size, width),
        "decoder_pos_embed.weight": (config.chunk_size, width),
        "encoder_latent_input_proj.weight": (width, config.latent_dim),
        "encoder_robot_state_input_proj.weight": (width, state) if state else None,
        "encoder_env_state_input_proj.weight": (width, environment) if environment else None,
        "backbone.conv1.weight": _RESNET_CONV1_SHAPE if _cameras(config) else None,
    }
    depths = {
        "encoder": config.n_encoder_layers,
        "decoder": config.n_decoder_layers,
        "vae_encoder": config.n_vae_encoder_layers if config.use_vae else 0,
    }
    for stack, depth in depths.items():
        for layer in range(min(depth, _MAX_LAYERS)):
            shapes[f"{stack}.layers.{layer}.self_attn.in_proj_weight"] = (3 * width, width)
            shapes[f"{stack}.layers.{layer}.linear1.weight"] = (config.dim_feedforward, width)
        shapes[f"{stack}.layers.{depth}.linear1.weight"] = None
    return {f"model.{name}": shape for name, shape in shapes.items()}


def _diffusion(config: Any) -> Shapes:
    actions = config.output_features[ACTION].size
    widths = [actions, *config.down_dims]
    keypoints = 2 * config.spatial_softmax_num_keypoints * _cameras(config)
    observed = _input_size(config, "STATE") + _input_size(config, "ENV") + keypoints
    condition = config.diffusion_step_embed_dim + config.n_obs_steps * observed
    modulated = widths[1] * (2 if config.use_film_scale_modulation else 1)
    shapes: Shapes = {
        "final_conv.1.weight": (actions, widths[1], 1),
        "down_modules.0.0.cond_encoder.1.weight": (modulated, condition),
        f"down_modules.{len(config.down_dims)}.0.conv1.block.0.weight": None,
    }
    for level in range(len(config.down_dims)):
        kernel = (widths[level + 1], widths[level], config.kernel_size)
        shapes[f"down_modules.{level}.0.conv1.block.0.weight"] = kernel
    return {f"diffusion.unet.{name}": shape for name, shape in shapes.items()}


def _input_size(config: PolicyConfig, kind: str) -> int:
    """LeRobot reads only the state called observation.state, and the first of another kind."""
    for name, feature in config.input_features.items():
        if feature.type == kind and (kind != "STATE" or name == "observation.state"):
            return feature.size
    return 0


def _cameras(config: PolicyConfig) -> int:
    return sum(feature.type == "VISUAL" for feature in config.input_features.values())


_FAMILIES = {"act": _act, "diffusion": _diffusion}
