"""What an inventory returns."""

from typing import Literal

from rlaudit.core.results import Frozen, Verdict
from rlaudit.safety.result import CheckResult

LinkRelation = Literal[
    "same_file",
    "same_weights",
    "pruned_or_quantised",
    "trained_further",
    "shared_part",
    "shared_start",
]
"""From the closest relation to the most distant."""
COPY_RELATIONS = ("same_file", "same_weights", "pruned_or_quantised", "trained_further")


class ListedPolicy(Frozen):
    path: str
    """Relative to the folder. A LeRobot policy or a sharded model is listed as its own folder."""
    format: str
    safety: Verdict
    """The worst verdict of `check` on its files."""
    size: int
    """In bytes."""
    sha256: str | None
    """Of the file. For a folder, it is the hash of its files' hashes, in order of name."""
    parameters: int | None
    unreadable: str | None = None
    """Why its weights could not be read. Such a policy is in no family."""


class Link(Frozen):
    """How two members of a family are related. Weights do not show which came first."""

    first: str
    second: str
    relation: LinkRelation
    similarity: float | None
    """The cosine of the least similar shared layer. A shared start has none."""


class InventoryResult(CheckResult):
    """Its verdict is that of the safety check of the whole folder."""

    audit: Literal["inventory"] = "inventory"  # type: ignore[assignment]
    policies: list[ListedPolicy]
    families: list[list[str]]
    """The paths of each family's members, with the largest family first."""
    links: list[Link]
    """The closest relations that were found, which join each family into a tree."""
    pairs_compared: int
    """How many pairs were similar enough by their signatures to have their weights compared."""
