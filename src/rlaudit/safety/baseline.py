"""A baseline: the files whose problems someone has reviewed and accepted, by their hashes."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Literal

from rlaudit.core.errors import InputError, as_input_error
from rlaudit.core.results import Frozen
from rlaudit.safety.result import CheckedFile, display_path
from rlaudit.storage.files import read_limited
from rlaudit.storage.outputs import write_atomically
from rlaudit.storage.pickles import parse_json

FORMAT = 1
_KIND = "rlaudit check baseline"
_MAX_BYTES = 2**26


class AcceptedFile(Frozen):
    path: str
    """Where it was when it was accepted. A copy or a renamed file is accepted too."""
    sha256: str
    accepted: list[str]
    """Each problem's verdict and name, which do not depend on a release's wording."""
    reasons: list[str]
    """For the people who review the baseline."""

    @classmethod
    def of(cls, file: CheckedFile, sha256: str) -> "AcceptedFile":
        reasons = [problem.sentence for problem in file.problems]
        return cls(path=file.path, sha256=sha256, accepted=_labels(file), reasons=reasons)


class Baseline(Frozen):
    kind: Literal["rlaudit check baseline"] = "rlaudit check baseline"
    format: int = FORMAT
    files: list[AcceptedFile]

    def accepts(self, file: CheckedFile, sha256: str | None) -> bool:
        """Whether a file with this hash was reviewed, and showed all of these problems then."""
        entries = (entry for entry in self.files if entry.sha256 == sha256)
        return any(set(_labels(file)) <= set(entry.accepted) for entry in entries)

    def updated(self, checked: Iterable[Path], files: Iterable[AcceptedFile]) -> "Baseline":
        """With `files` in place of the entries that lie in the `checked` files and folders."""
        roots = [Path(os.path.realpath(display_path(root))) for root in checked]
        kept = [
            entry
            for entry in self.files
            if not any(map(Path(os.path.realpath(entry.path)).is_relative_to, roots))
        ]
        entries = {(entry.path, entry.sha256): entry for entry in (*kept, *files)}
        return Baseline(files=[entries[key] for key in sorted(entries)])

    def save(self, path: Path) -> None:
        write_atomically(path, f"{self.model_dump_json(indent=2)}\n".encode(), force=True)


def load_baseline(path: Path) -> Baseline:
    if not os.path.lexists(path):
        raise InputError(f"{path} does not exist. Check the path, or pass --update-baseline.")
    content = read_limited(path, _MAX_BYTES)
    problem = f"{path} is not a baseline"
    fix = "Name a baseline, or a new file to write."
    with as_input_error(problem, fix):
        stored = parse_json(content)
        if not isinstance(stored, dict) or stored.get("kind") != _KIND:
            raise InputError(f"{problem}. {fix}")
        if stored["format"] > FORMAT:
            raise InputError(f"{path} was written by a later release. Upgrade rlaudit.")
        return Baseline.model_validate(stored)


def _labels(file: CheckedFile) -> list[str]:
    return sorted({f"{problem.verdict} {problem.name or ''}".strip() for problem in file.problems})
