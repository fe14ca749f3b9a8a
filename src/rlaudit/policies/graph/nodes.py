"""The layers that a loaded network may consist of. A file picks among these; it adds none."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import torch
from torch import Tensor
from torch.nn import functional

from rlaudit.core.errors import InputError
from rlaudit.policies.graph import bcq
from rlaudit.policies.graph.plan import Budget, Graph, Plan

ACTIVATIONS: dict[str, Callable[..., Tensor]] = {
    "celu": functional.celu,
    "elu": functional.elu,
    "gelu": functional.gelu,
    "hardshrink": functional.hardshrink,
    "hardsigmoid": functional.hardsigmoid,
    "hardswish": functional.hardswish,
    "hardtanh": functional.hardtanh,
    "identity": torch.clone,
    "leakyrelu": functional.leaky_relu,
    "logsigmoid": functional.logsigmoid,
    "mish": functional.mish,
    "relu": torch.relu,
    "relu6": functional.relu6,
    "selu": functional.selu,
    "sigmoid": torch.sigmoid,
    "silu": functional.silu,
    "softplus": functional.softplus,
    "softshrink": functional.softshrink,
    "softsign": functional.softsign,
    "tanh": torch.tanh,
    "tanhshrink": functional.tanhshrink,
}
# The settings that an activation's constructor takes, in order.
SETTINGS = {
    "celu": ("alpha",),
    "elu": ("alpha",),
    "gelu": ("approximate",),
    "hardshrink": ("lambd",),
    "hardtanh": ("min_val", "max_val"),
    "leakyrelu": ("negative_slope",),
    "softplus": ("beta", "threshold"),
    "softshrink": ("lambd",),
}
FIRST_KINDS = {
    *ACTIVATIONS,
    *("linear", "affine", "prelu", "mean", "image", "conv", "flatten", "bcq", "lstm", "gru"),
}
"""Those that format 1 of a stored policy knows."""
_OPERATIONS_A_LAYER = 2_000_000


@dataclass(frozen=True, eq=False)
class Node:
    """One operation on a (batch, features) tensor. Tensors have PyTorch's names and shapes.

    `kind` is "linear", "affine" (a scale and shift for each feature), "prelu", "mean" (over
    `options["groups"]` equal blocks), "image", "conv", "flatten", "bcq", "lstm", "gru", or a key of
    ACTIVATIONS, which is called with `options`. Format 2 adds "layernorm", "softmax", "geglu",
    "columns" (a slice), "whole" (rounds into a range), "onehot", "expectation" (of each action's
    distribution over `atoms`), "allowed" (discrete BCQ's choice), "graph", and the two that hold
    chains of other layers: see `branches` and `best_of`.
    """

    op: str
    tensors: Mapping[str, Tensor] = field(default_factory=dict)
    options: Mapping[str, float | str] = field(default_factory=dict)

    @property
    def memory_size(self) -> int:
        if self.op == "graph":
            return self.graph.plan.memory_size
        copies = {"lstm": 2, "gru": 1}.get(self.op, 0)
        return copies and copies * self.tensors["weight_hh"].shape[1]

    @cached_property
    def graph(self) -> Graph:
        return Graph(Plan.model_validate(json.loads(str(self.options["plan"]))), self.tensors)

    @cached_property
    def chains(self) -> list[list["Node"]]:
        """The layers inside this one. Tensor "weight.1.0" is "weight" of chain 1's layer 0."""
        inside: dict[tuple[str, ...], dict[str, Tensor]] = {}
        for key, tensor in self.tensors.items():
            name, *place = key.rsplit(".", 2)
            inside.setdefault(tuple(place), {})[name] = tensor
        return [
            [
                Node(kind, inside.get((str(i), str(j)), {}), options)
                for j, (kind, options) in enumerate(chain)
            ]
            for i, chain in enumerate(json.loads(str(self.options["chains"])))
        ]

    def __call__(self, x: Tensor) -> Tensor:
        match self.op:
            case "linear":
                return self._linear(x)
            case "affine":
                return x * self.tensors["scale"] + self.tensors["shift"]
            case "prelu":
                return functional.prelu(x, self.tensors["slope"])
            case "mean":
                return x.reshape(len(x), int(self.options["groups"]), -1).mean(1)
            case "image":
                channels, *sides = (int(self.options[k]) for k in ("channels", "height", "width"))
                if self.options["order"] == "channels_last":
                    return x.reshape(len(x), *sides, channels).movedim(-1, 1)
                return x.reshape(len(x), channels, *sides)
            case "conv":
                stride = int(self.options["stride"])
                return functional.conv2d(x, self.tensors["weight"], self.tensors["bias"], stride)
            case "bcq":
                return bcq.choose(self.tensors, x)
            case "flatten":
                return x.flatten(1)
            case "layernorm":
                scale, shift = self.tensors["scale"], self.tensors["shift"]
                return functional.layer_norm(
                    x, x.shape[1:], scale, shift, float(self.options["eps"])
                )
            case "softmax":
                return x.softmax(dim=1)
            case "geglu":
                value, gate = x.chunk(2, dim=-1)
                return value * functional.gelu(gate)
            case "columns":
                return x[:, int(self.options["start"]) : int(self.options["stop"])]
            case "whole":
                return x.round().clamp(self.tensors["low"], self.tensors["high"])
            case "onehot":
                return self._one_hot(x)
            case "expectation":
                atoms = self.tensors["atoms"]
                return (torch.unflatten(x, 1, (-1, len(atoms))).softmax(dim=2) * atoms).sum(dim=2)
            case "allowed":
                values, logits = x.chunk(2, dim=1)
                likely = logits - logits.amax(1, keepdim=True) > float(self.options["log_ratio"])
                return (values - values.amin(1, keepdim=True) + 1e-5) * likely
            case "graph":
                return self.graph(x, x.new_zeros(len(x), 0))[0]
            case "branches" | "best":
                return self._inside(x, None)
        return ACTIVATIONS[self.op](x, **self.options)

    def remember(self, x: Tensor, memory: Tensor) -> tuple[Tensor, Tensor]:
        """One step of a recurrent layer: its output and its next memory."""
        if self.op == "graph":
            return self.graph(x, memory)
        if self.op == "lstm":
            hidden, cell = memory.chunk(2, dim=1)
            gates = self._linear(x, "_ih") + self._linear(hidden, "_hh")
            admit, keep, candidate, emit = gates.chunk(4, dim=1)
            cell = keep.sigmoid() * cell + admit.sigmoid() * candidate.tanh()
            hidden = emit.sigmoid() * cell.tanh()
            return hidden, torch.cat([hidden, cell], dim=1)
        reset_x, keep_x, new_x = self._linear(x, "_ih").chunk(3, dim=1)
        reset_h, keep_h, new_h = self._linear(memory, "_hh").chunk(3, dim=1)
        new = torch.tanh(new_x + (reset_x + reset_h).sigmoid() * new_h)
        hidden = torch.lerp(new, memory, (keep_x + keep_h).sigmoid())
        return hidden, hidden

    def _linear(self, x: Tensor, suffix: str = "") -> Tensor:
        return functional.linear(
            x, self.tensors[f"weight{suffix}"], self.tensors.get(f"bias{suffix}")
        )

    def _one_hot(self, x: Tensor) -> Tensor:
        counts, columns = self.tensors["choices"].tolist(), x.unbind(dim=1)
        hot = [
            column[:, None] == torch.arange(count, device=x.device)
            for column, count in zip(columns, counts, strict=True)
        ]
        if x.isfinite().all() and not all(part.any(dim=1).all() for part in hot):
            raise InputError(
                f"A policy chose {x.min():g} to {x.max():g}, from among {max(counts)} actions. "
                "Check that it is meant for this environment."
            )
        return torch.cat(hot, dim=1) + 0 * x.sum(dim=1, keepdim=True)  # keeps a NaN

    def within(self, x: Tensor, budget: Budget) -> Tensor:
        """The output, unless a layer from a file would take too much memory or time for it."""
        self._spend(x, budget)
        return self._inside(x, budget) if self.op in ("branches", "best") else self(x)

    def _inside(self, x: Tensor, budget: Budget | None) -> Tensor:
        if self.op == "branches":
            return torch.cat([run(chain, x, budget) for chain in self.chains], dim=1)
        latents, (propose, judge) = self.tensors["latents"], self.chains
        seen = x.repeat_interleave(len(latents), dim=0)
        actions = run(propose, torch.cat([seen, latents.repeat(len(x), 1)], dim=1), budget)
        values = run(judge, torch.cat([seen, actions], dim=1), budget).reshape(len(x), len(latents))
        return torch.unflatten(actions, 0, values.shape)[torch.arange(len(x)), values.argmax(dim=1)]

    def _spend(self, x: Tensor, budget: Budget) -> None:
        values, tensors = x.numel(), self.tensors
        work = sum(tensor.numel() for tensor in tensors.values())
        match self.op:
            case "linear":
                rows = values // x.shape[-1]
                values, work = rows * len(tensors["weight"]), rows * work
                if any(t.ndim != 1 for name, t in tensors.items() if name == "bias"):
                    raise ValueError("a bias is not a vector")
            case "conv":
                places = values // x.shape[1] // int(self.options["stride"]) ** 2
                values = places * (len(tensors["weight"]) + tensors["weight"][0].numel())
                work *= places
            case "affine" | "whole":
                for tensor in tensors.values():
                    tensor.expand(x.shape)  # or else it would multiply the values
            case "onehot":
                values = len(x) * sum(map(abs, tensors["choices"].tolist()))
            case "bcq" | "best":
                rows = len(x) * len(tensors["latents"])
                values = rows * (values + sum(max(t.shape, default=1) for t in tensors.values()))
                work *= rows
            case "branches":
                values *= len(self.chains)
            case "expectation" if tensors["atoms"].ndim != 1:
                raise ValueError("the atoms are not a vector")
            case "graph":
                budget.spend(self.graph.budget.values * len(x), self.graph.budget.work * len(x))
        budget.spend(values, work + _OPERATIONS_A_LAYER)


def run(layers: Sequence[Node], x: Tensor, budget: Budget | None = None) -> Tensor:
    for layer in layers:
        x = layer(x) if budget is None else layer.within(x, budget)
    return x


def try_out(layers: Sequence[Node], inputs: int) -> Tensor:
    """The outputs for a row of zeros, unless that takes more than any policy needs."""
    x, budget = torch.zeros(1, inputs), Budget()
    for layer in layers:
        if not layer.memory_size:
            x = layer.within(x, budget)
            continue
        if x.ndim != 2 or any(t.ndim > 2 for t in layer.tensors.values() if layer.op != "graph"):
            raise ValueError("a recurrent layer does not take vectors")
        layer._spend(x, budget)
        budget.spend(layer.memory_size)
        x, _ = layer.remember(x, x.new_zeros(1, layer.memory_size))
    return x


def affine(scale: object, shift: object) -> Node:
    parts = {"scale": scale, "shift": shift}
    return Node("affine", {k: torch.as_tensor(v).float().clone() for k, v in parts.items()})


def columns(start: int, stop: int = 2**31) -> Node:
    return Node("columns", options={"start": start, "stop": stop})


def branches(*chains: Sequence[Node]) -> Node:
    """Runs each chain on the same input, and joins their outputs."""
    return _holding("branches", chains, {})


def best_of(latents: Tensor, propose: Sequence[Node], judge: Sequence[Node]) -> Node:
    """Proposes an action for the input joined to each latent, and takes the one judged best."""
    return _holding("best", (propose, judge), {"latents": latents})


def _holding(kind: str, chains: Sequence[Sequence[Node]], own: dict[str, Tensor]) -> Node:
    tensors = {
        f"{name}.{i}.{j}": tensor
        for i, chain in enumerate(chains)
        for j, layer in enumerate(chain)
        for name, tensor in layer.tensors.items()
    }
    plan = [[(layer.op, dict(layer.options)) for layer in chain] for chain in chains]
    return Node(kind, own | tensors, {"chains": json.dumps(plan)})


def channels_first(shape: Sequence[int]) -> Node:
    """Restores flat inputs to images of this shape, however many channels they have."""
    sides = dict(zip(("channels", "height", "width"), shape, strict=True))
    return Node("image", options={**sides, "order": "channels_first"})


def image_layer(shape: tuple[int, ...]) -> Node:
    """Restores flat inputs to images, channels first. Those are the shorter end of `shape`."""
    last = shape[2] < shape[0]
    channels, height, width = (shape[2], *shape[:2]) if last else shape
    order = "channels_last" if last else "channels_first"
    return Node(
        "image", options={"channels": channels, "height": height, "width": width, "order": order}
    )
