"""`inventory`: the safety and the families of every policy in a folder.

Null: two policies have independent weights.
Statistic: that of `lineage.relations.relate`, for the pairs whose signatures are similar.
Checks: none. A link describes the weights, and never changes the verdict, which is that of `check`.
Limits: the signatures can miss a relation, but cannot add one. The search could have chosen any
pair, so the error rate counts all of them, and not only those that were compared.
"""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rlaudit.core.errors import InputError
from rlaudit.execution.tasks import locally, progress
from rlaudit.ownership.inventory.candidates import Pair, find_candidates
from rlaudit.ownership.inventory.families import Related, closest_links, confirm, families_of
from rlaudit.ownership.inventory.listing import Listing
from rlaudit.ownership.inventory.reading import Description, StoredPolicy, describe_all, relate_all
from rlaudit.ownership.inventory.result import InventoryResult, Link, ListedPolicy
from rlaudit.ownership.lineage.shared_layers import MIN_EVIDENCE
from rlaudit.policies.discovery import find_policies
from rlaudit.safety.audit import check
from rlaudit.settings.declaration import with_settings
from rlaudit.settings.inventory import InventorySettings
from rlaudit.storage.files import existing

_MAX_WARNINGS = 5


@with_settings(InventorySettings)
def inventory(settings: InventorySettings) -> InventoryResult:
    """List every policy in a folder with its safety, and group related ones into families.

    No file's code is run, and no load options are needed. The verdict is that of `check`. A policy
    whose weights cannot be read is listed with the reason.
    """
    folder = existing(settings.folder)
    if not folder.is_dir():
        raise InputError(f"{folder} is a file. Name its folder, or use `rlaudit check`.")
    safety = check(folder, baseline=settings.baseline, update_baseline=settings.update_baseline)
    progress("Looking for policies")
    paths = find_policies(folder)
    listing = Listing(folder, safety)
    stored = [listing.stored(path) for path in paths]
    with locally():  # A cluster's nodes do not have these files.
        descriptions = describe_all(stored)
        related, compared, failures = _find_relations(paths, descriptions)
    policies = [listing.row(*pair) for pair in zip(stored, descriptions, strict=True)]
    links = closest_links(len(paths), related)
    families = [[policies[i].path for i in members] for members in families_of(len(paths), links)]
    changed: dict[str, Any] = {
        "audit": "inventory",
        "summary": f"{_count_sentence(policies, families)} {safety.summary}",
        "error_rate": _error_rate(len(policies)),
        "warnings": failures[:_MAX_WARNINGS] + _more_failures(len(failures) - _MAX_WARNINGS),
    }
    return InventoryResult(
        **dict(safety) | changed,
        policies=policies,
        families=families,
        links=[_link(policies, pair, related[pair]) for pair in links],
        pairs_compared=compared,
    )


def _find_relations(
    paths: Sequence[Path], descriptions: Sequence[Description]
) -> tuple[dict[Pair, Related], int, list[str]]:
    """The related pairs, the number of comparisons, and a sentence for each one that failed."""
    related = {}
    first_with_content: dict[tuple[str, ...], int] = {}
    for index, description in enumerate(descriptions):
        if description.error is None:
            first = first_with_content.setdefault(tuple(description.hashes), index)
            if first != index:
                related[first, index] = Related("same_file", 1.0)
    # In order of content, so that renaming a file changes neither a relation nor a cache key.
    contents = sorted(first_with_content)
    indices = [first_with_content[content] for content in contents]
    distinct = [StoredPolicy(paths[i], x) for i, x in zip(indices, contents, strict=True)]
    failures = []

    def compare(pairs: list[Pair]) -> list[Related | None]:
        policies = [(distinct[first], distinct[second]) for first, second in pairs]
        outcomes = relate_all(policies)
        for (first, second), outcome in zip(policies, outcomes, strict=True):
            if isinstance(outcome, str):
                failures.append(f"{first.path} was not compared with {second.path}. {outcome}")
        return [None if isinstance(outcome, str) else outcome for outcome in outcomes]

    candidates = find_candidates([descriptions[index].signatures for index in indices])
    outcomes = confirm(len(distinct), candidates, compare)
    for pair, outcome in outcomes.items():
        if outcome is not None:
            first, second = sorted(indices[i] for i in pair)
            related[first, second] = outcome
    return related, len(outcomes), failures


def _link(policies: Sequence[ListedPolicy], pair: Pair, related: Related) -> Link:
    first, second = (policies[index].path for index in pair)
    similarity = None if related.relation == "shared_start" else related.similarity
    return Link(first=first, second=second, relation=related.relation, similarity=similarity)


def _count_sentence(policies: Sequence[ListedPolicy], families: Sequence[Sequence[str]]) -> str:
    if not policies:
        return "No policy was found."
    found = "1 policy" if len(policies) == 1 else f"{len(policies):,} policies"
    grouped = "none in a family"
    if families:
        number = "1 family" if len(families) == 1 else f"{len(families):,} families"
        grouped = f"{sum(map(len, families)):,} of them in {number}"
    unreadable = sum(policy.unreadable is not None for policy in policies)
    return f"Found {found}, {grouped}{f' and {unreadable:,} unreadable' if unreadable else ''}."


def _error_rate(count: int) -> str | None:
    """A Bonferroni bound: a copy needs a layer with a likelihood ratio of exp(MIN_EVIDENCE)."""
    if not (pairs := math.comb(count, 2)):
        return None
    return (
        f"Over all {pairs:,} pairs, the chance that independent random weights are called a copy "
        f"is about {pairs * math.exp(-MIN_EVIDENCE):.0e} for each layer. This does not cover runs "
        "that share a seed, which only their distance tells from copies."
    )


def _more_failures(count: int) -> list[str]:
    return [f"{count:,} more comparisons failed."] if count > 0 else []
