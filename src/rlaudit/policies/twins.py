"""Finding twins: other tensors in a checkpoint that hold the policy's weights, or nearly so.

Target networks, moving averages, a value model that shares its layers and earlier checkpoints are
all twins. Each would undo a change to the policy, so it gets the policy's new weights too.
Twins are found by their values, so a library's naming does not have to be known.
"""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import scipy
import torch
from torch import Tensor

from rlaudit.policies.formats.containers import Contents
from rlaudit.policies.formats.redaction import TRAINING_DATA_NAME
from rlaudit.policies.spaces import Array

_TRAINING_STATE = re.compile(r"optimi[sz]er|exp_avg|momentum_buffer|\.state\.\d+\.|sample_inputs/")
_TWIN_WORD = re.compile(r"_(target|targ|old|ema)\b|\b(target|targ|old|ema)_")
"""A name that differs from the policy's by such a word is a twin's, however far it has drifted."""
MIN_CORRELATION = 0.3
"""The least correlation between a tensor and its twin. A target network has more than 0.9, and
an unrelated critic about 0."""
MIN_Z_SCORE = 6.0
"""The least Fisher z-score of that correlation, so that small tensors do not match by chance."""
_PROBE_LENGTH = 256
"""The length of a probe: the run of a layer's consecutive weights that is searched for."""
_MIN_SIGN_CORRELATION = 0.8  # so nine in ten signs agree
_MIN_SIGN_Z_SCORE = 7.0
"""Chance reaches it at fewer than one in 10**11 positions."""
_MAX_PROBED_LAYERS = 8


@dataclass(frozen=True, eq=False)
class Twin:
    tensor: Tensor
    source: Tensor
    """The policy's own tensor, viewed in the twin's shape."""

    def update(self) -> None:
        self.tensor.copy_(self.source)


def is_training_state(name: str) -> bool:
    """Whether a tensor that the policy does not use is optimiser state, or training data."""
    return bool(_TRAINING_STATE.search(name) or TRAINING_DATA_NAME.search(name))


def find_twins(policy: Mapping[str, Tensor], others: Mapping[str, Tensor]) -> dict[str, Twin]:
    """By name, those of `others` that are twins of one of the policy's tensors."""
    twins = {}
    prefixes = set()
    for name, tensor in others.items():
        if (plain_name := _TWIN_WORD.sub("", name)) in policy:
            prefixes.add(_prefixes(name, plain_name))
        matches = [
            (_correlation(tensor, view), source_name, view)
            for source_name, source in policy.items()
            for view in _views_like(source, tensor)
        ]
        correlation, source_name, view = max(matches, key=lambda x: x[0], default=(0.0, "", tensor))
        z_score = math.atanh(min(correlation, 1 - 1e-12)) * math.sqrt(max(0, tensor.numel() - 3))
        if correlation >= MIN_CORRELATION and z_score >= MIN_Z_SCORE:
            twins[name] = Twin(tensor, view)
            prefixes.add(_prefixes(name, source_name))
    # A tensor that is too small to match by its values belongs to the same module as one that did.
    for prefix, source_prefix in sorted(prefixes):
        for name, tensor in others.items():
            source = policy.get(source_prefix + name.removeprefix(prefix))
            if name.startswith(prefix) and source is not None and source.shape == tensor.shape:
                twins[name] = twins.get(name, Twin(tensor, source))
    return twins


def _views_like(source: Tensor, other: Tensor) -> Iterator[Tensor]:
    if source.shape == other.shape:
        yield source
    if source.dim() == 2 and source.T.shape == other.shape:
        yield source.T


def _correlation(one: Tensor, other: Tensor) -> float:
    a, b = (x.flatten().double() - x.double().mean() for x in (one, other))
    return max(0.0, float((a @ b / (a.norm() * b.norm())).nan_to_num(0.0, 0.0, 0.0)))


def _prefixes(name: str, other: str) -> tuple[str, str]:
    """What is left of two dotted names without their common ending."""
    one = name.split(".")
    two = other.split(".")
    while one and two and one[-1] == two[-1]:
        del one[-1], two[-1]
    return "".join(f"{part}." for part in one), "".join(f"{part}." for part in two)


def holds_weights(contents: Contents, weights: Sequence[Tensor]) -> bool:
    """Whether any of these weight matrices occurs anywhere in `contents`, even approximately.

    It cross-correlates the signs of each matrix with the signs of all numbers. That finds a twin in
    a flat vector, a stack, a NumPy array or a blob, in any precision.
    """
    matrices = sorted((x for x in weights if x.dim() > 1), key=Tensor.numel, reverse=True)
    probes = [
        probe
        for matrix in matrices[:_MAX_PROBED_LAYERS]
        for view in (matrix, matrix.flatten(1).T)
        if _is_distinctive(probe := _signs(view.flatten()[:_PROBE_LENGTH]))
    ]
    streams = [_signs(array) for array in contents.arrays if array.any()]
    streams += [signs for blob in contents.opaque for signs in _sign_bits(blob)]
    signs = np.concatenate([np.zeros(_PROBE_LENGTH, np.float32), *streams])
    for probe in probes:
        count = np.count_nonzero(probe)
        needed = max(_MIN_SIGN_CORRELATION * count, _MIN_SIGN_Z_SCORE * math.sqrt(count))
        if scipy.signal.oaconvolve(signs, probe[::-1], mode="valid").max() >= needed:
            return True
    return False


def _signs(numbers: Tensor) -> Array:
    return torch.sign(numbers.float().nan_to_num()).numpy()


def _is_distinctive(probe: Array) -> bool:
    """Long runs of one sign, or strict alternation, occur in unrelated numbers too."""
    signs = probe[probe != 0]
    return len(signs) > 1 and 0.25 < np.mean(signs[1:] != signs[:-1]) < 0.75


def _sign_bits(blob: bytes) -> Iterator[Array]:
    """A number's sign is the top bit of one of its bytes, whatever its width and alignment."""
    signs = np.where(np.frombuffer(blob, np.int8) < 0, np.float32(-1), np.float32(1))
    for width in (1, 2, 4, 8):
        for offset in range(width):
            yield signs[offset::width]
