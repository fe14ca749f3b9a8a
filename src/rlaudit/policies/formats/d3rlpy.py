"""d3rlpy's files: a `.d3`, or the weights from `save_model` with their configuration."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Box, Discrete
from torch import Tensor

from rlaudit.core.errors import InputError, as_input_error
from rlaudit.policies.formats.bare import annotate_origin, bare_policy, origin_of
from rlaudit.policies.formats.layers import NATURE_CNN_STRIDES, norm_layer, tensors_under
from rlaudit.policies.formats.load_options import OWN_CODE, LoadOptionError, LoadOptions
from rlaudit.policies.formats.tensors import MAX_BYTES, load_saved, tensors_in
from rlaudit.policies.graph.nodes import Node, affine, best_of, branches, channels_first, columns
from rlaudit.policies.network import PIXEL_SCALE, Network, Normalizer
from rlaudit.policies.spaces import unbounded
from rlaudit.storage.files import existing, read_limited
from rlaudit.storage.pickles import parse_json, unpickle

_ACTOR_CRITICS = (
    "awac",
    "cal_ql",
    "cql",
    "ddpg",
    "iql",
    "prdc",
    "rebrac",
    "sac",
    "td3",
    "td3_plus_bc",
)
_Q_LEARNERS = ("discrete_cql", "double_dqn", "dqn", "nfq")
_DISCRETE_ALGORITHMS = (*_Q_LEARNERS, "discrete_bc", "discrete_bcq", "discrete_sac")
_KNOWN_ALGORITHMS = (
    *_ACTOR_CRITICS,
    *_DISCRETE_ALGORITHMS,
    "bc",
    "bcq",
    "plas",
    "plas_with_perturbation",
)
_ACTIVATIONS = {"swish": "silu", "none": "identity"} | {
    name: name for name in ("relu", "gelu", "tanh", "geglu")
}


def is_bundle(start: bytes) -> bool:
    """Whether a file starts like a `.d3`: a pickled dictionary whose first key is "torch"."""
    return re.match(rb"\x80.(\x95.{8})?}.{1,9}torch", start, re.S) is not None


def is_d3rlpy_weights(saved: Any) -> bool:
    parts = [saved.get(x) for x in ("policy", "q_funcs", "imitator") if isinstance(saved, dict)]
    return any("_encoder." in key for part in parts for key in tensors_in(part))


def read_bundle(bundle: Mapping[str, Any], path: Path, options: LoadOptions) -> Network:
    options.only(f"{path}, which holds its own configuration", "rescale")
    saved = load_saved(bundle["torch"], str(path))
    return _policy(saved, parse_json(bundle["config"]), path, options)


def read_weights(saved: Any, path: Path, options: LoadOptions) -> Network:
    options.only("d3rlpy weights", "config", "rescale")
    if options.config is None:
        raise LoadOptionError(
            f"{path} holds d3rlpy weights without their configuration, which has the scalers and "
            "activations. Pass the run's params.json as --config, or give the .d3 from save()."
        )
    source = existing(options.config)
    with as_input_error(f"{source} is not a d3rlpy configuration", "Give the run's params.json."):
        content = read_limited(source, MAX_BYTES)
        config = parse_json(unpickle(content)["config"] if content[:1] == b"\x80" else content)
        config["config"]["params"]
    with as_input_error(f"{source} does not fit {path}", "Give the params.json of the same run."):
        return _policy(saved, config, path, options)


def _policy(saved: Any, config: Any, path: Path, options: LoadOptions) -> Network:
    kind, params = config["config"]["type"], config["config"]["params"]
    shape, size = tuple(config["observation_shape"]), int(config["action_size"])
    if kind not in _KNOWN_ALGORITHMS:
        reason = (
            "draws its actions at random" if kind in ("bear", "crr") else "rlaudit does not read"
        )
        raise InputError(f"{path} is d3rlpy's {str(kind)[:40]}, which {reason}. {OWN_CODE}")
    if not all(isinstance(n, int) for n in shape):
        raise InputError(f"{path} observes a tuple, which rlaudit does not read. {OWN_CODE}")
    observations = unbounded(shape)
    unbounded((size,))  # raises if the size is over the limit
    origin = origin_of(path, options, kind.replace("_plus_", "+").replace("_", " ").upper())
    normalizer = _observation_scaler(params["observation_scaler"], str(path))
    if normalizer is PIXEL_SCALE and len(shape) == 3:
        observations = Box(0, 255, shape, np.uint8)
    builder = _NetworkBuilder(saved, params, shape, size, str(path))
    if kind in _DISCRETE_ALGORITHMS:
        layers = builder.discrete_policy(kind)
        return bare_policy(layers, observations, Discrete(size), origin, options, normalizer)

    if kind == "bcq":
        note = f"{path} draws its candidate actions anew at every step. Here they are fixed."
        origin = annotate_origin(origin, note)
    layers, scaler = builder.continuous_policy(kind), params["action_scaler"]
    low, high = np.full(size, -1, np.float32), np.ones(size, np.float32)
    if scaler["type"] != "none":
        if options.rescale is not None:
            raise LoadOptionError(f"{path} rescales its own actions. Leave out --rescale.")
        low, high = (np.float32(scaler["params"][x]).reshape(size) for x in ("minimum", "maximum"))
    if layers[-1].op == "tanh" and options.rescale in (None, "no"):
        policy = bare_policy(layers[:-1], observations, "continuous", origin, options, normalizer)
        return replace(policy, action_space=Box(low, high), squash=True)
    if scaler["type"] != "none":
        layers.append(affine((high - low) / 2, (high + low) / 2))
    return bare_policy(layers, observations, "continuous", origin, options, normalizer)


def _observation_scaler(scaler: Mapping[str, Any], name: str) -> Normalizer | None:
    def array(key: str) -> Any:
        return np.array(scaler["params"][key], np.float32).ravel()

    match scaler["type"]:
        case "none":
            return None
        case "pixel":
            return PIXEL_SCALE
        case "standard":
            return Normalizer(array("mean"), array("std") + array("eps"))
        case "min_max":
            low, high = array("minimum"), array("maximum")
            return Normalizer((high + low) / 2, (high - low) / 2)
    raise InputError(f"{name} has a custom observation scaler. {OWN_CODE}")


@dataclass(frozen=True)
class _NetworkBuilder:
    """Builds the nodes of each of d3rlpy's algorithms from its weights and configuration."""

    saved: Mapping[str, Any]
    params: Mapping[str, Any]
    shape: tuple[int, ...]
    size: int
    name: str

    def discrete_policy(self, kind: str) -> list[Node]:
        if kind == "discrete_bc":
            return self._network("imitator", "encoder_factory")
        if kind == "discrete_sac":
            return self._network("policy", "actor_encoder_factory")
        count = len({key.partition(".")[0] for key in self.saved["q_funcs"]})
        critics = [self._q_network(i, "encoder_factory", self.size) for i in range(count)]
        values = [*branches(*critics), Node("mean", options={"groups": count})]
        values = critics[0] if count == 1 else values
        if kind != "discrete_bcq":
            return values
        options = {"log_ratio": math.log(self.params["action_flexibility"])}
        imitator = self._network("imitator", "encoder_factory")
        return [*branches(values, imitator), Node("allowed", options=options)]

    def continuous_policy(self, kind: str) -> list[Node]:
        if kind == "bc":
            return [*self._network("imitator", "encoder_factory"), Node("tanh")]
        if kind in _ACTOR_CRITICS:
            return [*self._network("policy", "actor_encoder_factory"), Node("tanh")]
        if len(self.shape) != 1:
            raise InputError(f"{self.name} is {kind} on images, which is not read. {OWN_CODE}")
        # BCQ and PLAS decode an action from the observation concatenated with a latent vector.
        decoder = self._network("vae_decoder", "imitator_encoder_factory")
        decoded = branches([columns(0, self.shape[0])], decoder)
        if kind == "bcq":
            count = int(self.params["n_action_samples"])
            latents = np.random.default_rng(0).standard_normal(
                unbounded((count, 2 * self.size)).shape
            )
            critic = self._q_network(0, "critic_encoder_factory", 1)
            proposal = [*decoded, *self._perturbed("policy")]
            return best_of(torch.tensor(latents).float().clamp(-0.5, 0.5), proposal, critic)
        latent = [
            *self._network("policy", "actor_encoder_factory"),
            Node("tanh"),
            affine(2.0, 0.0),
        ]
        tail = decoder if kind == "plas" else [*decoded, *self._perturbed("perturbation")]
        return [*branches([], latent), *tail]

    def _perturbed(self, module: str) -> list[Node]:
        """BCQ's perturbation network, which maps an observation and action to a nearby action."""
        change = self._network(module, "actor_encoder_factory")
        change += [Node("tanh"), affine(float(self.params["action_flexibility"]), 0.0)]
        return [*branches([columns(self.shape[0])], change, join="add"), Node("hardtanh")]

    def _q_network(self, index: int, factory: str, count: int) -> list[Node]:
        """One critic's expected Q-values. The mean over quantiles is folded into its last layer."""
        if self.params["q_func_factory"]["type"] not in ("mean", "qr"):
            raise InputError(f"{self.name} has neither mean nor QR critics. {OWN_CODE}")
        *body, last = self._network("q_funcs", factory, f"{index}.")
        means = {
            key: torch.unflatten(t, 0, (count, -1)).mean(dim=1) for key, t in last.tensors.items()
        }
        return [*body, Node("linear", means)]

    def _network(self, module: str, factory: str, prefix: str = "") -> list[Node]:
        tensors = tensors_under(tensors_in(self.saved[module]), prefix)
        head = tensors_under(tensors, "_mu.") or tensors_under(tensors, "_fc.")
        encoder = self._encoder(tensors_under(tensors, "_encoder."), self.params[factory])
        return [*encoder, Node("linear", {key: head[key] for key in ("weight", "bias")})]

    def _encoder(self, tensors: dict[str, Tensor], factory: Mapping[str, Any]) -> list[Node]:
        kind, params = factory["type"], factory["params"]
        if kind == "simba":
            return _simba(_modules(tensors, "_layers."))
        if kind not in ("default", "vector", "pixel"):
            raise InputError(f"{self.name} has a custom encoder. {OWN_CODE}")
        activation = Node(_ACTIVATIONS[params["activation"]])
        last = [Node(_ACTIVATIONS[params.get("last_activation") or params["activation"]])]
        last = [] if params.get("exclude_last_activation") else last
        layers = []
        if kernels := _modules(tensors, "_cnn_layers."):
            strides = (
                [x[2] for x in params["filters"]] if kind == "pixel" else [*NATURE_CNN_STRIDES]
            )
            layers.append(channels_first(self.shape))
            for module in kernels:
                if module["weight"].ndim == 4:
                    layers += [Node("conv", module, {"stride": int(strides.pop(0))}), activation]
                else:
                    layers.append(norm_layer({k: t[..., None, None] for k, t in module.items()}))
            layers.append(Node("flatten"))
        modules = _modules(tensors, "_last_layers." if kernels else "_layers.")
        dense = [module for module in modules if module["weight"].ndim == 2]
        units = [len(module["weight"]) for module in dense]
        if kind == "vector" and units != params["hidden_units"]:
            raise ValueError(f"the weights have {units} units")
        for module in modules:
            if module["weight"].ndim == 2:
                layers += [Node("linear", module), *(last if module is dense[-1] else [activation])]
            else:
                layers.append(norm_layer(module))
        return layers


def _modules(tensors: Mapping[str, Tensor], prefix: str) -> list[dict[str, Tensor]]:
    """The parts of a Sequential that have weights, in order."""
    modules: dict[int, dict[str, Tensor]] = {}
    for key, tensor in tensors_under(tensors, prefix).items():
        index, _, name = key.partition(".")
        modules.setdefault(int(index), {})[name] = tensor
    return [modules[index] for index in sorted(modules)]


def _simba(modules: list[dict[str, Tensor]]) -> list[Node]:
    """The SimBa encoder: residual blocks, each with a layer normalisation and two dense layers."""
    first, *blocks, last = modules
    layers = [Node("linear", first)]
    for block in blocks:
        norm, expand, project = _modules(block, "_layers.")
        inner = [norm_layer(norm), Node("linear", expand), Node("relu"), Node("linear", project)]
        layers += branches([], inner, join="add")
    return [*layers, norm_layer(last)]
