"""`rlaudit bench calibration`: how often each audit accuses the innocent or clears the guilty."""

import zlib
from collections.abc import Sequence
from functools import partial
from importlib import import_module
from pathlib import Path
from pkgutil import iter_modules

from rlaudit.core.results import check_alpha
from rlaudit.core.seeds import Seed
from rlaudit.execution.tasks import run_all
from rlaudit.storage.outputs import make_folder
from rlaudit_studies import calibration
from rlaudit_studies.calibration.family import Family
from rlaudit_studies.calibration.records import Calibration, Case, Cases
from rlaudit_studies.resuming import check_tasks, kept

# Every module of this package may list its families in `FAMILIES`.
FAMILIES: list[Family] = [
    family
    for module in iter_modules(calibration.__path__, f"{calibration.__name__}.")
    if module.name != __name__
    for family in getattr(import_module(module.name), "FAMILIES", ())
]


def run_study(out: Path, tasks: Sequence[str], alpha: float, seed: int) -> Calibration:
    """Run the families that `tasks` name by their name, their audit or "spoiled"; all if empty."""
    check_alpha(alpha)
    audits = dict.fromkeys(family.audit for family in FAMILIES)
    check_tasks(tasks, [*audits, "spoiled", *(family.name for family in FAMILIES)])
    families = [f for f in FAMILIES if not tasks or _is_named(f, tasks)]
    groups = [(family, number) for family in families for number in range(family.groups)]
    work = partial(_group_cases, make_folder(out / "calibration"), alpha, seed)
    cases = run_all(work, groups, "Auditing groups of cases", threads=False)
    return Calibration(
        cases=[case for group in cases for case in group],
        alpha=alpha,
        seed=seed,
        families={family.name: family.description for family in families},
    )


def _is_named(family: Family, tasks: Sequence[str]) -> bool:
    return family.name in tasks or family.audit in tasks or (family.spoiled and "spoiled" in tasks)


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
            guilty=family.guilty or case.guilty or family.spoiled or case.spoiled,
            spoiled=family.spoiled or case.spoiled,
            fair=family.fair,
            audit=family.audit,
        )
        for case in kept(folder, name, settings, Cases, run).cases
    ]
