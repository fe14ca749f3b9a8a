"""`mark` for a data set: make a key or open the one that is there, and write the copies."""

import os
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from rlaudit.core.errors import InputError, one_line
from rlaudit.execution.tasks import progress
from rlaudit.ownership.data_marks.acceptance import SMALL_STRENGTH, Rejection, accept
from rlaudit.ownership.data_marks.design import design_for
from rlaudit.ownership.data_marks.key import DataKey, data_digest
from rlaudit.ownership.data_marks.watermark import COPY_ERROR_SCALE, DataWatermark
from rlaudit.ownership.marks.issuing import check_no_clash
from rlaudit.ownership.marks.key import KEY_NAME, Terms, new_secret
from rlaudit.ownership.marks.key_setup import (
    DEFAULT_SLOTS,
    check_not_a_copy,
    existing_key,
    licensee_names,
    locked_folder,
    with_beacon,
    with_trial_beacon,
)
from rlaudit.ownership.marks.licensee_names import check_distinct, file_name
from rlaudit.ownership.marks.matching import compare_with_slots
from rlaudit.ownership.marks.readback import IdentifiedWatermark
from rlaudit.ownership.marks.result import LicensedCopy, MarkResult, RejectedCopy
from rlaudit.ownership.marks.slots import with_slots, with_unlisted
from rlaudit.ownership.marks.summary import describe_run, unlisted_note
from rlaudit.settings.marks import MarkSettings
from rlaudit.storage.files import expanded
from rlaudit.storage.outputs import check_writable
from rlaudit.trajectories.loading import load_trajectories
from rlaudit.trajectories.trajectories import Trajectories
from rlaudit.trajectories.writing.stored import StoredData

DEFAULT_STRENGTH = SMALL_STRENGTH


def mark_data(episodes: Trajectories, settings: MarkSettings) -> MarkResult:
    names = licensee_names(settings)
    if settings.env is not None or settings.states is not None:
        raise InputError(f"{episodes.name} is a data set. Leave out --env and --states.")
    data = StoredData.of(episodes)
    if expanded(settings.out).resolve().is_relative_to(data.path.resolve()):
        raise InputError(
            f"{settings.out} lies inside the data set, so the key could be shipped with it. Choose "
            "a folder elsewhere."
        )
    files = {name: file_name(name, data.suffix) for name in names}
    with locked_folder(settings.out) as folder:
        check_not_a_copy(DataKey, data.path, data.digest, folder)
        stored = existing_key(DataKey, folder, data_digest(data), settings)
        key = _new_key(data, settings) if stored is None else with_beacon(stored, settings.beacon)
        if not key.fits(data):
            raise InputError(f"{folder / KEY_NAME} does not fit its own data. Restore a backup.")
        issuer = _Issuer(key, data, folder, settings)
        if stored is not None and files:
            issuer.record_unlisted_copies(files)
        key = issuer.key
        all_files = files | {copy.licensee: copy.file for copy in key.ledger.copies}
        check_distinct(list(all_files))
        check_no_clash(list(all_files.values()), folder, suffix="")
        if not files and stored is None:
            issuer.check_key_is_usable()
        copies = with_slots(key, files)
        wanted = [copy for copy in copies if issuer.must_write(copy)]
        for count, copy in enumerate(wanted):
            progress(f"Writing and checking copies ({count} of {len(wanted)})")
            issuer.issue(copy)
        has_key = bool(stored or issuer.written or not files)
        if has_key and not issuer.written and (stored is None or stored.ledger != key.ledger):
            issuer.save_key()
    notes = [*episodes.warnings, *_design_notes(key), *issuer.notes]
    notes = [note for note in notes if note != episodes.unread_warning]
    return describe_run(issuer, notes, unchanged=len(copies) - len(wanted), has_key=has_key)


def _new_key(data: StoredData, settings: MarkSettings) -> DataKey:
    lengths = np.array([len(episode) for episode in data.episodes], dtype=np.int64)
    terms = Terms(
        secret=new_secret(),
        owner=data_digest(data),
        owner_files=[data.digest],
        slots=settings.slots or DEFAULT_SLOTS,
        draws=1,
        strength=settings.strength or DEFAULT_STRENGTH,
        beacon_source=settings.beacon_source,
    )
    return DataKey.of(terms, design_for(data.actions, lengths, data.episodes.name), data)


def _design_notes(key: DataKey) -> list[str]:
    unchanged = np.flatnonzero(key.design.deviations == 0)
    if not len(unchanged):
        return []
    listed = one_line(", ".join(map(str, unchanged)), limit=80)
    return [f"Actions {listed} (counting from 0) are discrete, constant or on-off, and unchanged."]


