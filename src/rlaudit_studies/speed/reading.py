"""A million rows of CSV: reading them beside pandas, and auditing a policy on them."""

import importlib
from functools import partial
from pathlib import Path

import numpy as np

import rlaudit
from rlaudit.core.seeds import Seed
from rlaudit.execution.context import progress
from rlaudit_studies.privacy.hospital import FLAGS, prepare, write_table
from rlaudit_studies.speed.audits import command_cost
from rlaudit_studies.speed.clocks import timed
from rlaudit_studies.speed.records import Cost, Race

_REPEATS, _EPISODE = 5, 1000


def race_csv(folder: Path, seed: Seed, rows: int = 10**6) -> Race:
    pandas = importlib.import_module("pandas")

    progress("Timing the reading of a CSV file")
    names = [*(f"obs_{i}" for i in range(11)), *(f"action_{i}" for i in range(3)), "reward"]
    episode, step = np.divmod(np.arange(rows), _EPISODE)
    values = dict(
        zip(names, seed.rng().standard_normal((len(names), rows), np.float32), strict=True)
    )
    write_table(path := folder / "steps.csv", {"episode": episode, "step": step} | values)
    size, ours, theirs = path.stat().st_size, [], []
    for _ in range(_REPEATS):  # in turn, so that other work slows both alike
        spent, data = timed(partial(rlaudit.load_trajectories, path))
        ours.append(spent)
        spent, frame = timed(partial(pandas.read_csv, path))
        theirs.append(spent)
    path.unlink()
    read = np.concatenate([x.observations for x in data])
    return Race(
        work=f"`load_trajectories`, {rows:,} CSV rows, {size / 1e6:.0f} MB, best of {_REPEATS}",
        peer="`pandas.read_csv`",
        ours=min(ours, key=lambda time: time.seconds),
        theirs=min(theirs, key=lambda time: time.seconds),
        target=0.67,
        quality=f"{len(read):,} rows, {len(frame):,} rows",
        equal_quality=bool(np.allclose(read, frame[names[:11]].to_numpy())),
    )


def table_cost(folder: Path, seed: Seed, patients: int = 23_500) -> Cost:
    progress("Making a hospital's table and its policy")
    stays, _ = prepare(folder, patients, seed, steps=1000)
    files = ["dose.onnx", "--data", "stays.csv", "--split", "split.json"]
    size = f"a table of {sum(map(len, stays)):,} rows and {patients:,} people"
    return command_cost(["privacy", *files, *FLAGS], size, 1, folder)
