"""The text of an inventory."""

from collections import Counter, defaultdict
from dataclasses import replace

from rlaudit.ownership.inventory.result import InventoryResult, Link, ListedPolicy
from rlaudit.reports.view import Row, Table, View, abbreviated, counted, verdict_text
from rlaudit.reports.views import check

RELATIONS = {
    "same_file": "the same file",
    "same_weights": "the same weights",
    "pruned_or_quantised": "pruned or quantised",
    "trained_further": "trained further",
    "shared_part": "a shared part",
    "shared_start": "only a shared start",
}
# These limits keep the default output within two screens, for any folder.
_MAX_POLICIES = 12
_MAX_PROBLEMS = 6
_MAX_UNREADABLE = 4
_MAX_FAMILIES = 12
_MAX_LINKS = 3
_HASH_DIGITS = 12
_FAMILY_LIMITS = (
    "Families rest on weights alone. They do not show which policy came first, or whether a shared "
    "part is public, and they miss distilled copies. Test a pair with `rlaudit lineage`."
)


def view(result: InventoryResult) -> View:
    safety = check.view(result)
    unreadable = [
        ("Unreadable", f"{x.path}: {x.unreadable}") for x in result.policies if x.unreadable
    ]
    families = links_by_family(result)
    brief = [
        *_overview_rows(result.policies),
        *_first_rows(check.grouped_problem_rows(result), _MAX_PROBLEMS),
        *_first_rows(unreadable, _MAX_UNREADABLE),
    ]
    for number, links in enumerate(families[:_MAX_FAMILIES], 1):
        brief += _family_rows(number, links)
    if len(families) > _MAX_FAMILIES:
        brief.append(("Families", f"and {len(families) - _MAX_FAMILIES:,} more"))
    limits = [("Limits", _FAMILY_LIMITS)] if len(result.policies) > 1 else []
    search = [("Compared", f"{counted(result.pairs_compared, 'pair')} with similar signatures")]
    if result.error_rate:
        search.append(("Error rate", result.error_rate))
    tables = (_policy_table(result), _link_table(families))
    return replace(
        safety,
        title="Inventory",
        brief=brief + limits,
        full=[*unreadable, *safety.full, *limits, *search],
        tables=[table for table in tables if table.rows],
    )


def links_by_family(result: InventoryResult) -> list[list[Link]]:
    numbers = _family_numbers(result)
    links = defaultdict[int, list[Link]](list)
    for link in result.links:
        links[numbers[link.first]].append(link)
    return [links[number] for number in sorted(links)]


def _family_numbers(result: InventoryResult) -> dict[str, int]:
    return {path: number for number, paths in enumerate(result.families, 1) for path in paths}


def _overview_rows(policies: list[ListedPolicy]) -> list[Row]:
    if len(policies) <= _MAX_POLICIES:
        return [("Policy", f"{x.path}: {', '.join(filter(None, _cells(x)))}") for x in policies]
    return [("Formats", check.tally(policy.format for policy in policies))]


def _first_rows(rows: list[Row], limit: int) -> list[Row]:
    if len(rows) <= limit:
        return rows
    return [*rows[:limit], (rows[limit][0], f"and {len(rows) - limit:,} more")]


def _family_rows(number: int, links: list[Link]) -> list[Row]:
    label = f"Family {number}"
    if len(links) <= _MAX_LINKS:
        return [(label, f"{x.first} and {x.second}: {RELATIONS[x.relation]}") for x in links]
    members = sorted({path for link in links for path in (link.first, link.second)})
    counts = Counter(RELATIONS[link.relation] for link in links)
    tally = ", ".join(f"{relation} ({count:,})" for relation, count in counts.items())
    return [(label, f"{abbreviated(members, 2)}: {tally}")]


def _policy_table(result: InventoryResult) -> Table:
    numbers = _family_numbers(result)
    policies = sorted(result.policies, key=lambda policy: policy.safety)  # Findings come first.
    rows = [(x.path, *_cells(x), str(numbers.get(x.path, ""))) for x in policies]
    return Table("Policies", ("Policy", "Format", "Size", "SHA-256", "Safety", "Family"), rows)


def _link_table(families: list[list[Link]]) -> Table:
    rows = [
        (x.first, x.second, RELATIONS[x.relation], _similarity_text(x), str(number))
        for number, links in enumerate(families, 1)
        for x in links
    ]
    return Table("Relations", ("Policy", "Relative", "Relation", "Similarity", "Family"), rows)


def _cells(policy: ListedPolicy) -> tuple[str, ...]:
    digest = (policy.sha256 or "")[:_HASH_DIGITS]
    return policy.format, _size_text(policy.size), digest, verdict_text(policy.safety)


def _similarity_text(link: Link) -> str:
    return "" if link.similarity is None else f"{link.similarity:.4f}"


def _size_text(size: int) -> str:
    for unit, factor in (("GB", 10**9), ("MB", 10**6), ("kB", 10**3)):
        if size >= factor:
            return f"{size / factor:,.1f} {unit}"
    return counted(size, "byte")
