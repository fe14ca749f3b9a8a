"""What `mark` returns."""

from typing import Literal

from pydantic import Field

from rlaudit.core.results import Frozen, Input, Result

CodeName = Literal["behaviour", "weights", "distant", "data"]
"""Only format 3 keys have a distant code, which acts on out-of-distribution states."""
Acceptance = Literal["tested", "faint", "unchecked"]


class LicensedCopy(Frozen):
    """One licensee's copy, and what its watermark costs."""

    licensee: str
    slot: int
    file: str
    """The name of its file in the output folder."""
    sha256: str | None = None
    """The hash of that file as it was first issued. It never changes once it is set."""
    other_files: dict[str, str] = Field(default_factory=dict)
    """The SHA-256 of each file that was issued with it, such as ONNX external data."""
    reissues: list[dict[str, str]] = Field(default_factory=list)
    """For each later issue whose bytes differed, the SHA-256 of each of its files."""
    draw: int = 0
    """Which of its slot's candidate codes it carries."""
    scale: float = 1.0
    """The strength of its watermark, as a multiple of the key's strength."""
    accepted_as: Acceptance | None = None
    """Why its cost was accepted: it passed the non-inferiority test, its watermark is too faint to
    matter, or the user passed `unchecked`. None for a copy from an earlier release."""
    traced_by: list[CodeName] = Field(default_factory=list)
    """The codes that identified it when it was read back from disk."""
    actions_moved: float | None = None
    """The RMS change of the actions over their standard deviation, or the share that changed."""
    unusual_actions_moved: float | None = None
    """The same, in states that are spread three times as widely."""
    return_kept: float | None = None
    """Its return over the owner's, from the same initial states. None without a simulator."""
    return_error: float | None = None
    """The standard error of `return_kept`."""
    episodes: int = 0
    """How many episodes `return_kept` and the counts of early endings come from."""
    early_endings: int | None = None
    """How many of those episodes ended in a failure, such as a fall."""
    owner_early_endings: int | None = None

    @property
    def issues(self) -> list[dict[str, str]]:
        """The SHA-256 of each file, for every form in which this copy was issued."""
        if self.sha256 is None:
            return []
        return [{self.file: self.sha256, **self.other_files}, *self.reissues]


class RejectedCopy(Frozen):
    """A copy that was not written, because it failed the acceptance test."""

    licensee: str
    reason: str


class MarkResult(Result):
    """The facts about a key and its copies. Only the commitment is meant for the public."""

    kind: Literal["marks"] = "marks"
    summary: str
    commitment: str | None
    """None if every copy of a new key was rejected, in which case the key is not saved."""
    beacon_source: str | None
    slots: int
    free_slots: int
    codes: list[CodeName]
    discrete: bool
    copies: list[LicensedCopy]
    """The copies that this call wrote, or every copy if a key is inspected."""
    rejected: list[RejectedCopy] = Field(default_factory=list)
    warnings: list[str]
    inputs: list[Input]
