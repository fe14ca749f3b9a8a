"""Audit a trained reinforcement-learning policy for ownership, privacy and backdoors.

The names here are the whole public interface. Each is imported on first use, so that the command
line starts without PyTorch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from rlaudit.core.errors import InputError

if TYPE_CHECKING:
    from rlaudit.backdoor.audit import repair, scan
    from rlaudit.backdoor.observation.monitor import Monitor
    from rlaudit.backdoor.observation.monitor_log import monitor
    from rlaudit.execution.tasks import running
    from rlaudit.ownership.fingerprint.key import Key, load_key
    from rlaudit.ownership.fingerprint.key_generation import fingerprint
    from rlaudit.ownership.fingerprint.settings import FlareSettings
    from rlaudit.ownership.fingerprint.verify import verify
    from rlaudit.ownership.inventory.audit import inventory
    from rlaudit.ownership.lineage.audit import lineage
    from rlaudit.ownership.marks.marking import mark
    from rlaudit.ownership.marks.tracing import trace
    from rlaudit.policies.loading import load_policy
    from rlaudit.policies.policy import Policy
    from rlaudit.policies.writing import save_policy
    from rlaudit.privacy.audit import audit_privacy
    from rlaudit.privacy.defences.defend import defend
    from rlaudit.privacy.splits import split
    from rlaudit.reports.page import write_report
    from rlaudit.safety.audit import check
    from rlaudit.suites.run import audit_suite
    from rlaudit.trajectories.loading import load_trajectories
    from rlaudit.trajectories.recording import RecordEpisodes
    from rlaudit.trajectories.trajectories import Trajectories, Trajectory
    from rlaudit.worlds.evaluation import evaluate

__all__ = [
    "FlareSettings",
    "InputError",
    "Key",
    "Monitor",
    "Policy",
    "RecordEpisodes",
    "Trajectories",
    "Trajectory",
    "audit_privacy",
    "audit_suite",
    "check",
    "defend",
    "evaluate",
    "fingerprint",
    "inventory",
    "lineage",
    "load_key",
    "load_policy",
    "load_trajectories",
    "mark",
    "monitor",
    "repair",
    "running",
    "save_policy",
    "scan",
    "split",
    "trace",
    "verify",
    "write_report",
]

_HOMES = {
    "FlareSettings": "ownership.fingerprint.settings",
    "Key": "ownership.fingerprint.key",
    "Monitor": "backdoor.observation.monitor",
    "Policy": "policies.policy",
    "RecordEpisodes": "trajectories.recording",
    "Trajectories": "trajectories.trajectories",
    "Trajectory": "trajectories.trajectories",
    "audit_privacy": "privacy.audit",
    "audit_suite": "suites.run",
    "check": "safety.audit",
    "defend": "privacy.defences.defend",
    "evaluate": "worlds.evaluation",
    "fingerprint": "ownership.fingerprint.key_generation",
    "inventory": "ownership.inventory.audit",
    "lineage": "ownership.lineage.audit",
    "load_key": "ownership.fingerprint.key",
    "load_policy": "policies.loading",
    "load_trajectories": "trajectories.loading",
    "mark": "ownership.marks.marking",
    "monitor": "backdoor.observation.monitor_log",
    "repair": "backdoor.audit",
    "running": "execution.tasks",
    "save_policy": "policies.writing",
    "scan": "backdoor.audit",
    "split": "privacy.splits",
    "trace": "ownership.marks.tracing",
    "verify": "ownership.fingerprint.verify",
    "write_report": "reports.page",
}


def __dir__() -> list[str]:
    return __all__


if not TYPE_CHECKING:  # a type checker would otherwise accept any name

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module 'rlaudit' has no attribute '{name}'")
        import_module("rlaudit.core.dependencies").check_gymnasium()
        return getattr(import_module(f"rlaudit.{_HOMES[name]}"), name)
