"""The two attack classifiers of Gomrokchi and others, for one action pair and for a batch of them.

The paper does not publish their sizes, so these are chosen to train in seconds on a CPU.
"""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from rlaudit.core.seeds import Seed
from rlaudit.execution.tasks import progress, single_threaded
from rlaudit.policies.modules import seeded_noise
from rlaudit.policies.spaces import Array

_CHANNELS = 32
_LEARNING_RATE = 5e-3
"""Adam's initial learning rate, which decays linearly to zero."""


class _Temporal(nn.Module):
    """A temporal convolutional network: one pair (channels, steps) to a logit."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.stem = nn.Conv1d(channels, _CHANNELS, 1)
        self.levels = nn.ModuleList(
            nn.Conv1d(_CHANNELS, _CHANNELS, 3, dilation=2**level) for level in range(3)
        )
        self.head = nn.Linear(_CHANNELS, 1)

    def forward(self, x: Tensor) -> Tensor:
        x = self.stem(x).relu()
        for i, level in enumerate(self.levels):
            x = x + level(functional.pad(x, (2 * 2**i, 0))).relu()  # padded on the left: causal
        logits: Tensor = self.head(x.mean(dim=2))
        return logits[:, 0]


class _Residual(nn.Module):
    """A residual network: a stack of pairs (pairs, channels, steps) to a logit.

    The order of the pairs is arbitrary, so the kernels span only the time axis.
    """

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.stem = nn.Conv2d(channels, _CHANNELS, (1, 4), stride=(1, 4), padding=(0, 2))
        self.blocks = nn.ModuleList(
            nn.Sequential(
                nn.Conv2d(_CHANNELS, _CHANNELS, (1, 3), padding=(0, 1)),
                nn.ReLU(),
                nn.Conv2d(_CHANNELS, _CHANNELS, 1),
            )
            for _ in range(2)
        )
        self.head = nn.Linear(_CHANNELS, 1)

    def forward(self, x: Tensor) -> Tensor:
        x = self.stem(x.transpose(1, 2)).relu()
        for block in self.blocks:
            x = (x + block(x)).relu()
        logits: Tensor = self.head(x.mean(dim=(2, 3)))
        return logits[:, 0]


Classifier = Callable[[Array], Array]
"""Maps action pairs, or stacks of them, to membership logits."""


def train_classifier(members: Array, others: Array, stack: int | None, seed: Seed) -> Classifier:
    """Train on labelled pairs. The classifier takes one pair, or `stack` pairs if that is given."""
    progress("Training the paper's classifier")
    rng = seed.rng()
    steps = 400 if stack is None else 150
    shape = (16,) if stack is None else (3, stack)
    with seeded_noise(seed.integer()):
        network = (_Temporal if stack is None else _Residual)(members.shape[1])
    optimizer = torch.optim.Adam(network.parameters(), fused=True)
    labels = torch.tensor([1.0, 0.0]).repeat_interleave(shape[0])
    with single_threaded():
        for step in range(steps):
            drawn = [side[rng.integers(len(side), size=shape)] for side in (members, others)]
            logits = network(torch.from_numpy(np.concatenate(drawn)))
            optimizer.param_groups[0]["lr"] = _LEARNING_RATE * (1 - step / steps)
            optimizer.zero_grad()
            torch.autograd.backward(functional.binary_cross_entropy_with_logits(logits, labels))
            optimizer.step()

    @torch.no_grad()
    def classify(pairs: Array) -> Array:
        with single_threaded():
            return torch.cat([network(x) for x in torch.split(torch.from_numpy(pairs), 64)]).numpy()

    return classify
