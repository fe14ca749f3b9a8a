"""Checkpoints of rsl_rl, which legged_gym, Isaac Lab and mjlab train with."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from rlaudit.policies.formats.bare import embedded_normalizer
from rlaudit.policies.formats.checkpoints import Checkpoint
from rlaudit.policies.formats.layers import input_size, optional_clip
from rlaudit.policies.formats.load_options import LoadOptions
from rlaudit.policies.formats.running_statistics import normalizer_of
from rlaudit.policies.formats.settings import Settings
from rlaudit.policies.formats.tensors import tensors_in
from rlaudit.policies.graph.nodes import Node, affine, columns
from rlaudit.policies.network import Network

_STD_PARAMETERS = ("std", "log_std", "distribution.std_param", "distribution.log_std_param")
_IGNORED_TENSORS = (
    r"(log_)?std$|distribution\.((log_)?std_param|range_scale|range_offset)$"
    r"|critic|teacher|memory_[ct]\."
)
_MODEL_CLASSES = """
    ActorCritic ActorCriticRecurrent StudentTeacher StudentTeacherRecurrent MLPModel RNNModel
"""
_MODEL_KEYS = """
    class_name activation network_cfg distribution_cfg state_dependent_std stochastic
    hidden_dims actor_hidden_dims student_hidden_dims critic_hidden_dims teacher_hidden_dims
    obs_normalization actor_obs_normalization student_obs_normalization
    critic_obs_normalization teacher_obs_normalization teacher_recurrent
    rnn_type rnn_hidden_dim rnn_hidden_size rnn_num_layers init_noise_std noise_std_type
"""
"""The arguments of those classes, from version 1 to 6. Each is applied here, is evident from the
tensors, or affects only exploration, the critic or the teacher."""
_MLP_KEYS = ["class_name", "hidden_dims", "activation", "last_activation"]
_DISTRIBUTIONS = [f"{kind}GaussianDistribution" for kind in ("", "Heteroscedastic", "Squashed")]
_DISTRIBUTION_KEYS = [
    "class_name",
    "init_std",
    "std_range",
    "std_type",
    "learn_std",
    "action_range",
]


@dataclass(frozen=True)
class _Layout:
    """Where a checkpoint stores the policy network and its parts."""

    state: dict[str, Tensor]
    role: str
    statistics: str
    memory: str
    mlp: str
    sections: tuple[str, ...]
    """The sections of the settings that may describe it, in order of preference."""


def read_rsl_rl(saved: Any, path: Path, options: LoadOptions) -> Network | None:
    """The policy, or None if `saved` is not a checkpoint of rsl_rl."""
    if (layout := _layout(saved)) is None:
        return None
    file = Checkpoint("rsl_rl", layout.state, path, options, "activation", "config")
    sections = [f"{outer}{name}" for outer in ("", "runner.") for name in layout.sections]
    keys = ("activation", "network_cfg", "hidden_dims", f"{layout.role}_hidden_dims")
    file.find_settings(*(f"{section}.{key}" for section in sections for key in keys))
    candidates = (file.settings.section(section) for section in sections)
    model = next((x for x in candidates if x.section(*keys)), Settings())
    mlp = model.section("network_cfg") if model.get("network_cfg") else model
    _check_settings(file.settings, model)

    normalizer, file.origin = embedded_normalizer(saved, file.origin, options)
    normalizer = normalizer_of(file.part(layout.statistics)) or normalizer
    layers = file.sequence(layout.mlp, activated=False)
    nodes = [*file.recurrent(layout.memory), *layers]
    file.check_all_used(_IGNORED_TENSORS)
    file.check_sizes(mlp.get(f"{layout.role}_hidden_dims", "hidden_dims"), layers[:-1])
    is_normalized = model.get(f"{layout.role}_obs_normalization", "obs_normalization") is True
    is_normalized |= file.settings.get("empirical_normalization") is True
    file.check_statistics(is_normalized, normalizer)

    nodes += file.last_activation(mlp.get("last_activation"))
    nodes += _mean(file, model, layers[-1].units)
    nodes += optional_clip(file.settings.limit("clip_actions"))
    nodes = file.activated(nodes, _activation(file.settings, model, mlp), "elu")
    return file.policy(nodes, input_size(nodes[0]), "continuous", normalizer)


def _layout(saved: Any) -> _Layout | None:
    if not isinstance(saved, Mapping):
        return None
    for role in ("student", "actor"):
        state = tensors_in(saved.get(f"{role}_state_dict"))  # from version 4 on
        if "iter" in saved and any(key.startswith("mlp.") for key in state):
            return _Layout(state, role, "obs_normalizer", "rnn.rnn", "mlp", (role, "policy"))
        state = tensors_in(saved.get("model_state_dict", saved))
        if f"{role}.0.weight" in state and ("iter" in saved or "std" in state):
            statistics, memory = f"{role}_obs_normalizer", f"memory_{role[0]}.rnn"
            return _Layout(state, role, statistics, memory, role, ("policy", role))
    return None


def _check_settings(settings: Settings, model: Settings) -> None:
    """Refuse custom classes, which may have a built-in class's tensors but act differently."""
    model.check_keys(_MODEL_KEYS.split())
    _check_class(model.section("class_name"), _MODEL_CLASSES.split())
    _check_class(settings.section("runner.policy_class_name"), _MODEL_CLASSES.split())
    model.section("network_cfg").check_keys(_MLP_KEYS)
    _check_class(model.section("network_cfg.class_name"), ["MLP"])
    _check_class(model.section("distribution_cfg.class_name"), _DISTRIBUTIONS)
    model.section("distribution_cfg").check_keys(_DISTRIBUTION_KEYS)


def _check_class(name: Settings, known: list[str]) -> None:
    package, _, class_name = str(name.values).replace(":", ".").rpartition(".")
    if name and (class_name not in known or package.partition(".")[0] not in ("", "rsl_rl")):
        raise name.unsupported()


def _activation(settings: Settings, model: Settings, mlp: Settings) -> object:
    """The hidden activation that the settings give, or None if there are no settings."""
    if not mlp:
        return None
    name = mlp.get("activation") or "elu"
    # "crelu" was ReLU in version 1, which names the class in the runner's section.
    if name == "crelu" and model.section("class_name", "network_cfg", "hidden_dims"):
        return "celu"
    if name == "crelu" and settings.section("runner.policy_class_name"):
        return "relu"
    return name


def _mean(file: Checkpoint, model: Settings, outputs: int) -> list[Node]:
    """The nodes from the MLP's outputs to the mean action.

    A state-dependent standard deviation is the second half of those outputs.
    """
    if file.has("distribution.range_scale"):
        scale, shift = (file.tensors[f"distribution.range_{x}"] for x in ("scale", "offset"))
        return [columns(0, outputs // 2), Node("tanh"), affine(scale, shift)]
    if any(map(file.has, _STD_PARAMETERS)) or outputs % 2:
        return []
    if not model:
        file.warn(
            f"{file.path} has no standard deviation of its own, so the first half of its outputs "
            "were taken as the mean of a Gaussian. Pass the run's settings as --config to be sure."
        )
        return [columns(0, outputs // 2)]
    is_heteroscedastic = "Heteroscedastic" in str(model.get("distribution_cfg.class_name"))
    if is_heteroscedastic or model.get("state_dependent_std"):
        return [columns(0, outputs // 2)]
    return []
