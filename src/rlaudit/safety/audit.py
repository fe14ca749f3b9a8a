"""`check`: whether loading a file with its usual library would run code or reach outside it."""

import mmap
import os
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path, PurePosixPath
from typing import Literal

from rlaudit.core.errors import InputError, one_line
from rlaudit.core.results import DEFAULT_ALPHA, Input
from rlaudit.execution.context import progress
from rlaudit.safety.baseline import AcceptedFile, Baseline, load_baseline
from rlaudit.safety.formats import UNKNOWN, Format, check_file, metadata_first
from rlaudit.safety.lerobot_defects import find_defects
from rlaudit.safety.problems import ProblemLog
from rlaudit.safety.result import CheckedFile, CheckResult, Problem, display_path, worst
from rlaudit.storage.files import StrPath, expanded, sha256
from rlaudit.storage.hub import Download, download, list_files, names_hub
from rlaudit.storage.lerobot_folders import find_folder, read_folder
from rlaudit.storage.outputs import check_writable

_MAX_FILES = 100_000
_LIMITS = (
    "This does not run a policy to see how it behaves. It does not look for malformed tensors or "
    "bytecode that exploit a bug in a library."
)
_NEXT_STEP = (
    "Review each such file and accept it with --baseline FILE --update-baseline, ask for it as "
    "ONNX or safetensors, or load it only in a sandbox."
)
_OWN_CODE = "A name that is not on the list may be the author's own harmless class or function."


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
    paths: StrPath | Iterable[StrPath],
    *more: StrPath,
    baseline: StrPath | None = None,
    update_baseline: bool = False,
) -> CheckResult:
    """Say whether loading files with their usual libraries would run code or reach outside them.

    Nothing in a file is run. A file passes only if it is known inert data, or if all that it refers
    to is on the list of what its format needs. Code and unknown files are inconclusive.
    A LeRobot policy must also have finite weights and statistics that fit its settings.

    Args:
        paths: A file, a folder or an `hf://` name, or several. Folders are searched to any depth.
        *more: More files or folders.
        baseline: A file that lists reviewed files by their hashes. Their problems are accepted.
        update_baseline: Whether to accept every problem found, and write that to `baseline`.
    """
    given = [paths] if isinstance(paths, str | os.PathLike) else list(paths)
    downloads = {path: _download(str(path)) for path in (*given, *more) if names_hub(path)}
    named = [
        downloads[path].requested if path in downloads else expanded(path)
        for path in (*given, *more)
    ]
    baseline_path = None if baseline is None else expanded(baseline)
    reviewed = _open_baseline(baseline_path, update_baseline)
    found = [path for path in files_under(named) if not _is_same_file(path, baseline_path)]
    checked, skipped = _check_files(found, set(named))
    checked = _with_defects(checked)
    for copy in downloads.values():
        checked = {path: _with_addresses(file, copy) for path, file in checked.items()}
        bookkeeping = str(copy.folder / ".cache")  # which the hub's library adds to a download
        skipped = [copy.with_addresses(x) for x in skipped if not x.startswith(bookkeeping)]
    hashes = {path: sha256(path) if _is_readable(path) else None for path in checked}
    inputs = [
        Input(role="file", name=file.path, sha256=hashes[path]) for path, file in checked.items()
    ]
    if baseline_path is not None:
        if update_baseline:
            accepted = (
                AcceptedFile.of(file, digest)
                for path, file in checked.items()
                if file.problems and (digest := hashes[path])
            )
            reviewed = reviewed.updated(named, accepted)
            reviewed.save(baseline_path)
        name = display_path(baseline_path)
        inputs.append(Input(role="baseline", name=name, sha256=sha256(baseline_path)))
    files = [_apply_baseline(file, hashes[path], reviewed) for path, file in checked.items()]
    verdict = worst([file.verdict for file in files] or ["inconclusive"])
    return CheckResult(
        verdict=verdict,
        summary=_summary(files),
        null="Each file refers only to what its format needs.",
        power=_NEXT_STEP if files and verdict == "inconclusive" else _LIMITS,
        not_ruled_out=[_OWN_CODE] if _findings(files, "loading") else [],
        files=files,
        skipped=skipped,
        warnings=[],
        inputs=inputs,
        settings={},
        # Every audit's result has these keys, though a check leaves nothing to chance.
        p_value=None,
        p_value_kind="approximate",
        alpha=DEFAULT_ALPHA,
        seed=0,
    )


def examine(path: Path, log: ProblemLog) -> Format:
    """Log the problems of one file on disk, and return its format."""
    # Python's parsers warn about escapes that they do not know, as arbitrary bytes often have.
    with log.reading("a file"), warnings.catch_warnings(action="ignore"):
        if not path.is_file():
            raise ValueError("it is not a regular file, or is a folder that cannot be listed")
        if path.stat().st_size == 0:
            return check_file(b"", path.as_posix(), log, path)
        with (
            path.open("rb") as file,
            _MappedFile(file.fileno(), 0, access=mmap.ACCESS_READ) as content,
        ):
            return check_file(content, path.as_posix(), log, path)
    return UNKNOWN


def _check_files(paths: list[Path], named: set[Path]) -> tuple[dict[Path, CheckedFile], list[str]]:
    """The checked files in the order of `paths`, and the names of those skipped as inert."""
    checked = {}
    described_files = set[str]()
    for path in sorted(paths, key=metadata_first):
        if _is_git_folder(path) and path not in named:
            continue
        progress(f"Checking {display_path(path)}")
        found = examine(path, log := ProblemLog(described_files=described_files))
        if log.problems or not found.is_inert or path in named:
            checked[path] = CheckedFile(
                path=display_path(path),
                kind=found.name,
                verdict=worst([problem.verdict for problem in log.problems]),
                problems=sorted(log.problems, key=lambda problem: problem.verdict),
            )
    skipped = [display_path(path) for path in paths if path not in checked]
    return {path: checked[path] for path in paths if path in checked}, skipped


