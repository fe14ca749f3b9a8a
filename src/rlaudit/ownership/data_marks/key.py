"""The secret key to a data set's watermarks."""

import hashlib
import json
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from rlaudit.core.results import Input
from rlaudit.ownership.data_marks.design import DataDesign
from rlaudit.ownership.marks.key import Key, Ledger, Terms
from rlaudit.ownership.marks.result import CodeName
from rlaudit.settings.declaration import settings_of
from rlaudit.settings.tables import TableOptions
from rlaudit.storage.store import Record
from rlaudit.trajectories.writing.stored import StoredData

CODE_DIMENSIONS = 4096
_DESIGN_ARRAYS = ("lengths", "deviations", "decimals")
_TEXT_OPTIONS = {setting.name for setting in settings_of(TableOptions)} - {"preprocess"}
"""The options that a key may hold. It is an untrusted file, so it can never name code."""


@dataclass(frozen=True, eq=False, repr=False)
class DataKey(Key):
    """It holds the digest of the unmarked data, and none of the data itself."""

    KIND = "data marks key"
    FORMAT = 1

    @classmethod
    def of(cls, terms: Terms, design: DataDesign, data: StoredData) -> "DataKey":
        header = {
            "terms": terms.model_dump(mode="json"),
            "spacing": design.spacing,
            "read_with": table_options(data),
        }
        arrays = {name: getattr(design, name) for name in _DESIGN_ARRAYS}
        name = data.episodes.name
        source = Input(role="owner", name=name, sha256=data.digest)
        return cls(Record(header, arrays), Ledger(name=name, inputs=[source], warnings=[]))

    @property
    def shapes(self) -> dict[CodeName, tuple[int, ...]]:
        return {"data": (CODE_DIMENSIONS,)}

    @cached_property
    def design(self) -> DataDesign:
        lengths, deviations, decimals = (self.committed.arrays[name] for name in _DESIGN_ARRAYS)
        return DataDesign(lengths, self.committed.header["spacing"], deviations, decimals)

    @property
    def read_with(self) -> dict[str, Any]:
        """The table options that the data was read with when it was watermarked."""
        return dict(self.committed.header["read_with"])

    def validate(self) -> None:
        super().validate()
        design = self.design
        if not (isinstance(design.spacing, int) and design.spacing > 0 and len(design.marked)):
            raise ValueError("it describes no watermark")
        if not self.read_with.keys() <= _TEXT_OPTIONS:
            raise ValueError("it holds an unknown option")

    def fits(self, data: StoredData) -> bool:
        """Whether `data` is what the key was made for, with the same actions in the same order."""
        return (
            self.terms.owner == data_digest(data)
            and np.array_equal(self.design.lengths, [len(x) for x in data.episodes])
            and self.design.deviations.shape == data.actions.shape[1:]
        )


def data_digest(data: StoredData) -> str:
    """Of its files, and of the actions that the table options select from them."""
    state = hashlib.sha256(json.dumps([data.digest, [len(x) for x in data.episodes]]).encode())
    state.update(data.actions.astype("<f8").tobytes())
    return state.hexdigest()


def table_options(data: StoredData) -> dict[str, Any]:
    """As they come back from JSON."""
    options = {k: v for k, v in data.episodes.read_with.items() if k in _TEXT_OPTIONS}
    return dict(json.loads(json.dumps(options, default=str)))
