"""Families for `trace`: rivals, lookalikes of the unmarked policy, and misread stolen copies."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
from gymnasium.spaces import Box

import rlaudit
from rlaudit.core.seeds import Seed
from rlaudit.policies.edits import prune
from rlaudit.training.imitation import Demonstrations, ImitationSettings, imitate
from rlaudit.trajectories.trajectories import Trajectories, Trajectory
from rlaudit.worlds.replay import replay
from rlaudit_studies.calibration.family import Family, case_of, group_number
from rlaudit_studies.calibration.records import Case
from rlaudit_studies.calibration.trace_mistakes import black_box, spoiled_logs, spoiled_policies
from rlaudit_studies.calibration.trace_setups import KINDS, Setup, build_setup
from rlaudit_studies.ownership.copies import add_noise, quantise


def _setup(seed: Seed, folder: Path) -> tuple[Setup, Seed]:
    setup_seed, case_seed = seed.split(2)
    kind = list(KINDS)[group_number(seed) % len(KINDS)]
    return build_setup(kind, setup_seed, folder), case_seed


def _observations(log: Trajectories) -> list[np.ndarray]:
    return [episode.observations for episode in log]


def _rivals(seed: Seed, alpha: float, folder: Path) -> Iterator[Case]:
    setup, log_seed = _setup(seed, folder)
    for policy in (setup.owner, *setup.rivals):
        log = setup.log(policy, log_seed)
        for suspect in (policy, black_box(policy), log):
            yield case_of(rlaudit.trace(setup.key, suspect, alpha=alpha))
    fast = [Trajectory(e.observations.repeat(4, axis=0), e.actions.repeat(4, axis=0)) for e in log]
    yield case_of(rlaudit.trace(setup.key, fast, alpha=alpha))
    copy = setup.copy
    for suspect in (copy, black_box(copy), setup.log(copy, log_seed)):
        result = rlaudit.trace(setup.key, suspect, alpha=alpha)
        yield case_of(result, row="unchanged copies", guilty=True)


def _lookalikes(seed: Seed, alpha: float, folder: Path) -> Iterator[Case]:
    setup, case_seed = _setup(seed, folder)
    log_seed, noise_seed, student_seed = case_seed.split(3)
    owner = setup.owner
    episodes = _observations(setup.log(owner, student_seed))
    spaces = owner.observation_space, owner.action_space
    data = Demonstrations(*spaces, np.concatenate(episodes), replay(owner.step, episodes))
    student = imitate(data, ImitationSettings((64,), steps=400, learning_rate=0.01), [student_seed])
    for policy in (
        quantise(owner),
        prune(owner, 0.1),
        add_noise(owner, 0.02, noise_seed),
        *student,
    ):
        for suspect in (policy, setup.log(policy, log_seed)):
            yield case_of(rlaudit.trace(setup.key, suspect, alpha=alpha))


def _spoiled(seed: Seed, alpha: float, folder: Path) -> Iterator[Case]:
    setup, case_seed = _setup(seed, folder)
    for name, suspect in spoiled_suspects(setup, case_seed):
        result = rlaudit.trace(setup.key, suspect, alpha=alpha)
        yield case_of(result, row=name.split(",")[0].split(" ")[0])


def spoiled_suspects(setup: Setup, seed: Seed) -> Iterator[tuple[str, object]]:
    """The leaked copy with each mistake, to be traced with `setup.key`."""
    log_seed, mistake_seed = seed.split(2)
    copy, rng = setup.copy, mistake_seed.rng()
    log = setup.log(copy, log_seed)
    yield from spoiled_logs(log, isinstance(copy.action_space, Box), rng)
    yield from spoiled_policies(copy, np.concatenate(_observations(log)), rng)
    setup.mark("other")
    other = setup.copy_in("other")
    yield "file under another key", other
    yield "queries under another key", black_box(other)
    yield "log under another key", setup.log(other, log_seed)


FAMILIES = [
    Family(
        "trace",
        "trace-rivals",
        "Independent policies and the unmarked one, as files, by queries and from logs.",
        len(KINDS),
        _rivals,
        revision=2,
    ),
    Family(
        "trace",
        "trace-lookalikes",
        "The unmarked policy, quantised, pruned, perturbed or distilled.",
        len(KINDS),
        _lookalikes,
        fair=False,
        revision=2,
    ),
    Family(
        "trace",
        "trace-spoiled",
        "An unchanged stolen copy with one mistake in its log, its wiring or the choice of key.",
        len(KINDS),
        _spoiled,
        spoiled=True,
        revision=2,
    ),
]
