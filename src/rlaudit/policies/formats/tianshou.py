"""State dicts of Tianshou's policies and algorithms, built from its own networks for vectors."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Discrete
from torch import Tensor

from rlaudit.policies.formats.bare import embedded_normalizer, warn_unscaled
from rlaudit.policies.formats.checkpoints import Checkpoint
from rlaudit.policies.formats.layers import clip_node, input_size
from rlaudit.policies.formats.load_options import LoadOptionError, LoadOptions
from rlaudit.policies.formats.tensors import tensors_in
from rlaudit.policies.graph.nodes import Node, affine, branches
from rlaudit.policies.graph.tracing import trace
from rlaudit.policies.network import Network
from rlaudit.policies.policy import Outputs
from rlaudit.policies.spaces import Space

_FIRST_LAYER = re.compile(
    r"((?:policy\.)?(?:actor\.|model\.)|)(preprocess\.model|model)\.model\.0\.\w+"
)
_KEYWORDS = """
    max_action unbounded action_bound_method action_scaling algorithm activation softmax
    softmax_output conditioned_sigma hidden_sizes state_shape action_shape num_atoms concat
    deterministic_eval exploration_noise device
"""
"""What `--config` may hold: "algorithm", and the keywords of Tianshou's networks and policies.
Those on the first line are applied. The others are shown by the tensors, or leave the
deterministic action as it is."""
_SQUASHING_ALGORITHMS = ["sac", "redq", "cql"]
_OTHER_ALGORITHMS = ["reinforce", "pg", "a2c", "ppo", "npg", "trpo", "gail", "ddpg", "td3"]
_RELU = Node("relu")


def read_tianshou(saved: Any, path: Path, options: LoadOptions) -> Network | None:
    """The policy, or None if `saved` is not a state dict of Tianshou's, alone or under "model"."""
    state = tensors_in(saved.get("model", saved) if isinstance(saved, Mapping) else None)
    # Without a prefix, "model.model.0" is too common a name to identify Tianshou.
    matches = (m for m in map(_FIRST_LAYER.fullmatch, state) if m and m.groups() != ("", "model"))
    if not (first := next(matches, None)):
        return None
    prefix = first[1]
    file = Checkpoint("Tianshou", state, path, options, "activation", "config", "action_output")
    if options.config is not None:
        file.find_settings(*_KEYWORDS.split())
        file.settings.check_keys(_KEYWORDS.split())
    normalizer, file.origin = embedded_normalizer(saved, file.origin, options)
    if normalizer is None:
        file.origin = warn_unscaled(file.origin, options)

    if file.has("imitator") or file.has("policy.imitator"):  # discrete BCQ uses it to mask actions
        raise file.unknown("imitator")
    outputs: Outputs | Space
    if first[2] == "model":
        nodes, outputs = _q_network(file, prefix)
    else:
        nodes = file.sequence(f"{prefix}preprocess.model.model", activated=True)
        if file.settings.boolean("softmax"):
            nodes.append(Node("softmax"))
        head, outputs = _actor_head(file, prefix, input_size(nodes[0]))
        nodes += head
    file.check_all_used(
        rf"(?!{re.escape(prefix)})|{re.escape(prefix)}sigma|(policy\.)?(support|tau_hat)"
    )
    usual = "relu, and tanh in its MuJoCo examples"
    nodes = file.activated(nodes, file.settings.get("activation"), usual)
    return file.policy(nodes, input_size(nodes[0]), outputs, normalizer)


