"""What the ownership audits return."""

from typing import Literal

from pydantic import Field

from rlaudit.core.results import AuditResult, Frozen, Input, Result, Verdict

Source = Literal["actions", "weights"]
ERROR_RATE = (
    "Alpha is not a guaranteed error rate here. The p-value is approximate, and false findings are "
    "kept rare by fixed thresholds that were set on simulated innocent policies."
)


def common_seed_warning(owner: str) -> str:
    return (
        f"{owner} was trained from a seed that others may use. Someone who ran much the same code "
        "with that seed would get much the same policy, without copying it."
    )


class KeyFacts(Result):
    """The description of a key that is safe to publish."""

    kind: Literal["key"] = "key"
    summary: str
    digest: str | None
    env: str | None
    """None if the key was made from a log."""
    imitators: int
    references: int
    flare_note: str
    warnings: list[str]
    inputs: list[Input]


class Comparison(Frozen):
    """One score of the suspect, against the same score of each reference."""

    claim: Literal["copy", "distillation"]
    references: Literal["imitators", "independent"]
    score: float
    reference_scores: list[float]
    bar: float
    """The minimum effect size: a finding needs a score above this."""
    method: Literal["rank", "student-t"]
    p_value: float
    """Before any correction for multiple tests."""


class FlareVote(Frozen):
    """The paper's rule. It has no error rate, so it never decides the verdict."""

    agreements: list[float | None]
    """For each mask; None if the episode ended before its window."""
    votes: int
    impact: float | None
    """The share of the suspect's return, above a random policy's, that the masks cost."""

    @property
    def says_copy(self) -> bool:
        return 2 * self.votes > len(self.agreements)


class VerifyResult(AuditResult):
    audit: Literal["ownership"] = "ownership"
    digest: str | None
    fresh_probes: bool
    """Whether the probes and references were drawn from the verifier's seed."""
    comparisons: list[Comparison]
    weights: str | None = None
    """What the weights show. None if those of either policy cannot be seen."""
    decided_by: list[Source] = Field(default_factory=list)
    """For a finding: the kinds of evidence that would each have given it alone."""
    flare: FlareVote | None
    flare_note: str
    """How the masks were made, or why there is no vote. Empty on vectors with no masks."""


class SharedUpdate(Frozen):
    """What the suspect holds of the owner's training since a base."""

    kept: float
    """The share of the owner's update: 1 for a copy."""
    error: float
    """The standard error of that."""
    further: float
    """The suspect's distance from the owner, over the owner's from the base."""
    plainly_further: float
    """The same, before whitening."""


class Part(Frozen):
    """One of the owner's top-level modules, such as its backbone."""

    name: str
    layers: int
    shared: int
    """How many of its layers the suspect shares."""
    in_base: int
    """How many descend from the base."""
    similarity: float
    """The median over its layers."""


class LineageResult(AuditResult):
    audit: Literal["lineage"] = "lineage"
    same_order_p_value: float | None = None
    any_order_p_value: float | None = None
    similarities: tuple[float, ...] = ()
    """The cosine similarity of each layer's weights, once the hidden units are matched."""
    parts: tuple[Part, ...] = ()
    needed_similarity: float | None = None
    drift: float | None = None
    """The suspect's distance from the owner, as a share of how far training moved the owner."""
    allowed_drift: float | None = None
    update: SharedUpdate | None = None


class SearchEntry(Frozen):
    """One policy of a folder that was searched."""

    path: str
    """Relative to the folder."""
    outcome: Verdict | Literal["incomparable", "unreadable"]
    summary: str
    p_value: float | None = None
    """Corrected for the number of policies."""


class LineageSearchResult(AuditResult):
    audit: Literal["lineage_search"] = "lineage_search"
    alpha_each: float
    policies: list[SearchEntry]
