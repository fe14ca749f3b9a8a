"""The secret key to the watermarks of a LeRobot policy."""

import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from rlaudit.core.errors import InputError
from rlaudit.ownership.folder_marks.behaviour import BehaviourDesign, Queries
from rlaudit.ownership.folder_marks.weight_code import MarkedRows, RowCode
from rlaudit.ownership.marks.basis import MAX_DIRECTIONS, Basis
from rlaudit.ownership.marks.key import Key, Ledger, Terms
from rlaudit.ownership.marks.result import CodeName
from rlaudit.ownership.marks.selection import CONTINUOUS_STRENGTHS
from rlaudit.ownership.marks.weight_code import WEIGHT_CODE_DIMENSIONS
from rlaudit.policies.lerobot.loading import load_lerobot
from rlaudit.policies.lerobot.policy import LeRobotPolicy
from rlaudit.policies.spaces import Array
from rlaudit.storage.store import MAX_BYTES, Record
from rlaudit.storage.tensor_files import file_beside

NOISE_PER_STRENGTH = 0.25
"""The relative change of each weight matrix, as a multiple of a copy's strength. For a faint copy
that is 0.025%, about what rounding to float16 does."""
MAX_NOISE = 0.002
"""The limit on that change, which keeps it from drowning the behaviour code."""


@dataclass(frozen=True, eq=False, repr=False)
class FolderKey(Key):
    """It holds the whole unmarked policy only if that is needed, to trace a recording."""

    KIND = "folder marks key"
    FORMAT = 1

    @classmethod
    def of(
        cls,
        terms: Terms,
        ledger: Ledger,
        tensors: Sequence[MarkedRows],
        queries: Queries,
        behaviour: BehaviourDesign | None,
        files: Sequence[Path],
    ) -> "FolderKey":
        header = {
            "terms": terms.model_dump(mode="json"),
            "tensors": [[tensor.name, tensor.dtype, tensor.units] for tensor in tensors],
            "last_layer": behaviour and behaviour.layer,
        }
        arrays = {f"queries/{name}": values for name, values in queries.items()}
        for index, tensor in enumerate(tensors):
            arrays |= {f"rows/{index}": tensor.rows, f"values/{index}": tensor.values}
        if behaviour is not None:
            if sum(file.stat().st_size for file in files) > MAX_BYTES // 2:
                raise InputError(
                    f"{ledger.name} is over the {MAX_BYTES // 2**21} MB that a key can hold. Leave "
                    "out --states, to watermark its weights alone."
                )
            arrays |= {f"basis/{name}": x for name, x in vars(behaviour.basis).items()}
            arrays |= {"response/actions": behaviour.actions, "response/values": behaviour.values}
            arrays |= {f"network/{file.name}": np.fromfile(file, np.uint8) for file in files}
        return cls(Record(header, {k: np.asarray(x, order="C") for k, x in arrays.items()}), ledger)

    @cached_property
    def tensors(self) -> list[MarkedRows]:
        arrays = self.committed.arrays
        return [
            MarkedRows(name, dtype, int(units), arrays[f"rows/{index}"], arrays[f"values/{index}"])
            for index, (name, dtype, units) in enumerate(self.committed.header["tensors"])
        ]

    @property
    def queries(self) -> Queries:
        """Empty if the policy was watermarked without being run."""
        return self._arrays("queries")

    @cached_property
    def behaviour(self) -> BehaviourDesign | None:
        layer = self.committed.header["last_layer"]
        if layer is None:
            return None
        basis = Basis(**self._arrays("basis"))
        return BehaviourDesign(str(layer), basis, **self._arrays("response"))

    @cached_property
    def weight_code(self) -> RowCode:
        return RowCode(self.tensors, self.codebook)

    @property
    def shapes(self) -> dict[CodeName, tuple[int, ...]]:
        weights: dict[CodeName, tuple[int, ...]] = {"weights": (WEIGHT_CODE_DIMENSIONS,)}
        return {"behaviour": self.behaviour.basis.shape, **weights} if self.behaviour else weights

    @property
    def faint_scale(self) -> float:
        return min(1.0, round(CONTINUOUS_STRENGTHS.faint / self.terms.strength, 6))

    def weight_noise(self, scale: float) -> float:
        """The relative change of each weight matrix, in a copy of this scale."""
        return min(MAX_NOISE, NOISE_PER_STRENGTH * self.terms.strength * scale)

    def weight_estimate(self, suspect_rows: Mapping[MarkedRows, Array]) -> Array:
        return self.weight_code.estimate(suspect_rows, self.weight_noise(self.faint_scale))

    def unmarked_policy(self) -> LeRobotPolicy:
        """It is loaded with the same checks as any other folder, since a key is untrusted."""
        with tempfile.TemporaryDirectory() as folder:
            for name, content in self._arrays("network").items():
                content.tofile(file_beside(Path(folder, "key"), name))
            try:
                policy = load_lerobot(Path(folder))
            except InputError as error:
                raise InputError(str(error).replace(folder, "the key's policy")) from error
        policy.origin = policy.origin.model_copy(update={"name": self.ledger.name, "files": {}})
        return policy

    def validate(self) -> None:
        super().validate()
        if not (self.tensors and self.terms.strength > 0):
            raise ValueError("it describes no watermark")
        for tensor in self.tensors:
            rows = tensor.rows
            fits = tensor.values.ndim == 2 and rows.shape == tensor.values.shape[:1]
            in_range = rows.dtype.kind == "i" and 0 <= rows.min() <= rows.max() < tensor.units
            if not (fits and in_range and tensor.values.any()):
                raise ValueError("its rows do not fit its tensors")
        if behaviour := self.behaviour:
            basis = behaviour.basis
            counts = {len(x) for x in (*self.queries.values(), behaviour.actions, behaviour.values)}
            if len(counts) > 1 or not self.queries or not 0 < basis.shape[0] <= MAX_DIRECTIONS:
                raise ValueError("its basis directions do not fit its queries")
            behaviour.changes(np.zeros(basis.shape))
            behaviour.response(1).marked_actions(basis, np.zeros(basis.shape))

    def _arrays(self, group: str) -> dict[str, Array]:
        prefix = f"{group}/"
        arrays = sorted(self.committed.arrays.items())
        return {name.removeprefix(prefix): x for name, x in arrays if name.startswith(prefix)}
