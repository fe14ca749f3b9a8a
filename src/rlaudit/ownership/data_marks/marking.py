"""`mark` for a data set: make a key or open the one that is there, and write the copies."""

from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from rlaudit.core.errors import InputError, one_line
from rlaudit.ownership.data_marks.acceptance import SMALL_STRENGTH, accept
from rlaudit.ownership.data_marks.design import design_for
from rlaudit.ownership.data_marks.key import DataKey, data_digest
from rlaudit.ownership.data_marks.watermark import COPY_ERROR_SCALE, DataWatermark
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
from rlaudit.ownership.marks.matching import compare_with_slots
from rlaudit.ownership.marks.readback import IdentifiedWatermark
from rlaudit.ownership.marks.result import LicensedCopy, MarkResult
from rlaudit.ownership.marks.staging import StagedIssuer, check_outside
from rlaudit.settings.marks import MarkSettings
from rlaudit.trajectories.loading import load_trajectories
from rlaudit.trajectories.trajectories import Trajectories
from rlaudit.trajectories.writing.stored import StoredData

DEFAULT_STRENGTH = SMALL_STRENGTH


def mark_data(episodes: Trajectories, settings: MarkSettings) -> MarkResult:
    names = licensee_names(settings)
    if settings.env is not None or settings.states is not None:
        raise InputError(f"{episodes.name} is a data set. Leave out --env and --states.")
    data = StoredData.of(episodes)
    check_outside(settings.out, data.path)
    with locked_folder(settings.out) as folder:
        check_not_a_copy(DataKey, data.path, data.digest, folder)
        stored = existing_key(DataKey, folder, data_digest(data), settings)
        key = _new_key(data, settings) if stored is None else with_beacon(stored, settings.beacon)
        if not key.fits(data):
            raise InputError(f"{folder / KEY_NAME} does not fit its own data. Restore a backup.")
        return _Issuer(key, data.path, data.suffix, folder, settings, data=data).run(names, stored)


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


@dataclass(eq=False, kw_only=True)
class _Issuer(StagedIssuer[DataKey]):
    data: StoredData
    notes: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        self._watermark = DataWatermark(with_trial_beacon(self.key), self.data.actions)

    def build(self, copy: LicensedCopy, path: Path) -> tuple[LicensedCopy, str]:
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
        is_small = self.key.terms.strength <= SMALL_STRENGTH
        update = {
            "accepted_as": "faint" if is_small and not settings.unchecked else "unchecked",
            "traced_by": ["data"],
            "actions_moved": accepted.actions_moved,
        }
        return copy.model_copy(update=update), accepted.digest

    def identify(self, path: Path) -> IdentifiedWatermark | None:
        copy = self._read(path)
        if copy is None or copy.actions.shape != self.data.actions.shape:
            return None
        residuals = self._watermark.residuals(copy.actions)
        estimate = self._watermark.estimate(residuals, COPY_ERROR_SCALE)
        level = self.settings.alpha / self.key.tests
        scores = compare_with_slots(self.key, "data", estimate, level)
        slot = int(np.argmax(scores.scores))
        if scores.scores[slot] < scores.needed:
            return None
        return IdentifiedWatermark(slot, draw=0, scale=1.0)

    def digest_of(self, file: str) -> str | None:
        copy = self._read(self.folder / file)
        return None if copy is None else copy.digest

    def closing_notes(self) -> list[str]:
        episodes = self.data.episodes
        notes = [*episodes.warnings, *_design_notes(self.key), *self.notes]
        return [note for note in notes if note != episodes.unread_warning]

    def _read(self, path: Path) -> StoredData | None:
        try:
            return StoredData.of(load_trajectories(path, **self.data.episodes.read_with))
        except (InputError, OSError):
            return None
