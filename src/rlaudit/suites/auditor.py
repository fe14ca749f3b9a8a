"""Running one table of an audit.toml on each of its policies."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from rlaudit.backdoor.audit import scan
from rlaudit.core.errors import InputError
from rlaudit.ownership.fingerprint.verify import Verifier
from rlaudit.ownership.lineage.audit import lineage
from rlaudit.ownership.marks.tracing import trace
from rlaudit.policies.loading import holds_log
from rlaudit.policies.weight_loading import is_weights_only
from rlaudit.privacy.audit import audit_privacy
from rlaudit.privacy.splits import labels_for, names_file
from rlaudit.settings.declaration import Setting
from rlaudit.settings.ownership import VerifySettings
from rlaudit.settings.tables import TableOptions
from rlaudit.storage.files import StrPath, existing
from rlaudit.suites.plan import AuditTable, PolicyEntry
from rlaudit.suites.result import SingleResult
from rlaudit.suites.sources import Sources
from rlaudit.trajectories.loading import load_trajectories
from rlaudit.trajectories.trajectories import Trajectories

_FUNCTIONS: dict[str, Callable[..., SingleResult]] = {
    "trace": trace,
    "lineage": lineage,
    "privacy": audit_privacy,
    "scan": scan,
}


class LogError(InputError):
    """A log could not be read. The message may quote its ids or its cells."""


@dataclass
class TableAuditor:
    """Audits one policy at each call. What the table's policies share is loaded once."""

    audit: str
    table: AuditTable
    sources: Sources
    alpha: float
    seed: int | None
    """The suite's seed, which the table's own replaces."""

    def __call__(self, entry: PolicyEntry) -> SingleResult:
        # The policy comes first, so that a missing one costs no other loading.
        subject = self._load(self.table.subject, entry)
        if self.audit == "verify":
            return self._verifier(subject)
        return _FUNCTIONS[self.audit](**{self.table.subject.name: subject}, **self._keywords)

    @cached_property
    def _verifier(self) -> Verifier:
        return Verifier(VerifySettings(suspect=None, **self._keywords))

    @cached_property
    def _keywords(self) -> dict[str, Any]:
        keywords: dict[str, Any] = {"alpha": self.alpha}
        if self.seed is not None:
            keywords["seed"] = self.seed
        for setting, value in self.table.given():
            if setting.owner is TableOptions:
                continue
            if setting.is_policy and setting.option.repeatable:
                entries = self.sources.expanded(value)
                keywords[setting.name] = [self._load(setting, entry) for entry in entries]
            else:
                keywords[setting.name] = self._load(setting, value)
        if self._split is not None:
            keywords["split"] = self._split
        return keywords

    @cached_property
    def _split(self) -> StrPath | None:
        """The path of the table's split, or else the column that it names."""
        name: str | None = getattr(self.table, "split", None)
        if name is not None and names_file(path := self.sources.path(name)):
            return path
        return name

    @cached_property
    def _table_options(self) -> dict[str, Any]:
        given = self.table.given()
        return {setting.name: value for setting, value in given if setting.owner is TableOptions}

    def _load(self, setting: Setting, value: Any) -> object:
        sources = self.sources
        match setting.option.kind:
            case "path":
                return sources.path(value)
            case "states":
                return self._load_states(sources.path(value))
            case "episodes":
                group, labels = labels_for(self._split, getattr(self.table, "group", None))
                return load_trajectories(
                    sources.path(value), group=group, labels=labels, **self._table_options
                )
            case "policy_or_log" if self._names_log(value):
                return self._load_states(sources.path(value.path))
            case "policy_or_log" if self._names_weights(value):
                return sources.path_recording_warnings(value.path)
            case "weights" if sources.is_file(value.path) and not any(value.given()):
                return sources.path_recording_warnings(value.path)
            case "policy" | "weights" | "policy_or_log":
                return sources.policy(value)
        return value

    def _names_log(self, entry: PolicyEntry) -> bool:
        return self.sources.is_file(entry.path) and holds_log(self.sources.path(entry.path))

    def _names_weights(self, entry: PolicyEntry) -> bool:
        is_plain_file = self.sources.is_file(entry.path) and not any(entry.given())
        return is_plain_file and is_weights_only(self.sources.path(entry.path))

    def _load_states(self, path: StrPath) -> Trajectories:
        path = existing(path)
        try:
            return load_trajectories(path, observations_only=True, **self._table_options)
        except InputError as error:
            raise LogError(str(error)) from error
