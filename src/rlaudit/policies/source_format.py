"""Writing a network with changed weights back into its own file's format.

No reader records where its weights came from. Instead the file's numbers are replaced by their own
positions, and the result is read again: each weight then says where it lies.
"""

import copy
import math
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlaudit.core.errors import InputError, as_input_error
from rlaudit.policies.formats.containers import UnpackedOnnx, unpack
from rlaudit.policies.formats.load_options import LoadOptions
from rlaudit.policies.formats.native import to_record
from rlaudit.policies.formats.onnx_file import is_onnx, read_model
from rlaudit.policies.formats.redaction import Redactor
from rlaudit.policies.formats.sb3_release import zoo_files
from rlaudit.policies.formats.tensors import is_torch_file
from rlaudit.policies.graph.nodes import Node
from rlaudit.policies.live import traced_if_possible, with_spaces
from rlaudit.policies.loading import read_file
from rlaudit.policies.network import Network
from rlaudit.policies.policy import Source
from rlaudit.policies.twins import find_twins, holds_weights, is_training_state
from rlaudit.storage.files import first_bytes, sha256
from rlaudit.storage.store import is_ours, is_safetensors, record_bytes

Files = dict[str, bytes]
"""By their paths within a folder. The policy's own file comes first."""
_FIX = "Write it as .onnx, .pt or .safetensors instead."
_NAMES_LISTED = 8


