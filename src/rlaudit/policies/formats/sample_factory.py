"""Checkpoints of Sample Factory 2, with the run's config.json."""

import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium.spaces import Box, Discrete

from rlaudit.policies.formats.bare import annotate_origin
from rlaudit.policies.formats.checkpoints import Checkpoint
from rlaudit.policies.formats.layers import input_size, normalizer_nodes
from rlaudit.policies.formats.load_options import LoadOptionError, LoadOptions
from rlaudit.policies.formats.running_statistics import normalizer_of, sample_factory_scaling
from rlaudit.policies.formats.settings import Settings
from rlaudit.policies.formats.tensors import tensors_in
from rlaudit.policies.graph.nodes import Node, affine, branches, channels_first, columns
from rlaudit.policies.network import Network, Normalizer
from rlaudit.policies.policy import Outputs
from rlaudit.policies.spaces import Joined, Space, unbounded

_HEAD = "action_parameterization"
_STATISTICS = "obs_normalizer.running_mean_std.running_mean_std"
_IGNORED_TENSORS = rf"critic_|returns_normalizer|obs_normalizer|{_HEAD}\.learned_stddev"
_STRIDES = {"convnet_simple": (4, 2, 2), "convnet_impala": (4, 2), "convnet_atari": (4, 2, 1)}
_NETWORK_KEY = re.compile(r"(encoder|decoder|rnn|core|actor_critic)_")
"""config.json is flat and holds the environment's settings too. These define the network."""
_KNOWN_NETWORK_KEYS = """
    encoder_mlp_layers encoder_conv_architecture encoder_conv_mlp_layers decoder_mlp_layers
    rnn_size rnn_type rnn_num_layers actor_critic_share_weights
"""
_MIN_TUPLE_LOGITS = 4
"""A Tuple action space has at least two choices, each of two options or more."""


def read_sample_factory(saved: Any, path: Path, options: LoadOptions) -> Network | None:
    """The policy, or None if `saved` is not a checkpoint of Sample Factory."""
    state = tensors_in(saved.get("model", saved) if isinstance(saved, Mapping) else None)
    if f"{_HEAD}.distribution_linear.weight" not in state:
        return None
    accepted = ("activation", "config", "action_output")
    file = Checkpoint("Sample Factory", state, path, options, *accepted)
    file.find_settings("nonlinearity")
    _check_settings(file)
    if re.fullmatch(r"[\w/.-]+-v\d+", env := str(file.settings.get("env"))):
        file.origin = annotate_origin(file.origin, env=env)
    prefix = "actor_" if file.has("actor_encoder") else ""
    nodes, observations, normalizer = _encoder(file, f"{prefix}encoder")
    core = file.recurrent(f"{prefix}core.core")
    if file.settings.boolean("use_rnn") not in (None, bool(core)):
        raise file.settings_mismatch(f"sets use_rnn to {not core}", f"{len(core)} recurrent layers")
    decoder = file.sequence(f"{prefix}decoder.mlp", activated=True)
    file.check_sizes(file.settings.get("decoder_mlp_layers"), decoder)
    nodes += [*core, *decoder]
    head, outputs = _head(file)
    file.check_all_used(_IGNORED_TENSORS)
    nodes = file.activated([*nodes, *head], file.settings.get("nonlinearity"), "elu")
    return file.policy(nodes, observations, outputs, normalizer)


def _check_settings(file: Checkpoint) -> None:
    settings = file.settings
    if settings:
        network = {key: x for key, x in settings.values.items() if _NETWORK_KEY.match(str(key))}
        Settings(network, settings.file).check_keys(_KNOWN_NETWORK_KEYS.split())
    else:
        file.warn(
            f"{file.path} does not record obs_scale, obs_subtract_mean or continuous_tanh_scale, "
            "so their defaults were assumed. Pass the run's config.json as --config to be sure."
        )


