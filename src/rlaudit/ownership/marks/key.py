"""The secret key to a set of watermarks, and its file format."""

import hashlib
import os
import secrets
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Annotated, ClassVar, Literal, Self

import numpy as np
from gymnasium.spaces import Box
from pydantic import Field

from rlaudit.core.errors import InputError
from rlaudit.core.results import Frozen, Input
from rlaudit.core.seeds import Seed
from rlaudit.ownership.marks.basis import MAX_DIRECTIONS, Basis
from rlaudit.ownership.marks.codes import CodeBook
from rlaudit.ownership.marks.head import Head, score_contrasts
from rlaudit.ownership.marks.result import CodeName, LicensedCopy, MarkResult
from rlaudit.ownership.marks.weight_code import (
    WEIGHT_CODE_DIMENSIONS,
    NoisyLayer,
    WeightCode,
    weight_matrix,
)
from rlaudit.policies.formats.native import from_record, to_record
from rlaudit.policies.network import Network
from rlaudit.policies.spaces import Array
from rlaudit.storage.files import StrPath, existing, sha256
from rlaudit.storage.outputs import write_key
from rlaudit.storage.store import Record, is_ours, is_safetensors, open_record, stored_kind

KEY_NAME = "marks.key"
MAX_SLOTS = 10_000
_USES = {
    "marks key": "a policy, not a data set. Leave out --data, or use another key or folder.",
    "folder marks key": (
        "a LeRobot policy. Trace with it without --data or --observed. To watermark anything else, "
        "use another folder."
    ),
    "data marks key": (
        "a data set. To trace with it, name the unmarked data with --data. To watermark a policy, "
        "use another folder."
    ),
}
"""For each kind of key, the end of the message when another kind was expected."""
_BASIS_ARRAYS = ("mean", "projection", "shifts", "sizes")
_fixed_secret: ContextVar[str | None] = ContextVar("fixed_secret", default=None)


class Terms(Frozen):
    """The settings that the commitment covers, which can therefore never change."""

    version: Literal[1] = 1
    secret: str = Field(repr=False)
    owner: str
    """The digest of the unmarked network or actions, as it was loaded."""
    owner_files: list[str]
    """The SHA-256 of each file that it was loaded from."""
    slots: Annotated[int, Field(ge=1, le=MAX_SLOTS)]
    draws: Annotated[int, Field(ge=1, le=8)]
    """How many candidate codes each slot has."""
    strength: float
    max_scale: float = 1.0
    """A copy may have up to this multiple of `strength`, if that is shown to cost nothing."""
    distant: bool = False
    """Whether a further code acts on out-of-distribution states. Only format 3 keys have one."""
    beacon_source: str | None
    """Names the future public random value that the codes will also depend on."""


class Ledger(Frozen):
    """The records that are added after the commitment. Only the beacon affects a p-value."""

    name: str
    inputs: list[Input]
    warnings: list[str]
    beacon: str | None = None
    copies: list[LicensedCopy] = Field(default_factory=list)
    reserved_slots: list[int] = Field(default_factory=list)
    """Slots of copies that were found in the folder, and whose licensees the key does not list."""

    @property
    def used_slots(self) -> list[int]:
        return [*(copy.slot for copy in self.copies), *self.reserved_slots]


