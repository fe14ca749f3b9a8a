"""One row of the inventory: a policy's files, with what the safety check said of them."""

import os
from contextlib import suppress
from pathlib import Path

from rlaudit.ownership.inventory.reading import Description, StoredPolicy, combined_hash
from rlaudit.ownership.inventory.result import ListedPolicy
from rlaudit.policies.formats.zoo import COMPANIONS
from rlaudit.safety.result import CheckResult, display_path, worst
from rlaudit.storage.files import sha256


class Listing:
    """Describes the policies in `folder`, and reuses the hashes and verdicts of its check."""

    def __init__(self, folder: Path, safety: CheckResult) -> None:
        self._folder = folder
        # A name that is not UTF-8 is shown with escapes, which another name may really contain.
        # Such files get the worse of their verdicts, and are hashed again.
        worst_last = sorted(safety.files, key=lambda file: file.verdict, reverse=True)
        self._checked = {file.path: file for file in worst_last}
        self._hashes = {x.name: x.sha256 for x in safety.inputs if "\\x" not in x.name}

    def stored(self, path: Path) -> StoredPolicy:
        hashes = []
        for file in _own_files(path):
            with suppress(OSError):  # Loading the policy reports a file that cannot be read.
                hashes.append(self._hashes.get(display_path(file)) or sha256(file))
        return StoredPolicy(path, tuple(hashes))

    def row(self, policy: StoredPolicy, description: Description) -> ListedPolicy:
        path = policy.path
        files = {*_own_files(path), *map(Path, description.extra_files)}
        # The RL Zoo loads the settings and statistics in the folder that is named after the model.
        companions = {path.with_suffix("") / x for x in COMPANIONS if path.suffix == ".zip"}
        checked = (self._checked.get(display_path(file)) for file in {path} | files | companions)
        own = self._checked.get(display_path(path))
        digest = combined_hash(policy.hashes) if os.path.isdir(path) else "".join(policy.hashes)
        return ListedPolicy(
            path=display_path(path.relative_to(self._folder)),
            format=own.kind if own else description.format or "unknown",
            safety=worst([file.verdict for file in checked if file]),
            size=sum(map(_size, files)),
            sha256=digest or None,
            parameters=description.parameters,
            unreadable=description.error,
        )


def _own_files(path: Path) -> list[Path]:
    with suppress(OSError):
        return sorted(filter(os.path.isfile, path.iterdir()))
    return [path] if os.path.isfile(path) else []


def _size(file: Path) -> int:
    with suppress(OSError):
        return file.stat().st_size
    return 0