@dataclass(eq=False)
class _Issuer:
    """One run's work. `key` follows what has been saved."""

    key: DataKey
    data: StoredData
    folder: Path
    settings: MarkSettings
    written: list[LicensedCopy] = field(default_factory=list)
    rejected: list[RejectedCopy] = field(default_factory=list)
    replaced_key: Path | None = None
    notes: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        self._watermark = DataWatermark(with_trial_beacon(self.key), self.data.actions)

    def save_key(self) -> None:
        self.replaced_key = self.key.save(self.folder / KEY_NAME, force=True) or self.replaced_key

    def record_unlisted_copies(self, files: Mapping[str, str]) -> None:
        """A key from an old backup must not give out the slot of a copy that it has forgotten."""
        issued = {copy.slot: copy.file for copy in self.key.ledger.copies}
        unlisted = {}
        for path in sorted(self.folder.glob(f"[!.]*{self.data.suffix}")):
            if path.name in (KEY_NAME, *issued.values()) or (copy := self._read(path)) is None:
                continue
            if copy.actions.shape == self.data.actions.shape:
                residuals = self._watermark.residuals(copy.actions)
                estimate = self._watermark.estimate(residuals, COPY_ERROR_SCALE)
                level = self.settings.alpha / self.key.tests
                scores = compare_with_slots(self.key, "data", estimate, level)
                slot = int(np.argmax(scores.scores))
                if scores.scores[slot] >= scores.needed and slot not in issued:
                    unlisted[path.name] = IdentifiedWatermark(slot, draw=0, scale=1.0)
        self.key = with_unlisted(self.key, unlisted, files, self._digest_of)
        reserved = self.key.ledger.reserved_slots
        if forgotten := [name for name, found in unlisted.items() if found.slot in reserved]:
            self.notes.append(unlisted_note(forgotten))

    def must_write(self, copy: LicensedCopy) -> bool:
        """False if the copy is in the folder already. Whatever else is in its place is refused."""
        path = self.folder / copy.file
        if not os.path.lexists(path):
            return True
        if not path.is_dir():
            check_writable(path, force=True, inputs=[self.data.path])
        if any(issue[copy.file] == self._digest_of(copy.file) for issue in copy.issues):
            return False
        if path.is_dir() or self.data.path.is_dir():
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

    def _read(self, path: Path) -> StoredData | None:
        try:
            return StoredData.of(load_trajectories(path, **self.data.episodes.read_with))
        except (InputError, OSError):
            return None

    def _digest_of(self, file: str) -> str | None:
        copy = self._read(self.folder / file)
        return None if copy is None else copy.digest

    def check_key_is_usable(self) -> None:
        """Write and test a trial copy, so that no commitment is published for an unusable key."""
        with tempfile.TemporaryDirectory(prefix=".rlaudit-", dir=self.folder) as scratch:
            try:
                self._build(LicensedCopy(licensee="", slot=0, file=f"x{self.data.suffix}"), scratch)
            except Rejection as error:
                raise InputError(
                    f"No copy of {self.key.ledger.name} would pass. {error}"
                ) from error

    def issue(self, copy: LicensedCopy) -> None:
        with tempfile.TemporaryDirectory(prefix=".rlaudit-", dir=self.folder) as scratch:
            try:
                record = self._build(copy, scratch)
            except Rejection as error:
                self.rejected.append(RejectedCopy(licensee=copy.licensee, reason=str(error)))
                return
            # The key comes first, so that no copy ever exists that it cannot trace.
            others = [other for other in self.key.ledger.copies if other.slot != copy.slot]
            self.key = self.key.with_ledger(copies=[*others, record])
            self.save_key()
            Path(scratch, copy.file).replace(self.folder / copy.file)
        self.written.append(record)

    def _build(self, copy: LicensedCopy, scratch: str) -> LicensedCopy:
        path = Path(scratch, copy.file)
        settings = self.settings
        left_out = self.data.write_copy(self._watermark.marked_actions(copy.slot), path)
        accepted = accept(
            path, self.data, self._watermark, copy.slot, settings.alpha, settings.unchecked
        )
        if left_out:
            names = ", ".join(str(entry.relative_to(self.data.path)) for entry in left_out)
            self.notes.append(
                f"The copies leave out {one_line(names, limit=200)}, which could show the unmarked "
                "actions. Check those before you add them."
            )
        if copy.sha256 is None:
            is_small = self.key.terms.strength <= SMALL_STRENGTH
            update = {
                "sha256": accepted.digest,
                "accepted_as": "faint" if is_small and not settings.unchecked else "unchecked",
                "traced_by": ["data"],
                "actions_moved": accepted.actions_moved,
            }
            return copy.model_copy(update=update)
        hashes = {copy.file: accepted.digest}
        if hashes in copy.issues:
            return copy
        return copy.model_copy(update={"reissues": [*copy.reissues, hashes]})
