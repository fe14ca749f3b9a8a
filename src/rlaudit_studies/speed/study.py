"""`rlaudit bench speed`: rlaudit beside what a user would use instead, on the same cores."""

import os
from collections.abc import Sequence
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

from pydantic import JsonValue

from rlaudit.core.errors import InputError
from rlaudit.core.seeds import Seed
from rlaudit.execution.context import cores
from rlaudit.execution.tasks import running
from rlaudit.storage.outputs import make_folder
from rlaudit_studies.resuming import check_tasks
from rlaudit_studies.speed.audits import audit_costs
from rlaudit_studies.speed.commands import ROBOTS, race_evaluate, race_help, zoo_agent
from rlaudit_studies.speed.graphs import race_graphs
from rlaudit_studies.speed.imitation import race_loop, race_products
from rlaudit_studies.speed.lerobot import large_policy_costs, race_act
from rlaudit_studies.speed.lineage import lineage_costs
from rlaudit_studies.speed.marking import marking_costs
from rlaudit_studies.speed.ppo import race_ppo
from rlaudit_studies.speed.reading import race_csv, table_cost
from rlaudit_studies.speed.records import Race, SpeedStudy, tables

__all__ = ["run_study", "tables"]

TASKS = (
    "ppo",
    "imitation",
    "evaluate",
    "help",
    "graphs",
    "csv",
    "act",
    "audits",
    "table",
    "large",
    "lineage",
    "mark",
)
_NEEDS = {
    "stable_baselines3": ({"ppo", "evaluate"}, "stable-baselines3"),
    "onnxruntime": ({"graphs"}, "onnx onnxruntime"),
    "pandas": ({"csv"}, "pandas"),
    "lerobot": ({"act"}, "'lerobot>=0.7.1', with Python 3.12 or later"),
    "mujoco": ({"evaluate"}, "'gymnasium[mujoco]'"),
}


def run_study(
    out: Path, tasks: Sequence[str], zoo: Path | None, alpha: float, seed: int
) -> SpeedStudy:
    """The named `tasks`, or all: always afresh, on all cores of the CPU, and at their own alpha."""
    check_tasks(tasks, TASKS)
    chosen, warnings = [name for name in TASKS if name in (tasks or TASKS)], []
    if "evaluate" in chosen and zoo is None:
        cure = "RL Zoo agents play in it: pass --zoo, a copy of rl-trained-agents."
        if tasks:
            raise InputError(f"The task evaluate cannot run. {cure}")
        chosen.remove("evaluate")
        warnings.append(f"The task evaluate was left out. {cure}")
    if "act" in chosen and not tasks and find_spec("lerobot") is None:
        chosen.remove("act")
        warnings.append("The task act was left out, since it needs the lerobot extra.")
    for module, (users, package) in _NEEDS.items():
        if users & set(chosen) and find_spec(module) is None:
            raise InputError(f"The speed study needs {module}. Run: pip install {package}")
    agents = {x: zoo_agent(zoo, x) for x in ROBOTS if zoo and "evaluate" in chosen}
    if hasattr(os, "getloadavg") and (load := os.getloadavg()[0]) > cores() / 2:
        warnings.append(f"The load was {load:.1f} at the start. Other work distorts these times.")
    ppo_seed, narrow_seed, wide_seed, audit_seed, graph_seed, table_seed = Seed(seed).split(6)
    folder, races = make_folder(out / "speed"), list[Race]()
    with running(cache="off"):
        if "ppo" in chosen:
            races += race_ppo(ppo_seed)
        if "imitation" in chosen:
            races += [race_loop(narrow_seed), race_products(wide_seed)]
        for robot, agent in agents.items():
            races += race_evaluate(agent, f"{robot}-v5", folder, seed)
        if "help" in chosen:
            races.append(race_help(folder))
        if "graphs" in chosen:
            races += race_graphs(folder, graph_seed)
        if "csv" in chosen:
            races.append(race_csv(folder, table_seed))
        if "act" in chosen:
            races.append(race_act(folder, graph_seed))
        costs = audit_costs(folder, audit_seed) if "audits" in chosen else []
        if "table" in chosen:
            costs.append(table_cost(folder, table_seed))
        if "large" in chosen:
            costs += large_policy_costs(folder, audit_seed)
        if "lineage" in chosen:
            costs += lineage_costs(folder, audit_seed)
        if "mark" in chosen:
            costs += marking_costs(folder, audit_seed)
    settings: dict[str, JsonValue] = {"tasks": [*chosen]}
    if _NEEDS["stable_baselines3"][0] & set(chosen):
        settings["stable_baselines3"] = version("stable-baselines3")
    return SpeedStudy(
        cores=cores(),
        races=races,
        costs=costs,
        warnings=warnings,
        inputs=[],
        settings=settings,
        seed=seed,
    )
