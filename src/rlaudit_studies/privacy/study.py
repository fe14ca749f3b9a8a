"""The privacy study: which parts to run, on how many seeds and at what size."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Literal

from pydantic import Field

from rlaudit.core.errors import InputError
from rlaudit.core.results import Measurement, check_alpha
from rlaudit.core.seeds import Seed
from rlaudit.storage.files import make_folder
from rlaudit_studies.privacy.fair import (
    FairRecord,
    InnocentRecord,
    LearnersRecord,
    study_fair,
    study_innocents,
    study_learners,
)
from rlaudit_studies.privacy.hospital import HospitalRecord, study_hospital
from rlaudit_studies.privacy.oracles import oracles
from rlaudit_studies.privacy.paper import PaperRecord, Size, study_paper
from rlaudit_studies.resuming import check_tasks, kept

TASKS = ("fair", "innocent", "Hopper", "HalfCheetah", "Ant", "learners", "hospital")
_PATIENTS = (5000, 600)
SEEDS = 5
SIZES = {"quick": Size(3000, 100, 1), "full": Size(100_000, 200, SEEDS)}


class Study(Measurement):
    study: Literal["privacy"] = "privacy"
    alpha: float
    fair: list[FairRecord]
    innocent: list[InnocentRecord]
    paper: list[PaperRecord]
    learners: list[LearnersRecord] = Field(default_factory=list)
    hospital: list[HospitalRecord] = Field(default_factory=list)


def run_study(
    out: Path, tasks: Sequence[str], zoo: Path | None, size: str, alpha: float, seed: int
) -> Study:
    """The named `tasks`, or all. Records already in `out` are reused."""
    check_alpha(alpha)
    check_tasks(tasks, TASKS)
    if zoo is None and list(tasks) != ["hospital"]:
        raise InputError(
            "RL Zoo agents make this study's data. Pass --zoo, a copy of rl-trained-agents."
        )
    zoo = zoo or Path()
    folder, scale, hopper = make_folder(out / f"seed-{seed}"), SIZES[size], oracles(zoo, "Hopper")
    fair, innocent, paper, learners, hospital = [], [], [], [], []
    for task, task_seed in zip(TASKS, Seed(seed).split(len(TASKS)), strict=True):
        repeats = {"learners": scale.studied_seeds, "hospital": len(_PATIENTS)}.get(task, SEEDS)
        for i, own in enumerate(task_seed.split(repeats) if task in (tasks or TASKS) else ()):
            keep = partial(kept, folder, f"privacy-{task}-{i}", (alpha, scale))
            if task == "fair":
                fair.append(
                    keep(FairRecord, partial(study_fair, hopper[0], scale.bcq_steps, alpha, own))
                )
            elif task == "innocent":
                innocent.append(keep(InnocentRecord, partial(study_innocents, hopper, alpha, own)))
            elif task == "learners":
                learners.append(
                    keep(LearnersRecord, partial(study_learners, hopper[0], alpha, own))
                )
            elif task == "hospital":
                hospital.append(keep(HospitalRecord, partial(study_hospital, _PATIENTS[i], own)))
            else:
                studies = i < scale.studied_seeds
                paper.append(
                    keep(PaperRecord, partial(study_paper, oracles(zoo, task), scale, studies, own))
                )
    return Study(
        alpha=alpha,
        fair=fair,
        innocent=innocent,
        paper=paper,
        learners=learners,
        hospital=hospital,
        warnings=[],
        inputs=[],
        settings={"tasks": list(tasks or TASKS), "size": size},
        seed=seed,
    )
