"""Changing a network's weights, as someone who copied it might."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from rlaudit.policies.graph.nodes import Node
from rlaudit.policies.network import Network
from rlaudit.policies.policy import LACKING_NOTE, Policy
from rlaudit.policies.spaces import same_form


def prune(policy: Network, share: float) -> Network:
    """A copy with the smallest `share` of all weights set to zero. Biases stay."""
    magnitudes = torch.cat(
        [
            tensor.abs().flatten()
            for layer in policy.nodes
            for name, tensor in layer.tensors.items()
            if name.startswith("weight")
        ]
    )
    count = round(share * len(magnitudes))
    cut = magnitudes.kthvalue(count).values if count else -1.0
    return with_weights(policy, lambda w: w * (w.abs() > cut), f"pruned by {share:.0%}")


def with_weights(policy: Network, change: Callable[[Tensor], Tensor], how: str) -> Network:
    """A copy with `change` applied to each weight tensor, and not to biases."""
    layers = [
        replace(
            x, tensors={n: change(t) if n.startswith("weight") else t for n, t in x.tensors.items()}
        )
        for x in policy.nodes
    ]
    return with_nodes(policy, layers, how)


def with_statistics_of(owner: Policy | None, suspect: Policy) -> Policy:
    """A suspect whose observation statistics are missing, with those that a copy would have."""
    if not (
        suspect.origin.lacks_statistics
        and isinstance(suspect, Network)
        and isinstance(owner, Network)
        and owner.normalizer is not None
        and same_form(owner.observation_space, suspect.observation_space)
    ):
        return suspect
    note = f"The owner's observation statistics stood in for those of {suspect.origin.name}."
    note += " If it has its own, pass them."
    others = (warning for warning in suspect.origin.warnings if LACKING_NOTE not in warning)
    update = {"lacks_statistics": False, "warnings": (*others, note)}
    origin = suspect.origin.model_copy(update=update)
    return replace(suspect, normalizer=owner.normalizer, origin=origin)


def with_nodes(policy: Network, layers: list[Node], how: str) -> Network:
    """A copy with other `layers`, which therefore no longer comes from the policy's files."""
    origin = policy.origin.model_copy(update={"name": f"{policy.origin.name}, {how}", "files": {}})
    return replace(policy, nodes=tuple(layers), origin=origin)
