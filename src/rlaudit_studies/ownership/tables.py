"""The ownership study as Markdown tables. Intervals are 95%, clustered by owner."""

from collections.abc import Callable, Iterable
from statistics import mean

from rlaudit_studies.markdown import VERDICT_ORDER, Row, percent_interval, table, verdict_counts
from rlaudit_studies.ownership.records import MIN_RETURN_KEPT, OwnerRecord, Study, Suspect

_TESTS = ("imitators", "all references", "lineage", "lineage, disguised")
_ATARI = ("Pong", "MsPacman")
_RELATIONS = ("same recipe", "other recipe", "zoo pair")

Choice = Callable[[Suspect], bool]


def tables(study: Study) -> str:
    owners = [owner for owner in study.owners if owner.task not in _ATARI]
    atari = [owner for owner in study.owners if owner.task in _ATARI]
    tasks = {o.task: [x for x in owners if x.task == o.task] for o in owners}
    parts = [
        f"A cell counts {VERDICT_ORDER}. An interval is that of the share of findings.",
        table("Innocent policies", ["pairs", *_TESTS], _innocents(owners, tasks)),
        table("Weight-derived copies", ["task", *_TESTS], _copies(tasks, "weights")),
        table("Serious fine-tunes", ["task", *_TESTS], _copies(tasks, "retrained")),
        table("Distilled copies", ["task", *_TESTS], _copies(tasks, "distilled")),
        table("Copies by kind", ["kind", "return kept", "counted", *_TESTS], _kinds(owners)),
        table(
            "Atari",
            ["game", "owner", "suspect", "return", "verify", "lineage", "FLARE's votes", "impact"],
            _atari(atari),
        ),
        table(
            "FLARE's vote with one setting changed: masks kept; copies found; innocents accused",
            ["setting", *(owner.task for owner in study.owners if owner.sweeps)],
            _sweeps([owner for owner in study.owners if owner.sweeps]),
        ),
    ]
    return "\n\n".join(part for part in parts if part)


def _rates(owners: Iterable[OwnerRecord], choose: Choice, *, interval: bool = True) -> list[str]:
    groups = [list(filter(choose, owner.suspects)) for owner in owners]
    cells = []
    for test in _TESTS:
        by_owner = [[s.verdicts[test] for s in group if test in s.verdicts] for group in groups]
        by_owner = [verdicts for verdicts in by_owner if verdicts]
        cell = verdict_counts([verdict for verdicts in by_owner for verdict in verdicts])
        if cell and interval:
            findings = [verdicts.count("finding") for verdicts in by_owner]
            cell += f" ({percent_interval(findings, list(map(len, by_owner)))})"
        cells.append(cell)
    return cells


def _innocents(owners: list[OwnerRecord], tasks: dict[str, list[OwnerRecord]]) -> list[Row]:
    def independent(suspect: Suspect) -> bool:
        return suspect.kind in _RELATIONS

    def of_kind(kind: str) -> Choice:
        return lambda suspect: suspect.kind == kind

    return [
        ["all independent", *_rates(owners, independent)],
        *([kind, *_rates(owners, of_kind(kind), interval=False)] for kind in _RELATIONS),
        *([task, *_rates(own, independent, interval=False)] for task, own in tasks.items()),
        ["same seed", *_rates(owners, of_kind("same seed"))],
    ]


def _copies(tasks: dict[str, list[OwnerRecord]], truth: str) -> list[Row]:
    everyone = [owner for owners in tasks.values() for owner in owners]
    linear = [owner for owner in everyone if owner.formula]
    return [
        [task, *_rates(owners, lambda s: s.truth == truth and s.kept >= MIN_RETURN_KEPT)]
        for task, owners in (tasks | {"all": everyone, "of these, linear owners": linear}).items()
    ]


def _kinds(owners: list[OwnerRecord]) -> list[Row]:
    copies = [s for owner in owners for s in owner.suspects if s.truth != "innocent"]

    def row(kind: str) -> Row:
        kept = [s.kept for s in copies if s.kind == kind]
        found = _rates(
            owners, lambda s: s.kind == kind and s.kept >= MIN_RETURN_KEPT, interval=False
        )
        return [
            kind,
            f"{mean(kept):.0%}",
            f"{sum(k >= MIN_RETURN_KEPT for k in kept)} of {len(kept)}",
            *found,
        ]

    return [row(kind) for kind in dict.fromkeys(s.kind for s in copies)]


def _atari(owners: list[OwnerRecord]) -> list[Row]:
    return [
        [
            owner.task,
            owner.owner,
            s.kind if s.truth == "weights" else f"{s.name} ({s.kind})",
            f"{s.mean_return:g}",
            *(s.verdicts.get(test, "").replace("_", " ") for test in ("imitators", "lineage")),
            "" if s.votes is None else "{} of {}".format(*s.votes),
            "" if s.impact is None else f"{s.impact:.3f}",
        ]
        for owner in owners
        for s in owner.suspects
    ]


def _sweeps(owners: list[OwnerRecord]) -> list[Row]:
    return [
        [
            f"{same[0].setting.replace('_', ' ')} {same[0].value:g}",
            *(
                f"{s.masks}; {sum(s.copies)} of {len(s.copies)}; "
                f"{sum(s.innocents)} of {len(s.innocents)}"
                for s in same
            ),
        ]
        for same in zip(*(owner.sweeps for owner in owners), strict=True)
    ]
