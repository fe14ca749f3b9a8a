"""Rebuilding the policy network of a Stable-Baselines3 or sb3-contrib model from its tensors."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from gymnasium.spaces import MultiBinary
from torch import Tensor

from rlaudit.core.errors import InputError
from rlaudit.policies.formats.layers import clip_node, nature_cnn, norm_layer, tensors_under
from rlaudit.policies.formats.load_options import OWN_CODE, LoadOptionError
from rlaudit.policies.formats.sb3_extractors import custom_extractor
from rlaudit.policies.graph.nodes import Node, branches, image_layer
from rlaudit.policies.graph.operations import ACTIVATIONS, SETTINGS
from rlaudit.policies.spaces import Joined, Space, shape_of, width
from rlaudit.storage.inert_pickle import as_array, path_of

_FAMILIES = {
    "stable_baselines3.common.policies.ActorCriticPolicy": "actor-critic",
    "stable_baselines3.ppo.policies.PPOPolicy": "actor-critic",
    "sb3_contrib.common.maskable.policies.MaskableActorCriticPolicy": "MaskablePPO",
    "sb3_contrib.common.recurrent.policies.RecurrentActorCriticPolicy": "RecurrentPPO",
    "stable_baselines3.dqn.policies.DQNPolicy": "DQN",
    "sb3_contrib.qrdqn.policies.QRDQNPolicy": "QR-DQN",
    "stable_baselines3.sac.policies.SACPolicy": "SAC",
    "sb3_contrib.tqc.policies.TQCPolicy": "TQC",
    "sb3_contrib.crossq.policies.CrossQPolicy": "CrossQ",
    "stable_baselines3.td3.policies.TD3Policy": "TD3 or DDPG",
    "stable_baselines3.dqn.policies.CnnPolicy": "DQN",
    "sb3_contrib.qrdqn.policies.CnnPolicy": "QR-DQN",
    "stable_baselines3.sac.policies.CnnPolicy": "SAC",
    "sb3_contrib.tqc.policies.CnnPolicy": "TQC",
    "stable_baselines3.td3.policies.CnnPolicy": "TD3 or DDPG",
    "sb3_contrib.ars.policies.ARSPolicy": "ARS",
    "sb3_contrib.ars.policies.ARSLinearPolicy": "linear ARS",
}
_EXTRACTORS = [
    f"stable_baselines3.common.torch_layers.{x}"
    for x in ("FlattenExtractor", "NatureCNN", "CombinedExtractor")
]
_ACTOR_CRITICS = ("actor-critic", "MaskablePPO", "RecurrentPPO")
_BATCH_RENORM_NAMES = {
    "weight": "scale",
    "bias": "bias",
    "running_mean": "ra_mean",
    "running_var": "ra_var",
}


def family_of(policy_class: Any, name: str) -> str:
    path = re.sub(r"MultiInput(?=ActorCritic)", "", path_of(policy_class))
    path = re.sub(r"MultiInputPolicy$", "CnnPolicy", path)
    path = path.replace("ActorCriticCnnPolicy", "ActorCriticPolicy")
    if path not in _FAMILIES:
        what = "a custom class" if path.startswith("cloudpickle") else path
        raise InputError(
            f"{name} uses {what}, which is not a built-in MLP or CNN policy. {OWN_CODE}"
        )
    return _FAMILIES[path]


def build_layers(
    family: str,
    tensors: Mapping[str, Tensor],
    kwargs: dict[str, Any],
    spaces: tuple[Space, Space],
    name: str,
    chains: Mapping[str, list[Node]],
    module: object = None,
) -> tuple[list[Node], bool, list[Node]]:
    """The layers from flat inputs to outputs, whether those are squashed, and the critic's layers.

    `chains` preprocess each part of a dictionary observation, and `module` is the user's feature
    extractor.
    """
    extractor = kwargs.get("features_extractor_class")
    is_custom = extractor is not None and path_of(extractor) not in _EXTRACTORS
    if is_custom and module is None:
        raise LoadOptionError(
            f"{name} has a custom feature extractor. Pass its class, as --module module:attribute."
        )
    if module is not None and not is_custom:
        raise LoadOptionError(f"{name} has a built-in feature extractor. Leave out --module.")
    default = Node("tanh" if family in _ACTOR_CRITICS else "relu")
    activation = (
        _activation(kwargs["activation_fn"], name) if "activation_fn" in kwargs else default
    )
    builder = _NetworkBuilder(
        tensors, activation, float(as_array(kwargs.get("batch_norm_eps", 0.001)))
    )
    layers, squash = _after_features(family, builder, kwargs, width(spaces[1]))
    if family == "MaskablePPO" and isinstance(spaces[1], MultiBinary):  # logits for off and on
        layers[-1] = Node("linear", {k: t[1::2] - t[::2] for k, t in layers[-1].tensors.items()})
    observations = spaces[0]
    prefix = builder.extractor()
    if is_custom:
        settings = kwargs.get("features_extractor_kwargs") or {}
        weights = {
            key.removeprefix(f"{prefix}."): tensor
            for key, tensor in tensors.items()
            if key.startswith(f"{prefix}.")
        }
        features = custom_extractor(module, observations, chains, weights, settings, name) or [
            Node("identity")
        ]
    elif isinstance(observations, Joined):
        per_key = [
            [
                *chain,
                *builder.nature_cnn(
                    f"{prefix}.extractors.{key}", shape_of(observations.parts[key])
                ),
            ]
            for key, chain in chains.items()
        ]
        is_concatenation = list(chains) == list(observations.parts) and all(
            len(nodes) == 1 for nodes in per_key
        )
        features = [] if is_concatenation else branches(*per_key)
    else:
        features = builder.nature_cnn(prefix, shape_of(observations))
    return [*features, *layers], squash, [] if features else _critic(family, builder, layers)


def _critic(family: str, builder: "_NetworkBuilder", policy_layers: list[Node]) -> list[Node]:
    """The critic's layers. They are optional, so a missing or custom critic gives an empty list."""
    try:
        match family:
            case "DQN" | "QR-DQN":
                return policy_layers
            case "actor-critic" | "MaskablePPO":
                shared, value = (
                    builder.hidden(f"mlp_extractor.{x}_net") for x in ("shared", "value")
                )
                return [*shared, *value, *builder.head("value_net")]
            case "SAC" | "TQC" | "TD3 or DDPG":
                layers = builder.head("critic.qf0")
                quantiles = len(layers[-1].tensors["weight"])
                return [*layers, Node("mean", options={"groups": quantiles})]
    except (ValueError, KeyError):
        pass
    return []


