"""State dicts of Tianshou's policies and algorithms, built from its own networks for vectors."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Discrete
from torch import Tensor

from rlaudit.policies.formats.bare import kept_apart, unscaled
from rlaudit.policies.formats.checkpoints import Checkpoint, clipped, inputs_of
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
    """None unless `saved` is such a state dict, or a checkpoint with one under "model"."""
    state = tensors_in(saved.get("model", saved) if isinstance(saved, Mapping) else None)
    # Without a prefix, "model.model.0" could be anyone's network.
    firsts = (m for m in map(_FIRST_LAYER.fullmatch, state) if m and m.groups() != ("", "model"))
    if not (first := next(firsts, None)):
        return None
    own = first[1]
    file = Checkpoint("Tianshou", state, path, options, "activation", "config", "action_output")
    if options.config is not None:
        file.find_settings(*_KEYWORDS.split())
        file.settings.check_keys(_KEYWORDS.split())
    normalizer, file.origin = kept_apart(saved, file.origin, options)
    if normalizer is None:
        file.origin = unscaled(file.origin, options)

    if file.has("imitator") or file.has("policy.imitator"):  # discrete BCQ's, which bars actions
        raise file.unknown("imitator")
    outputs: Outputs | Space
    if first[2] == "model":
        nodes, outputs = _values(file, own)
    else:
        nodes = file.sequence(f"{own}preprocess.model.model", activated=True)
        if file.settings.switch("softmax"):
            nodes.append(Node("softmax"))
        head, outputs = _actor_head(file, own, inputs_of(nodes[0]))
        nodes += head
    file.check_all_used(rf"(?!{re.escape(own)})|{re.escape(own)}sigma|(policy\.)?(support|tau_hat)")
    usual = "relu, and tanh in its MuJoCo examples"
    nodes = file.activated(nodes, file.settings.get("activation"), usual)
    return file.policy(nodes, inputs_of(nodes[0]), outputs, normalizer)


def _values(file: Checkpoint, own: str) -> tuple[list[Node], Discrete[np.int64]]:
    """A `Net` that gives a value, a distribution or quantiles for each action."""
    atoms, quantiles = (
        file.tensors.get(name, file.tensors.get(f"policy.{name}"))
        for name in ("support", "tau_hat")
    )
    each = next((x.numel() for x in (atoms, quantiles) if x is not None), 1)
    dueling = file.has(f"{own}Q")
    nodes = file.sequence(f"{own}model.model", activated=dueling)
    size = nodes[-1].units
    if dueling:
        heads = [file.sequence(f"{own}{x}.model", activated=False, between=_RELU) for x in "QV"]
        size = heads[0][-1].units

        def combined(x: Tensor, memory: Tensor) -> tuple[Tensor, Tensor]:
            advantages = x[:size].view(-1, each)
            return advantages - advantages.mean(dim=0) + x[size:], memory

        nodes += [*branches(*heads), *trace(combined, size + each)]
    if atoms is not None:
        nodes.append(Node("expectation", {"atoms": atoms.float()}))
    elif quantiles is not None:
        nodes += trace(lambda x, memory: (torch.mean(x.view(-1, each), dim=1), memory), size)
    return nodes, Discrete(size // each)


def _actor_head(file: Checkpoint, own: str, inputs: int) -> tuple[list[Node], Outputs | Space]:
    is_gaussian = file.has(f"{own}mu")
    kind = file.options.action_output
    name = f"{own}{'mu' if is_gaussian else 'last'}.model"
    nodes = file.sequence(name, activated=False, between=_RELU)
    if not nodes:
        raise file.unknown(f"{own}preprocess")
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

    nodes += _bounding(file, own, is_gaussian, has_q_critic)
    if kind is None and not is_gaussian:
        file.ask(
            "action_kind",
            "does not say whether its actions are continuous or discrete. They were "
            "taken as continuous, with max_action=1. Pass --action-output mean or logits.",
        )
    elif not file.settings and is_gaussian:
        file.note(
            f"{file.path} does not say how its actions are bounded, so unbounded=True and "
            "action_bound_method='clip' were assumed. If your script differs, pass its "
            "keywords in a JSON file, as --config."
        )
    elif not file.settings:
        file.note(
            f"{file.path} does not save its max_action, so 1 was assumed. Tianshou's examples pass "
            "the action bound, and if that is not 1 its actions are wrong: pass --config with a "
            'file such as {"max_action": 2}.'
        )
    return nodes, "continuous" if file.settings.switch("action_scaling") is False else "unit"


def _bounds_given(file: Checkpoint) -> bool:
    """Whether the settings have a keyword that only continuous actors and policies take."""
    return any(key in file.settings for key in ("max_action", "unbounded", "action_bound_method"))


def _critic_takes_actions(file: Checkpoint, inputs: int) -> bool | None:
    """True for a continuous Q-function, false for any other critic, and None without a critic."""
    first_layer = r"critic1?\.preprocess\.model\.model\.0\.weight"
    weights = (x for key, x in file.tensors.items() if re.fullmatch(first_layer, key))
    return next((weight.shape[1] != inputs for weight in weights), None)


def _bounding(
    file: Checkpoint, own: str, is_gaussian: bool, has_q_critic: bool | None
) -> list[Node]:
    """What the actor, the algorithm and the policy's `map_action` do to the last layer, in turn."""
    settings = file.settings
    # A keyword that the script did not pass has Tianshou's default. With no settings at all, the
    # choice of Tianshou's examples is assumed.
    is_unbounded = is_gaussian and (settings.switch("unbounded") if settings else True)
    nodes = file.last_activation(None if is_unbounded else "tanh")
    if not is_unbounded and (scale := settings.number("max_action", default=1)) != 1:
        nodes.append(affine(scale, 0))
    if is_gaussian and _is_squashed(file, own, has_q_critic, is_bounded=not is_unbounded):
        nodes.append(Node("tanh"))
    settings.check_value("action_bound_method", ["clip", "tanh", ""])
    method = settings.get("action_bound_method") if "action_bound_method" in settings else "clip"
    if method == "tanh":
        nodes.append(Node("tanh"))
    elif method == "clip" and not (nodes and nodes[-1].op == "tanh"):
        nodes.append(clipped(1))
    return nodes


def _is_squashed(
    file: Checkpoint, own: str, has_q_critic: bool | None, *, is_bounded: bool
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
    has_sigma_layer = file.has(f"{own}sigma")
    if not (is_bounded or has_sigma_layer or file.last_name):
        raise LoadOptionError(
            f"{file.path} has no critic, so it does not show whether its actions pass through "
            f"SAC's tanh. {advice}"
        )
    is_sac = has_sigma_layer and not file.last_name
    if not file.last_name:
        file.note(
            f"{file.path} has no critic, so it was {'taken' if is_sac else 'not taken'} to be SAC, "
            f"which adds a tanh. If that is wrong, so are its actions. {advice}"
        )
    return is_sac