@dataclass(frozen=True, eq=False, repr=False)
class Key(ABC):
    """What every watermark key has. Whoever holds one can remove a watermark, or build any copy."""

    KIND: ClassVar[str]
    FORMAT: ClassVar[int]

    committed: Record
    ledger: Ledger
    source: Input | None = None

    @classmethod
    def load(cls, path: StrPath) -> Self:
        """Read the key that `mark` wrote, or the one in its folder."""
        file = existing(path)
        file = existing(file / KEY_NAME) if file.is_dir() else file
        if not is_mark_key(file):
            raise InputError(
                f"{file} is not a key from `rlaudit mark`. Name its {KEY_NAME} first, and then the "
                "suspect. A key from `rlaudit fingerprint` is for `rlaudit verify`."
            )
        if (kind := stored_kind(file)) != cls.KIND:
            raise InputError(f"{file} is the key for {_USES[kind]}")
        with open_record(file, cls.KIND) as record:
            key = cls(
                Record(record.header["committed"], record.arrays),
                Ledger.model_validate(record.header["ledger"]),
                Input(role="key", name=str(file), sha256=sha256(file)),
            )
            key.validate()
        return key

    def validate(self) -> None:
        """Raises ValueError if it is inconsistent. A judge cannot trust a claimant's key."""
        beacon = self.ledger.beacon
        slots = self.ledger.used_slots
        if len(set(slots)) < len(slots) or not all(0 <= slot < self.terms.slots for slot in slots):
            raise ValueError("its licensees do not fit its slots")
        if beacon is not None and (
            self.terms.beacon_source is None or beacon != normalized_beacon(beacon)
        ):
            raise ValueError("it holds a beacon that its commitment does not announce")
        if {x.sha256 for x in self.ledger.inputs if x.role == "owner"} - {
            None,
            *self.terms.owner_files,
        }:
            raise ValueError("it lists other files of the owner's than its commitment does")
        numbers = [x for k, x in self.committed.arrays.items() if not k.startswith("network/")]
        if not all(np.isfinite(array).all() for array in numbers):
            raise ValueError("it holds numbers that are not finite")

    @property
    @abstractmethod
    def shapes(self) -> dict[CodeName, tuple[int, ...]]:
        """The shape of each code that the copies carry."""

    @property
    def has_discrete_actions(self) -> bool:
        return False

    @cached_property
    def terms(self) -> Terms:
        return Terms.model_validate(self.committed.header["terms"])

    @cached_property
    def commitment(self) -> str:
        """SHA-256 of the secret, the settings, what was marked, and where the codes go."""
        return self.committed.digest()

    @property
    def tests(self) -> int:
        """How many codes a suspect may be compared with."""
        return self.terms.slots * self.terms.draws * len(self.shapes)

    @property
    def awaits_beacon(self) -> bool:
        return self.terms.beacon_source is not None and self.ledger.beacon is None

    @cached_property
    def codebook(self) -> CodeBook:
        if self.awaits_beacon:
            raise InputError(
                f"This key has no codes until it is given '{self.terms.beacon_source}'. Publish "
                "its commitment, and then pass that value to `rlaudit mark` as --beacon."
            )
        return CodeBook(self.terms.secret, self.commitment, self.ledger.beacon)

    def with_ledger(self, **changes: object) -> Self:
        return replace(self, ledger=self.ledger.model_copy(update=changes))

    def check(self, commitment: str, beacon: str | None) -> None:
        """Refuse the key unless it fits the published commitment and beacon."""
        if commitment.strip().lower() != self.commitment:
            raise InputError(
                "This key is not the one that the commitment was published for. Check the "
                "commitment, or ask the owner for that key."
            )
        source = self.terms.beacon_source
        if source is not None and beacon is None:
            raise InputError(
                f"The codes also depend on '{source}'. Look that value up, and pass it as --beacon."
            )
        if (None if beacon is None else normalized_beacon(beacon)) != self.ledger.beacon:
            raise InputError(
                "The codes of this key were not made with that --beacon. Check the value."
            )

    def describe(
        self, copies: Sequence[LicensedCopy] | None = None, notes: Sequence[str] = ()
    ) -> MarkResult:
        terms, ledger = self.terms, self.ledger
        copies = ledger.copies if copies is None else copies
        issued = len(ledger.copies)
        count = f"{issued:,} watermarked {'copy' if issued == 1 else 'copies'}"
        later = (
            " Once the beacon's value is public, pass it as --beacon." if self.awaits_beacon else ""
        )
        return MarkResult(
            summary=(
                f"The key traces {count} of {ledger.name}. Keep it secret, and publish its "
                f"commitment now, somewhere that records the date.{later}"
            ),
            commitment=self.commitment,
            beacon_source=terms.beacon_source,
            slots=terms.slots,
            free_slots=terms.slots - len(ledger.used_slots),
            codes=list(self.shapes),
            discrete=self.has_discrete_actions,
            copies=list(copies),
            warnings=list(dict.fromkeys([*ledger.warnings, *notes])),
            inputs=ledger.inputs,
        )

    def save(self, path: StrPath, *, force: bool) -> Path | None:
        """Write the key. If `path` holds another key, keep that, and return where it now is."""
        header = {"committed": self.committed.header, "ledger": self.ledger.model_dump(mode="json")}
        record = Record(header, self.committed.arrays, self.FORMAT)
        return write_key(path, self.KIND, record, force=force, update=self._updates(path))

    def _updates(self, path: StrPath) -> bool:
        """Whether `path` holds an earlier state of this key, so that saving loses no record."""
        try:
            stored = self.load(path)
        except InputError:
            return False
        issued = {copy.sha256 for copy in self.ledger.copies} | {None}
        return (
            stored.commitment == self.commitment
            and stored.ledger.beacon in (None, self.ledger.beacon)
            and all(copy.sha256 in issued for copy in stored.ledger.copies)
        )


