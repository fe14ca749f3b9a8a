"""Families for `scan`."""

from pathlib import Path

from rlaudit.core.seeds import Seed
from rlaudit_studies.backdoor.study import clean_scans
from rlaudit_studies.calibration.family import Family, case_of
from rlaudit_studies.calibration.records import Case


def _clean_wrestlers(seed: Seed, alpha: float, folder: Path) -> list[Case]:
    scans = clean_scans(folder, alpha, seed.integer())
    return [case_of(scanned, policy=name) for name, scanned in scans.items()]


FAMILIES = [
    Family(
        "backdoor",
        "clean-sumo",
        "Agents are trained in sumo-discs without a trigger.",
        1,
        _clean_wrestlers,
    ),
]
