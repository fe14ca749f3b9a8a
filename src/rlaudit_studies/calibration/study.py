"""`rlaudit bench calibration`: each audit's p-values on cases that are innocent by construction."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from rlaudit.core.results import AuditResult, check_alpha
from rlaudit.core.seeds import Seed
from rlaudit.ownership.fingerprint.making import fingerprint
from rlaudit.ownership.fingerprint.references import ppo_recipe
from rlaudit.ownership.fingerprint.settings import FlareSettings
from rlaudit.ownership.fingerprint.verify import verify
from rlaudit.ownership.lineage.audit import lineage
from rlaudit.privacy.audit import audit_privacy
from rlaudit.storage.files import make_folder
from rlaudit.training.ppo import train_ppo
from rlaudit.training.recipes import Recipe
from rlaudit.trajectories.trajectories import Trajectories
from rlaudit.worlds.environment import open_environment
from rlaudit.worlds.rollouts import random_policy
from rlaudit_studies.backdoor.study import clean_scans
from rlaudit_studies.calibration.records import Calibration, Innocent, Innocents
from rlaudit_studies.markdown import share, table
from rlaudit_studies.privacy.leaks import log_play, train_on
from rlaudit_studies.resuming import check_tasks, kept

TASKS = ("ownership", "privacy", "backdoor")
LEVELS = (0.01, 0.05, 0.25)
_OWNED = (("CartPole-v1", 30_000), ("Acrobot-v1", 40_000))
_POLICIES, _OWNERS = 13, 5
_PRIVATE, _AUDITS, _SET_SIZE = ("Pendulum-v1", "Acrobot-v1"), 100, 20


def run_study(out: Path, tasks: Sequence[str], alpha: float, seed: int) -> Calibration:
    check_alpha(alpha)
    check_tasks(tasks, TASKS)
    folder, (owner_seed, privacy_seed) = make_folder(out / "calibration"), Seed(seed).split(2)
    parts: dict[tuple[str, str], Callable[[], Innocents]] = {}
    for (env, steps), own in zip(_OWNED, owner_seed.split(len(_OWNED)), strict=True):
        parts["ownership", env] = partial(_strangers, env, steps, alpha, own)
    for env, own in zip(_PRIVATE, privacy_seed.split(len(_PRIVATE)), strict=True):
        parts["privacy", env] = partial(_outsiders, env, alpha, own)
    cases = []
    for (task, env), work in parts.items():
        if task in (tasks or TASKS):
            cases += kept(folder, f"{task}-{env}", (seed, alpha), Innocents, work).cases
    if "backdoor" in (tasks or TASKS):
        cases += [
            Innocent(test="scan", cluster=name, verdict=scanned.verdict, p_value=scanned.p_value)
            for name, scanned in clean_scans(out, alpha, seed).items()
        ]
    return Calibration(cases=cases, alpha=alpha, seed=seed)


def _case(test: str, cluster: str, result: AuditResult) -> Innocent:
    return Innocent(test=test, cluster=cluster, verdict=result.verdict, p_value=result.p_value)


def _strangers(env: str, steps: int, alpha: float, seed: Seed) -> Innocents:
    """Policies trained by one recipe from different seeds, each held against the first few."""
    training_seed, key_seed = seed.split(2)
    environment, cases = open_environment(env), []
    policies = list(
        train_ppo(environment, ppo_recipe(environment, steps), training_seed.split(_POLICIES))
    )
    for i, own in enumerate(key_seed.integers(_OWNERS)):
        owner, others = policies[i], policies[:i] + policies[i + 1 :]
        key = fingerprint(
            owner, env, references=others, flare=FlareSettings(masks=0), alpha=alpha, seed=own
        )
        for j, suspect in enumerate(others):
            keys = {
                "verify, imitators": replace(key, references=[]),
                "verify, references": replace(
                    key, references=key.references[:j] + key.references[j + 1 :]
                ),
            }
            results: dict[str, AuditResult] = {
                test: verify(k, suspect, alpha=alpha) for test, k in keys.items()
            }
            results["lineage"] = lineage(owner, suspect, alpha=alpha, seed=own + j)
            cases += [_case(test, f"{env} {i}", result) for test, result in results.items()]
    return Innocents(cases=cases)


def _outsiders(env: str, alpha: float, seed: Seed) -> Innocents:
    """Clones of a third set from the same player as both audited sets. No two audits share data."""
    data_seed, training_seed, audit_seed = seed.split(3)
    environment, cases = open_environment(env), []
    data = log_play(
        random_policy(environment, data_seed), environment, 3 * _AUDITS * _SET_SIZE, 10, data_seed
    )
    sets = [Trajectories(data[i : i + _SET_SIZE]) for i in range(0, len(data), _SET_SIZE)]
    clones = train_on(sets[::3], environment, Recipe(hidden=(64, 64), steps=300), training_seed)
    for i, own in enumerate(audit_seed.integers(_AUDITS)):
        members, holdout = sets[3 * i + 1 : 3 * i + 3]
        result = audit_privacy(
            clones[i], members, holdout, random_split=True, recipe_steps=100, alpha=alpha, seed=own
        )
        cases.append(_case("privacy", f"{env} {i}", result))
    return Innocents(cases=cases)


def tables(study: Calibration) -> str:
    rows = []
    for test, cases in study.by_test().items():
        _, clusters = np.unique([case.cluster for case in cases], return_inverse=True)
        accused = np.bincount(clusters, [case.verdict == "finding" for case in cases]).astype(int)
        p_values = np.array([case.p_value for case in cases if case.p_value is not None])
        rows.append(
            [
                test,
                share(accused.tolist(), np.bincount(clusters).tolist()),
                str(sum(case.verdict == "inconclusive" for case in cases)),
                *(f"{np.mean(p_values <= level):.1%}" if len(p_values) else "" for level in LEVELS),
            ]
        )
    header = ["test", "findings", "inconclusive", *(f"p at most {level:g}" for level in LEVELS)]
    return table("Innocent cases", header, rows)