@dataclass(frozen=True, eq=False)
class Design:
    """Where the codes are embedded, and on which states they are estimated.

    It is chosen before any code exists, and the commitment covers it.
    """

    head: Head
    """The unmarked network's last layer, after any redundant units were reinitialised."""
    bases: dict[CodeName, Basis]
    queries: dict[CodeName, Sequence[Array]]
    """For each code in `bases`, the episodes of observations on which a suspect is queried."""
    layers: Sequence[NoisyLayer]
    """The layers that hold the weight code."""
    states: Sequence[Array]
    """The observations of some of the unmarked policy's ordinary episodes."""


@dataclass(frozen=True, eq=False, repr=False)
class MarkKey(Key):
    """A policy's watermark key."""

    KIND = "marks key"
    FORMAT = 4
    """Format 3 assigned slots consecutively. It is a special case of format 4."""

    @classmethod
    def of(cls, terms: Terms, design: Design, ledger: Ledger) -> "MarkKey":
        head = design.head
        origin = head.network.origin.model_copy(update={"warnings": ()})
        network = to_record(replace(head.network, critic=(), origin=origin))
        header = {
            "terms": terms.model_dump(mode="json"),
            "network": network.header,
            "head": {"places": list(head.node_indices), "hides_scores": head.hides_scores},
            "layers": [[layer.node_index, layer.size] for layer in design.layers],
        }
        arrays = {f"network/{name}": array for name, array in network.arrays.items()}
        arrays |= {f"avoided/{layer.node_index}": layer.avoided for layer in design.layers}
        for code, basis in design.bases.items():
            arrays |= {f"{code}/{part}": getattr(basis, part) for part in _BASIS_ARRAYS}
        for name, episodes in (*design.queries.items(), ("ordinary", design.states)):
            arrays[f"{name}/states"] = np.concatenate(episodes)
            arrays[f"{name}/lengths"] = np.array([len(x) for x in episodes], dtype=np.int64)
        return cls(Record(header, {k: np.asarray(v, order="C") for k, v in arrays.items()}), ledger)

    @cached_property
    def design(self) -> Design:
        header, arrays = self.committed.header, self.committed.arrays
        tensors = {
            k.removeprefix("network/"): v for k, v in arrays.items() if k.startswith("network/")
        }
        network = from_record(Record(header["network"], tensors), self.ledger.name, {})
        head = Head(network, tuple(header["head"]["places"]), header["head"]["hides_scores"])
        codes: list[CodeName] = ["behaviour", "distant"] if self.terms.distant else ["behaviour"]

        def episodes(name: str) -> list[Array]:
            return np.split(arrays[f"{name}/states"], np.cumsum(arrays[f"{name}/lengths"])[:-1])

        return Design(
            head,
            {code: Basis(*(arrays[f"{code}/{x}"] for x in _BASIS_ARRAYS)) for code in codes},
            {code: episodes(code) for code in codes},
            [NoisyLayer(i, size, arrays[f"avoided/{i}"]) for i, size in header["layers"]],
            episodes("ordinary"),
        )

    @property
    def shapes(self) -> dict[CodeName, tuple[int, ...]]:
        shapes: dict[CodeName, tuple[int, ...]] = {
            code: basis.shape for code, basis in self.design.bases.items()
        }
        return shapes | {"weights": (WEIGHT_CODE_DIMENSIONS,)} if self.design.layers else shapes

    @property
    def has_discrete_actions(self) -> bool:
        return not isinstance(self.design.head.network.action_space, Box)

    def validate(self) -> None:
        super().validate()
        design = self.design
        directions = len(score_contrasts(design.head.network.action_space))
        for code, basis in design.bases.items():
            if not 0 < basis.shape[0] <= MAX_DIRECTIONS or basis.shape[1] != directions:
                raise ValueError("its basis directions do not fit its network")
            basis.embed(design.head, np.zeros(basis.shape)).scores_and_features(
                [design.queries[code][0][:1]]
            )
        for layer in design.layers:
            layer.without_avoided(weight_matrix(design.head.network.nodes[layer.node_index])[:1])
            if not layer.size > 0:
                raise ValueError("its weight code has no positive size")

    @cached_property
    def weight_code(self) -> WeightCode:
        return WeightCode(self.design.head.network, self.design.layers, self.codebook)

    def marked_network(self, slot: int, draw: int = 0, scale: float = 1.0) -> Network:
        """The watermarked copy for a slot. New copies leave out an old key's distant code."""
        codes = {
            name: self.codebook.code(name, slot, draw, shape) for name, shape in self.shapes.items()
        }
        head = self.design.head
        for name, basis in self.design.bases.items():
            if name != "distant" or self._issued_by_earlier_release(slot):
                head = basis.embed(head, scale * codes[name])
        if "weights" not in codes:
            return head.network
        # The weight code is easy to read already, so it is never made stronger than the key's.
        return self.weight_code.embed(head.network, min(scale, 1) * codes["weights"])

    def _issued_by_earlier_release(self, slot: int) -> bool:
        return any(x.slot == slot and x.sha256 and not x.accepted_as for x in self.ledger.copies)


