"""Checkpoints of skrl's PyTorch agents: the whole agent, or its modules stored apart."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gymnasium.spaces import Discrete

from rlaudit.policies.formats.bare import warn_unscaled
from rlaudit.policies.formats.checkpoints import HIDDEN_ACTIVATION, Checkpoint, activation_named
from rlaudit.policies.formats.layers import input_size
from rlaudit.policies.formats.load_options import LoadOptions
from rlaudit.policies.formats.running_statistics import skrl_preprocessor
from rlaudit.policies.formats.settings import Settings
from rlaudit.policies.formats.tensors import MAX_BYTES, load_saved, tensors_in
from rlaudit.policies.graph.nodes import Node, affine
from rlaudit.policies.network import Network, Normalizer
from rlaudit.policies.policy import Outputs
from rlaudit.policies.spaces import Space
from rlaudit.storage.files import read_limited

_ROLES = ("policy", "q_network")
_OBSERVATIONS, _STATES = "observation_preprocessor", "state_preprocessor"
_OTHER_ENTRIES = {
    "value",
    "optimizer",
    "policy_optimizer",
    "target_q_network",
    "target_policy",
    "critic_1",
}
_IGNORED_TENSORS = r"value|log_std"
_OUTPUT = re.compile(r"(?:(\d+\.?\d*|\.\d+)\*)?(?:(\w+)\()?(?:Shape\.)?ACTIONS\)?")
_MODEL_CLASSES = [
    f"{kind}mixin"
    for kind in (
        "gaussian",
        "multivariategaussian",
        "deterministic",
        "categorical",
        "multicategorical",
    )
]
_MODEL_KEYS = """
    class network output clip_actions clip_mean_actions unnormalized_log_prob
    clip_log_std min_log_std max_log_std initial_log_std fixed_log_std reduction
    input_shape hiddens hidden_activation output_shape output_activation output_scale
"""
"""The arguments of the model instantiators. The second line affects only exploration, and the
third is from before version 1.3."""
_ACTIVATIONS = [
    "elu",
    "leaky_relu",
    "relu",
    "selu",
    "sigmoid",
    "softmax",
    "softplus",
    "softsign",
    "tanh",
]
_NO_ACTIVATION = ("", "none", "identity")


@dataclass(frozen=True)
class _Description:
    """A model as the settings define it."""

    sizes: list[Any]
    activations: list[str | None]
    """The activation after each hidden layer."""
    reads_states: bool


def read_skrl(saved: Any, path: Path, options: LoadOptions) -> Network | None:
    """The policy, or None if `saved` is not a checkpoint of skrl."""
    is_one_module = any(map(_is_skrl_name, tensors_in(saved)))
    companions = {}
    if is_one_module:
        files = {key: path.with_name(name) for key, name in preprocessor_names(path.name).items()}
        companions = {key: file for key, file in files.items() if file.is_file()}
        others = {k: load_saved(read_limited(x, MAX_BYTES), str(x)) for k, x in companions.items()}
        saved = {"q_network" if "q_network" in path.name else "policy": saved, **others}
    if (role := _role(saved)) is None:
        return None
    file = Checkpoint("skrl", saved[role], path, options, "activation", "config")
    file.find_settings(f"models.{role}")
    for companion in companions.values():
        file.add_file(companion)
    model = file.settings.section(f"models.{role}")
    model.check_keys(_MODEL_KEYS.split())
    if str(model.get("class") or "GaussianMixin").lower() not in _MODEL_CLASSES:
        raise model.section("class").unsupported()

    nodes = _layers(file)
    file.check_all_used(_IGNORED_TENSORS)
    description = _describe(_hidden_layers_section(file.settings, model)) if model else None
    if description:
        nodes = _as_described(file, nodes, description)
    inputs = input_size(nodes[0])
    normalizer = _normalizer(file, saved, inputs, bool(description and description.reads_states))
    if is_one_module and normalizer is None and "agent" not in file.settings:
        file.origin = warn_unscaled(file.origin, options)
    output_nodes, outputs = _output(file, model, role, nodes[-1].units)
    return file.policy(
        file.activated([*nodes, *output_nodes], None, "elu"), inputs, outputs, normalizer
    )


def preprocessor_names(name: str) -> dict[str, str]:
    """policy_100.pt goes with state_preprocessor_100.pt, and best_policy.pt likewise."""
    names = {key: re.sub("|".join(_ROLES), key, name) for key in (_OBSERVATIONS, _STATES)}
    return {key: other for key, other in names.items() if other != name}


def _is_skrl_name(key: str) -> bool:
    return key == "log_std_parameter" or key.endswith("_container.0.weight")


def _role(saved: Any) -> str | None:
    """The entry that holds the policy's model, if `saved` is one of skrl's agents."""
    if not isinstance(saved, Mapping):
        return None
    role = next((role for role in _ROLES if tensors_in(saved.get(role))), None)
    is_agent = _OBSERVATIONS in saved or _STATES in saved or len(saved.keys() & _OTHER_ENTRIES) > 1
    return role if role and (is_agent or any(map(_is_skrl_name, tensors_in(saved[role])))) else None


def _layers(file: Checkpoint) -> list[Node]:
    """The model's modules in the order in which they were made, with activations between them."""
    nodes: list[Node] = []
    names = [name for name in file.children("") if not re.match(_IGNORED_TENSORS, name)]
    for name in names:
        activated = name != names[-1]
        if file.has(f"{name}.weight_ih_l0"):
            nodes += file.recurrent(name)
        elif file.children(name):
            nodes += file.sequence(name, activated=activated)
        else:
            nodes += [file.layer(name), HIDDEN_ACTIVATION] if activated else [file.layer(name)]
        if not nodes or any(node.op == "conv" for node in nodes):
            raise file.unknown(name)
    return nodes