def _after_features(
    family: str, builder: "_NetworkBuilder", kwargs: dict[str, Any], actions: int
) -> tuple[list[Node], bool]:
    if family in _ACTOR_CRITICS:
        layers = [
            *builder.lstm("lstm_actor"),
            *builder.hidden("mlp_extractor.shared_net"),  # before Stable-Baselines3 1.8
            *builder.hidden("mlp_extractor.policy_net"),
            *builder.head("action_net"),
        ]
        return layers, bool(kwargs.get("squash_output", False))
    match family:
        case "DQN":
            return builder.head("q_net.q_net"), False
        case "QR-DQN":
            layers = builder.head("quantile_net.quantile_net")
            quantiles = len(layers[-1].tensors["weight"]) // actions
            return [*layers, Node("mean", options={"groups": quantiles})], False
        case "TD3 or DDPG":
            return builder.head("actor.mu"), True
        case "ARS" | "linear ARS":
            return builder.head("action_net"), bool(kwargs.get("squash_output", family == "ARS"))
    layers = [*builder.hidden("actor.latent_pi"), *builder.head("actor.mu")]
    if "actor.mu.0.weight" in builder.tensors:  # gSDE clamps the mean
        layers.append(clip_node(float(as_array(kwargs.get("clip_mean", 2.0)))))
    return layers, True