def new_secret() -> str:
    """A secret from the operating system's generator, so that no seed gives one key twice."""
    return _fixed_secret.get() or secrets.token_hex(32)


@contextmanager
def fixed_secret(text: str) -> Iterator[None]:
    """Make new keys repeatable inside the block. Only for tests, studies and the demo.

    Two keys with one secret give the same code to different licensees.
    """
    token = _fixed_secret.set(hashlib.sha256(text.encode()).hexdigest())
    try:
        yield
    finally:
        _fixed_secret.reset(token)


def seed_from_secret(secret: str) -> Seed:
    """A seed for simulated episodes. It is hashed, so that they reveal nothing about the codes."""
    return Seed(int.from_bytes(hashlib.sha256(f"states of {secret}".encode()).digest()))


def normalized_beacon(value: str) -> str:
    """The beacon's one canonical spelling, so that a claimant cannot try several."""
    digits = "".join(str(value).split()).lower().removeprefix("0x")
    if len(digits) < 16 or set(digits) - set("0123456789abcdef"):
        raise InputError("--beacon must be a random value of at least 16 hexadecimal digits.")
    return digits


def is_mark_key(path: StrPath) -> bool:
    """Whether `path` is a watermark key, for a policy or for a data set."""
    file = existing(path) if os.path.isfile(path) else None
    return bool(file and is_safetensors(file) and is_ours(file) and stored_kind(file) in _USES)


def load_mark_key(path: StrPath) -> MarkKey:
    return MarkKey.load(path)
