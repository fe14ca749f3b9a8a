"""How a BCQ policy acts. Its tensors are "latents", and "weight.PART.N" and "bias.PART.N"."""

from collections.abc import Mapping

import torch
from torch import Tensor
from torch.nn import functional

PERTURBATION = 0.05


def choose(tensors: Mapping[str, Tensor], x: Tensor) -> Tensor:
    """Decode one action for each latent, perturb them, and take the critic's favourite.

    BCQ draws its latents anew at every step. Fixed ones make the policy deterministic.
    """
    latents = tensors["latents"]
    seen = x[:, None].expand(-1, len(latents), -1)
    proposed = _run(tensors, "decoder", seen, latents.expand(len(x), -1, -1)).tanh()
    actions = (proposed + PERTURBATION * _run(tensors, "actor", seen, proposed).tanh()).clamp(-1, 1)
    best = _run(tensors, "critic", seen, actions)[..., 0].argmax(dim=1)
    return actions[torch.arange(len(x)), best]


def decoder_layers(tensors: Mapping[str, Tensor]) -> list[tuple[Tensor, Tensor]]:
    """The weights and biases that give the decoder's most typical action, that of latent 0."""
    (weight, bias), *rest = _pairs(tensors, "decoder")
    return [(weight[:, : -tensors["latents"].shape[1]], bias), *rest]


def _pairs(tensors: Mapping[str, Tensor], part: str) -> list[tuple[Tensor, Tensor]]:
    depth = sum(name.startswith(f"weight.{part}.") for name in tensors)
    return [(tensors[f"weight.{part}.{i}"], tensors[f"bias.{part}.{i}"]) for i in range(depth)]


def _run(tensors: Mapping[str, Tensor], part: str, *inputs: Tensor) -> Tensor:
    x = torch.cat(inputs, dim=-1)
    *hidden, last = _pairs(tensors, part)
    for weight, bias in hidden:
        x = functional.linear(x, weight, bias).relu()
    return functional.linear(x, *last)
