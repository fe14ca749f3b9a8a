"""`rlaudit bench inventory`: what the command finds in a folder, and what that costs."""

import math
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Literal, get_args

from scipy.cluster.hierarchy import DisjointSet

from rlaudit.core.results import Frozen, Measurement, Result
from rlaudit.execution.context import current
from rlaudit.ownership.inventory.result import COPY_RELATIONS, InventoryResult, Link, LinkRelation
from rlaudit.storage.outputs import make_folder
from rlaudit_studies.inventory.registry import CHANGES, Planted, generate
from rlaudit_studies.markdown import table
from rlaudit_studies.resuming import check_tasks, kept
from rlaudit_studies.speed.clocks import run_python
from rlaudit_studies.speed.records import Time

SIZES = ("300", "1000", "10000")
_DEFAULT_SIZES = {"quick": ["1000"], "full": ["1000", "10000"]}


class Outcome(Frozen):
    """Of the planted relatives of one kind."""

    planted: int
    found: int
    """In their founder's family."""
    described_rightly: int


class Run(Result):
    """One inventory of one folder."""

    name: str
    policies: int
    pairs_compared: int
    first: Time
    second: Time
    """The same command again, with the cache that the first filled."""
    peak_bytes: int | None
    terminal_rows: int
    """At 100 columns."""
    links: list[Link] = []  # noqa: RUF012
    outcomes: dict[str, Outcome] = {}  # noqa: RUF012
    false_copies: int | None = None
    false_links: int | None = None
    """Links of any kind between policies that have different founders."""


class InventoryStudy(Measurement):
    kind: Literal["inventory study"] = "inventory study"
    runs: list[Run]


def run_study(
    out: Path, tasks: Sequence[str], zoo: Path | None, size: Literal["quick", "full"], seed: int
) -> InventoryStudy:
    """Each task is a number of generated policies. `zoo` may be any folder of real ones."""
    check_tasks(tasks, SIZES)
    folder = make_folder(out / "inventory")
    runs = [] if zoo is None else [_real_run(zoo.absolute())]
    for count in map(int, tasks or _DEFAULT_SIZES[size]):
        settings = (count, seed, current().workers)
        runs.append(kept(folder, str(count), settings, Run, lambda n=count: _planted_run(n, seed)))  # type: ignore[misc]
    return InventoryStudy(runs=runs, warnings=[], inputs=[], settings={"size": size}, seed=seed)


def _real_run(folder: Path) -> Run:
    result, run = _timed_inventory(folder, "real")
    return run.model_copy(update={"links": result.links})


def _planted_run(count: int, seed: int) -> Run:
    with tempfile.TemporaryDirectory() as name:
        planted = generate(Path(name), count, seed)
        result, run = _timed_inventory(Path(name), "generated")
    return run.model_copy(update=score(result, planted))


def _timed_inventory(folder: Path, name: str) -> tuple[InventoryResult, Run]:
    with tempfile.TemporaryDirectory() as cache:
        workers = ("--workers", current().workers) if current().workers else ()
        command = ("-m", "rlaudit", "inventory", folder, "--cache", cache, *workers)
        first = run_python((*command, "--json"), folder=folder, memory=True)
        second = run_python(command, folder=folder)
    result = InventoryResult.model_validate_json(first.outputs[0])
    return result, Run(
        name=name,
        policies=len(result.policies),
        pairs_compared=result.pairs_compared,
        first=first.time,
        second=second.time,
        peak_bytes=first.peak_bytes,
        terminal_rows=sum(math.ceil(len(x) / 100) for x in second.outputs[0].splitlines()),
    )


def score(result: InventoryResult, planted: Sequence[Planted]) -> dict[str, object]:
    """The fields of a `Run` that compare the result with the truth."""
    truth = {policy.path: policy for policy in planted}
    false_copies = false_links = 0
    for link in result.links:
        ends = truth[link.first], truth[link.second]
        is_related = ends[0].founder == ends[1].founder
        is_copy = is_related and all(x.relation in ("", *COPY_RELATIONS) for x in ends)
        false_links += not is_related
        false_copies += link.relation in COPY_RELATIONS and not is_copy
    reported = _relations_to_founders(result.links, planted)
    outcomes = {}
    for change in CHANGES:
        relatives = [x for x in planted if x.change == change]
        outcomes[change] = Outcome(
            planted=len(relatives),
            found=sum(x.path in reported for x in relatives),
            described_rightly=sum(reported.get(x.path) == x.relation for x in relatives),
        )
    return {"outcomes": outcomes, "false_copies": false_copies, "false_links": false_links}


def _relations_to_founders(links: Sequence[Link], planted: Sequence[Planted]) -> dict[str, str]:
    """For each policy that is joined to its founder, the most distant relation on the way."""
    joined = DisjointSet(policy.path for policy in planted)
    reported: dict[str, str] = {}
    for relation in get_args(LinkRelation):
        for link in links:
            if link.relation == relation:
                joined.merge(link.first, link.second)
        for policy in planted:
            if joined.connected(policy.path, policy.founder):
                reported.setdefault(policy.path, relation)
    return reported


def tables(study: InventoryStudy) -> str:
    header = (
        "policies",
        "pairs compared",
        "false copies",
        "false links",
        "seconds",
        "CPU seconds",
        "CPU seconds, cached",
        "peak MB",
        "terminal rows",
    )
    parts = [table("Inventories", header, [_cost_row(run) for run in study.runs])]
    for run in study.runs:
        links = [(x.first, x.second, x.relation) for x in run.links]
        parts.append(table("Relations among real files", ("policy", "relative", "relation"), links))
        rows = [(name, *(f"{count:,}" for _, count in x)) for name, x in run.outcomes.items()]
        title = f"Planted relatives among {run.policies:,} policies"
        parts.append(table(title, ("relative", "planted", "found", "described rightly"), rows))
    return "\n\n".join(filter(None, parts))


def _cost_row(run: Run) -> list[str]:
    figures = (
        run.pairs_compared,
        run.false_copies,
        run.false_links,
        run.first.seconds,
        run.first.cpu_seconds,
        run.second.cpu_seconds,
        run.peak_bytes and run.peak_bytes / 1e6,
        run.terminal_rows,
    )
    return [f"{run.policies:,} {run.name}", *("" if x is None else f"{x:,.0f}" for x in figures)]