def _q_network(file: Checkpoint, prefix: str) -> tuple[list[Node], Discrete[np.int64]]:
    """A `Net` that gives a Q-value, a value distribution or quantiles for each action."""
    atoms, quantiles = (
        file.tensors.get(name, file.tensors.get(f"policy.{name}"))
        for name in ("support", "tau_hat")
    )
    per_action = next((x.numel() for x in (atoms, quantiles) if x is not None), 1)
    dueling = file.has(f"{prefix}Q")
    nodes = file.sequence(f"{prefix}model.model", activated=dueling)
    size = nodes[-1].units
    if dueling:
        heads = [file.sequence(f"{prefix}{x}.model", activated=False, between=_RELU) for x in "QV"]
        size = heads[0][-1].units

        def combined(x: Tensor, memory: Tensor) -> tuple[Tensor, Tensor]:
            advantages = x[:size].view(-1, per_action)
            return advantages - advantages.mean(dim=0) + x[size:], memory

        nodes += [*branches(*heads), *trace(combined, size + per_action)]
    if atoms is not None:
        nodes.append(Node("expectation", {"atoms": atoms.float()}))
    elif quantiles is not None:
        nodes += trace(lambda x, memory: (torch.mean(x.view(-1, per_action), dim=1), memory), size)
    return nodes, Discrete(size // per_action)


def _actor_head(file: Checkpoint, prefix: str, inputs: int) -> tuple[list[Node], Outputs | Space]:
    is_gaussian = file.has(f"{prefix}mu")
    kind = file.options.action_output
    name = f"{prefix}{'mu' if is_gaussian else 'last'}.model"
    nodes = file.sequence(name, activated=False, between=_RELU)
    if not nodes:
        raise file.unknown(f"{prefix}preprocess")
    if kind not in ((None, "mean") if is_gaussian else (None, "mean", "logits")):
        raise LoadOptionError(
            f"{file.path} has no output '{kind}'. Give --action-output mean, or logits for a "
            "discrete actor."
        )
    has_q_critic = _critic_takes_actions(file, inputs)
    if kind is None and not is_gaussian:
        if has_q_critic is False or "softmax_output" in file.settings:
            kind = "logits"
        elif has_q_critic or file.options.rescale or nodes[-1].units == 1 or _bounds_given(file):
            kind = "mean"
    if kind == "logits":
        return nodes, Discrete(nodes[-1].units)

    nodes += _bound_nodes(file, prefix, is_gaussian, has_q_critic)
    if kind is None and not is_gaussian:
        file.add_open_question(
            "action_kind",
            "does not say whether its actions are continuous or discrete. They were "
            "taken as continuous, with max_action=1. Pass --action-output mean or logits.",
        )
    elif not file.settings and is_gaussian:
        file.warn(
            f"{file.path} does not say how its actions are bounded, so unbounded=True and "
            "action_bound_method='clip' were assumed. If your script differs, pass its "
            "keywords in a JSON file, as --config."
        )
    elif not file.settings:
        file.warn(
            f"{file.path} does not save its max_action, so 1 was assumed. Tianshou's examples pass "
            "the action bound, and if that is not 1 its actions are wrong: pass --config with a "
            'file such as {"max_action": 2}.'
        )
    return nodes, "continuous" if file.settings.boolean("action_scaling") is False else "unit"


def _bounds_given(file: Checkpoint) -> bool:
    """Whether the settings have a keyword that only continuous actors and policies take."""
    return any(key in file.settings for key in ("max_action", "unbounded", "action_bound_method"))


def _critic_takes_actions(file: Checkpoint, inputs: int) -> bool | None:
    """True for a continuous Q-function, false for any other critic, and None without a critic."""
    first_layer = r"critic1?\.preprocess\.model\.model\.0\.weight"
    weights = (x for key, x in file.tensors.items() if re.fullmatch(first_layer, key))
    return next((weight.shape[1] != inputs for weight in weights), None)


def _bound_nodes(
    file: Checkpoint, prefix: str, is_gaussian: bool, has_q_critic: bool | None
) -> list[Node]:
    """The nodes that bound the action: the actor's, then the algorithm's, then `map_action`'s."""
    settings = file.settings
    # A keyword that the script did not pass has Tianshou's default. With no settings at all, the
    # choice of Tianshou's examples is assumed.
    is_unbounded = is_gaussian and (settings.boolean("unbounded") if settings else True)
    nodes = file.last_activation(None if is_unbounded else "tanh")
    if not is_unbounded and (scale := settings.number("max_action", default=1)) != 1:
        nodes.append(affine(scale, 0))
    if is_gaussian and _is_squashed(file, prefix, has_q_critic, is_bounded=not is_unbounded):
        nodes.append(Node("tanh"))
    settings.check_value("action_bound_method", ["clip", "tanh", ""])
    method = settings.get("action_bound_method") if "action_bound_method" in settings else "clip"
    if method == "tanh":
        nodes.append(Node("tanh"))
    elif method == "clip" and not (nodes and nodes[-1].op == "tanh"):
        nodes.append(clip_node(1))
    return nodes


def _is_squashed(
    file: Checkpoint, prefix: str, has_q_critic: bool | None, *, is_bounded: bool
) -> bool:
    """Whether the algorithm passes a Gaussian actor's mean through tanh, as SAC does."""
    if algorithm := file.settings.section("algorithm"):
        name = str(algorithm.values).lower()
        if name not in (*_SQUASHING_ALGORITHMS, *_OTHER_ALGORITHMS):
            raise algorithm.unsupported()
        return name in _SQUASHING_ALGORITHMS
    if has_q_critic is not None:
        return has_q_critic
    # Without critics, the policies of SAC and of PPO save the same tensors.
    advice = 'Pass --config with a JSON file that has "algorithm": "SAC" or "PPO".'
    has_sigma_layer = file.has(f"{prefix}sigma")
    if not (is_bounded or has_sigma_layer or file.output_activation_name):
        raise LoadOptionError(
            f"{file.path} has no critic, so it does not show whether its actions pass through "
            f"SAC's tanh. {advice}"
        )
    is_sac = has_sigma_layer and not file.output_activation_name
    if not file.output_activation_name:
        file.warn(
            f"{file.path} has no critic, so it was {'taken' if is_sac else 'not taken'} to be SAC, "
            f"which adds a tanh. If that is wrong, so are its actions. {advice}"
        )
    return is_sac
