"""Putting each copy through the acceptance test, and writing those that pass.

The key records a copy, with its hash, before the copy is written. So no copy ever exists that the
key cannot trace, and a run that is interrupted at any point can be repeated to finish it.
"""

import hashlib
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from rlaudit.core.errors import InputError
from rlaudit.execution.tasks import progress, run_all
from rlaudit.ownership.marks.key import KEY_NAME, MarkKey
from rlaudit.ownership.marks.readback import ReadBack
from rlaudit.ownership.marks.result import LicensedCopy, RejectedCopy
from rlaudit.ownership.marks.selection import Candidate, CodeSelection
from rlaudit.ownership.marks.source_policy import SourcePolicy
from rlaudit.policies.network import Network
from rlaudit.policies.source_format import Files
from rlaudit.policies.writing import write_files
from rlaudit.storage.files import StrPath, sha256
from rlaudit.storage.outputs import check_writable

_COPIES_PER_SAVE = 100
"""How many copies are prepared between two saves of the key."""
_SIMULATED_COPIES_PER_SAVE = 16
"""The same with a simulator. It is smaller, since an interrupted run repeats its last batch."""
_MAX_PENDING_BYTES = 2**27
"""The limit on accepted copies that wait in memory for the key to be saved."""
UNTRACEABLE_FIX = (
    "Give more varied states or fewer --slots, use a wider network, or use a stronger watermark "
    "with --env."
)


@dataclass(frozen=True, eq=False)
class AcceptedCopy:
    record: LicensedCopy
    files: Files


def copies_to_write(
    copies: Sequence[LicensedCopy],
    template: Sequence[str],
    folder: Path,
    inputs: Sequence[StrPath],
    force: bool,
) -> list[LicensedCopy]:
    """The copies that are not in `folder` yet. Every path is checked before any long work.

    `template` names the files of some copy, which shows each copy's companion files.
    """
    template_name = template[0]
    wanted = []
    for copy in copies:
        suffix = Path(template_name).suffix
        stem = copy.file.removesuffix(suffix)
        if not copy.file.endswith(suffix):
            raise InputError(
                f"'{copy.licensee}' was issued {copy.file}, from a file of another format. "
                "Watermark that file, or choose another name."
            )
        names = [stem + name.removeprefix(Path(template_name).stem) for name in template]
        present = {name: folder / name for name in names if os.path.lexists(folder / name)}
        for path in present.values():
            check_writable(path, force=True, inputs=inputs)
        if not force:
            hashes = {name: sha256(path) for name, path in present.items() if path.exists()}
            if foreign := [name for name in hashes if not _was_issued(copy, name, hashes[name])]:
                raise InputError(
                    f"{folder / foreign[0]} already exists, and is not what this key issued. "
                    "Choose another name, or pass --force."
                )
            if copy.file in hashes and (len(hashes) == len(names) or copy.accepted_as is None):
                continue
        wanted.append(copy)
    return wanted


def _was_issued(copy: LicensedCopy, name: str, digest: str) -> bool:
    if copy.accepted_as is None and copy.issues and name != copy.file:
        return True  # Format 3 keys recorded the hash of the main file alone.
    return any(issue.get(name) == digest for issue in copy.issues)


def check_no_clash(files: Sequence[str], folder: Path, suffix: str) -> None:
    """Refuse copies that would replace the key or each other, by name or through a link."""
    names = {KEY_NAME, *(file.casefold() for file in files)}
    targets = {os.path.realpath(folder / KEY_NAME)}
    for file in files:
        # A copy's companion files go into a folder with the copy's name, less its suffix.
        stem = file.removesuffix(suffix).casefold()
        target = os.path.realpath(folder / file)
        if file.casefold() == KEY_NAME or (suffix and stem in names) or target in targets:
            raise InputError(
                f"{folder / file} could clash with the key or with another copy. Choose another "
                "name for that licensee."
            )
        targets.add(target)


