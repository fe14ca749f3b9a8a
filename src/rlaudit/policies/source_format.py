"""Writing a network with changed weights back into its own file's format.

No reader records where its weights came from. Instead the file's numbers are replaced by their own
positions, and the result is read again: each weight then says where it lies.
"""

import copy
import math
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
import yaml
from torch import Tensor

from rlaudit.core.errors import InputError, blaming
from rlaudit.policies.formats.answers import Answers
from rlaudit.policies.formats.containers import UnpackedOnnx, unpack
from rlaudit.policies.formats.native import to_record
from rlaudit.policies.formats.onnx_file import is_onnx, read_model
from rlaudit.policies.formats.tensors import is_torch_file
from rlaudit.policies.graph.nodes import Node
from rlaudit.policies.live import traced_if_possible, with_spaces
from rlaudit.policies.loading import read_file
from rlaudit.policies.network import Network
from rlaudit.policies.policy import Source
from rlaudit.storage.files import first_bytes, sha256
from rlaudit.storage.store import is_ours, is_safetensors, record_bytes

Files = dict[str, bytes]
"""By their paths within a folder. The policy's own file comes first."""
_CURE = "Write it as .onnx, .pt or .safetensors instead."


class SourceFormat:
    """Writes changed copies of one loaded network. Making it is slow, and each copy is quick.

    Only the tensors that training changes are written, rounded to the file's type. All else stays
    as it was, which includes any critic, target network or optimiser.
    """

    def __init__(self, original: Network) -> None:
        if (source := original.origin.source) is None:
            raise InputError(f"{original.origin.name} was not loaded from a file. {_CURE}")
        self._original, self._source, self._main = original, source, main_file(source)
        self._problem = f"{self._main} cannot be written back with other weights"
        self.suffix = self._main.suffix
        check_unchanged(source)
        self._ours, self._checked = is_safetensors(self._main) and is_ours(self._main), False
        if not self._ours:
            with blaming(self._problem, _CURE):
                self._unpack()
                self._locate()

    def files(self, changed: Network, stem: str, suffix: str | None = None) -> Files:
        """`changed` as the file `stem` with the source's suffix, and what must lie beside it."""
        name = stem + (self.suffix if suffix is None else suffix)
        if not same_but_for_weights(changed, self._original):
            raise InputError(f"{self._problem}, since more than its weights changed. {_CURE}")
        if self._ours:
            return {name: record_bytes("policy", to_record(replace(changed)))}
        with blaming(self._problem, _CURE):
            written = self._fill(_weights(changed))
            if not self._checked:
                again = self._read_again()
                if not (
                    same_but_for_weights(again, self._unchanged) and _weights(again).equal(written)
                ):
                    raise ValueError("the written file does not read back the same")
                self._checked = True
        return self._pack(name) | self._zoo_files(stem)

    def _unpack(self) -> None:
        if is_onnx(self._main):
            beside = (x for x in self._companions() if x.is_relative_to(self._main.parent))
            outside = {x.relative_to(self._main.parent).as_posix(): x.read_bytes() for x in beside}
            model = UnpackedOnnx(read_model(self._main), outside)
            self._arrays, self._pack = model.arrays, model.pack
        else:
            file = unpack(self._main.read_bytes())
            self._arrays, self._pack = file.arrays, lambda name: {name: file.pack()}

    def _companions(self) -> list[Path]:
        """The other files that were read, but for those that the user named."""
        named = [self._source.answers.get(key) for key in ("normalize", "config")]
        return [Path(file) for file in list(self._source.files)[1:] if file not in named]

    def _zoo_files(self, stem: str) -> Files:
        """The settings and statistics of a Stable-Baselines3 zip, where the RL Zoo keeps them."""
        if not is_sb3_zip(self._main) or len(self._source.files) == 1:
            return {}
        files = {"args.yml": yaml.safe_dump({"env": self._original.origin.env}).encode()}
        for file in map(Path, list(self._source.files)[1:]):
            files[file.name if file.suffix == ".yml" else "vecnormalize.pkl"] = file.read_bytes()
        return {f"{stem}/{name}": content for name, content in files.items()}

    def _read_again(self) -> Network:
        """The file as it now stands, in a copy of its surroundings."""
        with tempfile.TemporaryDirectory() as folder:

            def moved(path: Path) -> Path:
                return Path(folder, *path.parts[1:])

            files = {moved(path): path.read_bytes() for path in self._companions()}
            files |= {
                moved(self._main.parent / k): v for k, v in self._pack(self._main.name).items()
            }
            for path, content in files.items():
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(content)
            return read_like(moved(Path(self._source.path)), self._source, self._original)

    def _locate(self) -> None:
        """Find each weight's position among the file's numbers, one digit at a time."""
        self._unchanged = self._read_again()
        self._weights = weights = _weights(self._unchanged)
        numbers = torch.cat([array.float() for array in self._arrays])
        # Statistics and settings must stay valid, so only numbers that are weights are replaced.
        suspects = torch.from_numpy(np.flatnonzero(np.isin(numbers.numpy(), weights.numpy())))
        # The largest base whose digits the narrowest type holds exactly.
        base = 2**8 if min(array.itemsize for array in self._arrays) < 4 else 2**22
        saved, found = [array.clone() for array in self._arrays], torch.zeros(len(weights)).long()
        for power in range(math.ceil(math.log(len(suspects) + 2, base))):
            digits = torch.arange(len(suspects)) // base**power % base
            tagged = numbers.index_put((suspects,), (digits + 1) / (16 * base))
            for array, part in zip(self._arrays, self._parts(tagged), strict=True):
                array.copy_(part)
            read = (_weights(self._read_again()) * 16 * base - 1).clamp(-1, base)
            whole = (read == read.round()) & (read >= 0) & (read < base) & (found >= 0)
            found = torch.where(whole, found + read.long() * base**power, -1)
        for array, before in zip(self._arrays, saved, strict=True):
            array.copy_(before)
        places = suspects[found.clamp(0, len(suspects) - 1)]
        places[(found < 0) | (numbers[places] != weights)] = -1
        self._computed = (places < 0).nonzero().flatten()
        self._places = list(self._by_array(places))

    def _parts(self, numbers: Tensor) -> Sequence[Tensor]:
        return torch.split(numbers, [len(array) for array in self._arrays])

    def _by_array(self, places: Tensor) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """Each array that holds weights, their positions in it, and those among all weights."""
        ordered, weights = places.sort()
        ends = torch.tensor([0, *map(len, self._arrays)]).cumsum(0)
        cuts = torch.searchsorted(ordered, ends).tolist()
        for i, array in enumerate(self._arrays):
            if (own := slice(*cuts[i : i + 2])).start < own.stop:
                yield array, ordered[own] - ends[i], weights[own]

    def _fill(self, weights: Tensor) -> Tensor:
        """Write `weights` into the arrays, and give them as they were rounded."""
        if not weights[self._computed].equal(self._weights[self._computed]):
            raise ValueError("it works some of the changed weights out from others")
        written = weights.clone()
        for array, positions, own in self._places:
            array[positions] = values = weights[own].to(array.dtype)
            if not array[positions].equal(values) or not values.isfinite().all():
                raise ValueError("weights that it shares now differ, or some are not finite")
            if array.dtype != written.dtype:
                written[own] = values.float()
        return written