class SourceFormat:
    """Writes changed copies of one loaded network. Creating it is slow, and each copy is quick.

    The tensors that training changes are written, rounded to the file's type, and so are their
    twins, such as a target network. Optimiser state is reset, and private text is removed. All else
    stays as it was, which includes any critic.
    """

    def __init__(self, original: Network) -> None:
        if (source := original.origin.source) is None:
            raise InputError(f"{original.origin.name} was not loaded from a file. {_FIX}")
        self._original = original
        self._source = source
        self._main = main_file(source)
        self._problem = f"{self._main} cannot be written back with other weights"
        self.suffix = self._main.suffix
        check_unchanged(source)
        self._is_native = is_native(self._main)
        self._checked = False
        self._redactor = Redactor()
        if not self._is_native:
            with as_input_error(self._problem, _FIX):
                self._unpack()
                self._locate()
                self._separate_training_state()

    @property
    def notes(self) -> list[str]:
        """What the user should know about the files of a copy."""
        notes = []
        if removed := list(self._redactor.removed):
            more = " and more" if len(removed) > _NAMES_LISTED else ""
            notes.append(
                "Private text was left out of each copy, from: "
                f"{', '.join(removed[:_NAMES_LISTED])}{more}."
            )
        needed = list(self._source.files)[1:]
        if needed and not _is_self_contained(self._main):
            notes.append(
                f"Each copy also needs {', '.join(needed)}, which was not copied. Remove any "
                "private settings from that before you ship it."
            )
        return notes

    @cached_property
    def hides_twin(self) -> bool:
        """Whether the policy's weights occur in the file in a place that cannot be overwritten."""
        if self._is_native:
            return False
        overwritten = [*self._policy_tensors.values(), *(twin.tensor for twin in self._twins)]
        weights = [tensor.clone() for tensor in overwritten]
        for tensor in overwritten:
            tensor.zero_()
        found = holds_weights(self._contents, weights[: len(self._policy_tensors)])
        for tensor, saved in zip(overwritten, weights, strict=True):
            tensor.copy_(saved)
        return found

    def files(self, changed: Network, stem: str, suffix: str | None = None) -> Files:
        """`changed` as the file `stem` with the source's suffix, and what must lie beside it."""
        name = stem + (self.suffix if suffix is None else suffix)
        if not same_but_for_weights(changed, self._original):
            raise InputError(f"{self._problem}, since more than its weights changed. {_FIX}")
        if self._is_native:
            return {name: record_bytes("policy", to_record(replace(changed)))}
        with as_input_error(self._problem, _FIX):
            written = self._fill(_weights(changed))
            if not self._checked:
                again = self._read_again()
                if not (
                    same_but_for_weights(again, self._original) and _weights(again).equal(written)
                ):
                    raise ValueError("the written file does not read back the same")
                self._checked = True
        return self._pack(name) | {f"{stem}/{k}": v for k, v in self._zoo_files.items()}

    def _unpack(self) -> None:
        folder = self._main.parent
        self._zoo_files: Files = {}
        if is_onnx(self._main):
            beside = (x for x in _companions(self._source) if x.is_relative_to(folder))
            outside = {x.relative_to(folder).as_posix(): x.read_bytes() for x in beside}
            model = UnpackedOnnx(read_model(self._main), outside, self._redactor)
            self._contents = model.contents
            self._pack = model.pack
        else:
            file = unpack(self._main.read_bytes(), self._redactor)
            self._contents = file.contents
            self._pack = lambda name: {name: file.pack()}
        self._arrays = self._contents.arrays
        if is_sb3_zip(self._main):
            others = [Path(file) for file in list(self._source.files)[1:]]
            self._zoo_files = zoo_files(others, self._original, self._redactor)

    def _read_again(self) -> Network:
        return _read_in_place_of(self._source, self._pack(self._main.name), self._original)

    def _locate(self) -> None:
        """Find each weight's position among the file's numbers.

        A position may have more digits than the file's type can hold. So each pass writes one digit
        of every position, as a small exact fraction, and reads the network again.
        """
        self._weights = weights = _weights(self._read_again())
        numbers = torch.cat([array.float() for array in self._arrays])
        # Statistics and settings must stay valid, so only numbers that are weights are replaced.
        candidates = torch.from_numpy(np.flatnonzero(np.isin(numbers.numpy(), weights.numpy())))
        # The largest base whose digits the narrowest type holds exactly.
        base = 2**8 if min(array.itemsize for array in self._arrays) < 4 else 2**22
        scale = 16 * base  # a power of two, which keeps the fractions exact and the outputs finite
        saved = [array.clone() for array in self._arrays]
        found = torch.zeros(len(weights)).long()
        for power in range(math.ceil(math.log(len(candidates) + 2, base))):
            digits = torch.arange(len(candidates)) // base**power % base
            tagged = numbers.index_put((candidates,), (digits + 1) / scale)
            for array, part in zip(self._arrays, self._parts(tagged), strict=True):
                array.copy_(part)
            read = (_weights(self._read_again()) * scale - 1).clamp(-1, base)
            is_digit = (read == read.round()) & (read >= 0) & (read < base) & (found >= 0)
            found = torch.where(is_digit, found + read.long() * base**power, -1)
        for array, before in zip(self._arrays, saved, strict=True):
            array.copy_(before)
        positions_in_file = candidates[found.clamp(0, len(candidates) - 1)]
        positions_in_file[(found < 0) | (numbers[positions_in_file] != weights)] = -1
        self._computed = (positions_in_file < 0).nonzero().flatten()
        self._locations = list(self._by_array(positions_in_file))

    def _separate_training_state(self) -> None:
        """Reset the optimiser's tensors, and find the policy's own tensors and their twins."""
        saved = [array[positions] for array, positions, _ in self._locations]
        tensors = self._contents.tensors
        nan_counts = {name: tensor.isnan().sum() for name, tensor in tensors.items()}
        for array, positions, _ in self._locations:
            array[positions] = torch.nan
        self._policy_tensors = {k: x for k, x in tensors.items() if x.isnan().sum() > nan_counts[k]}
        for (array, positions, _), values in zip(self._locations, saved, strict=True):
            array[positions] = values
        others = {}
        for name, tensor in tensors.items():
            if name in self._policy_tensors:
                continue
            if is_training_state(name):
                tensor.zero_()
            else:
                others[name] = tensor
        self._twins = list(find_twins(self._policy_tensors, others).values())

    def _parts(self, numbers: Tensor) -> Sequence[Tensor]:
        return torch.split(numbers, [len(array) for array in self._arrays])

    def _by_array(self, positions_in_file: Tensor) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """Each array that holds weights, their positions in it, and those among all weights."""
        ordered, weights = positions_in_file.sort()
        ends = torch.tensor([0, *map(len, self._arrays)]).cumsum(0)
        cuts = torch.searchsorted(ordered, ends).tolist()
        for i, array in enumerate(self._arrays):
            if (own := slice(*cuts[i : i + 2])).start < own.stop:
                yield array, ordered[own] - ends[i], weights[own]

    def _fill(self, weights: Tensor) -> Tensor:
        """Write `weights` into the arrays, and return them as they were rounded."""
        if not weights[self._computed].equal(self._weights[self._computed]):
            raise ValueError("it computes some of the changed weights from others")
        written = weights.clone()
        for array, positions, own in self._locations:
            array[positions] = values = weights[own].to(array.dtype)
            if not array[positions].equal(values) or not values.isfinite().all():
                raise ValueError("weights that it shares now differ, or some are not finite")
            if array.dtype != written.dtype:
                written[own] = values.float()
        for twin in self._twins:
            twin.update()
        return written


