"""A made-up table of hospital stays, a policy cloned from it, and what defending it costs."""

import csv
import io
from collections.abc import Sequence
from datetime import datetime, timedelta
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from gymnasium.spaces import Box, Discrete

import rlaudit
from rlaudit.core.results import Result
from rlaudit.core.seeds import Seed
from rlaudit.privacy.result import DefenceResult
from rlaudit.storage.files import StrPath
from rlaudit.training.experience import Experience
from rlaudit.training.recipes import Recipe
from rlaudit.trajectories.trajectories import Trajectory

_VITALS = {"pulse": (82, 14), "pressure": (78, 11), "temperature": (37.1, 0.6), "oxygen": (95, 2.5)}
_WARDS, _DOSES = ["medical", "surgical", "cardiac"], 5
_OBSERVED = ",".join(["age", "sex", "ward", *_VITALS])
COLUMNS: dict[str, Any] = {
    "episode_column": "stay",
    "step_column": "time",
    "observation_columns": _OBSERVED,
    "action_columns": "dose",
    "fill": "forward",
    "categories": {"sex": ["F", "M"]},
    "one_hot": {"ward": _WARDS},
}
FLAGS = [
    *("--episode-column", "stay", "--step-column", "time", "--action-columns", "dose"),
    *("--observation-columns", _OBSERVED, "--fill", "forward", "--categories", "sex=F,M"),
    *("--one-hot", f"ward={','.join(_WARDS)}"),
]


def write_stays(path: Path, patients: int, seed: Seed) -> None:
    """One to three stays each. Every patient's doses lean one way, for a reason not on record."""
    rng, text, stay = seed.rng(), io.StringIO(), 0
    table = csv.writer(text)
    table.writerow(["patient", "stay", "time", "age", "sex", "ward", *_VITALS, "dose", "reward"])
    level, spread = np.array(list(_VITALS.values())).T
    for patient in range(patients):
        usual, lean = rng.normal(size=4), rng.normal(0, 0.5)
        about = [rng.integers(18, 95), rng.choice(["F", "M"])]
        for _ in range(rng.integers(1, 4)):
            stay, ward, steps = stay + 1, rng.choice(_WARDS), rng.integers(8, 36)
            start, state = datetime(2120, 1, 1) + timedelta(int(rng.integers(2000))), usual.copy()
            for step, noise in enumerate(rng.normal(size=(steps, 5))):
                need = 2 - state[1] + 0.4 * state[0] * (ward == "cardiac") - 0.3 * abs(state[3])
                dose = int(np.clip(round(need + lean + 0.4 * noise[4]), 0, _DOSES - 1))
                vitals = [f"{x:.1f}" for x in level + spread * state]
                vitals[2] = vitals[2] if step % 3 == 0 else ""
                reward = 0 if step < steps - 1 else int(state[1] > -1)
                time = start + timedelta(hours=2 * step)
                table.writerow([f"P{patient:05}", stay, time, *about, ward, *vitals, dose, reward])
                state = usual + 0.8 * (state - usual) + 0.35 * noise[:4]
                state[1] += 0.1 * (dose - 2)
    path.write_text(text.getvalue(), newline="")


def clone_as_onnx(
    stays: Sequence[Trajectory], path: StrPath, width: int, steps: int, seed: Seed
) -> None:
    observations = Box(-np.inf, np.inf, stays[0].observations.shape[1:])
    data = Experience(observations, Discrete(_DOSES), stays, np.zeros(len(stays), int))
    (clone,) = Recipe(hidden=(width, width), steps=steps)(data, np.ones((1, 1), bool), [seed])
    rlaudit.save_policy(clone, path, force=True)


class HospitalRecord(Result):
    patients: int
    defences: DefenceResult


def study_hospital(patients: int, seed: Seed) -> HospitalRecord:
    table_seed, split_seed, training_seed, defence_seed = seed.split(4)
    with TemporaryDirectory() as folder:
        table, policy = Path(folder, "stays.csv"), Path(folder, "dose.onnx")
        write_stays(table, patients, table_seed)
        stays = rlaudit.load_trajectories(table, group="patient", **COLUMNS)
        split = rlaudit.split(stays, group="patient", seed=split_seed.integer())
        members = set(split.members)
        own = [stay for stay in stays if stay.labels["patient"] in members]
        clone_as_onnx(own, policy, 128, 6000, training_seed)
        defended = rlaudit.defend(policy, data=stays, split=split, seed=defence_seed.integer())
    return HospitalRecord(patients=patients, defences=defended.result)
