"""The privacy study: which parts to run, on how many seeds and at what size."""

from collections.abc import Callable, Sequence
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Literal

from pydantic import Field

from rlaudit.core.errors import InputError
from rlaudit.core.results import Measurement, check_alpha
from rlaudit.core.seeds import Seed
from rlaudit.storage.outputs import make_folder
from rlaudit_studies.privacy.cameras import study_cameras
from rlaudit_studies.privacy.fair import (
    FairRecord,
    InnocentRecord,
    LearnersRecord,
    study_fair,
    study_innocents,
    study_learners,
)
from rlaudit_studies.privacy.hospital import HospitalRecord, study_discrete, study_hospital
from rlaudit_studies.privacy.lerobot_policies import study_lerobot
from rlaudit_studies.privacy.oracles import oracles
from rlaudit_studies.privacy.paper import PaperRecord, Size, study_paper
from rlaudit_studies.privacy.robots import study_robots
from rlaudit_studies.privacy.sepsis import PACKAGE, SepsisRecord, study_sepsis
from rlaudit_studies.resuming import check_tasks, kept

_ZOO_TASKS = ("fair", "innocent", "Hopper", "HalfCheetah", "Ant", "learners")
TASKS = (*_ZOO_TASKS, "hospital", "discrete", "robots", "sepsis", "cameras", "lerobot")
_PATIENTS = 5000
SEEDS = 5
_CAMERA_SEEDS = {"cameras": 5, "lerobot": 3}
SIZES = {"quick": Size(3000, 100, 1), "full": Size(100_000, 200, SEEDS)}


class Study(Measurement):
    study: Literal["privacy"] = "privacy"
    alpha: float
    fair: list[FairRecord]
    innocent: list[InnocentRecord]
    paper: list[PaperRecord]
    learners: list[LearnersRecord] = Field(default_factory=list)
    hospital: list[HospitalRecord] = Field(default_factory=list)
    sepsis: list[SepsisRecord] = Field(default_factory=list)


def run_study(
    out: Path,
    tasks: Sequence[str],
    zoo: Path | None,
    demonstrations: Path | None,
    size: str,
    alpha: float,
    seed: int,
) -> Study:
    """The named `tasks`, or all that can run. Records already in `out` are reused."""
    check_alpha(alpha)
    chosen, warnings = _runnable(tasks, zoo, demonstrations)
    zoo = zoo or Path()
    demonstrations = demonstrations or Path()
    folder = make_folder(out / f"seed-{seed}")
    scale = SIZES[size]
    hopper = oracles(zoo, "Hopper")
    fair, innocent, paper, learners, hospital, sepsis = [], [], [], [], [], []
    for task, task_seed in zip(TASKS, Seed(seed).split(len(TASKS)), strict=True):
        repeats = SEEDS if task in TASKS[:5] else _CAMERA_SEEDS.get(task, scale.studied_seeds)
        for i, own in enumerate(task_seed.split(repeats) if task in chosen else ()):
            settings: tuple[object, ...] = (alpha, scale)
            if task == "robots":
                settings += (demonstrations.resolve(),)
            keep = partial(kept, folder, f"privacy-{task}-{i}", settings)
            match task:
                case "fair":
                    work = partial(study_fair, hopper[0], scale.bcq_steps, alpha, own)
                    fair.append(keep(FairRecord, work))
                case "innocent":
                    innocent.append(
                        keep(InnocentRecord, partial(study_innocents, hopper, alpha, own))
                    )
                case "learners" | "discrete" | "robots" | "cameras" | "lerobot":
                    studies: dict[str, Callable[[float, Seed], LearnersRecord]] = {
                        "learners": partial(study_learners, hopper[0]),
                        "discrete": study_discrete,
                        "cameras": study_cameras,
                        "lerobot": study_lerobot,
                        "robots": partial(study_robots, demonstrations),
                    }
                    learners.append(keep(LearnersRecord, partial(studies[task], alpha, own)))
                case "hospital":
                    hospital.append(keep(HospitalRecord, partial(study_hospital, _PATIENTS, own)))
                case "sepsis":
                    sepsis.append(keep(SepsisRecord, partial(study_sepsis, own)))
                case _:
                    varied = i < scale.studied_seeds
                    replay = partial(study_paper, oracles(zoo, task), scale, varied, own)
                    paper.append(keep(PaperRecord, replay))
    return Study(
        alpha=alpha,
        fair=fair,
        innocent=innocent,
        paper=paper,
        learners=learners,
        hospital=hospital,
        sepsis=sepsis,
        warnings=warnings,
        inputs=[],
        settings={"tasks": [*chosen], "size": size},
        seed=seed,
    )


def _runnable(
    tasks: Sequence[str], zoo: Path | None, demonstrations: Path | None
) -> tuple[list[str], list[str]]:
    """The tasks to run, and warnings about those that were not named and cannot run."""
    check_tasks(tasks, TASKS)
    if zoo is None and set(tasks or TASKS) & set(_ZOO_TASKS):
        raise InputError(
            "RL Zoo agents make this study's data. Pass --zoo, a copy of rl-trained-agents."
        )
    fixes = {
        "robots": demonstrations is None and "Pass --demonstrations, a robot's logged episodes.",
        "lerobot": find_spec("lerobot") is None and "Install the lerobot extra.",
        "cameras": find_spec("av") is None and "Install the video extra.",
        "sepsis": PACKAGE is None and "Run: pip install --no-deps icu-sepsis",
    }
    lacking = [task for task in tasks or TASKS if fixes.get(task)]
    if tasks and lacking:
        raise InputError(f"The task {lacking[0]} cannot run. {fixes[lacking[0]]}")
    warnings = [f"The task {task} was left out. {fixes[task]}" for task in lacking]
    return [task for task in tasks or TASKS if task not in lacking], warnings
