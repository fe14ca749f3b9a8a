"""`rlaudit bench`: run one study, and give its record and its tables."""

from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from rlaudit.core.errors import InputError
from rlaudit.core.results import Result
from rlaudit.reports.drawing import Picture
from rlaudit.reports.page import Section, write_page
from rlaudit.reports.view import View
from rlaudit_studies.backdoor import monitoring
from rlaudit_studies.backdoor import study as backdoor_study
from rlaudit_studies.backdoor import tables as backdoor_tables
from rlaudit_studies.backdoor.figures import study_picture
from rlaudit_studies.backdoor.records import BackdoorStudy
from rlaudit_studies.calibration import study as calibration_study
from rlaudit_studies.calibration import tables as calibration_tables
from rlaudit_studies.calibration.figures import p_value_picture
from rlaudit_studies.calibration.records import Calibration
from rlaudit_studies.inventory import study as inventory_study
from rlaudit_studies.marks import lerobot as lerobot_study
from rlaudit_studies.marks import study as marks_study
from rlaudit_studies.marks import tables as marks_tables
from rlaudit_studies.marks.data_sets import study as data_study
from rlaudit_studies.marks.data_sets import tables as data_tables
from rlaudit_studies.ownership import study as ownership_study
from rlaudit_studies.ownership import tables as ownership_tables
from rlaudit_studies.privacy import study as privacy_study
from rlaudit_studies.privacy import tables as privacy_tables
from rlaudit_studies.speed import study as speed_study
from rlaudit_studies.triggers import study as triggers_study
from rlaudit_studies.triggers import tables as triggers_tables


def run_bench(
    study: str,
    out: Path,
    tasks: Sequence[str],
    alpha: float,
    seed: int,
    *,
    zoo: Path | None,
    pong: Path | None,
    arena: Path | None,
    size: Literal["quick", "full"],
    own: tuple[Path, str | None] | None = None,
    demonstrations: Path | None = None,
) -> tuple[Result, str]:
    for folder in (zoo, pong, arena):
        if folder is not None and not folder.is_dir():
            raise InputError(f"{folder} is not a folder. Check the path.")
    if study == "marks" and set(tasks) & set(data_study.TASKS):
        sold = data_study.run_study(out, tasks, zoo, demonstrations, size, alpha, seed)
        return sold, data_tables.tables(sold)
    if study == "marks" and lerobot_study.TASK in tasks:
        folders = lerobot_study.run_study(out, tasks, own and own[0], size, alpha, seed)
        return folders, lerobot_study.tables(folders)
    if study == "marks":
        traced = marks_study.run_study(out, tasks, zoo, pong, own, size, alpha, seed)
        return traced, marks_tables.tables(traced)
    if study == "ownership":
        owners = ownership_study.run_study(out, tasks, zoo, pong, alpha, seed)
        return owners, ownership_tables.tables(owners)
    if study == "inventory":
        listed = inventory_study.run_study(out, tasks, zoo, size, seed)
        return listed, inventory_study.tables(listed)
    if study == "privacy":
        leaks = privacy_study.run_study(out, tasks, zoo, demonstrations, size, alpha, seed)
        return leaks, privacy_tables.tables(leaks)
    if study == "backdoor":
        agents = backdoor_study.run_study(out, tasks, arena, size, alpha, seed)
        _write_page(agents, study_picture(agents), out / study)
        return agents, backdoor_tables.tables(agents)
    if study == "triggers":
        audited = triggers_study.run_study(out, tasks, zoo, size, alpha, seed)
        return audited, triggers_tables.tables(audited)
    if study == "monitor":
        watched = monitoring.run_study(out, tasks, zoo, alpha, seed)
        return watched, monitoring.tables(watched)
    if study == "calibration":
        cases = calibration_study.run_study(out, tasks, alpha, seed)
        _write_page(cases, p_value_picture(cases), out / study)
        return cases, calibration_tables.tables(cases)
    times = speed_study.run_study(out, tasks, zoo, alpha, seed)
    return times, speed_study.tables(times)


def _write_page(study: BackdoorStudy | Calibration, picture: Picture, folder: Path) -> None:
    settings = ("Settings", f"alpha {study.alpha:g}, seed {study.seed}")
    section = Section(View(study.kind.capitalize(), study.summary, full=[settings]), picture)
    write_page([section], folder / "report.html")
