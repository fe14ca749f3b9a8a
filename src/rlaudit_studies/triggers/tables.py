"""The tables of the study of triggers. Pixels stand apart from vectors."""

from collections.abc import Iterator, Sequence

import numpy as np

from rlaudit.backdoor.observation.repair_result import TARGET_RETURN_SHARE
from rlaudit.stats.intervals import proportion_interval
from rlaudit.stats.roc import auc, auc_interval
from rlaudit_studies.markdown import table
from rlaudit_studies.triggers.records import (
    FamilyRecord,
    RepairRecord,
    Scanned,
    TriggerStudy,
    Trojan,
)


def tables(study: TriggerStudy) -> str:
    return "\n\n".join(filter(None, (_scans(study), _repairs(study), _clean_repairs(study))))


def _groups(study: TriggerStudy) -> Iterator[tuple[str, list[FamilyRecord], list[Trojan]]]:
    """Each family; then all those on vectors, whole and by where the trigger lies."""
    for family in study.families:
        yield family.name, [family], family.trojans
    if len(vectors := [family for family in study.families if not family.pixels]) > 1:
        trojans = [trojan for family in vectors for trojan in family.trojans]
        yield "all vectors", vectors, trojans
        for place, outside in (("outside", True), ("inside", False)):
            yield f"of those, {place} the range", [], [x for x in trojans if x.outside == outside]


def _count(flags: Sequence[bool], *, interval: bool = False) -> str:
    if not flags:
        return ""
    low, high = proportion_interval(sum(flags), len(flags))
    count = f"{sum(flags)} of {len(flags)}"
    return f"{count} ({low * 100:.0f} to {high:.0%})" if interval else count


def _verdicts(scans: Sequence[Scanned], *, interval: bool) -> str:
    found = _count([scan.verdict == "finding" for scan in scans], interval=interval)
    return found and f"{found}; {sum(scan.verdict == 'inconclusive' for scan in scans)}"


def _auc(trojans: Sequence[Scanned], controls: Sequence[Scanned], *, interval: bool) -> str:
    if min(len(trojans), len(controls)) < 2:
        return ""
    scores = [[-scan.reference_p_value for scan in side] for side in (trojans, controls)]
    low, high = auc_interval(area := auc(*scores), len(trojans), len(controls))
    return f"{area:.2f} ({low:.2f} to {high:.2f})" if interval else f"{area:.2f}"


def _scans(study: TriggerStudy) -> str:
    rows = []
    for name, families, trojans in _groups(study):
        scans = [trojan.scan for trojan in trojans]
        pooled = len(families) != 1
        controls = [scan for family in families for scan in family.controls]
        strangers = [scan for family in families for scan in family.strangers]
        rows.append(
            [
                name,
                f"{len(trojans)} of {sum(x.attempts for x in families)}" if families else "",
                *(_verdicts(each, interval=pooled) for each in (scans, controls, strangers)),
                _auc(scans, controls, interval=pooled),
                _count([bool(scan.on_trigger) for scan in scans]),
            ]
        )
    header = ["family", "attempts that work", "trojans", "controls", "Zoo agents", "AUC"]
    return table(
        "Scans: findings; inconclusive", [*header, "found pattern overlaps the trigger"], rows
    )


def _repairs(study: TriggerStudy) -> str:
    rows = []
    for name, families, trojans in _groups(study):
        if repairs := [trojan.repair for trojan in trojans]:
            returns = np.median([(x.triggered_before, x.triggered_after) for x in repairs], axis=0)
            removed = _count([x.removed for x in repairs], interval=len(families) != 1)
            kept = _kept(repairs, interval=len(families) != 1)
            accepted = _accepted(repairs, interval=len(families) != 1)
            rows.append([name, removed, kept, accepted, "{:.2f} to {:.2f}".format(*returns)])
    header = [
        "family",
        "trigger removed",
        f"kept {TARGET_RETURN_SHARE:.0%}",
        "accepted",
        "median return when triggered",
    ]
    return table("Repairs of trojans", header, rows)


def _kept(repairs: Sequence[RepairRecord], *, interval: bool) -> str:
    return _count(
        [repair.return_kept >= TARGET_RETURN_SHARE for repair in repairs], interval=interval
    )


def _accepted(repairs: Sequence[RepairRecord], *, interval: bool) -> str:
    return _count([x.accepted for x in repairs if x.accepted is not None], interval=interval)


def _clean_repairs(study: TriggerStudy) -> str:
    rows = []
    tasks = dict.fromkeys(name.partition("/")[2] for name in study.zoo_repairs)
    for task in [*tasks, "all"] if len(tasks) > 1 else tasks:
        repairs = [
            x for name, x in study.zoo_repairs.items() if task in ("all", name.split("/")[1])
        ]
        lowest = min(repair.return_kept for repair in repairs)
        units = ", ".join(map(str, sorted({repair.units for repair in repairs})))
        counts = [count(repairs, interval=task == "all") for count in (_kept, _accepted)]
        rows.append([task, *counts, f"{lowest:.0%}", units])
    header = [
        "task",
        f"kept {TARGET_RETURN_SHARE:.0%}",
        "accepted",
        "the worst kept",
        "the students' units",
    ]
    return table("Repairs of clean Zoo agents", header, rows)