def _hidden_layers_section(settings: Settings, model: Settings) -> Settings:
    """A shared model takes its hidden layers from the first role that the settings list."""
    models = settings.section("models")
    if models.boolean("separate") is not False:
        return model
    return models.section(next(str(role) for role in models.values if role != "separate"))


def _describe(model: Settings) -> _Description:
    if not model.get("network"):  # before version 1.3
        sizes = [_size(layer) for layer in model.section("hiddens").entries()]
        activations = _activations(model.section("hidden_activation"), len(sizes))
        return _Description(sizes, activations, _reads_states(model.section("input_shape")))
    blocks = model.section("network").entries()
    description = _Description([], [], _reads_states(blocks[0].section("input")))
    for previous, block in zip([None, *blocks], blocks, strict=False):
        block.check_keys(["name", "input", "layers", "activations"])
        if previous is not None:
            block.check_value("input", [str(previous.get("name"))])
        sizes = [_size(layer) for layer in block.section("layers").entries()]
        description.sizes.extend(sizes)
        description.activations.extend(_activations(block.section("activations"), len(sizes)))
    return description


def _reads_states(source: Settings) -> bool:
    """Whether the input is the state. Anything but that or the whole observation is refused."""
    name = str(source.values or "OBSERVATIONS").removeprefix("Shape.")
    if name not in ("OBSERVATIONS", "STATES"):
        raise source.unsupported()
    return name == "STATES"


def _size(layer: Settings) -> Any:
    """The units of a dense layer, in any of the ways in which skrl lets them be written."""
    size = layer.section("linear.out_features", "linear.features", "linear") or layer
    units = size.values[0] if isinstance(size.values, list) and size.values else size.values
    if not isinstance(units, int | float):
        raise layer.unsupported()
    return units


def _activations(setting: Settings, count: int) -> list[str | None]:
    """One name or None for each of `count` layers. A single name applies to all of them."""
    listed = setting.values if isinstance(setting.values, list) else [setting.values]
    names = [str(name).lower() for name in listed or [None]]
    names = names[:1] if len(set(names)) == 1 else names
    if len(names) not in (1, count) or {*names} - {*_ACTIVATIONS, *_NO_ACTIVATION}:
        raise setting.unsupported()
    names = names * count if len(names) == 1 else names
    return [None if name in _NO_ACTIVATION else name for name in names]


def _as_described(file: Checkpoint, nodes: list[Node], description: _Description) -> list[Node]:
    """The file's layers, with the activation that the settings put after each."""
    *hidden, last = (node for node in nodes if node is not HIDDEN_ACTIVATION)
    found = [node.units if node.op == "linear" else node.op for node in hidden]
    if description.sizes != found:
        raise file.settings_mismatch(f"lists layers of {description.sizes[:9]}", str(found))
    nodes = []
    for layer, name in zip(hidden, description.activations, strict=True):
        nodes.append(layer)
        if name is not None:
            nodes.append(
                HIDDEN_ACTIVATION if file.hidden_activation_name else activation_named(name)
            )
    return [*nodes, last]


def _normalizer(
    file: Checkpoint, saved: Mapping[str, Any], inputs: int, reads_states: bool
) -> Normalizer | None:
    if file.options.gives_scaling:
        return None
    normalizer, is_expected = skrl_preprocessor(saved, file.settings, reads_states)
    file.check_statistics(is_expected, normalizer)
    if normalizer and _OBSERVATIONS not in saved and len(normalizer.mean) != inputs:
        return None  # from version 2 on, the state's statistics are those of the critic
    if normalizer and _OBSERVATIONS not in saved and not file.settings:
        file.warn(
            f"The state_preprocessor of {file.path} was applied to its observations, as skrl 1 "
            "does. In skrl 2 only the critic uses it: then pass --raw-observations, or the run's "
            "settings as --config."
        )
    return normalizer


def _output(
    file: Checkpoint, model: Settings, role: str, units: int
) -> tuple[list[Node], Outputs | Space]:
    """The nodes after the last layer, and the kind of output that they give."""
    expression = model.section("output", "output_shape")
    output = _OUTPUT.fullmatch(str(expression.values or "ACTIONS").replace(" ", ""))
    if output is None or output[2] not in (None, *_ACTIVATIONS):
        raise expression.unsupported()
    nodes = file.last_activation(output[2] or model.get("output_activation") or None)
    kind = str(model.get("class")).lower()
    outputs: Outputs | Space = "values"
    if role == "q_network" or kind == "categoricalmixin":
        outputs = Discrete(units)
    elif not nodes and any(key.startswith("log_std") for key in file.tensors):
        outputs = "continuous"
    if (scale := float(output[1] or model.number("output_scale", default=1))) != 1:
        nodes.append(affine(scale, 0))

    if not model and role == "policy" and not file.output_activation_name:
        file.warn(
            f"{file.path} does not say what follows its last layer, so nothing was added. If its "
            "model ends in tanh, pass --activation NAME,tanh; if not, NAME,identity says so."
        )
    if model.boolean("clip_actions" if kind == "deterministicmixin" else "clip_mean_actions"):
        file.add_open_question(
            "action_bounds",
            "clips its actions to the bounds of its environment, which it does not "
            "record. Without an environment they are not clipped.",
        )
    return nodes, outputs
