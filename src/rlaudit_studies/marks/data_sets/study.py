"""Which cases each task runs, and how many of each."""

import tempfile
import time
import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Literal

from rlaudit.core.errors import InputError
from rlaudit.core.seeds import Seed
from rlaudit.storage.outputs import make_folder
from rlaudit_studies.marks.data_sets import cases
from rlaudit_studies.marks.data_sets.records import DataCaseRecord, DataMarksStudy
from rlaudit_studies.marks.data_sets.thieves import RELABELLED, THIEVES
from rlaudit_studies.privacy.robots import Chunking, Flow
from rlaudit_studies.resuming import check_tasks, kept

TASKS = ("data", "data-lerobot", "data-cost")
_EXPERTS = {"HalfCheetah": "ppo/HalfCheetah-v3_1", "Hopper": "ppo/Hopper-v3_1"}
_FULL_SIZE_FACTOR = 5


@dataclass(frozen=True)
class _Kind:
    name: str
    count: int
    """How many cases the quick study runs, each with a key of its own."""
    run: Callable[[cases.Case], DataCaseRecord]


def run_study(
    out: Path,
    tasks: Sequence[str],
    zoo: Path | None,
    demonstrations: Path | None,
    size: Literal["quick", "full"],
    alpha: float,
    seed: int,
) -> DataMarksStudy:
    """Work already in `out` is reused."""
    check_tasks(tasks, TASKS)
    kinds = [kind for task in tasks for kind in _kinds(task, demonstrations, zoo, Seed(seed))]
    folder = make_folder(out / "marks" / f"{size}-{seed}")
    factor = _FULL_SIZE_FACTOR if size == "full" else 1
    # The kinds advance together, so an unfinished run covers them all.
    schedule = [(kind, number) for kind in kinds for number in range(factor * kind.count)]
    schedule.sort(key=lambda item: item[1] / item[0].count)

    def measure(kind: _Kind, number: int) -> DataCaseRecord:
        start = time.process_time()
        own_seed = Seed(seed, (zlib.crc32(kind.name.encode()), number))
        with tempfile.TemporaryDirectory() as scratch:
            record = kind.run(cases.Case(kind.name, Path(scratch), alpha, own_seed))
        return record.model_copy(update={"seconds": time.process_time() - start})

    settings = (alpha, demonstrations and demonstrations.name)
    records = [
        kept(folder, f"data {kind.name} {n}", settings, DataCaseRecord, partial(measure, kind, n))
        for kind, n in schedule
    ]
    return DataMarksStudy(
        alpha=alpha,
        cases=records,
        warnings=[],
        inputs=[],
        settings={"tasks": list(tasks), "size": size},
        seed=seed,
    )


def _kinds(task: str, demonstrations: Path | None, zoo: Path | None, seed: Seed) -> list[_Kind]:
    if task == "data-cost":
        if zoo is None:
            raise InputError("The task data-cost needs experts. Pass --zoo.")
        logs = [cases.Simulated(name, zoo / path, seed) for name, path in _EXPERTS.items()]
        return [
            *(_Kind(f"clone of {log.task}", 6, log.clones) for log in logs),
            _Kind(f"TD3+BC on {logs[0].task}", 2, logs[0].offline_rl),
        ]
    if demonstrations is None:
        raise InputError(f"The task {task} needs a robot's episodes. Pass --demonstrations.")
    robot = cases.Demonstrations(demonstrations, seed)
    if task == "data-lerobot":
        if find_spec("lerobot") is None:
            raise InputError("The task data-lerobot needs: pip install 'rlaudit[lerobot]'")
        families = {"ACT": "act", "Diffusion": "diffusion"}
        return [_Kind(f"LeRobot's {k}", 2, partial(robot.lerobot, v)) for k, v in families.items()]
    wide = {"chunking": cases.WideChunking, "flow": cases.WideFlow}
    narrow = {"chunking": Chunking, "flow": Flow}
    learners: list[tuple[str, int, Mapping[str, Any], int, float]] = [
        ("", 4, wide, cases.FULL_STEPS, 1.0),
        (", a fifth of its data marked", 5, wide, cases.FULL_STEPS, 0.2),
        (", narrow, a fifth of its data marked", 3, narrow, cases.NARROW_STEPS, 0.2),
        (", briefly trained", 3, wide, cases.BRIEF_STEPS, 1.0),
    ]
    return [
        *(
            _Kind(f"{name} policy{detail}", count, partial(robot.learner, kind, steps, share))
            for detail, count, networks, steps, share in learners
            for name, kind in networks.items()
        ),
        *(
            _Kind(f"chunking policy, narrow, data {kind}", 2, partial(robot.thief, kind))
            for kind in THIEVES
            if kind != RELABELLED or robot.actions_are_states
        ),
        _Kind("camera policy, synthetic task", 2, cases.camera_policy),
        _Kind("leaks", 10, robot.leaks),
        _Kind("innocents", 125, robot.innocents),
    ]
