"""Issuing copies that are too large for memory: each is built in a scratch folder, then moved."""

import os
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Generic, TypeVar

from rlaudit.core.errors import InputError
from rlaudit.execution.tasks import progress
from rlaudit.ownership.marks.issuing import check_no_clash
from rlaudit.ownership.marks.key import KEY_NAME, Key
from rlaudit.ownership.marks.licensee_names import check_distinct, file_name
from rlaudit.ownership.marks.readback import IdentifiedWatermark
from rlaudit.ownership.marks.result import LicensedCopy, MarkResult, RejectedCopy
from rlaudit.ownership.marks.slots import with_slots, with_unlisted
from rlaudit.ownership.marks.summary import describe_run, unlisted_note
from rlaudit.settings.marks import MarkSettings
from rlaudit.storage.files import StrPath, expanded
from rlaudit.storage.outputs import check_writable

K = TypeVar("K", bound=Key)


class Rejection(Exception):
    """Its message says why a copy must not be issued."""


def check_outside(out: StrPath, original: Path) -> None:
    if expanded(out).resolve().is_relative_to(original.resolve()):
        raise InputError(
            f"{out} lies inside {original}, so the key could be shipped with it. Choose a folder "
            "elsewhere."
        )


@dataclass(eq=False)
class StagedIssuer(ABC, Generic[K]):
    """One run's work. `key` follows what has been saved."""

    key: K
    original: Path
    suffix: str
    folder: Path
    settings: MarkSettings
    written: list[LicensedCopy] = field(default_factory=list)
    rejected: list[RejectedCopy] = field(default_factory=list)
    replaced_key: Path | None = None

    @abstractmethod
    def build(self, copy: LicensedCopy, path: Path) -> tuple[LicensedCopy, str]:
        """Write and test a copy. Gives its record as of a first issue, and its digest.

        Raises:
            Rejection: If it fails the acceptance test.
        """

    @abstractmethod
    def identify(self, path: Path) -> IdentifiedWatermark | None:
        """The watermark in `path`, if that is a copy of the original."""

    @abstractmethod
    def digest_of(self, file: str) -> str | None:
        """The digest of a copy in the folder. None if it cannot be read."""

    @abstractmethod
    def closing_notes(self) -> list[str]:
        """Warnings for the result, once all copies are written."""

    def run(self, names: Sequence[str], stored: K | None) -> MarkResult:
        """`stored` is the key as it was on disk, unless it is new."""
        files = {name: file_name(name, self.suffix) for name in names}
        notes = self._record_unlisted_copies(files) if stored is not None and files else []
        key = self.key
        all_files = files | {copy.licensee: copy.file for copy in key.ledger.copies}
        check_distinct(list(all_files))
        check_no_clash(list(all_files.values()), self.folder, suffix="")
        if not files and stored is None:
            self._check_key_is_usable()
        copies = with_slots(key, files)
        wanted = [copy for copy in copies if self._must_write(copy)]
        for count, copy in enumerate(wanted):
            progress(f"Writing and checking copies ({count} of {len(wanted)})")
            self._issue(copy)
        has_key = bool(stored or self.written or not files)
        if has_key and not self.written and (stored is None or stored.ledger != key.ledger):
            self._save_key()
        notes = [*self.closing_notes(), *notes]
        return describe_run(self, notes, unchanged=len(copies) - len(wanted), has_key=has_key)

    def _save_key(self) -> None:
        self.replaced_key = self.key.save(self.folder / KEY_NAME, force=True) or self.replaced_key

    def _record_unlisted_copies(self, files: Mapping[str, str]) -> list[str]:
        """A key from an old backup must not give out the slot of a copy that it has forgotten."""
        issued = {copy.slot: copy.file for copy in self.key.ledger.copies}
        unlisted = {}
        for path in sorted(self.folder.glob(f"[!.]*{self.suffix}")):
            if path.name in (KEY_NAME, *issued.values()):
                continue
            if (found := self.identify(path)) is not None and found.slot not in issued:
                unlisted[path.name] = found
        self.key = with_unlisted(self.key, unlisted, files, self.digest_of)
        reserved = self.key.ledger.reserved_slots
        forgotten = [name for name, found in unlisted.items() if found.slot in reserved]
        return [unlisted_note(forgotten)] if forgotten else []

    def _must_write(self, copy: LicensedCopy) -> bool:
        """False if the copy is in the folder already. Whatever else is in its place is refused."""
        path = self.folder / copy.file
        if not os.path.lexists(path):
            return True
        if not path.is_dir():
            check_writable(path, force=True, inputs=[self.original])
        if any(issue[copy.file] == self.digest_of(copy.file) for issue in copy.issues):
            return False
        if path.is_dir() or self.original.is_dir():
            raise InputError(
                f"{path} already exists, and is not what this key issued. A folder is never "
                "replaced: move it away, or choose another name."
            )
        if not self.settings.force:
            raise InputError(
                f"{path} already exists, and is not what this key issued. Choose another name, or "
                "pass --force."
            )
        return True

    def _check_key_is_usable(self) -> None:
        """Write and test a trial copy, so that no commitment is published for an unusable key."""
        trial = LicensedCopy(licensee="", slot=0, file=f"x{self.suffix}")
        with tempfile.TemporaryDirectory(prefix=".rlaudit-", dir=self.folder) as scratch:
            try:
                self.build(trial, Path(scratch, trial.file))
            except Rejection as error:
                raise InputError(
                    f"No copy of {self.key.ledger.name} would pass. {error}"
                ) from error

    def _issue(self, copy: LicensedCopy) -> None:
        with tempfile.TemporaryDirectory(prefix=".rlaudit-", dir=self.folder) as scratch:
            try:
                tested, digest = self.build(copy, Path(scratch, copy.file))
            except Rejection as error:
                self.rejected.append(RejectedCopy(licensee=copy.licensee, reason=str(error)))
                return
            hashes = {copy.file: digest}
            if copy.sha256 is None:
                copy = tested.model_copy(update={"sha256": digest})
            elif hashes not in copy.issues:
                copy = copy.model_copy(update={"reissues": [*copy.reissues, hashes]})
            # The key comes first, so that no copy ever exists that it cannot trace.
            others = [other for other in self.key.ledger.copies if other.slot != copy.slot]
            self.key = self.key.with_ledger(copies=[*others, copy])
            self._save_key()
            Path(scratch, copy.file).replace(self.folder / copy.file)
        self.written.append(copy)
