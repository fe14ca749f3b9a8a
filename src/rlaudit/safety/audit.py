"""`check`: whether loading a file with its usual library would run code or reach outside it."""

import mmap
import os
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path

from rlaudit.core.errors import InputError, one_line
from rlaudit.core.results import DEFAULT_ALPHA, Input, check_alpha
from rlaudit.execution.context import progress
from rlaudit.safety.formats import judge_file
from rlaudit.safety.notes import Notes
from rlaudit.safety.result import CheckedFile, CheckResult, worst
from rlaudit.storage.files import StrPath, sha256

_MOST_FILES = 100_000
_CODE = (".py", ".pyc", ".ipynb", ".sh", ".bat", ".ps1", ".so", ".pyd", ".dll", ".dylib", ".exe")
_LIMITS = (
    "It says nothing of how a policy behaves, and does not look for damaged tensors or bytecode "
    "that exploit a bug in a library. Python files beside a model are not read."
)
_TO_SETTLE = "Ask for each such file again, as ONNX or safetensors, or load it only in a sandbox."
_OWN_CODE = (
    "A name that is not on the list may be the author's own class or function, and harmless."
)


class _MappedFile(mmap.mmap):
    """Unlike a file, it allocates no more than it holds when a pickle asks for a huge read."""

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> None:
        try:
            super().seek(offset, whence)  # type: ignore[arg-type]
        except ValueError as error:  # zipfile expects a file's error
            raise OSError(str(error)) from error


def check(
    paths: StrPath | Iterable[StrPath], *more: StrPath, alpha: float = DEFAULT_ALPHA, seed: int = 0
) -> CheckResult:
    """Say whether loading files with their usual libraries would run code or reach outside them.

    Nothing in a file is run. A file passes only if all that it refers to is on the list of what
    its format needs; one that cannot be read or judged is inconclusive.

    Args:
        paths: A file or a folder, or several. Folders are searched to any depth.
        *more: More files or folders.
        alpha: Only recorded, since a check leaves nothing to chance.
        seed: Only recorded, likewise.
    """
    check_alpha(alpha)
    given = [paths] if isinstance(paths, str | os.PathLike) else list(paths)
    named = [Path(path).expanduser() for path in (*given, *more)]
    files, skipped, inputs, explicit = [], [], [], set(named)
    for path in _files_under(named):
        progress(f"Checking {path}")
        kind, notes = examine(path)
        if kind is None and path not in explicit:
            skipped.append(one_line(path))
            continue
        if kind is None:
            notes.doubt("is no model or settings file that rlaudit knows")
        problems = sorted(notes.problems, key=lambda problem: problem.verdict)
        verdict = worst([problem.verdict for problem in problems])
        name = os.fsencode(path).decode(errors="backslashreplace")
        files.append(
            CheckedFile(path=name, kind=kind or "unknown", verdict=verdict, problems=problems)
        )
        readable = os.path.isfile(path) and os.access(path, os.R_OK)
        inputs.append(Input(role="file", name=name, sha256=sha256(path) if readable else None))
    verdict = worst([file.verdict for file in files] or ["inconclusive"])
    return CheckResult(
        verdict=verdict,
        summary=_summary(files, len(skipped)),
        p_value=None,
        p_value_kind="approximate",
        alpha=alpha,
        null="Each file refers only to what its format needs.",
        power=_TO_SETTLE if verdict == "inconclusive" else _LIMITS,
        not_ruled_out=[_OWN_CODE] if verdict == "finding" else [],
        files=files,
        skipped=skipped,
        warnings=_code_warnings(skipped),
        inputs=inputs,
        settings={},
        seed=seed,
    )


def examine(path: Path) -> tuple[str | None, Notes]:
    """A file's format, or None if it is no model or settings, and what was noted in it."""
    notes, kind = Notes(), None
    # Python's parsers warn about escapes that they do not know, as arbitrary bytes often have.
    with notes.reading("a file"), warnings.catch_warnings(action="ignore"):
        if not path.is_file():
            raise ValueError("it is no regular file, or is a folder that cannot be listed")
        if path.stat().st_size == 0:
            kind = judge_file(b"", path.name, notes, path)
        else:
            with (
                path.open("rb") as file,
                _MappedFile(file.fileno(), 0, access=mmap.ACCESS_READ) as content,
            ):
                kind = judge_file(content, path.name, notes, path)
    return kind or ("unknown" if notes.problems else None), notes


def _files_under(named: list[Path]) -> list[Path]:
    if not named:
        raise InputError("There is nothing to check. Name a file or a folder.")
    found: dict[Path, None] = {}
    for root in named:
        if not os.path.lexists(root):
            raise InputError(f"{root} does not exist. Check the path.")
        for path in _walk(root):
            found[path] = None
            if len(found) > _MOST_FILES:
                raise InputError(f"{root} holds over {_MOST_FILES:,} files. Name a smaller folder.")
    return list(found)


def _walk(root: Path) -> Iterator[Path]:
    """Links are followed, as a library would follow them. A folder that is closed is given too."""
    waiting, visited = [root], set[Path]()
    while waiting:
        path = waiting.pop()
        if not os.path.isdir(path) or not os.access(path, os.R_OK | os.X_OK):
            yield path
        elif (real := path.resolve()) not in visited:
            visited.add(real)
            waiting += sorted((x for x in path.iterdir() if x.name != ".git"), reverse=True)


def _code_warnings(skipped: list[str]) -> list[str]:
    if not (code := [name for name in skipped if name.lower().endswith(_CODE)]):
        return []
    named = ", ".join(code[:3]) + f" and {len(code) - 3} more" * (len(code) > 3)
    return [f"The check does not judge code: {named}. Read it before you run or import it."]


def _summary(files: list[CheckedFile], skipped: int) -> str:
    counts = Counter(file.verdict for file in files)
    total = f"{len(files)} file{'s' * (len(files) != 1)}"
    doubtful = f"{counts['inconclusive']} of {total} could not be judged."
    if first := next((file for file in files if file.verdict == "finding"), None):
        text = (
            f"Loading {counts['finding']} of {total} would run code, or read a file, that the "
            f"format does not need. {first.path}: {first.problems[0].sentence}"
        )
        text += f" {doubtful}" * bool(counts["inconclusive"])
    elif counts["inconclusive"]:
        text = doubtful
    elif files:
        text = f"Nothing in {total} refers to more than its format needs."
    else:
        text = "No model or settings file was found."
    return text + f" Skipped, as neither models nor settings: {skipped}." * bool(skipped)
