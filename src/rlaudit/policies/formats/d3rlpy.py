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
from rlaudit.policies.formats.load_options import OWN_CODE, LoadOptionError, LoadOptions
from rlaudit.policies.formats.tensors import MAX_BYTES, load_saved, tensors_in
from rlaudit.policies.graph.nodes import Node, affine, best_of, branches, channels_first, columns
from rlaudit.policies.network import PIXEL_SCALE, Network, Normalizer
from rlaudit.policies.spaces import unbounded
from rlaudit.storage.files import existing, read_limited
from rlaudit.storage.pickles import parse_json, unpickle

_ACTORS = ("awac", "cal_ql", "cql", "ddpg", "iql", "prdc", "rebrac", "sac", "td3", "td3_plus_bc")
_VALUES = ("discrete_cql", "double_dqn", "dqn", "nfq")
_CHOOSERS = (*_VALUES, "discrete_bc", "discrete_bcq", "discrete_sac")
_KNOWN = (*_ACTORS, *_CHOOSERS, "bc", "bcq", "plas", "plas_with_perturbation")
_ACTIVATIONS = {"swish": "silu", "none": "identity"} | {
    name: name for name in ("relu", "gelu", "tanh", "geglu")
}
_NORM_EPS = 1e-5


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
    if kind not in _KNOWN:
        why = "draws its actions at random" if kind in ("bear", "crr") else "rlaudit does not read"
        raise InputError(f"{path} is d3rlpy's {str(kind)[:40]}, which {why}. {OWN_CODE}")
    if not all(isinstance(n, int) for n in shape):
        raise InputError(f"{path} observes a tuple, which rlaudit does not read. {OWN_CODE}")
    observations = unbounded(shape)
    unbounded((size,))
    origin = origin_of(path, options, kind.replace("_plus_", "+").replace("_", " ").upper())
    normalizer = _observation_scaler(params["observation_scaler"], str(path))
    if normalizer is PIXEL_SCALE and len(shape) == 3:
        observations = Box(0, 255, shape, np.uint8)
    parts = _Parts(saved, params, shape, size, str(path))
    if kind in _CHOOSERS:
        layers = parts.chooser(kind)
        return bare_policy(layers, observations, Discrete(size), origin, options, normalizer)

    if kind == "bcq":
        note = f"{path} draws its candidate actions anew at every step. Here they are fixed."
        origin = annotate_origin(origin, note)
    layers, scaler = parts.actor(kind), params["action_scaler"]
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
    raise InputError(f"{name} has an observation scaler of its own. {OWN_CODE}")