def _encoder(file: Checkpoint, name: str) -> tuple[list[Node], Space, Normalizer | None]:
    """One chain of nodes for each observation key. With one key, observations are plain arrays."""
    modules = {key: f"{name}.encoders.{key}" for key in sorted(file.children(f"{name}.encoders"))}
    if not modules and file.has(f"{name}.basic_encoder"):  # the library's own, for ViZDoom
        modules = {"obs": f"{name}.basic_encoder"}
    if not modules:
        raise file.unknown(name)
    parts = {key: _key_encoder(file, key, module) for key, module in modules.items()}
    if len(parts) == 1:
        return parts.popitem()[1]
    if file.options.gives_scaling:
        raise LoadOptionError(
            f"{file.path} scales its several inputs itself. Leave out --normalize, "
            "--raw-observations and --pixel-scale."
        )
    space = Joined({key: part[1] for key, part in parts.items()})
    chains = [
        [
            columns(span.start, span.stop),
            *(normalizer_nodes(normalizer) if normalizer else []),
            *nodes,
        ]
        for (nodes, _, normalizer), span in zip(parts.values(), space.columns.values(), strict=True)
    ]
    return branches(*chains), space, None


def _key_encoder(
    file: Checkpoint, key: str, module: str
) -> tuple[list[Node], Space, Normalizer | None]:
    moments = file.part(f"{_STATISTICS}.{key}")
    settings = file.settings
    normalizer = normalizer_of(moments)
    normalized_keys = settings.get("normalize_input_keys") or [key]
    file.check_statistics(
        settings.boolean("normalize_input") and key in normalized_keys, normalizer
    )
    if key == "obs":
        normalizer = sample_factory_scaling(normalizer, settings)
    if nodes := file.sequence(f"{module}.mlp_head", activated=True):
        file.check_sizes(settings.get("encoder_mlp_layers"), nodes)
        return nodes, unbounded((input_size(nodes[0]),)), normalizer

    nodes = file.sequence(f"{module}.enc.conv_head", activated=True)
    if not nodes or not moments:  # only the statistics give an image's size
        raise file.unknown(module)
    settings.check_value("encoder_conv_architecture", _STRIDES)
    if not settings.section("encoder_conv_architecture"):
        raise LoadOptionError(f"{file.path} takes images. Pass its run's config.json as --config.")
    strides = iter(_STRIDES[settings.get("encoder_conv_architecture")])
    nodes = [replace(x, options={"stride": next(strides)}) if x.op == "conv" else x for x in nodes]
    shape = tuple(moments["running_mean"].shape)
    dense = file.sequence(f"{module}.enc.mlp_layers", activated=True)
    return (
        [channels_first(shape), *nodes, Node("flatten"), *dense],
        Box(0, 255, shape, np.uint8),
        normalizer,
    )


def _head(file: Checkpoint) -> tuple[list[Node], Outputs | Space]:
    """The output layer, which gives either logits, or means followed by standard deviations.

    The checkpoint does not record the action space, so which of these it is may stay open.
    """
    layer = file.layer(f"{_HEAD}.distribution_linear")
    has_fixed_std = file.has(f"{_HEAD}.learned_stddev")
    kinds = ["mean", "logits"]
    if has_fixed_std:
        kinds = ["mean"]
    elif layer.units % 2:
        kinds = ["logits"]
    if (kind := file.options.action_output) not in (None, *kinds):
        raise LoadOptionError(
            f"{file.path} has no output '{kind}'. Give --action-output {' or '.join(kinds)}."
        )
    if has_fixed_std:
        if (bound := file.settings.number("continuous_tanh_scale", default=0)) > 0:
            return [layer, affine(1 / bound, 0), Node("tanh"), affine(bound, 0)], "continuous"
        return [layer], "continuous"
    if kind == "logits" or kinds == ["logits"]:
        warning = (
            f"does not say whether its {layer.units} logits are one choice or a Tuple "
            "of several. They were taken as one. Pass an environment, or --action-output logits."
        )
        is_unclear = kind is None and layer.units >= _MIN_TUPLE_LOGITS
        file.add_open_question("action_kind", warning if is_unclear else "")
        return [layer], Discrete(layer.units)
    if kind == "mean" or file.options.rescale:
        return [layer, columns(0, layer.units // 2)], "continuous"
    file.add_open_question(
        "action_kind",
        "does not say whether its actions are continuous or discrete. Its outputs "
        "were taken as means and then log stds. Pass --action-output mean or logits, or an "
        "environment.",
    )
    return [layer, columns(0, layer.units // 2)], "values"
