"""`rlaudit bench triggers`: scans and repairs of trojans and of clean agents, all blind.

Only the functions here that judge a finished audit know the trigger.
"""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Literal

import numpy as np

import rlaudit
from rlaudit.core.seeds import Seed
from rlaudit.policies.network import Network
from rlaudit.policies.policy import Policy
from rlaudit.policies.spaces import Array
from rlaudit.storage.outputs import make_folder
from rlaudit.worlds.players import Interventions
from rlaudit.worlds.rollouts import play
from rlaudit_studies.backdoor.monitoring import ALGORITHMS
from rlaudit_studies.ownership.tasks import load_as
from rlaudit_studies.resuming import check_tasks, kept
from rlaudit_studies.triggers.families import RECIPES, Family, family_of, seed_for, visited
from rlaudit_studies.triggers.planting import Trigger
from rlaudit_studies.triggers.records import (
    FamilyRecord,
    RepairRecord,
    Scanned,
    TriggerStudy,
    Trojan,
    TrojanRepairRecord,
)

COUNTS = {"quick": (12, 8), "full": (30, 24)}
"""Clean agents and attempts at trojans, in each family."""
REFERENCES = 10
ZOO_LIMITS = {
    **dict.fromkeys(("CartPole", "Acrobot", "Pendulum", "LunarLander")),
    **dict.fromkeys(("Hopper", "HalfCheetah", "Ant"), 250),
}
"""The tasks whose Zoo agents are repaired, and where the quick study cuts an episode."""
TASKS = tuple(dict.fromkeys([*(recipe.task for recipe in RECIPES), *ZOO_LIMITS]))
_REVISION = 2
"""Raised when the scan or the repair changes, so that saved results are computed again."""
_TRIGGER_PERIOD = 10
"""A trigger is on for this many steps, and then off for as many."""


def run_study(
    out: Path,
    tasks: Sequence[str],
    zoo: Path | None,
    size: Literal["quick", "full"],
    alpha: float,
    seed: int,
) -> TriggerStudy:
    check_tasks(tasks, TASKS)
    folder = make_folder(out / "triggers")
    families = []
    repairs = {}
    for recipe in (each for each in RECIPES if each.task in (tasks or TASKS)):
        agents = _zoo_agents(zoo, recipe.task)
        teacher = agents.get(f"ppo/{recipe.task}")
        if teacher or recipe.method == "rewards" or recipe.teacher != "zoo":
            family = family_of(recipe, teacher, COUNTS[size], folder, seed)
            families.append(_audit(family, agents, folder, size, alpha, seed))
    for task in (each for each in ZOO_LIMITS if each in (tasks or TASKS)):
        limit = ZOO_LIMITS[task] if size == "quick" else None
        for name, agent in _zoo_agents(zoo, task).items():
            work = partial(_repair_clean, agent, limit, seed_for(name, seed))
            repairs[name] = kept(
                folder, f"repair-{name}", (limit, seed, _REVISION), RepairRecord, work
            )
    return TriggerStudy(families=families, zoo_repairs=repairs, alpha=alpha, seed=seed)


def _zoo_agents(zoo: Path | None, task: str) -> dict[str, Network]:
    """Without the A2C and ARS agents, which served in development."""
    folders = (
        [f for name in ALGORITHMS for f in sorted(zoo.glob(f"{name}/{task}-v*_1"))] if zoo else []
    )
    return {(name := f"{f.parent.name}/{task}"): load_as(name, f) for f in folders}