@dataclass(frozen=True)
class _Parts:
    saved: Mapping[str, Any]
    params: Mapping[str, Any]
    shape: tuple[int, ...]
    size: int
    name: str

    def chooser(self, kind: str) -> list[Node]:
        if kind == "discrete_bc":
            return self._network("imitator", "encoder_factory")
        if kind == "discrete_sac":
            return self._network("policy", "actor_encoder_factory")
        count = len({key.partition(".")[0] for key in self.saved["q_funcs"]})
        critics = [self._values(i, "encoder_factory", self.size) for i in range(count)]
        values = [*branches(*critics), Node("mean", options={"groups": count})]
        values = critics[0] if count == 1 else values
        if kind != "discrete_bcq":
            return values
        options = {"log_ratio": math.log(self.params["action_flexibility"])}
        imitator = self._network("imitator", "encoder_factory")
        return [*branches(values, imitator), Node("allowed", options=options)]

    def actor(self, kind: str) -> list[Node]:
        if kind == "bc":
            return [*self._network("imitator", "encoder_factory"), Node("tanh")]
        if kind in _ACTORS:
            return [*self._network("policy", "actor_encoder_factory"), Node("tanh")]
        if len(self.shape) != 1:
            raise InputError(f"{self.name} is {kind} on images, which is not read. {OWN_CODE}")
        # The remaining ones decode an action from the observation joined to a latent.
        decoder = self._network("vae_decoder", "imitator_encoder_factory")
        decoded = branches([columns(0, self.shape[0])], decoder)
        if kind == "bcq":
            count = int(self.params["n_action_samples"])
            latents = np.random.default_rng(0).standard_normal(
                unbounded((count, 2 * self.size)).shape
            )
            judge = self._values(0, "critic_encoder_factory", 1)
            propose = [*decoded, *self._perturbed("policy")]
            return best_of(torch.tensor(latents).float().clamp(-0.5, 0.5), propose, judge)
        latent = [
            *self._network("policy", "actor_encoder_factory"),
            Node("tanh"),
            affine(2.0, 0.0),
        ]
        after = decoder if kind == "plas" else [*decoded, *self._perturbed("perturbation")]
        return [*branches([], latent), *after]

    def _perturbed(self, module: str) -> list[Node]:
        """From an observation joined to an action, to that action slightly changed."""
        change = self._network(module, "actor_encoder_factory")
        change += [Node("tanh"), affine(float(self.params["action_flexibility"]), 0.0)]
        return [*branches([columns(self.shape[0])], change, join="add"), Node("hardtanh")]

    def _values(self, index: int, factory: str, count: int) -> list[Node]:
        """One critic's expected values. A mean of quantiles is folded into its last layer."""
        if self.params["q_func_factory"]["type"] not in ("mean", "qr"):
            raise InputError(f"{self.name} has neither mean nor QR critics. {OWN_CODE}")
        *body, last = self._network("q_funcs", factory, f"{index}.")
        means = {
            key: torch.unflatten(t, 0, (count, -1)).mean(dim=1) for key, t in last.tensors.items()
        }
        return [*body, Node("linear", means)]

    def _network(self, module: str, factory: str, prefix: str = "") -> list[Node]:
        tensors = _under(tensors_in(self.saved[module]), prefix)
        head = _under(tensors, "_mu.") or _under(tensors, "_fc.")
        encoder = self._encoder(_under(tensors, "_encoder."), self.params[factory])
        return [*encoder, Node("linear", {key: head[key] for key in ("weight", "bias")})]

    def _encoder(self, tensors: dict[str, Tensor], factory: Mapping[str, Any]) -> list[Node]:
        kind, params = factory["type"], factory["params"]
        if kind == "simba":
            return _simba(_modules(tensors, "_layers."))
        if kind not in ("default", "vector", "pixel"):
            raise InputError(f"{self.name} has an encoder of its own. {OWN_CODE}")
        usual = Node(_ACTIVATIONS[params["activation"]])
        last = [Node(_ACTIVATIONS[params.get("last_activation") or params["activation"]])]
        last = [] if params.get("exclude_last_activation") else last
        layers = []
        if kernels := _modules(tensors, "_cnn_layers."):
            strides = [x[2] for x in params["filters"]] if kind == "pixel" else [4, 2, 1]
            layers.append(channels_first(self.shape))
            for module in kernels:
                if module["weight"].ndim == 4:
                    layers += [Node("conv", module, {"stride": int(strides.pop(0))}), usual]
                else:
                    layers.append(_norm({k: t[..., None, None] for k, t in module.items()}))
            layers.append(Node("flatten"))
        modules = _modules(tensors, "_last_layers." if kernels else "_layers.")
        dense = [module for module in modules if module["weight"].ndim == 2]
        units = [len(module["weight"]) for module in dense]
        if kind == "vector" and units != params["hidden_units"]:
            raise ValueError(f"the weights have {units} units")
        for module in modules:
            if module["weight"].ndim == 2:
                layers += [Node("linear", module), *(last if module is dense[-1] else [usual])]
            else:
                layers.append(_norm(module))
        return layers


def _under(tensors: Mapping[str, Tensor], prefix: str) -> dict[str, Tensor]:
    return {k.removeprefix(prefix): t.float() for k, t in tensors.items() if k.startswith(prefix)}


def _modules(tensors: Mapping[str, Tensor], prefix: str) -> list[dict[str, Tensor]]:
    """The parts of a Sequential that have weights, in order."""
    modules: dict[int, dict[str, Tensor]] = {}
    for key, tensor in _under(tensors, prefix).items():
        place, _, name = key.partition(".")
        modules.setdefault(int(place), {})[name] = tensor
    return [modules[place] for place in sorted(modules)]


def _norm(module: Mapping[str, Tensor]) -> Node:
    if "running_mean" not in module:
        tensors = {"scale": module["weight"], "shift": module["bias"]}
        return Node("layernorm", tensors, {"eps": _NORM_EPS})
    if len({module[key].shape for key in ("weight", "bias", "running_mean", "running_var")}) > 1:
        raise ValueError("a normalisation's tensors differ in shape")
    scale = module["weight"] / (module["running_var"] + _NORM_EPS).sqrt()
    return affine(scale, module["bias"] - scale * module["running_mean"])


def _simba(modules: list[dict[str, Tensor]]) -> list[Node]:
    first, *blocks, last = modules
    layers = [Node("linear", first)]
    for block in blocks:
        norm, widen, narrow = _modules(block, "_layers.")
        inner = [_norm(norm), Node("linear", widen), Node("relu"), Node("linear", narrow)]
        layers += branches([], inner, join="add")
    return [*layers, _norm(last)]
