"""Families for `verify` and `lineage`."""

from dataclasses import replace
from pathlib import Path

from rlaudit.core.results import AuditResult
from rlaudit.core.seeds import Seed
from rlaudit.ownership.fingerprint.making import fingerprint
from rlaudit.ownership.fingerprint.references import ppo_recipe
from rlaudit.ownership.fingerprint.settings import FlareSettings
from rlaudit.ownership.fingerprint.verify import verify
from rlaudit.ownership.lineage.audit import lineage
from rlaudit.training.ppo import train_ppo
from rlaudit.worlds.environment import open_environment
from rlaudit_studies.calibration.family import Family, case_of, group_number
from rlaudit_studies.calibration.records import Case

_OWNED = (("CartPole-v1", 30_000), ("Acrobot-v1", 40_000))
_POLICIES, _OWNERS = 13, 5


def _strangers(seed: Seed, alpha: float, folder: Path) -> list[Case]:
    """Policies trained by one recipe from different seeds, each held against the first few."""
    env, steps = _OWNED[group_number(seed)]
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
            cases += [case_of(result, policy=i, row=test) for test, result in results.items()]
    return cases


FAMILIES = [
    Family(
        "ownership",
        "same-recipe",
        "Strangers train with the owner's recipe, from other seeds.",
        len(_OWNED),
        _strangers,
    ),
]
