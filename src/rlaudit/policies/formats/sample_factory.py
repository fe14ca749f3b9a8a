"""Checkpoints of Sample Factory 2, with the run's config.json."""

import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium.spaces import Box, Discrete

from rlaudit.core.errors import InputError
from rlaudit.policies.fitting import KIND_NOTE
from rlaudit.policies.formats.answers import SCALING, Answers, LoadOptionError
from rlaudit.policies.formats.bare import noting
from rlaudit.policies.formats.checkpoints import Checkpoint, as_nodes, inputs_of
from rlaudit.policies.formats.moments import normalizer_of
from rlaudit.policies.formats.tensors import tensors_in
from rlaudit.policies.graph.nodes import Node, affine, branches, channels_first, columns
from rlaudit.policies.network import Network, Normalizer
from rlaudit.policies.policy import Outputs
from rlaudit.policies.spaces import Joined, Space, unbounded

_HEAD = "action_parameterization"
_MOMENTS = "obs_normalizer.running_mean_std.running_mean_std"
_NOT_ACTING = rf"critic_|returns_normalizer|obs_normalizer|{_HEAD}\.learned_stddev"
_STRIDES = {"convnet_simple": (4, 2, 2), "convnet_impala": (4, 2), "convnet_atari": (4, 2, 1)}


def read_sample_factory(saved: Any, path: Path, answers: Answers) -> Network | None:
    """None unless `saved` is such a checkpoint."""
    state = tensors_in(saved.get("model", saved) if isinstance(saved, Mapping) else None)
    if f"{_HEAD}.distribution_linear.weight" not in state:
        return None
    usable = ("activation", "config", "action_output")
    file = Checkpoint("Sample Factory", state, path, answers, *usable)
    file.find_settings("nonlinearity")
    if re.fullmatch(r"[\w/.-]+-v\d+", env := str(file.settings.get("env"))):
        file.origin = noting(file.origin, env=env)
    own = "actor_" if file.has("actor_encoder") else ""
    nodes, observations, normalizer = _encoder(file, f"{own}encoder")
    nodes += file.recurrent(f"{own}core.core") + file.sequence(f"{own}decoder.mlp", activated=True)
    head, outputs = _head(file)
    file.check_all_used(_NOT_ACTING)
    nodes = file.activated([*nodes, *head], file.settings.get("nonlinearity"), "elu")
    return file.policy(nodes, observations, outputs, normalizer)


def _encoder(file: Checkpoint, name: str) -> tuple[list[Node], Space, Normalizer | None]:
    """One chain for each key of the observations. A lone key's values are taken as an array."""
    modules = {key: f"{name}.encoders.{key}" for key in sorted(file.children(f"{name}.encoders"))}
    if not modules and file.has(f"{name}.basic_encoder"):  # the library's own, for ViZDoom
        modules = {"obs": f"{name}.basic_encoder"}
    if not modules:
        raise file.unknown(name)
    parts = {key: _part(file, key, module) for key, module in modules.items()}
    if len(parts) == 1:
        return parts.popitem()[1]
    if set(SCALING) & set(file.answers.given):
        raise InputError(f"{file.path} scales its several inputs itself. Leave out that flag.")
    space = Joined({key: part[1] for key, part in parts.items()})
    chains = [
        [columns(place.start, place.stop), *(as_nodes(scale) if scale else []), *nodes]
        for (nodes, _, scale), place in zip(parts.values(), space.columns.values(), strict=True)
    ]
    return branches(*chains), space, None


def _part(file: Checkpoint, key: str, module: str) -> tuple[list[Node], Space, Normalizer | None]:
    moments = file.part(f"{_MOMENTS}.{key}")
    scale, settings = normalizer_of(moments), file.settings
    shift, divisor = settings.get("obs_subtract_mean", 0), settings.get("obs_scale", 1)
    if key == "obs" and (shift, divisor) != (0, 1):  # these apply first
        scale = scale or Normalizer(np.zeros(1), np.ones(1))
        scale = replace(scale, mean=shift + divisor * scale.mean, std=divisor * scale.std)
    if nodes := file.sequence(f"{module}.mlp_head", activated=True):
        file.check_sizes(settings.get("encoder_mlp_layers"), nodes)
        return nodes, unbounded((inputs_of(nodes[0]),)), scale

    nodes = file.sequence(f"{module}.enc.conv_head", activated=True)
    if not nodes or not moments:  # only the statistics give an image's size
        raise file.unknown(module)
    if settings.get("encoder_conv_architecture") not in _STRIDES:
        raise LoadOptionError(f"{file.path} takes images. Pass its run's config.json as --config.")
    strides = iter(_STRIDES[settings["encoder_conv_architecture"]])
    nodes = [replace(x, options={"stride": next(strides)}) if x.op == "conv" else x for x in nodes]
    shape = tuple(moments["running_mean"].shape)
    dense = file.sequence(f"{module}.enc.mlp_layers", activated=True)
    return (
        [channels_first(shape), *nodes, Node("flatten"), *dense],
        Box(0, 255, shape, np.uint8),
        scale,
    )


def _head(file: Checkpoint) -> tuple[list[Node], Outputs | Space]:
    """The same layer gives logits, or means and then deviations. No file says which."""
    layer, said = file.layer(f"{_HEAD}.distribution_linear"), file.answers.action_output
    if said not in (None, "mean", "logits"):
        raise InputError(f"{file.path} has no output '{said}'. Choose mean or logits.")
    if file.has(f"{_HEAD}.learned_stddev"):
        if (bound := file.settings.get("continuous_tanh_scale", 0)) > 0:
            return [layer, affine(1 / bound, 0), Node("tanh"), affine(bound, 0)], "continuous"
        return [layer], "continuous"
    if said == "logits" or layer.units % 2:
        return [layer], Discrete(layer.units)
    if said or file.answers.rescale:
        return [layer, columns(0, layer.units // 2)], "continuous"
    file.note(
        f"{file.path} {KIND_NOTE} Its outputs were taken as means and then deviations. Pass "
        "--action-output mean or logits, or an environment."
    )
    return [layer, columns(0, layer.units // 2)], "values"
