"""What the study of watermarked data sets keeps of each case."""

from typing import Literal

from pydantic import Field

from rlaudit.core.results import Frozen, Measurement, Result, Verdict


class DataTrace(Frozen):
    suspect: str
    """The kind of suspect, as the tables name it."""
    innocent: bool
    verdict: Verdict
    traced: bool
    """Whether a licensee whose copy was used is named."""
    innocent_named: bool
    innocent_slot_matched: bool
    """Whether any slot matches whose copy was not used, with or without a licensee."""
    z: float | None
    """The used copy's cosine in standard errors of chance. About 4.3 names a licensee."""


class DataCaseRecord(Result):
    """All traces under one key."""

    kind: Literal["data marks case"] = "data marks case"
    traces: list[DataTrace]
    task: str | None = None
    marked_returns: list[float] = Field(default_factory=list)
    unmarked_returns: list[float] = Field(default_factory=list)
    """Of two clones with one seed, from the same initial states."""
    seconds: float = 0.0


class DataMarksStudy(Measurement):
    kind: Literal["data marks study"] = "data marks study"
    alpha: float
    cases: list[DataCaseRecord]
