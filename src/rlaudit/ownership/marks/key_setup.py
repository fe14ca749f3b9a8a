"""The first steps of `mark`, for a policy or a data set: locking the folder and opening its key."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

from filelock import FileLock, Timeout

from rlaudit.core.errors import InputError
from rlaudit.ownership.marks.key import KEY_NAME, MAX_SLOTS, Key, is_mark_key, normalized_beacon
from rlaudit.ownership.marks.licensee_names import check_distinct, file_name
from rlaudit.settings.declaration import flag_for
from rlaudit.settings.marks import MarkSettings
from rlaudit.storage.files import StrPath, expanded
from rlaudit.storage.outputs import make_folder
from rlaudit.storage.store import stored_kind

DEFAULT_SLOTS = 1000
DRAWS = 4
"""Candidate codes for each slot. `trace` corrects its p-values for all of them."""
_FIXED_BY_THE_KEY = ("slots", "strength", "beacon_source")
K = TypeVar("K", bound=Key)


def licensee_names(settings: MarkSettings) -> list[str]:
    """The names to issue copies to, after checking them and the number of slots."""
    given = settings.licensees
    names = [given] if isinstance(given, str) else list(given)
    if settings.slots is not None and not 1 <= settings.slots <= MAX_SLOTS:
        raise InputError(f"A key has from 1 to {MAX_SLOTS:,} slots. Correct --slots.")
    if not names and settings.beacon_source is None and settings.beacon is None:
        raise InputError("No licensee was named. Give --licensee NAME for each.")
    for name in names:
        file_name(name, suffix="")  # It refuses a name that no file can have.
    check_distinct(names)
    return names


@contextmanager
def locked_folder(out: StrPath) -> Iterator[Path]:
    """Two runs at once would lose each other's records, even from folders that link to one key."""
    new = not os.path.exists(expanded(out))
    folder = make_folder(out)
    key_folder = Path(os.path.realpath(folder / KEY_NAME)).parent
    if not key_folder.is_dir():
        raise InputError(f"{folder / KEY_NAME} links into {key_folder}, which is missing.")
    lock = FileLock(key_folder / ".rlaudit-lock")
    try:
        lock.acquire(blocking=False)
    except Timeout as error:
        raise InputError(
            f"Another `rlaudit mark` is writing to {key_folder}. Wait for it."
        ) from error
    except OSError as error:
        raise InputError(f"{key_folder} is not a writable folder. Choose another.") from error
    try:
        yield folder
    finally:
        Path(lock.lock_file).unlink(missing_ok=True)
        lock.release()
        if new and not any(folder.iterdir()):
            folder.rmdir()


def check_not_a_copy(key_type: type[Key], path: Path, digest: str, folder: Path) -> None:
    """Copies of a licensee's copy would carry that watermark too, and so accuse that licensee."""
    keys = (key for place in {folder, path.parent} for key in place.glob("marks*.key"))
    for key in keys:
        if is_mark_key(key) and stored_kind(key) == key_type.KIND:
            for copy in key_type.load(key).ledger.copies:
                if any(issue[copy.file] == digest for issue in copy.issues):
                    raise InputError(
                        f"{path} is the watermarked copy of '{copy.licensee}', according to {key}. "
                        "Give the unmarked original."
                    )


def existing_key(key_type: type[K], folder: Path, owner: str, settings: MarkSettings) -> K | None:
    """The folder's key for the original with the digest `owner`, or None if one is to be made.

    An unreadable key is an error, even with `force`.
    """
    path = folder / KEY_NAME
    key = key_type.load(path) if os.path.lexists(path) else None
    if key is not None and (conflict := _conflict(key, owner, settings)):
        if not settings.force:
            raise InputError(
                f"{path} was made with another {conflict}. Choose another folder, or pass --force "
                "to start a new key here and keep this one under another name."
            )
        key = None
    if key is None and settings.beacon is not None:
        raise InputError(
            "A beacon must come after the commitment. First run this with --beacon-source and no "
            "licensee, and publish the commitment."
        )
    source = settings.beacon_source if key is None else key.terms.beacon_source
    has_beacon = settings.beacon is not None or (key is not None and not key.awaits_beacon)
    if settings.licensees and source is not None and not has_beacon:
        raise InputError(
            f"No copy can be made until '{source}' is known. Run this without a licensee, publish "
            "the commitment, and later pass that value as --beacon."
        )
    return key


def _conflict(key: Key, owner: str, settings: MarkSettings) -> str | None:
    if key.terms.owner != owner:
        return "data set, or other columns" if "data" in key.shapes else "policy"
    for name in _FIXED_BY_THE_KEY:
        if getattr(settings, name) not in (None, getattr(key.terms, name)):
            return flag_for(name)
    return None


def with_beacon(key: K, beacon: str | None) -> K:
    if beacon is None or normalized_beacon(beacon) == key.ledger.beacon:
        return key
    if not key.awaits_beacon:
        raise InputError("This key's codes are already fixed. Leave out --beacon.")
    return key.with_ledger(beacon=normalized_beacon(beacon))


def with_trial_beacon(key: K) -> K:
    """A key whose codes can be tried before its real beacon is known."""
    return key.with_ledger(beacon="0") if key.awaits_beacon else key
