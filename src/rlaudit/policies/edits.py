"""Changing a network's weights, as someone who copied it might."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from rlaudit.policies.graph.nodes import Node, map_tensors
from rlaudit.policies.network import Network
from rlaudit.policies.policy import MISSING_STATISTICS_NOTE, Policy
from rlaudit.policies.spaces import same_kind_and_shape


def prune(policy: Network, share: float) -> Network:
    """Global magnitude pruning: a copy with the smallest `share` of its weights set to zero."""
    weights = [
        t for x in policy.nodes for name, t in x.tensors.items() if name.startswith("weight")
    ]
    magnitudes = torch.cat([torch.zeros(0), *(weight.abs().flatten() for weight in weights)])
    count = round(share * len(magnitudes))
    threshold = magnitudes.kthvalue(count).values if count else -1.0
    return with_weights(policy, lambda w: w * (w.abs() > threshold), f"pruned by {share:.0%}")


def with_weights(policy: Network, change: Callable[[Tensor], Tensor], how: str) -> Network:
    """A copy with `change` applied to each weight tensor, and not to biases."""
    nodes = map_tensors(policy.nodes, lambda name, t: change(t) if name.startswith("weight") else t)
    return with_nodes(policy, nodes, how)


def with_statistics_of(owner: Policy | None, suspect: Policy) -> Policy:
    """A suspect whose observation statistics are missing, with those that a copy would have."""
    if not (
        suspect.origin.lacks_statistics
        and isinstance(suspect, Network)
        and isinstance(owner, Network)
        and owner.normalizer is not None
        and same_kind_and_shape(owner.observation_space, suspect.observation_space)
    ):
        return suspect
    note = (
        f"The owner's observation statistics stood in for those of {suspect.origin.name}. "
        "If it has its own, pass them."
    )
    others = (
        warning for warning in suspect.origin.warnings if MISSING_STATISTICS_NOTE not in warning
    )
    update = {"lacks_statistics": False, "warnings": (*others, note)}
    origin = suspect.origin.model_copy(update=update)
    return replace(suspect, normalizer=owner.normalizer, origin=origin)


def with_nodes(policy: Network, nodes: Sequence[Node], how: str) -> Network:
    """A copy with other `nodes`, which therefore no longer comes from the policy's files."""
    origin = policy.origin.model_copy(update={"name": f"{policy.origin.name}, {how}", "files": {}})
    return replace(policy, nodes=tuple(nodes), origin=origin)
