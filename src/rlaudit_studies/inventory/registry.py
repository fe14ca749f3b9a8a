"""A generated registry: small trained policies, of which some have planted relatives.

All policies of one task imitate the same teacher, so unrelated ones have learned the same thing.
"""

import io
from collections.abc import Callable, Iterator
from itertools import pairwise
from pathlib import Path

import safetensors.torch
import torch
from torch import Generator, Tensor

from rlaudit.core.results import Frozen
from rlaudit.execution.tasks import progress

Network = list[Tensor]
"""The weight and the bias of each layer in turn, with ReLU between layers."""

TASKS = ((4, 2), (8, 4), (11, 3), (17, 6), (48, 12))
"""The sizes of the observation and of the action."""
WIDTH = 64
_TRAINING_STEPS = 120
_FINE_TUNING_STEPS = 30
_LEARNING_RATE = 3e-3
_FINE_TUNING_RATE = 3e-4
_BATCH_SIZE = 16
_FOUNDERS_AT_ONCE = 24
_SHARE_WITH_RELATIVES = 0.25
_MAX_RELATIVES = 4


class Planted(Frozen):
    path: str
    founder: str
    """The path of the policy that it was made from, or its own."""
    change: str
    relation: str
    """The right description of it and its founder. It is empty for a founder."""


class _Task:
    def __init__(self, inputs: int, outputs: int, generator: Generator) -> None:
        self.sizes = (inputs, WIDTH, WIDTH, outputs)
        self.generator = generator
        self.teacher = [3 * x[None] for x in self.initial()]

    def initial(self) -> Network:
        """PyTorch's default initialisation."""
        return [
            (2 * torch.rand(shape, generator=self.generator) - 1) / inputs**0.5
            for inputs, outputs in pairwise(self.sizes)
            for shape in ((outputs, inputs), (outputs,))
        ]

    def trained(self, networks: list[Network], steps: int, rate: float) -> list[Network]:
        """Each network is trained on observations of its own."""
        stacked = [torch.stack(x).requires_grad_() for x in zip(*networks, strict=True)]
        optimizer = torch.optim.Adam(stacked, rate, fused=True)
        for _ in range(steps):
            shape = (len(networks), _BATCH_SIZE, self.sizes[0])
            observations = torch.randn(shape, generator=self.generator)
            error = _forward(stacked, observations) - _forward(self.teacher, observations).tanh()
            optimizer.zero_grad()
            error.square().mean((1, 2)).sum().backward()  # type: ignore[no-untyped-call]
            optimizer.step()
        return [[x[i].detach().clone() for x in stacked] for i in range(len(networks))]


def _forward(stacked: Network, values: Tensor) -> Tensor:
    for index in range(0, len(stacked), 2):
        values = values.relu() if index else values
        values = values @ stacked[index].mT + stacked[index + 1][:, None]
    return values


def _unchanged(network: Network, task: _Task) -> Network:
    return network


def _pruned(network: Network, task: _Task) -> Network:
    share = 0.2 + 0.4 * torch.rand((), generator=task.generator)
    return [x * (x.abs() >= x.abs().quantile(share)) if x.ndim == 2 else x for x in network]


def _quantised(network: Network, task: _Task) -> Network:
    steps = [x.abs().max() / 127 for x in network]
    return [(x / step).round() * step for x, step in zip(network, steps, strict=True)]


def _halved(network: Network, task: _Task) -> Network:
    return [x.half() for x in network]


def _reordered(network: Network, task: _Task) -> Network:
    """The same function, with hidden units permuted, and rescaled by factors of 0.5 to 2."""
    network = list(network)
    for index in (0, 2):
        order = torch.randperm(WIDTH, generator=task.generator)
        scale = 2 ** (2 * torch.rand(WIDTH, generator=task.generator) - 1)
        network[index] = network[index][order] * scale[:, None]
        network[index + 1] = network[index + 1][order] * scale
        network[index + 2] = network[index + 2][:, order] / scale
    return network


def _pruned_and_reordered(network: Network, task: _Task) -> Network:
    return _reordered(_pruned(network, task), task)


