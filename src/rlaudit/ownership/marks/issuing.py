"""Giving slots to licensees, and writing their copies."""

import hashlib
import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path

from rlaudit.core.errors import InputError
from rlaudit.execution.tasks import progress, run_all
from rlaudit.ownership.marks.cost import Choice, Screening, movement
from rlaudit.ownership.marks.key import KEY_NAME, MarkKey, seed_of
from rlaudit.ownership.marks.names import check_distinct
from rlaudit.ownership.marks.result import Copy
from rlaudit.ownership.marks.unmarked import Unmarked
from rlaudit.policies.writing import write_files
from rlaudit.worlds.environment import Environment

_BETWEEN_SAVES = 100
_MUCH_LOST = 0.95


def with_licensees(
    key: MarkKey, files: Mapping[str, str], folder: Path, source: Unmarked, force: bool
) -> tuple[MarkKey, list[Copy]]:
    """The key with a slot for each name, and the copies that remain to be written."""
    if files and key.awaits_beacon:
        raise InputError(
            f"No copy can be made until '{key.terms.beacon_source}' is known. Run this without a "
            "licensee, publish the commitment, and later pass that value as --beacon."
        )
    copies = {copy.licensee: copy for copy in key.ledger.copies}
    for name, file in files.items():
        copies.setdefault(name, Copy(licensee=name, slot=len(copies), file=file))
    check_distinct(list(copies))
    if len(copies) > key.terms.slots:
        raise InputError(
            f"{len(copies):,} licensees do not fit the key's {key.terms.slots:,} slots. Start "
            "another key in another folder, with more --slots."
        )
    # What must lie beside a copy goes into a folder with the copy's name, less its suffix.
    taken = {KEY_NAME, *(copy.file.casefold() for copy in copies.values())}
    for copy in copies.values():
        stem = copy.file.removesuffix(source.suffix).casefold()
        if copy.file.casefold() == KEY_NAME or (source.suffix and stem in taken):
            raise InputError(
                f"The files for '{copy.licensee}' could clash with the key or with another copy. "
                "Choose another name."
            )
    there = [name for name in files if os.path.lexists(folder / copies[name].file)]
    for name in there:
        path = folder / copies[name].file
        if source.lies_in(path):
            raise InputError(f"The copy for '{name}' would replace {path}. Choose another name.")
        # A run that was cut short goes on where it stopped.
        if not force and (len(there) == len(files) or copies[name].sha256 is None):
            raise InputError(f"{path} already exists. Choose another name, or pass --force.")
    wanted = [copies[name] for name in files if force or name not in there]
    return key.noting(copies=list(copies.values())), wanted


def write_copies(
    key: MarkKey,
    wanted: Sequence[Copy],
    source: Unmarked,
    folder: Path,
    environment: Environment | None,
    episodes: int,
    force: bool,
) -> MarkKey:
    """Save the key, then screen and write each wanted copy. Gives the key with their records."""
    owner = source.like(key.design.head.network)
    moved, files_of = movement(owner, key.design.states), source.writer(owner)
    # A format that cannot hold a mark must be refused before a commitment is given out.
    files_of(key.noting(beacon=key.ledger.beacon or "0").marked(0), f"trial{source.suffix}")
    # The key comes first, so that no copy ever exists that it cannot trace.
    key.save(folder / KEY_NAME, force=True)
    screening, copies = None, list(key.ledger.copies)
    if wanted and environment is not None and episodes:
        starts = seed_of(key.terms.secret).split(3)[2]
        screening = Screening.of(replace(key), owner, environment, episodes, starts)
    for first in range(0, len(wanted), _BETWEEN_SAVES):
        batch = wanted[first : first + _BETWEEN_SAVES]
        choices = _choices(batch, screening)
        try:
            for done, copy in enumerate(batch, first):
                progress(f"Writing copies ({done} of {len(wanted)})")
                choice = choices[copy.slot]
                network = key.marked(copy.slot, choice.draw, choice.scale)
                write_files(folder, files := files_of(network, copy.file), force=force)
                digest = {"sha256": hashlib.sha256(files[copy.file]).hexdigest()}
                copies[copy.slot] = copy.model_copy(update=asdict(choice) | moved(network) | digest)
        finally:
            key.noting(copies=copies).save(folder / KEY_NAME, force=True)
    return key.noting(copies=copies)


def _choices(copies: Sequence[Copy], screening: Screening | None) -> dict[int, Choice]:
    """By slot. A copy that was screened before is written again as it was."""
    choices = {copy.slot: Choice(copy.draw, copy.scale, copy.return_kept) for copy in copies}
    if screening and (new := [copy.slot for copy in copies if copy.return_kept is None]):
        chosen = run_all(screening, new, "Checking each copy's return", threads=False)
        choices |= dict(zip(new, chosen, strict=True))
    return choices


def cost_notes(copies: Sequence[Copy], asked: int) -> list[str]:
    notes = []
    if len(copies) < asked:
        notes.append(f"{asked - len(copies)} of the copies were there already, and are unchanged.")
    if any(copy.return_kept is None for copy in copies):
        notes.append(
            "The return of the copies was not checked, and a mark can cost much of it. Pass --env, "
            "or test each copy before you ship it."
        )
    for copy in copies:
        if copy.scale < 1:
            notes.append(
                f"The mark for '{copy.licensee}' was weakened to {copy.scale:.0%} to save its "
                "return, and is harder to trace."
            )
        if copy.return_kept is not None and copy.return_kept < _MUCH_LOST:
            notes.append(
                f"The copy for '{copy.licensee}' kept only {copy.return_kept:.0%} of the return. "
                "Check it on more episodes before you ship it."
            )
    return notes
