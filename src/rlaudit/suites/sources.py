"""Resolving the names in an audit.toml to files or, with --trust, to code and URLs."""

import glob
import os
import re
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any

from rlaudit.core.errors import InputError
from rlaudit.core.user_code import names_code
from rlaudit.policies.loading import load_policy, named_policy
from rlaudit.policies.policy import Policy
from rlaudit.safety.loaded import FileWarning, file_warnings
from rlaudit.suites.plan import AuditTable, PolicyEntry

MAX_AUDITS = 1000
_MAX_WILDCARD_LEVELS = 3
_PASSWORD_OR_QUERY = re.compile(r"(?<=://)[^/]*@|[?#].*")


@dataclass(frozen=True)
class Sources:
    file: Path
    trusted: bool
    file_warnings: set[str] = field(default_factory=set)
    """The warnings about loaded files that do not pass `check`."""

    def path(self, name: str) -> Path:
        return self.file.parent / os.path.expanduser(name)

    def is_file(self, name: str) -> bool:
        """Whether `name` is a path, and not `module:attribute` or a URL."""
        return "://" not in name and (os.path.lexists(self.path(name)) or not names_code(name))

    def shown(self, entry: PolicyEntry) -> str:
        if self.is_file(entry.path):
            return str(self.path(entry.path))
        # Such an address is refused, but its entry still appears in every report.
        return _PASSWORD_OR_QUERY.sub("", entry.path)

    def policy(self, entry: PolicyEntry) -> Policy:
        options: dict[str, Any] = {
            setting.name: self.path(value) if setting.option.kind == "path" else value
            for setting, value in entry.given()
        }
        if self.is_file(entry.path):
            policy = load_policy(self.path(entry.path), **options)
        else:
            self._allow([entry.path])  # a file that was there at the start may have gone
            policy = named_policy(entry.path, **options)
        self.file_warnings.update(x for x in policy.origin.warnings if isinstance(x, FileWarning))
        return policy

    def path_recording_warnings(self, name: str) -> Path:
        """The path of a policy that the audit opens itself. Its file warnings are recorded."""
        path = self.path(name)
        if path.is_file():
            self.file_warnings.update(file_warnings([path]))
        return path

    def expanded(self, entries: list[PolicyEntry]) -> list[PolicyEntry]:
        """Each pattern's matches in order of name, and each policy once.

        A pattern that matches nothing stays, and is then refused like any file that is not there.
        """
        found: dict[PolicyEntry, None] = {}
        for entry in entries:
            for name in self._matches(entry.path) or [entry.path]:
                found.setdefault(entry.model_copy(update={"path": name}))
            self.check_count(len(found))
        return list(found)

    def files(self, names: list[str]) -> list[Path]:
        """The files and folders that `names` match. None of them is taken for code."""
        found = dict.fromkeys(match for name in names for match in self._matches(name) or [name])
        self.check_count(len(found))
        return [self.path(name) for name in found]

    def check_count(self, count: int) -> None:
        if count > MAX_AUDITS:
            raise InputError(
                f"{self.file} names policies past the limit of {MAX_AUDITS:,}. Split it in several."
            )

    def check_trust(self, table: AuditTable) -> None:
        """Code would be run, and an address would be sent a key's probes and the user's token."""
        risky = []
        for part in (table, *_policy_entries(table)):
            for setting, value in part.given():
                if setting.option.names_code is not None and setting.option.names_code(value):
                    risky.append(value)
        risky += [entry.path for entry in _policy_entries(table) if not self.is_file(entry.path)]
        self._allow(risky)

    def _allow(self, risky: list[str]) -> None:
        if risky and not self.trusted:
            name = _PASSWORD_OR_QUERY.sub("", risky[0])
            raise InputError(
                f"{self.file} names '{name}', which is code or an address. If you know the "
                "file and want that, pass --trust."
            )

    def _matches(self, name: str) -> list[str]:
        if "*" not in name or not self.is_file(name) or os.path.lexists(self.path(name)):
            return []
        if sum("*" in part for part in Path(name).parts) > _MAX_WILDCARD_LEVELS or "**" in name:
            raise InputError(
                f"'{name}' in {self.file} is past the limit of {_MAX_WILDCARD_LEVELS} levels of *. "
                "Give each level a * of its own, or name the folders."
            )
        pattern = "*".join(map(glob.escape, os.path.expanduser(name).split("*")))
        matches = glob.iglob(pattern, root_dir=self.file.parent)  # noqa: PTH207
        return sorted(islice(matches, MAX_AUDITS + 1))


def _policy_entries(table: AuditTable) -> list[PolicyEntry]:
    entries = []
    for _, value in table:
        items = value if isinstance(value, list) else [value]
        entries += [item for item in items if isinstance(item, PolicyEntry)]
    return entries
