"""Giving each licensee a slot that nobody else has, even if the key is out of date."""

from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import TypeVar

from rlaudit.core.errors import InputError
from rlaudit.ownership.marks.key import KEY_NAME, Key, MarkKey
from rlaudit.ownership.marks.licensee_names import normalized_name
from rlaudit.ownership.marks.readback import IdentifiedWatermark, ReadBack
from rlaudit.ownership.marks.result import LicensedCopy
from rlaudit.ownership.marks.source_policy import SourcePolicy

K = TypeVar("K", bound=Key)


def free_slot(key: Key, licensee: str, taken: Collection[int]) -> int:
    """The first free slot from one that a keyed hash of the name picks (linear probing).

    If slots were counted, a key restored from a backup would give out the slot of the first
    licensee that it has forgotten. With a hash, the chance is their number over that of the slots.
    """
    slots = key.terms.slots
    first = int(key.codebook.bits(1, "slot", normalized_name(licensee))[0])
    return next(slot for step in range(slots) if (slot := (first + step) % slots) not in taken)


def unlisted_copies(
    key: MarkKey, folder: Path, source: SourcePolicy, readback: ReadBack
) -> dict[str, IdentifiedWatermark]:
    """By name, the files in `folder` that carry a slot which the key has no record of issuing."""
    issued = [copy for copy in key.ledger.copies if copy.sha256]
    known_files = {KEY_NAME, *(copy.file for copy in issued)}
    known_slots = {copy.slot for copy in issued}
    unlisted = {}
    for path in sorted(folder.iterdir()):
        if path.name in known_files or not path.name.endswith(source.suffix) or not path.is_file():
            continue
        try:
            found = readback.identify(source.read(path))
        except (InputError, OSError):  # it is not a readable copy of this policy
            continue
        if found is not None and found.slot not in known_slots:
            unlisted[path.name] = found
    return unlisted


def with_unlisted(
    key: K,
    unlisted: Mapping[str, IdentifiedWatermark],
    files: Mapping[str, str],
    digest_of: Callable[[str], str | None],
) -> K:
    """Reserve the slots of unlisted copies, and record those of the licensees in `files` again.

    A file's name alone is no proof of who received it, so only the user can restore a licensee.
    """
    copies = {copy.licensee: copy for copy in key.ledger.copies}
    for licensee, file in files.items():
        found = unlisted.get(file)
        others = {copy.slot for copy in copies.values() if copy.licensee != licensee}
        if found is not None and found.slot not in others:
            copies[licensee] = LicensedCopy(
                licensee=licensee,
                slot=found.slot,
                file=file,
                sha256=digest_of(file),
                draw=found.draw,
                scale=found.scale,
            )
    reserved = {*key.ledger.reserved_slots, *(found.slot for found in unlisted.values())}
    reserved -= {copy.slot for copy in copies.values()}
    return key.with_ledger(copies=list(copies.values()), reserved_slots=sorted(reserved))


def with_slots(key: Key, files: Mapping[str, str]) -> list[LicensedCopy]:
    """A record for each licensee in `files`: the key's own, or a new one with a free slot."""
    known = {copy.licensee: copy for copy in key.ledger.copies}
    taken = set(key.ledger.used_slots)
    needed = len(taken) + len(files.keys() - known.keys())
    if needed > key.terms.slots:
        raise InputError(
            f"{needed:,} licensees do not fit the key's {key.terms.slots:,} slots. Start another "
            "key in another folder, with more --slots."
        )
    copies = []
    for licensee, file in files.items():
        copy = known.get(licensee) or LicensedCopy(
            licensee=licensee, slot=free_slot(key, licensee, taken), file=file
        )
        taken.add(copy.slot)
        copies.append(copy)
    return copies