def _with_defects(checked: dict[Path, CheckedFile]) -> dict[Path, CheckedFile]:
    """Add what would make each LeRobot policy among the files act wrongly."""
    checked = dict(checked)
    folders = {find_folder(path): path for path in reversed(checked) if path.is_file()}
    for folder, member in folders.items():
        if folder is None:
            continue
        progress(f"Checking the weights and statistics in {display_path(folder)}")
        try:
            defects = find_defects(read_folder(folder))
        except InputError as error:
            reason = f"is part of a LeRobot policy that cannot be checked: {error}".rstrip(".")
            checked[member] = _with_problem(checked[member], "inconclusive", reason)
            continue
        for defect in defects:
            if defect.file in checked:
                checked[defect.file] = _with_problem(checked[defect.file], "finding", defect.reason)
            else:
                reason = f"is part of a policy whose {defect.file.name} {defect.reason}"
                checked[member] = _with_problem(checked[member], "finding", reason)
    return checked


def _with_problem(
    file: CheckedFile, verdict: Literal["finding", "inconclusive"], reason: str
) -> CheckedFile:
    added = Problem(verdict=verdict, entry="", reason=one_line(reason, 400), concerns="acting")
    problems = sorted([*file.problems, added], key=lambda problem: problem.verdict)
    return file.model_copy(update={"problems": problems, "verdict": problems[0].verdict})


def _download(address: str) -> Download:
    """Every file at the address, since any of them may be the one that runs code."""
    listing = list_files(address)
    root = PurePosixPath(listing.requested or "")
    names = [name for name in listing.sizes if PurePosixPath(name).is_relative_to(root)]
    if not names:
        raise InputError(f"{address} names no file. Check the name.")
    return download(listing, names, label=f"all-{root}")


def _with_addresses(file: CheckedFile, download: Download) -> CheckedFile:
    problems = [
        problem.model_copy(update={"reason": download.with_addresses(problem.reason)})
        for problem in file.problems
    ]
    return file.model_copy(
        update={"path": download.with_addresses(file.path), "problems": problems}
    )


def _open_baseline(path: Path | None, will_update: bool) -> Baseline:
    """An existing file is read even for an update, so that only a baseline is ever replaced."""
    if path is None:
        if will_update:
            raise InputError("--update-baseline needs a file to write. Add --baseline FILE.")
        return Baseline(files=[])
    if will_update and not os.path.exists(check_writable(path, force=True)):
        return Baseline(files=[])
    return load_baseline(path)


def _apply_baseline(file: CheckedFile, digest: str | None, baseline: Baseline) -> CheckedFile:
    if file.problems and baseline.accepts(file, digest):
        return file.model_copy(update={"verdict": "no_finding", "accepted": True})
    return file


def files_under(named: list[Path]) -> list[Path]:
    if not named:
        raise InputError("There is nothing to check. Name a file or a folder.")
    found: dict[Path, None] = {}
    for root in named:
        if not os.path.lexists(root):
            raise InputError(f"{root} does not exist. Check the path.")
        for path in _walk(root):
            found[path] = None
            if len(found) > _MAX_FILES:
                raise InputError(f"{root} holds over {_MAX_FILES:,} files. Name a smaller folder.")
    return list(found)


def _walk(root: Path) -> Iterator[Path]:
    """The files under `root`, and the folders that are not entered. Links are followed."""
    waiting = [root]
    visited = set[Path]()
    while waiting:
        path = waiting.pop()
        can_enter = os.path.isdir(path) and os.access(path, os.R_OK | os.X_OK)
        if not can_enter or (_is_git_folder(path) and path != root):
            yield path
        elif (real := path.resolve()) not in visited:
            visited.add(real)
            waiting += sorted(path.iterdir(), reverse=True)


def _is_git_folder(path: Path) -> bool:
    return path.name == ".git" and os.path.isfile(path / "HEAD")


def _is_readable(path: Path) -> bool:
    return os.path.isfile(path) and os.access(path, os.R_OK)


def _is_same_file(path: Path, other: Path | None) -> bool:
    return other is not None and os.path.realpath(path) == os.path.realpath(other)


def _findings(files: list[CheckedFile], concern: str) -> list[str]:
    """The paths of the files with such a finding."""
    return [
        file.path
        for file in files
        if not file.accepted
        and any(x.verdict == "finding" and x.concerns == concern for x in file.problems)
    ]


def _first_named(paths: list[str]) -> str:
    return paths[0] if len(paths) == 1 else f"{paths[0]} and {len(paths) - 1:,} more"


def _summary(files: list[CheckedFile]) -> str:
    if not files:
        return "No model or settings file was found."
    counts = Counter(file.verdict for file in files)
    total = "1 file" if len(files) == 1 else f"{len(files):,} files"
    sentences = []
    if unsafe := _findings(files, "loading"):
        sentences.append(
            f"Loading {len(unsafe):,} of {total} would run code, or read a file, that the "
            f"format does not need: {_first_named(unsafe)}."
        )
    if defective := _findings(files, "acting"):
        sentences.append(
            f"{len(defective):,} of {total} would make a policy act wrongly: "
            f"{_first_named(defective)}."
        )
    if counts["inconclusive"]:
        sentences.append(f"{counts['inconclusive']:,} of {total} could not be checked.")
    if accepted := sum(file.accepted for file in files):
        others = "" if sentences or accepted == len(files) else " The others pass."
        sentences.append(f"The baseline accepts the problems of {accepted:,} of {total}.{others}")
    return " ".join(sentences) or f"Nothing in {total} refers to more than its format needs."