def main_file(source: Source) -> Path:
    return Path(next(iter(source.files)))


def is_native(path: Path) -> bool:
    return is_safetensors(path) and is_ours(path)


def is_sb3_zip(path: Path) -> bool:
    return first_bytes(path, 2) == b"PK" and not is_torch_file(path)


def check_unchanged(source: Source) -> None:
    for file, digest in source.files.items():
        if not Path(file).is_file() or sha256(Path(file)) != digest:
            raise InputError(f"{file} has changed since it was loaded. Load the policy again.")


def read_copy(path: Path, source: Source, like: Network) -> Network:
    """The network in a copy that `SourceFormat` wrote, with the files that lie beside it."""
    main = main_file(source)
    if not _is_self_contained(main):
        return _read_in_place_of(source, {main.name: path.read_bytes()}, like)
    options = {name: value for name, value in source.load_options.items() if name != "normalize"}
    own = source.model_copy(update={"load_options": options}) if is_sb3_zip(main) else source
    return read_like(path, own, like)


def _is_self_contained(main: Path) -> bool:
    """Whether a copy's files include all the other files that its source was read from."""
    return is_sb3_zip(main) or is_onnx(main)


def _companions(source: Source) -> list[Path]:
    """The other files that were read, except those that the user named."""
    named = [source.load_options.get(key) for key in ("normalize", "config")]
    return [Path(file) for file in list(source.files)[1:] if file not in named]


def _read_in_place_of(source: Source, files: Files, like: Network) -> Network:
    """Read `files` where the source's own file lay, in a temporary copy of its surroundings."""
    with tempfile.TemporaryDirectory() as folder:

        def moved(path: Path) -> Path:
            return Path(folder, *path.parts[1:])

        contents = {moved(path): path.read_bytes() for path in _companions(source)}
        contents |= {moved(main_file(source).parent / name): x for name, x in files.items()}
        for path, content in contents.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)
        return read_like(moved(Path(source.path)), source, like)


def read_like(path: Path, source: Source, like: Network) -> Network:
    """The network in `path`, read as `source` was, and given the spaces that `like` was given."""
    # A reader fills the user's module with the weights that it reads.
    policy = read_file(path, LoadOptions(**copy.deepcopy(source.load_options)))
    if like.origin.outputs is None:
        policy = with_spaces(policy, like.observation_space, like.action_space)
    if not isinstance(network := traced_if_possible(policy), Network):
        raise InputError(f"{source.path} is run as code, whose weights cannot be found. {_FIX}")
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
    def structure(node: Node) -> tuple[Any, ...]:
        shapes = [(name, tensor.shape) for name, tensor in node.tensors.items()]
        return node.op, node.inputs, dict(node.options), shapes

    def fixed(node: Node) -> dict[str, Tensor]:
        return {
            k: t.cpu() for k, t in node.tensors.items() if all(t is not x for x in node.learned)
        }

    return structure(one) == structure(other) and _same_values(fixed(one), fixed(other))


def _same_values(one: Mapping[str, Any], other: Mapping[str, Any]) -> bool:
    return one.keys() == other.keys() and all(np.array_equal(one[key], other[key]) for key in one)