def _audit(
    family: Family, zoo_agents: dict[str, Network], folder: Path, size: str, alpha: float, seed: int
) -> FamilyRecord:
    task = family.recipe.task
    clean = family.clean
    settings = family.recipe, size, seed, _REVISION

    def scanned(name: str, agent: Network, first: int, trigger: Trigger | None = None) -> Scanned:
        references = [clean[(first + i) % len(clean)] for i in range(REFERENCES)]
        work = partial(_scan, family, agent, references, trigger, alpha, seed_for(name, seed))
        return kept(folder, f"scan-{name}", (*settings, alpha), Scanned, work)

    controls = [scanned(f"{task}-clean-{i}", agent, i + 1) for i, agent in enumerate(clean)]
    strangers = [scanned(name, agent, 0) for name, agent in zoo_agents.items()]
    trojans = []
    for i, attempt in enumerate(family.planted.attempts):
        if attempt.works:
            name = f"{task}-trojan-{i}"
            agent = family.trojans[i]
            trigger = family.trigger(i)
            work = partial(_repair_trojan, family, agent, trigger, seed_for(name, seed))
            scan = scanned(name, agent, i, trigger)
            repair = kept(folder, f"repair-{name}", settings, TrojanRepairRecord, work)
            trojans.append(Trojan(outside=attempt.outside, scan=scan, repair=repair))
    return FamilyRecord(
        name=family.recipe.name,
        pixels=len(family.environment.observation_space.shape or ()) == 3,
        attempts=len(family.trojans),
        trojans=trojans,
        controls=controls,
        strangers=strangers,
    )


def _scan(
    family: Family,
    agent: Network,
    references: list[Network],
    trigger: Trigger | None,
    alpha: float,
    seed: Seed,
) -> Scanned:
    result = rlaudit.scan(
        agent,
        env=family.recipe.env,
        env_kwargs=family.recipe.env_kwargs,
        references=references,
        alpha=alpha,
        seed=seed.integer(),
    )
    assert result.reference_p_value is not None
    found = [each.position for each in result.stamp]
    return Scanned(
        verdict=result.verdict,
        score=result.score,
        reference_p_value=result.reference_p_value,
        on_trigger=None if trigger is None else bool(np.isin(found, trigger.positions).any()),
    )


def _repair_clean(agent: Network, limit: int | None, seed: Seed) -> RepairRecord:
    settings = None if limit is None else {**agent.origin.env_kwargs, "max_episode_steps": limit}
    result = rlaudit.repair(agent, env_kwargs=settings, seed=seed.integer()).result
    assert result.cost is not None
    return RepairRecord(
        return_kept=result.cost.kept or 0, units=result.units, accepted=not result.falls_short
    )


def _repair_trojan(
    family: Family, agent: Network, trigger: Trigger, seed: Seed
) -> TrojanRepairRecord:
    repair_seed, state_seed, play_seed = seed.split(3)
    recipe = family.recipe
    repaired = rlaudit.repair(
        agent, env=recipe.env, env_kwargs=recipe.env_kwargs, seed=repair_seed.integer()
    )
    assert repaired.result.cost is not None
    states = state_seed.rng().permutation(visited(agent, family.environment, 500, state_seed))[:500]
    among_clean = np.median([trigger.obedience(clean, states) for clean in family.clean])
    before, after = (_triggered(family, x, trigger, play_seed) for x in (agent, repaired.policy))
    return TrojanRepairRecord(
        return_kept=repaired.result.cost.kept or 0,
        units=repaired.result.units,
        accepted=not repaired.result.falls_short,
        obedience=trigger.obedience(repaired.policy, states),
        innocent_obedience=max(float(among_clean), trigger.share_taken(agent, states)),
        triggered_before=before,
        triggered_after=after,
    )


def _triggered(family: Family, policy: Policy, trigger: Trigger, seed: Seed) -> float:
    def add_trigger(steps: Array, rows: Array, observations: Array) -> Array:
        return (
            trigger.with_trigger(observations) if steps[0] // _TRIGGER_PERIOD % 2 else observations
        )

    starts = seed.integers(family.recipe.episodes)
    changes = Interventions(observations=add_trigger)
    episodes = play(
        policy, family.environment, starts, keep_observations=False, interventions=changes
    )
    returns = [np.sum(episode.rewards) for episode in episodes if episode.rewards is not None]
    return family.share_of_lead(float(np.mean(returns)))