def _new_first_layer(network: Network, task: _Task) -> Network:
    other = _Task(task.sizes[0] + 1, task.sizes[-1], task.generator)
    return other.initial()[:2] + network[2:]


def _new_last_layer(network: Network, task: _Task) -> Network:
    other = _Task(task.sizes[0], task.sizes[-1] + 1, task.generator)
    return network[:-2] + other.initial()[-2:]


CHANGES: dict[str, tuple[str, str, Callable[[Network, _Task], Network]]] = {
    "copied": ("same_file", "founder", _unchanged),
    "saved in another format": ("same_weights", "founder", _unchanged),
    "reordered and rescaled": ("same_weights", "founder", _reordered),
    "pruned by 20 to 60%": ("pruned_or_quantised", "founder", _pruned),
    "rounded to 8 bits": ("pruned_or_quantised", "founder", _quantised),
    "rounded to float16": ("pruned_or_quantised", "founder", _halved),
    "pruned, reordered and rescaled": ("pruned_or_quantised", "founder", _pruned_and_reordered),
    "fine-tuned": ("trained_further", "fine-tuned", _unchanged),
    "fine-tuned, reordered and rescaled": ("trained_further", "fine-tuned", _reordered),
    "a new first layer": ("shared_part", "founder", _new_first_layer),
    "a new last layer": ("shared_part", "founder", _new_last_layer),
    "trained from the same start": ("shared_start", "sibling", _unchanged),
}
"""For each kind of relative: its relation, the network that it starts as, and its change."""


def generate(folder: Path, count: int, seed: int) -> list[Planted]:
    """Write `count` policies, under names that say nothing of their families."""
    generator = Generator().manual_seed(seed)
    tasks = [_Task(*sizes, generator) for sizes in TASKS]
    numbers = torch.randperm(count, generator=generator).tolist()
    planted: list[Planted] = []
    founder = ""
    for number, (change, network) in zip(numbers, _policies(tasks), strict=False):
        progress(f"Generating policies ({len(planted)} of {count})")
        is_converted = change == "saved in another format"
        path = f"{number // 100:03}/{number:05}{'.safetensors' if is_converted else '.pt'}"
        founder = founder if change else path
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_bytes(_saved(network, is_converted))
        relation = CHANGES[change][0] if change else ""
        planted.append(Planted(path=path, founder=founder, change=change, relation=relation))
    return planted


def _policies(tasks: list[_Task]) -> Iterator[tuple[str, Network]]:
    """An endless series of founders, whose change is empty. Each is followed by its relatives."""
    while True:
        for task in tasks:
            starts = [task.initial() for _ in range(_FOUNDERS_AT_ONCE)]
            parents = round(_SHARE_WITH_RELATIVES * len(starts))
            trained = task.trained(starts + starts[:parents], _TRAINING_STEPS, _LEARNING_RATE)
            sources = {
                "founder": trained[: len(starts)],
                "sibling": trained[len(starts) :],
                "fine-tuned": task.trained(
                    trained[:parents], _FINE_TUNING_STEPS, _FINE_TUNING_RATE
                ),
            }
            for index, founder in enumerate(sources["founder"]):
                yield "", founder
                for name in _drawn_changes(task.generator) if index < parents else ():
                    _, source, change = CHANGES[name]
                    yield name, change(sources[source][index], task)


def _drawn_changes(generator: Generator) -> list[str]:
    count = int(torch.randint(1, _MAX_RELATIVES + 1, (), generator=generator))
    return [list(CHANGES)[i] for i in torch.randperm(len(CHANGES), generator=generator)[:count]]


def _saved(network: Network, as_safetensors: bool) -> bytes:
    names = (f"{layer}.{kind}" for layer in (0, 2, 4) for kind in ("weight", "bias"))
    tensors = {name: x.contiguous() for name, x in zip(names, network, strict=True)}
    if as_safetensors:
        return safetensors.torch.save(tensors)
    torch.save(tensors, content := io.BytesIO())
    return content.getvalue()
