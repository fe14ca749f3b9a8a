"""Opening the keys that `trace` is given: one file, or a folder with a key for each version."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, TypeVar

from rlaudit.core.errors import InputError
from rlaudit.ownership.marks.key import Key, is_mark_key, normalized_beacon
from rlaudit.ownership.marks.result import LicensedCopy
from rlaudit.storage.files import StrPath, existing
from rlaudit.storage.store import stored_kind

_PATTERNS = ("*.key", "*/*.key", "*/*/*.key")
MAX_KEYS = 200
K = TypeVar("K", bound=Key)


@dataclass(frozen=True, eq=False)
class KeyVersion(Generic[K]):
    """One key. A folder may hold several revisions, such as a backup with fewer licensees."""

    revisions: Sequence[K]
    """The files of this key. The one with the most licensees comes first."""

    @property
    def key(self) -> K:
        return self.revisions[0]

    @property
    def name(self) -> str:
        assert self.key.source is not None
        return self.key.source.name

    @property
    def copies(self) -> list[LicensedCopy]:
        """Every copy that any revision of the key records."""
        recorded = (copy for revision in self.revisions for copy in revision.ledger.copies)
        return list({(copy.slot, copy.licensee): copy for copy in recorded}.values())


def open_key_versions(
    key_type: type[K], path: StrPath, commitments: Sequence[str], beacons: Sequence[str]
) -> tuple[list[KeyVersion[K]], list[str]]:
    """The distinct keys at `path`, and warnings. Given commitments, only those keys."""
    if beacons and not commitments:
        raise InputError("--beacon is checked against a commitment. Pass --commitment too.")
    files = _key_files(existing(path))
    # A folder may hold keys for both policies and data sets.
    others = [file for file in files if is_mark_key(file) and stored_kind(file) != key_type.KIND]
    keys = [key_type.load(file) for file in [x for x in files if x not in others] or files]
    warnings = []
    if commitments:
        used = [key for each in commitments for key in _committed(keys, each, beacons)]
        if left_out := len(set(keys) - set(used)):
            warnings.append(f"{left_out} key files in {path} were not used: no --commitment fits.")
    else:
        # A key that awaits its beacon has no copies yet. If it is alone, using it explains that.
        used = [key for key in keys if not key.awaits_beacon] or keys[:1]
    revisions: dict[tuple[str, str | None], list[K]] = {}
    for key in sorted(dict.fromkeys(used), key=lambda key: -len(key.ledger.copies)):
        revisions.setdefault((key.commitment, key.ledger.beacon), []).append(key)
    return sorted(map(KeyVersion, revisions.values()), key=lambda version: version.name), warnings


def key_kinds(path: StrPath) -> set[str]:
    """The kinds of the watermark keys at `path`."""
    return {stored_kind(file) for file in _key_files(existing(path)) if is_mark_key(file)}


def _key_files(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    files = sorted(file for pattern in _PATTERNS for file in path.glob(pattern))
    if len(files) > MAX_KEYS:
        raise InputError(f"{path} holds over {MAX_KEYS} .key files. Name a folder with fewer.")
    # Keys of other kinds are skipped, but a damaged marks.key must not go unnoticed.
    files = [file for file in files if file.name.startswith("marks.") or is_mark_key(file)]
    if not files:
        raise InputError(
            f"{path} holds no .key file from `rlaudit mark`. Name the key or its folder first, "
            "and then the suspect."
        )
    return files


def _committed(keys: Sequence[K], commitment: str, beacons: Sequence[str]) -> list[K]:
    """The revisions of the key that was published as `commitment`, with one of these beacons."""
    values = [normalized_beacon(beacon) for beacon in beacons]
    published = [key for key in keys if key.commitment == commitment.strip().lower()]
    found = [key for key in published if key.ledger.beacon in values]
    if len(keys) > 1 or not values:
        found += [key for key in published if key.terms.beacon_source is None]
    if not found:
        (published or keys)[0].check(commitment, values[0] if values else None)
    return found
