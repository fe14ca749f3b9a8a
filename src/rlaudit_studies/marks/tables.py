"""The watermark study, as Markdown."""

from collections.abc import Sequence
from statistics import fmean

from rlaudit_studies.markdown import table
from rlaudit_studies.marks.motion_tables import motion_tables
from rlaudit_studies.marks.records import Group, MarksStudy, Suspect, outcome_counts
from rlaudit_studies.marks.walker_tables import walker_tables

MIN_WORKING_RETURN = 0.9
"""A thief that keeps less of the return than this has not stolen a working policy."""


def tables(study: MarksStudy) -> str:
    parts = [_tracing_tables(study)] if study.groups else []
    if study.walkers:
        parts.append(walker_tables(study.walkers))
    if study.motion:
        parts.append(motion_tables(study.motion, study.alpha))
    return "\n\n".join(parts)


def _tracing_tables(study: MarksStudy) -> str:
    tasks = list(dict.fromkeys(group.task for group in study.groups))
    kinds: dict[str, list[Sequence[Suspect]]] = {}
    for kind in dict.fromkeys(group.kind for group in study.groups):
        found = {x.task: x.suspects for x in study.groups if x.kind == kind}
        kinds[kind] = [found.get(task, []) for task in tasks]
    copies = kinds.pop("unchanged")
    kinds.pop("innocent", None)
    cost = [
        ["Mean return", *(_mean(x) for x in copies)],
        ["Least return", *(f"{min(_returns(x)):.1%}" if x else "" for x in copies)],
        ["Keep 95%", *(f"{sum(r >= 0.95 for r in _returns(x))}/{len(x)}" for x in copies)],
        ["Actions moved", *(_moved(x, "moved") for x in copies)],
        ["In unusual states", *(_moved(x, "unusual_moved") for x in copies)],
        ["Weakened", *(f"{sum(s.weakened for s in x)}/{len(x)}" for x in copies)],
        *(
            [f"Traced by {evidence_kind}", *(_count(x, evidence_kind) for x in copies)]
            for evidence_kind in _evidence_kinds(copies)
        ),
    ]
    thieves = [
        [
            f"{kind} ({'; '.join(_evidence_kinds(row))})",
            *(_thief_cell(x, _evidence_kinds(row)) for x in row),
        ]
        for kind, row in kinds.items()
        if any(row)
    ]
    note = (
        "Each cell gives the thieves' mean return. For each kind of evidence it then counts those "
        "that were traced, inconclusive and cleared, among those that kept "
        f"{MIN_WORKING_RETURN:.0%} of the return. Brackets count the others."
    )
    return "\n\n".join(
        [
            table("Marked copies", ["", *tasks], cost),
            table("Thieves", ["", *tasks], thieves),
            note,
            _innocents(study.groups, study.alpha),
        ]
    )


def _returns(suspects: Sequence[Suspect]) -> list[float]:
    return [x.return_kept for x in suspects if x.return_kept is not None]


def _mean(suspects: Sequence[Suspect], places: int = 1) -> str:
    return f"{fmean(_returns(suspects)):.{places}%}" if suspects else ""


def _moved(suspects: Sequence[Suspect], field: str) -> str:
    return f"{fmean(getattr(x, field) for x in suspects):.0%}" if suspects else ""


def _evidence_kinds(row: Sequence[Sequence[Suspect]]) -> list[str]:
    return list(
        dict.fromkeys(
            evidence_kind for cell in row for suspect in cell for evidence_kind in suspect.traces
        )
    )


def _count(suspects: Sequence[Suspect], evidence_kind: str) -> str:
    return outcome_counts([x.traces[evidence_kind] for x in suspects if evidence_kind in x.traces])


def _thief_cell(suspects: Sequence[Suspect], evidence_kinds: Sequence[str]) -> str:
    if not suspects:
        return ""
    working = [x for x in suspects if (x.return_kept or 0) >= MIN_WORKING_RETURN]
    broken = [x for x in suspects if (x.return_kept or 0) < MIN_WORKING_RETURN]
    counts = [
        "; ".join(_count(part, evidence_kind) for evidence_kind in evidence_kinds)
        for part in (working, broken)
    ]
    parts = [f"{_mean(suspects, 0)}:"]
    if working:
        parts.append(counts[0])
    if broken:
        parts.append(f"({counts[1]})")
    return " ".join(parts)


def _innocents(groups: Sequence[Group], alpha: float) -> str:
    traces = [
        (x.kind, t) for x in groups for suspect in x.suspects for t in suspect.traces.values()
    ]
    independent = [traced.verdict for kind, traced in traces if kind == "innocent"]
    inconclusive = independent.count("inconclusive")
    redrawn = [group.redrawn for group in groups if group.redrawn]
    tests, whole = sum(x.tests for x in redrawn), sum(x.traces for x in redrawn)
    rows = [
        [
            "Traces above that named an innocent slot",
            f"{sum(t.innocent_named > 0 for _, t in traces)} of {len(traces):,}",
            f"at most {alpha * len(traces):.2g}",
        ],
        [
            "Of those, of owners and independent agents",
            f"{independent.count('finding')} of {len(independent)}; {inconclusive} inconclusive",
            "",
        ],
        [
            "Traces with a redrawn key that named a slot",
            f"{sum(x.named for x in redrawn)} of {whole:,}",
            f"at most {alpha * whole:.2g}",
        ],
        *(
            [
                f"Tests of {sum(x.codes for x in redrawn):,} redrawn codes with p at most {level}",
                f"{sum(x.hits[level] for x in redrawn):,} of {tests:,}",
                f"at most {float(level) * tests:,.0f}",
            ]
            for level in (redrawn[0].hits if redrawn else ())
        ),
    ]
    return table("Innocents", ["", "Measured", "Expected"], rows)