@dataclass(eq=False)
class Issuer:
    """Tests and writes the copies of one run. `key` is updated each time that it is saved."""

    key: MarkKey
    source: SourcePolicy
    selection: CodeSelection[Network]
    readback: ReadBack
    folder: Path
    force: bool
    written: list[LicensedCopy] = field(default_factory=list)
    rejected: list[RejectedCopy] = field(default_factory=list)
    replaced_key: Path | None = None
    """Where another key that was in the folder is now kept."""

    def issue(self, copies: Sequence[LicensedCopy]) -> None:
        size = _SIMULATED_COPIES_PER_SAVE if self.selection.return_test else _COPIES_PER_SAVE
        for first in range(0, len(copies), size):
            pending: list[AcceptedCopy] = []
            for accepted in self._accepted(copies[first : first + size]):
                progress(f"Checking copies ({first + len(pending)} of {len(copies)})")
                pending.append(accepted)
                pending_bytes = sum(len(x) for copy in pending for x in copy.files.values())
                if pending_bytes > _MAX_PENDING_BYTES:
                    self._write(pending)
                    pending = []
            self._write(pending)

    def save_key(self) -> None:
        self.replaced_key = self.key.save(self.folder / KEY_NAME, force=True) or self.replaced_key

    def _accepted(self, copies: Sequence[LicensedCopy]) -> Iterator[AcceptedCopy]:
        slots = [copy.slot for copy in copies if copy.sha256 is None]
        if self.selection.return_test:
            chosen = run_all(self.selection, slots, "Testing each copy's return", threads=False)
        else:
            chosen = [self.selection(slot) for slot in slots]
        candidates = dict(zip(slots, chosen, strict=True))
        for copy in copies:
            result = (
                self._reissued(copy)
                if copy.sha256
                else self._first_issued(copy, candidates[copy.slot])
            )
            if isinstance(result, RejectedCopy):
                self.rejected.append(result)
            else:
                yield result

    def _first_issued(
        self, copy: LicensedCopy, candidate: Candidate | None
    ) -> AcceptedCopy | RejectedCopy:
        untraceable: list[tuple[int, float]] = []
        while candidate is not None and candidate.accepted_as:
            record, files = self._build(copy.model_copy(update=candidate.as_fields()))
            if record.traced_by:
                hashes = _hashes(files)
                update = {"sha256": hashes.pop(copy.file), "other_files": hashes}
                return AcceptedCopy(record.model_copy(update=update), files)
            untraceable.append((candidate.draw, candidate.scale))
            candidate = self.selection(copy.slot, untraceable)
        reason = _UNTRACEABLE if candidate is None else cost_reason(candidate)
        return RejectedCopy(licensee=copy.licensee, reason=reason)

    def _reissued(self, copy: LicensedCopy) -> AcceptedCopy | RejectedCopy:
        """A copy that was issued before gets the same watermark, and keeps its recorded hash."""
        rebuilt, files = self._build(copy)
        if not rebuilt.traced_by:
            return RejectedCopy(licensee=copy.licensee, reason=_UNTRACEABLE)
        hashes = _hashes(files)
        if all(_was_issued(copy, name, digest) for name, digest in hashes.items()):
            return AcceptedCopy(copy, files)
        if not self.force:
            return RejectedCopy(licensee=copy.licensee, reason=_DIFFERS)
        return AcceptedCopy(copy.model_copy(update={"reissues": [*copy.reissues, hashes]}), files)

    def _build(self, copy: LicensedCopy) -> tuple[LicensedCopy, Files]:
        """The copy's files, and its record with the codes that trace those files from disk."""
        files = self.source.files(
            self.selection.key.marked_network(copy.slot, copy.draw, copy.scale), copy.file
        )
        codes = self.readback.codes_traced(self.source.read_back(files), copy.slot, copy.draw)
        return copy.model_copy(update={"traced_by": codes}), files

    def _write(self, accepted: Sequence[AcceptedCopy]) -> None:
        if not accepted:
            return
        copies = {copy.slot: copy for copy in self.key.ledger.copies}
        copies |= {copy.record.slot: copy.record for copy in accepted}
        self.key = self.key.with_ledger(copies=list(copies.values()))
        self.save_key()
        for copy in accepted:
            write_files(self.folder, copy.files, force=True)
            self.written.append(copy.record)


_UNTRACEABLE = f"Its watermark could not be traced when its file was read back. {UNTRACEABLE_FIX}"
_DIFFERS = (
    "It was issued before, and its files would now differ from those, since the source or rlaudit "
    "has changed. Pass --force to issue it again; the key then records both hashes."
)


def _hashes(files: Files) -> dict[str, str]:
    return {name: hashlib.sha256(content).hexdigest() for name, content in files.items()}


def cost_reason(candidate: Candidate) -> str:
    comparison = candidate.comparison
    if comparison is None:
        return (
            f"Its watermark changes the actions by {candidate.action_change[0]:.1%}, which can "
            "harm the policy, and there is no simulator to test that. Pass --env, leave out "
            "--strength, or pass --unchecked and test the copy yourself."
        )
    copy_endings, owner_endings = comparison.early_endings
    return (
        f"No watermark was shown to be harmless. The faintest kept {comparison.return_kept:.0%} of "
        f"the return, and ended early in {copy_endings.sum()} of {len(comparison)} episodes "
        f"against the owner's {owner_endings.sum()}. Give more --episodes, or watermark a more "
        "robust policy."
    )
