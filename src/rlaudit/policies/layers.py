"""The layers that a loaded network may consist of. A file picks among these; it adds none."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.nn import functional

from rlaudit.policies import bcq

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


@dataclass(frozen=True, eq=False)
class Layer:
    """One operation on a (batch, features) tensor. Tensors have PyTorch's names and shapes.

    `kind` is "linear", "affine" (a scale and shift for each feature), "prelu", "mean" (over
    `options["groups"]` equal blocks), "image", "conv", "flatten", "bcq", "lstm", "gru", or a key of
    ACTIVATIONS, which is called with `options`.
    """

    kind: str
    tensors: Mapping[str, Tensor] = field(default_factory=dict)
    options: Mapping[str, float | str] = field(default_factory=dict)

    @property
    def memory_size(self) -> int:
        copies = {"lstm": 2, "gru": 1}.get(self.kind, 0)
        return copies and copies * self.tensors["weight_hh"].shape[1]

    def __call__(self, x: Tensor) -> Tensor:
        match self.kind:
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
        return ACTIVATIONS[self.kind](x, **self.options)

    def remember(self, x: Tensor, memory: Tensor) -> tuple[Tensor, Tensor]:
        """One step of a recurrent layer: its output and its next memory."""
        if self.kind == "lstm":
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


def image_layer(shape: tuple[int, ...]) -> Layer:
    """Restores flat inputs to images, channels first. Those are the shorter end of `shape`."""
    last = shape[2] < shape[0]
    channels, height, width = (shape[2], *shape[:2]) if last else shape
    order = "channels_last" if last else "channels_first"
    return Layer(
        "image", options={"channels": channels, "height": height, "width": width, "order": order}
    )
