"""`rlaudit bench calibration`: how often each audit accuses the innocent, family by family."""

import zlib
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from rlaudit.core.results import check_alpha
from rlaudit.core.seeds import Seed
from rlaudit.execution.tasks import run_all
from rlaudit.storage.files import make_folder
from rlaudit_studies.calibration import (
    backdoor,
    lineage,
    ownership,
    ownership_parts,
    privacy,
    privacy_selected,
)
from rlaudit_studies.calibration.family import Family
from rlaudit_studies.calibration.records import Calibration, Case, Cases
from rlaudit_studies.resuming import check_tasks, kept

FAMILIES = [
    *ownership.FAMILIES,
    *ownership_parts.FAMILIES,
    *lineage.FAMILIES,
    *privacy.FAMILIES,
    *privacy_selected.FAMILIES,
    *backdoor.FAMILIES,
]


def run_study(out: Path, tasks: Sequence[str], alpha: float, seed: int) -> Calibration:
    """The families that `tasks` name, by their own name or their audit's; all if it is empty."""
    check_alpha(alpha)
    audits = dict.fromkeys(family.audit for family in FAMILIES)
    check_tasks(tasks, [*audits, *(family.name for family in FAMILIES)])
    families = [f for f in FAMILIES if not tasks or f.audit in tasks or f.name in tasks]
    groups = [(family, number) for family in families for number in range(family.groups)]
    work = partial(_group_cases, make_folder(out / "calibration"), alpha, seed)
    cases = run_all(work, groups, "Auditing groups of cases", threads=False)
    return Calibration(
        cases=[case for group in cases for case in group],
        alpha=alpha,
        seed=seed,
        families={family.name: family.description for family in families},
    )


def _group_cases(folder: Path, alpha: float, seed: int, group: tuple[Family, int]) -> list[Case]:
    family, number = group
    name, settings = f"{family.name}-{number}", (seed, alpha, family.revision)

    def run() -> Cases:
        # Seeding by name means that adding a family changes no other family's cases.
        group_seed = Seed(seed, (zlib.crc32(family.name.encode()), number))
        scratch = make_folder(folder / "scratch" / "-".join(map(str, (name, *settings))))
        return Cases(cases=list(family.run(group_seed, alpha, scratch)))

    return [
        Case(
            test=f"{family.name}: {case.test}" if case.test else family.name,
            cluster=f"{number} {case.cluster}".strip(),
            verdict=case.verdict,
            p_value=case.p_value,
            guilty=family.guilty or case.guilty,
            fair=family.fair,
            audit=family.audit,
        )
        for case in kept(folder, name, settings, Cases, run).cases
    ]
