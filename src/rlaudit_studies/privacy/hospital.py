"""A made-up table of hospital stays, a policy cloned from it, and what defending it costs."""

from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.csv

import rlaudit
from rlaudit.core.results import Result
from rlaudit.core.seeds import Seed
from rlaudit.policies.policy import Policy
from rlaudit.privacy.result import DefenceResult, Split
from rlaudit.training.recipes import Recipe
from rlaudit.trajectories.trajectories import Trajectories, Trajectory
from rlaudit_studies.privacy.fair import LearnersRecord, audited
from rlaudit_studies.privacy.leaks import train_policy

_VITALS = {"pulse": (82, 14), "pressure": (78, 11), "temperature": (37.1, 0.6), "oxygen": (95, 2.5)}
"""The mean and standard deviation of each vital sign."""
_WARDS = ["medical", "surgical", "cardiac"]
_DOSES = 5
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
    """One to three stays for each patient, whose doses have a bias that no column explains."""
    rng = seed.rng()
    patient = np.repeat(np.arange(patients), rng.integers(1, 4, patients))  # of each stay
    baseline = rng.normal(size=(patients, 4))[patient]
    bias = rng.normal(0, 0.5, patients)[patient]
    ward = rng.choice(_WARDS, len(patient))
    lengths = rng.integers(8, 36, len(patient))
    state = baseline
    history = []
    for _ in range(lengths.max()):
        noise = rng.normal(size=(len(patient), 5))
        need = 2 - state[:, 1] + 0.4 * state[:, 0] * (ward == "cardiac") - 0.3 * abs(state[:, 3])
        dose = np.round(need + bias + 0.4 * noise[:, 4]).clip(0, _DOSES - 1)
        history.append(np.c_[state, dose])
        state = baseline + 0.8 * (state - baseline) + 0.35 * noise[:, :4]
        state[:, 1] += 0.1 * (dose - 2)

    stay, step = np.nonzero(np.arange(len(history)) < lengths[:, None])
    *states, doses = np.array(history)[step, stay].T
    hours = 24 * rng.integers(2000, size=len(patient))[stay] + 2 * step
    columns = {
        "patient": np.array([f"P{i:05}" for i in range(patients)])[patient[stay]],
        "stay": stay + 1,
        "time": np.datetime64("2120-01-01T00:00:00") + hours.astype("timedelta64[h]"),
        "age": rng.integers(18, 95, patients)[patient[stay]],
        "sex": rng.choice(["F", "M"], patients)[patient[stay]],
        "ward": ward[stay],
    }
    for (name, (level, spread)), values in zip(_VITALS.items(), states, strict=True):
        gaps = (step % 3 > 0) & (name == "temperature")
        columns[name] = pa.array((level + spread * values).round(1), mask=gaps)
    recovered = (step == lengths[stay] - 1) & (states[1] > -1)
    write_table(path, columns | {"dose": doses.astype(int), "reward": recovered.astype(int)})


def write_table(path: Path, columns: dict[str, Any]) -> None:
    """As CSV without quotes, which is what pandas and spreadsheets write."""
    with path.open("wb") as file:
        file.write(f"{','.join(columns)}\n".encode())
        bare = pyarrow.csv.WriteOptions(include_header=False, quoting_style="none")
        pyarrow.csv.write_csv(pa.table(columns), file, bare)


def train_doses(stays: Sequence[Trajectory], recipe: Recipe, seed: Seed) -> Policy:
    return train_policy(stays, recipe, seed, choices=_DOSES)


def drawn_table(folder: Path, patients: int, seed: Seed) -> tuple[Trajectories, Split]:
    """Writes `stays.csv` and `split.json`."""
    table_seed, split_seed = seed.split(2)
    write_stays(folder / "stays.csv", patients, table_seed)
    stays = rlaudit.load_trajectories(folder / "stays.csv", group="patient", **COLUMNS)
    saved: dict[str, Any] = {"out": folder / "split.json", "force": True}
    return stays, rlaudit.split(stays, group="patient", seed=split_seed.integer(), **saved)


def members_of(stays: Trajectories, split: Split) -> list[Trajectory]:
    members = set(split.members)
    return [stay for stay in stays if stay.labels["patient"] in members]


def prepare(folder: Path, patients: int, seed: Seed, steps: int) -> tuple[Trajectories, Split]:
    """Write the table, its split, and `dose.onnx`: a clone of the members, trained for `steps`."""
    table_seed, training_seed = seed.split(2)
    stays, split = drawn_table(folder, patients, table_seed)
    clone = train_doses(
        members_of(stays, split), Recipe(hidden=(128, 128), steps=steps), training_seed
    )
    rlaudit.save_policy(clone, folder / "dose.onnx", force=True)
    return stays, split


class HospitalRecord(Result):
    patients: int
    defences: DefenceResult


def study_hospital(patients: int, seed: Seed) -> HospitalRecord:
    table_seed, defence_seed = seed.split(2)
    with TemporaryDirectory() as folder:
        stays, split = prepare(Path(folder), patients, table_seed, steps=6000)
        policy = Path(folder, "dose.onnx")
        defended = rlaudit.defend(policy, data=stays, split=split, seed=defence_seed.integer())
    return HospitalRecord(patients=patients, defences=defended.result)


def study_discrete(alpha: float, seed: Seed, patients: int = 600) -> LearnersRecord:
    """Both discrete offline learners, each attacked with its weights and shadows of its recipe."""
    table_seed, training_seed, audit_seed = seed.split(3)
    with TemporaryDirectory() as folder:
        stays, split = drawn_table(Path(folder), patients, table_seed)
    audits = []
    for name in ("BCQ", "CQL"):
        recipe = Recipe(f"discrete-{name.lower()}", (64, 64))
        policy = train_doses(members_of(stays, split), recipe, training_seed)
        result = rlaudit.audit_privacy(
            policy, data=stays, split=split, alpha=alpha, seed=audit_seed.integer()
        )
        audits.append(audited(f"discrete {name}", result))
    return LearnersRecord(audits=audits)
