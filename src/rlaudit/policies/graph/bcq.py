"""How a BCQ policy acts. Its tensors are "latents", and "weight.PART.N" and "bias.PART.N"."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from rlaudit.policies.graph.nodes import Node

PERTURBATION = 0.05


def choose(tensors: Mapping[str, Tensor], x: Tensor) -> Tensor:
    """Decode one action for each latent, perturb them, and take the critic's favourite.

    BCQ draws its latents anew at every step. Fixed ones make the policy deterministic.
    """
    latents = tensors["latents"]
    seen = x[:, None].expand(-1, len(latents), -1)
    proposed = _run(tensors, "decoder", seen, latents.expand(x.shape[0], -1, -1)).tanh()
    actions = (proposed + PERTURBATION * _run(tensors, "actor", seen, proposed).tanh()).clamp(-1, 1)
    best = _run(tensors, "critic", seen, actions)[..., :1].argmax(dim=1, keepdim=True)
    return actions.gather(1, best.expand(-1, 1, actions.shape[2]))[:, 0]


def decoder_only(nodes: Sequence[Node]) -> list[Node]:
    """`nodes`, with BCQ's choice replaced by its decoder's most typical action, that of latent 0.

    The decoder holds the imprint of the data, without the critic's choice on top.
    """
    if not nodes or nodes[0].op != "bcq":
        return list(nodes)
    (weight, bias), *rest = _pairs(nodes[0].tensors, "decoder")
    decoder = []
    for pair in [(weight[:, : -nodes[0].tensors["latents"].shape[1]], bias), *rest]:
        decoder += [Node("linear", {"weight": pair[0], "bias": pair[1]}), Node("relu")]
    return [*decoder[:-1], Node("tanh"), *nodes[1:]]


def _pairs(tensors: Mapping[str, Tensor], part: str) -> list[tuple[Tensor, Tensor]]:
    depth = sum(name.startswith(f"weight.{part}.") for name in tensors)
    return [(tensors[f"weight.{part}.{i}"], tensors[f"bias.{part}.{i}"]) for i in range(depth)]


def _run(tensors: Mapping[str, Tensor], part: str, *inputs: Tensor) -> Tensor:
    x = torch.cat(inputs, dim=-1)
    *hidden, last = _pairs(tensors, part)
    for weight, bias in hidden:
        x = functional.linear(x, weight, bias).relu()
    return functional.linear(x, *last)