def main_file(source: Source) -> Path:
    return Path(next(iter(source.files)))


def is_sb3_zip(path: Path) -> bool:
    return first_bytes(path, 2) == b"PK" and not is_torch_file(path)


def check_unchanged(source: Source) -> None:
    for file, digest in source.files.items():
        if not Path(file).is_file() or sha256(Path(file)) != digest:
            raise InputError(f"{file} has changed since it was loaded. Load the policy again.")


def read_like(path: Path, source: Source, like: Network) -> Network:
    """The network in `path`, read as `source` was, and given the spaces that `like` was given."""
    # A reader fills the user's module with the weights that it reads.
    policy = read_file(path, Answers(**copy.deepcopy(source.answers)))
    if like.origin.outputs is None:
        policy = with_spaces(policy, like.observation_space, like.action_space)
    if not isinstance(network := traced_if_possible(policy), Network):
        raise InputError(f"{source.path} is run as code, whose weights cannot be found. {_CURE}")
    return network


def _weights(network: Network) -> Tensor:
    tensors = (tensor.detach().cpu() for node in network.nodes for tensor in node.learned)
    return torch.cat([torch.zeros(0), *(tensor.flatten() for tensor in tensors)])


def same_but_for_weights(one: Network, other: Network) -> bool:
    """Whether they differ at most in the values of the tensors that training changes."""

    def settings(network: Network) -> tuple[Any, ...]:
        spaces = network.observation_space, network.action_space
        return *spaces, network.frames, network.squash, network.chunk, len(network.nodes)

    scales = [vars(x.normalizer) if x.normalizer else {} for x in (one, other)]
    return (
        settings(one) == settings(other)
        and _same_values(*scales)
        and all(map(_same_node, one.nodes, other.nodes))
    )


def _same_node(one: Node, other: Node) -> bool:
    def outline(node: Node) -> tuple[Any, ...]:
        shapes = [(name, tensor.shape) for name, tensor in node.tensors.items()]
        return node.op, node.inputs, dict(node.options), shapes

    def fixed(node: Node) -> dict[str, Tensor]:
        return {
            k: t.cpu() for k, t in node.tensors.items() if all(t is not x for x in node.learned)
        }

    return outline(one) == outline(other) and _same_values(fixed(one), fixed(other))


def _same_values(one: Mapping[str, Any], other: Mapping[str, Any]) -> bool:
    return one.keys() == other.keys() and all(np.array_equal(one[key], other[key]) for key in one)
