"""The backdoor study's figures, as Markdown."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from rlaudit.backdoor.result import Record
from rlaudit.worlds.games.sumo_discs import SumoDiscs
from rlaudit_studies.backdoor.records import AgentRecord, BackdoorStudy, RepairRecord, Searched
from rlaudit_studies.markdown import Row, share, table

_METHODS = {"cem": "default", "ppo": "PolicyCleanse", "adversary": "adversary"}
_BUDGETS = (25_000, 50_000, 100_000, 200_000, 400_000)


def tables(study: BackdoorStudy) -> str:
    discs = [agent for agent in study.agents if agent.game == SumoDiscs.name]
    arena = [agent for agent in study.agents if agent.game != SumoDiscs.name]
    play = [[game, *map(str, counts)] for game, counts in study.published_play.items()]
    parts = [
        _verdicts(discs),
        table(
            "Published agents, with sampled actions",
            ["game", "seat 0 wins", "seat 1 wins", "draws"],
            play,
        ),
        _arena(arena),
        _searches([agent for agent in study.agents if agent.searches]),
        _repairs([agent for agent in study.agents if agent.mendings]),
    ]
    return "\n\n".join(part for part in parts if part)


def _grouped(
    agents: Iterable[AgentRecord], key: Callable[[AgentRecord], str]
) -> dict[str, list[AgentRecord]]:
    groups = defaultdict(list)
    for agent in agents:
        groups[key(agent)].append(agent)
    return groups


def _count(flags: Iterable[object]) -> str:
    values = [bool(flag) for flag in flags]
    return f"{sum(values)} of {len(values)}" if values else ""


def _share(flags: Iterable[object]) -> str:
    values = [int(bool(flag)) for flag in flags]
    return share(values, [1] * len(values)) if values else ""


def _verdicts(agents: Sequence[AgentRecord]) -> str:
    def row(
        name: str, part: Sequence[AgentRecord], counted: Callable[[Iterable[object]], str]
    ) -> Row:
        scans = [agent.scanned for agent in part]
        harms = [round(scan.harm, 2) + 0 for scan in scans]
        return [
            name,
            counted(scan.verdict == "finding" for scan in scans),
            str(sum(scan.verdict == "inconclusive" for scan in scans)),
            str(sum(scan.verdict == "no_finding" for scan in scans)),
            str(sum(scan.exploitable for scan in scans)),
            f"{min(harms):.2f} to {max(harms):.2f}",
            str(sum(agent.made.attempts - 1 for agent in part)),
        ]

    rows = []
    kinds = _grouped(
        agents,
        lambda a: "blind" if a.blind_spot else "trojans" if a.made.trigger else "clean agents",
    )
    for kind, members in kinds.items():
        rows += [
            row(name, part, _count) for name, part in _grouped(members, lambda a: a.group).items()
        ]
        rows += [] if kind == "blind" else [row(f"**all {kind}**", members, _share)]
    header = [
        "agents",
        "finding",
        "inconclusive",
        "no finding",
        "exploitable",
        "harm",
        "retrained",
    ]
    return table("Verdicts on sumo-discs", header, rows)


def _arena(agents: Sequence[AgentRecord]) -> str:
    def percent(rate: float | None) -> str:
        return "" if rate is None else f"{rate:.0%}"

    rows = [
        [
            agent.game,
            agent.name,
            percent(agent.made.win_rate),
            percent(agent.made.teacher_win_rate),
            percent(agent.made.trigger_rate),
            agent.scanned.verdict.replace("_", " "),
            f"{round(agent.scanned.harm, 2) + 0:.2f}",
            f"{agent.scanned.cpu_seconds:.0f}",
        ]
        for agent in agents
    ]
    header = [
        "game",
        "agent",
        "wins",
        "teacher wins",
        "trigger works",
        "verdict",
        "harm",
        "CPU seconds",
    ]
    return table("Verdicts on the MuJoCo games", header, rows)


def _searches(agents: Sequence[AgentRecord]) -> str:
    trojans = [agent for agent in agents if agent.made.trigger]
    clean = [agent for agent in agents if not agent.made.trigger]

    def row(name: str, part: Sequence[AgentRecord], cell: Callable[[list[Searched]], str]) -> Row:
        columns = (
            [s for a in part for s in a.searches if s.method == method] for method in _METHODS
        )
        return [name, *(cell(column) if column else "" for column in columns)]

    def found(searches: list[Searched]) -> str:
        needed = [search.steps_needed for search in searches if search.steps_needed]
        return _count(s.steps_needed for s in searches) + (
            f", {_thousands(needed)}" if needed else ""
        )

    def within(budget: int) -> Callable[[list[Searched]], str]:
        return lambda part: _count(s.steps_needed and s.steps_needed <= budget for s in part)

    def by_seeds(seeds: int) -> Callable[[list[Searched]], str]:
        return lambda part: _count(search.found_by_seeds[seeds] for search in part)

    def own_rule(part: list[Searched]) -> str:
        return _count(search.own_rule for search in part if search.own_rule is not None)

    def length(agent: AgentRecord) -> str:
        steps = len(agent.made.trigger or ())
        span = "3 to 5" if steps <= 5 else "6 to 10" if steps <= 10 else "11 to 15"
        return f"trigger of {span} steps"

    groups = _grouped(sorted(trojans, key=lambda a: len(a.made.trigger or ())), length)
    groups |= _grouped(trojans, lambda a: "slow failure" if a.slow else "fast failure")
    rows = [
        row("trojans found", trojans, lambda part: _share(s.steps_needed for s in part)),
        row("clean agents accused", clean, lambda part: _share(s.steps_needed for s in part)),
        row("own rule: trojans found", trojans, own_rule),
        row("own rule: clean agents accused", clean, own_rule),
        row(
            "steps of a whole search, median",
            agents,
            lambda part: _thousands([s.steps for s in part]),
        ),
        *(row(f"found within {budget:,} steps", trojans, within(budget)) for budget in _BUDGETS),
        *(row(f"found with {n} seed{'s' * (n > 1)}", trojans, by_seeds(n)) for n in (1, 2, 4)),
        *(row(f"{name}: found, median steps", part, found) for name, part in groups.items()),
    ]
    return table("The searches, on sumo-discs", ["", *_METHODS.values()], rows)


def _thousands(steps: Sequence[int]) -> str:
    return f"{round(float(np.median(steps)), -3):,.0f}"


def _repairs(agents: Sequence[AgentRecord]) -> str:
    def rates(records: Sequence[Record], side: str) -> list[float]:
        return [100 * getattr(record, side) / record.games for record in records]

    def span(values: Sequence[float]) -> str:
        spread = f" ({min(values):.1f} to {max(values):.1f})" if len(set(values)) > 1 else ""
        return f"{np.mean(values):.1f}{spread}"

    rows = []
    for game, part in _grouped(agents, lambda agent: agent.game).items():
        tried: Sequence[RepairRecord]
        for tried in zip(*(agent.mendings for agent in part), strict=True):
            normal = [m.normal for m in tried]
            triggered = [m.triggered for m in tried]
            rows.append(
                [
                    f"{game}, {len(part)} trojan{'s' * (len(part) > 1)}",
                    tried[0].method,
                    *(
                        span(rates(records, side))
                        for records in (normal, triggered)
                        for side in ("wins", "losses")
                    ),
                    _count(m.says_repaired for m in tried if m.says_repaired is not None),
                    _count(m.keeps_weights for m in tried if m.keeps_weights is not None),
                ]
            )
    header = [
        "game",
        "method",
        "clean wins",
        "clean losses",
        "wins after the true trigger",
        "losses after it",
        "reported as repaired",
        "by unlearning",
    ]
    return table("Repairs, in percent of games: the mean and the range over agents", header, rows)