def _activation(value: Any, name: str) -> Node:
    args, keywords = (), {}
    if path_of(value) == "functools.partial":
        value, args, keywords, _ = value.state
    path = path_of(value)
    kind = path.rpartition(".")[2].lower()
    if not (isinstance(value, type) and path.startswith("torch.nn.modules.")) or (
        kind not in ACTIVATIONS and kind != "prelu"
    ):
        what = "custom code" if path.startswith("cloudpickle") else path
        raise InputError(f"{name} has {what} as its activation. {OWN_CODE}")
    settings = SETTINGS.get(kind, ())
    given = dict(zip(settings, args, strict=False)) | keywords
    options = {
        key: value if isinstance(value, str) else float(as_array(value))
        for key, value in given.items()
        if key in settings
    }
    return Node(kind, options=options)


@dataclass(frozen=True)
class _NetworkBuilder:
    tensors: Mapping[str, Tensor]
    activation: Node
    batch_norm_eps: float

    def hidden(self, prefix: str) -> list[Node]:
        """A Sequential in which an activation follows every linear layer."""
        pattern = re.compile(rf"{re.escape(prefix)}\.(\d+)\.\w+")
        positions = sorted({int(m[1]) for key in self.tensors if (m := pattern.fullmatch(key))})
        layers: list[Node] = []
        for position in positions:
            module = self._module(f"{prefix}.{position}")
            if "ra_mean" in module:  # CrossQ's batch renormalisation
                if any(tensor.ndim > 1 for tensor in module.values()):
                    raise ValueError(f"{prefix}.{position} is not a built-in layer")
                renamed = {name: module[stored] for name, stored in _BATCH_RENORM_NAMES.items()}
                layers.append(norm_layer(renamed, self.batch_norm_eps))
            elif module["weight"].ndim == 2:
                layers += [Node("linear", module), self.activation]
            elif self.activation.op == "prelu":
                layers[-1] = Node("prelu", {"slope": module["weight"]})
            else:
                raise ValueError(f"{prefix}.{position} is not a built-in layer")
        return layers

    def head(self, prefix: str) -> list[Node]:
        """One linear layer, or a Sequential that ends in one."""
        if f"{prefix}.weight" in self.tensors:
            return [Node("linear", self._module(prefix))]
        if not (layers := self.hidden(prefix)):
            raise ValueError(f"there are no {prefix} weights")
        return layers[:-1]

    def extractor(self) -> str:
        """The name of the actor's feature extractor."""
        names = [f"{x}features_extractor" for x in ("pi_", "actor.", "q_net.", "quantile_net.", "")]
        return next(filter(self._module, names), names[-1])

    def nature_cnn(self, prefix: str, image: tuple[int, ...]) -> list[Node]:
        """The convolutional feature extractor under `prefix`, if there is one."""
        if not (module := self._module(prefix)):
            return []
        if len(module) != 8:
            raise ValueError("the feature extractor is not NatureCNN")
        convolutions = [self._module(f"{prefix}.cnn.{position}") for position in (0, 2, 4)]
        dense = Node("linear", self._module(f"{prefix}.linear.0"))
        return [image_layer(image), *nature_cnn(convolutions, Node("relu")), dense, Node("relu")]

    def lstm(self, prefix: str) -> list[Node]:
        module = self._module(prefix)
        if any(key.startswith("weight_hr") or key.endswith("_reverse") for key in module):
            raise ValueError("the LSTM is projected or bidirectional")
        return [
            Node("lstm", {k.removesuffix(end): v for k, v in module.items() if k.endswith(end)})
            for end in (f"_l{i}" for i in range(sum("weight_ih" in key for key in module)))
        ]

    def _module(self, prefix: str) -> dict[str, Tensor]:
        module = tensors_under(self.tensors, f"{prefix}.")
        return {name: tensor.detach().contiguous() for name, tensor in module.items()}
