"""How a policy of batch-constrained Q-learning (BCQ; Fujimoto and others, 2019) acts.

Its tensors are named "latents", "weight.PART.N" and "bias.PART.N", where PART is the decoder, the
actor or the critic.
"""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from rlaudit.policies.graph.nodes import Node

PERTURBATION = 0.05
"""The largest change that the perturbation network may make to an action (the paper's Phi)."""


def choose(tensors: Mapping[str, Tensor], x: Tensor) -> Tensor:
    """Decode one action for each latent, perturb them, and take the one with the highest Q-value.

    BCQ draws its latents anew at every step. Fixed ones make the policy deterministic.
    """
    latents = tensors["latents"]
    observations = x[:, None].expand(-1, len(latents), -1)
    proposed = _run(tensors, "decoder", observations, latents.expand(x.shape[0], -1, -1)).tanh()
    actions = (
        proposed + PERTURBATION * _run(tensors, "actor", observations, proposed).tanh()
    ).clamp(-1, 1)
    best = _run(tensors, "critic", observations, actions)[..., :1].argmax(dim=1, keepdim=True)
    return actions.gather(1, best.expand(-1, 1, actions.shape[2]))[:, 0]


def decoder_only(nodes: Sequence[Node]) -> list[Node]:
    """`nodes`, with BCQ's action selection replaced by its decoder's action for the latent 0.

    The decoder is fitted directly to the data, so it shows the data without the critic's influence.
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
