"""Changing a network's weights, as someone who copied it might."""

from dataclasses import replace

import torch

from rlaudit.policies.network import NetworkPolicy


def prune(policy: NetworkPolicy, share: float) -> NetworkPolicy:
    """A copy with the smallest `share` of all weights set to zero. Biases stay."""
    magnitudes = torch.cat(
        [
            tensor.abs().flatten()
            for layer in policy.layers
            for name, tensor in layer.tensors.items()
            if name.startswith("weight")
        ]
    )
    count = round(share * len(magnitudes))
    cut = magnitudes.kthvalue(count).values if count else -1.0
    layers = tuple(
        replace(
            layer,
            tensors={
                name: tensor * (tensor.abs() > cut) if name.startswith("weight") else tensor
                for name, tensor in layer.tensors.items()
            },
        )
        for layer in policy.layers
    )
    name = f"{policy.origin.name}, pruned by {share:.0%}"
    origin = policy.origin.model_copy(update={"name": name, "files": {}})
    return replace(policy, layers=layers, origin=origin)
