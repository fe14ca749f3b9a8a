"""State dicts of Tianshou's policies and algorithms, built from its own networks for vectors."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Discrete
from torch import Tensor

from rlaudit.core.errors import InputError
from rlaudit.policies.fitting import KIND_NOTE
from rlaudit.policies.formats.answers import Answers
from rlaudit.policies.formats.bare import unscaled
from rlaudit.policies.formats.checkpoints import Checkpoint, clipped, inputs_of
from rlaudit.policies.formats.moments import kept_apart
from rlaudit.policies.formats.tensors import tensors_in
from rlaudit.policies.graph.nodes import Node, affine, branches
from rlaudit.policies.graph.tracing import trace
from rlaudit.policies.network import Network
from rlaudit.policies.policy import Outputs
from rlaudit.policies.spaces import Space

_FIRST_LAYER = re.compile(
    r"((?:policy\.)?(?:actor\.|model\.)|)(preprocess\.model|model)\.model\.0\.\w+"
)
_KEYWORDS = ("max_action", "unbounded", "action_bound_method", "action_scaling")
_RELU = Node("relu")


def read_tianshou(saved: Any, path: Path, answers: Answers) -> Network | None:
    """None unless `saved` is such a state dict, or a checkpoint with one under "model"."""
    state = tensors_in(saved.get("model", saved) if isinstance(saved, Mapping) else None)
    # Without a prefix, "model.model.0" could be anyone's network.
    firsts = (m for m in map(_FIRST_LAYER.fullmatch, state) if m and m.groups() != ("", "model"))
    if not (first := next(firsts, None)):
        return None
    own, usable = first[1], ("activation", "config", "action_output")
    file = Checkpoint("Tianshou", state, path, answers, *usable)
    if answers.config is not None:
        file.find_settings(*_KEYWORDS)
    normalizer, file.origin = kept_apart(saved, file.origin, answers)
    if normalizer is None:
        file.origin = unscaled(file.origin, answers)

    if file.has("imitator") or file.has("policy.imitator"):  # discrete BCQ's, which bars actions
        raise file.unknown("imitator")
    outputs: Outputs | Space
    if first[2] == "model":
        nodes, outputs = _values(file, own)
    else:
        nodes = file.sequence(f"{own}preprocess.model.model", activated=True)
        head, outputs = _actor_head(file, own, inputs_of(nodes[0]))
        nodes += head
    file.check_all_used(rf"(?!{re.escape(own)})|{re.escape(own)}sigma|(policy\.)?(support|tau_hat)")
    nodes = file.activated(nodes, None, "relu, and tanh in its MuJoCo examples")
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
    gaussian, said = file.has(f"{own}mu"), file.answers.action_output
    nodes = file.sequence(
        f"{own}{'mu' if gaussian else 'last'}.model", activated=False, between=_RELU
    )
    if not nodes:
        raise file.unknown(f"{own}preprocess")
    if said not in (None, "mean", "logits"):
        raise InputError(f"{file.path} has no output '{said}'. Choose mean or logits.")
    # A critic that also takes the action shows that actions are continuous.
    first = r"critic1?\.preprocess\.model\.model\.0\.weight"
    critic = next((x.shape[1] for key, x in file.tensors.items() if re.fullmatch(first, key)), None)
    if not gaussian and (said == "logits" or (said is None and critic == inputs)):
        return nodes, Discrete(nodes[-1].units)

    settings = file.settings
    bounded = not settings.get("unbounded", gaussian)
    nodes += file.last_activation("tanh" if bounded else None)
    if bounded and settings.get("max_action", 1) != 1:
        nodes.append(affine(float(settings["max_action"]), 0))
    # SAC squashes what its actor gives. Without a critic, a deviation that is a layer suggests it.
    if gaussian and (critic != inputs if critic else file.has(f"{own}sigma")):
        nodes.append(Node("tanh"))
    method = settings.get("action_bound_method", "clip")
    if method == "tanh" or (method == "clip" and nodes[-1].op != "tanh"):
        nodes.append(Node("tanh") if method == "tanh" else clipped(1))
    if not (gaussian or said or critic or settings or file.answers.rescale) and nodes[-2].units > 1:
        file.note(
            f"{file.path} {KIND_NOTE} They were taken as continuous, with max_action=1. Pass "
            "--action-output mean or logits."
        )
    elif not settings and gaussian:
        file.note(
            f"{file.path} does not say how its actions are bounded, so unbounded=True and "
            "action_bound_method='clip' were assumed. If your script differs, pass its "
            "keywords in a JSON file, as --config."
        )
    elif not settings:
        file.note(
            f"{file.path} does not save its max_action, so 1 was assumed. Tianshou's examples pass "
            "the action bound, and if that is not 1 its actions are wrong: pass --config with a "
            'file such as {"max_action": 2}.'
        )
    return nodes, "unit" if settings.get("action_scaling", True) else "continuous"
