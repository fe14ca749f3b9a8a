"""`mark`: make a key or open the one that is there, and write a copy for each licensee."""

import hashlib
import os
import secrets
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from gymnasium.spaces import Box

from rlaudit.core.errors import InputError
from rlaudit.core.results import DEFAULT_ALPHA, check_alpha
from rlaudit.core.seeds import Seed
from rlaudit.execution.tasks import single_threaded
from rlaudit.ownership.marks.design import design_marks
from rlaudit.ownership.marks.issuing import cost_notes, with_licensees, write_copies
from rlaudit.ownership.marks.key import (
    KEY_NAME,
    MOST_SLOTS,
    Ledger,
    MarkKey,
    Terms,
    load_mark_key,
    plain_beacon,
    seed_of,
)
from rlaudit.ownership.marks.names import check_distinct, file_name
from rlaudit.ownership.marks.power import Trials
from rlaudit.ownership.marks.reading import Baseline
from rlaudit.ownership.marks.result import Marks
from rlaudit.ownership.marks.unmarked import Unmarked
from rlaudit.policies.network import Network
from rlaudit.storage.files import StrPath
from rlaudit.storage.outputs import make_folder
from rlaudit.worlds.environment import Environment, EnvLike, environment_for
from rlaudit.worlds.states import StatesLike, states_for

SLOTS, DRAWS, EPISODES = 1000, 4, 20
STRENGTH = {"continuous": 0.05, "discrete": 0.1}


def mark(
    policy: object,
    env: EnvLike | None = None,
    *,
    licensees: Sequence[str] | str = (),
    out: StrPath,
    states: StatesLike | None = None,
    env_kwargs: Mapping[str, Any] | None = None,
    slots: int | None = None,
    strength: float | None = None,
    distant: bool | None = None,
    episodes: int = EPISODES,
    beacon_source: str | None = None,
    beacon: str | None = None,
    force: bool = False,
    alpha: float = DEFAULT_ALPHA,
    seed: int | None = None,
) -> Marks:
    """Write a marked copy of `policy` for each licensee, and the secret key that traces them.

    If `out` already holds a key for this policy, new licensees get its free slots.

    Args:
        policy: The unmarked policy: a path, a loaded policy, a model or a `torch.nn.Module`.
        env: A Gymnasium id, or a function that makes the environment. Default: what the file names.
        licensees: Their names. Each copy is `out`/NAME, with the suffix and format of the source.
        out: The folder for the copies and for marks.key.
        states: The policy's observations, in place of `env`: a path, trajectories or an array.
        env_kwargs: Settings for the environment.
        slots: How many licensees the key can ever have. Default: 1,000.
        strength: How far continuous actions move, as a share of their deviation (default 0.05), or
            the share of discrete actions that change (default 0.1).
        distant: Whether to add the code that changes what the policy does in unusual states.
        episodes: On how many each copy's return is checked, given an environment. 0 skips that.
        beacon_source: Names a public random value that is not yet known. No copy is made until a
            later call gives it as `beacon`.
        beacon: That value, in hexadecimal digits.
        force: Whether to replace files, and a key for another policy or other settings.
        alpha: The error rate at which `trace` should be able to name a licensee.
        seed: Default: a secret one. Whoever guesses a given seed can remake the key.
    """
    check_alpha(alpha)
    names = [licensees] if isinstance(licensees, str) else list(licensees)
    request = _Request(slots, strength, distant, beacon_source, seed)
    request.check(names, beacon, episodes)
    source = Unmarked.of(policy)
    files = {name: file_name(name, source.suffix) for name in names}
    check_distinct(names)
    with _locked(out) as folder, single_threaded():
        key, environment = _existing_key(folder, source, request, force), None
        if key is None:
            if beacon is not None:
                raise InputError(
                    "A beacon must come after the commitment. First run this with --beacon-source "
                    "and no licensee, and publish the commitment."
                )
            key, environment = _new_key(source, request, alpha, env, env_kwargs, states)
        elif env is not None or (states is None and source.network.origin.env):
            environment = environment_for(source.network, env, env_kwargs)
        key, wanted = with_licensees(_with_beacon(key, beacon), files, folder, source, force)
        key = write_copies(key, wanted, source, folder, environment, episodes, force)
    copies = [key.ledger.copies[copy.slot] for copy in wanted]
    return key.describe(copies, [*source.notes, *cost_notes(copies, len(names))])


@dataclass(frozen=True)
class _Request:
    """The settings that a key fixes. None stands for the key's own, or else the default."""

    slots: int | None
    strength: float | None
    distant: bool | None
    beacon_source: str | None
    seed: int | None

    def check(self, names: Sequence[str], beacon: str | None, episodes: int) -> None:
        if self.slots is not None and not 1 <= self.slots <= MOST_SLOTS:
            raise InputError(f"A key has from 1 to {MOST_SLOTS:,} slots. Correct --slots.")
        if self.strength is not None and not 0 < self.strength <= 0.4:
            raise InputError("The strength must be above 0 and at most 0.4, such as 0.05.")
        if episodes < 0 or episodes == 1:
            raise InputError("One episode cannot check a return. Give --episodes 2 or more, or 0.")
        if not names and self.beacon_source is None and beacon is None:
            raise InputError("No licensee was named. Give --licensee NAME for each.")

    @property
    def secret(self) -> str | None:
        return (
            None if self.seed is None else hashlib.sha256(b"%d" % Seed(self.seed).root).hexdigest()
        )

    def conflict(self, terms: Terms) -> str | None:
        """The first flag that asks for something other than the key's."""
        asked = asdict(self) | {"seed": self.secret}
        fixed = terms.model_dump() | {"seed": terms.secret}
        differing = (name for name, value in asked.items() if value not in (None, fixed[name]))
        return next((f"--{name.replace('_', '-')}" for name in differing), None)


@contextmanager
def _locked(out: StrPath) -> Iterator[Path]:
    """Two runs at once would give one slot to two licensees."""
    new = not os.path.exists(Path(out).expanduser())
    folder = make_folder(out)
    lock = FileLock(folder / ".rlaudit-lock")
    try:
        lock.acquire(blocking=False)
    except Timeout as error:
        raise InputError(f"Another `rlaudit mark` is writing to {folder}. Wait for it.") from error
    except OSError as error:
        raise InputError(f"{folder} is not a writable folder. Choose another.") from error
    try:
        yield folder
    finally:
        Path(lock.lock_file).unlink(missing_ok=True)
        lock.release()
        if new and not any(folder.iterdir()):
            folder.rmdir()


def _existing_key(folder: Path, source: Unmarked, request: _Request, force: bool) -> MarkKey | None:
    path = folder / KEY_NAME
    if not os.path.lexists(path):
        return None
    try:
        key = load_mark_key(path)
    except InputError:
        if force:
            return None
        raise
    other = "policy" if key.terms.owner != source.digest else request.conflict(key.terms)
    if other and not force:
        raise InputError(
            f"{path} was made with another {other}. Choose another folder. With --force it is "
            "replaced, and its copies can then no longer be traced."
        )
    return None if other else key


def _new_key(
    source: Unmarked,
    request: _Request,
    alpha: float,
    env: EnvLike | None,
    env_kwargs: Mapping[str, Any] | None,
    log: StatesLike | None,
) -> tuple[MarkKey, Environment | None]:
    secret = request.secret or secrets.token_hex(32)
    states_seed, design_seed = seed_of(secret).split(2)
    owner, states = states_for(
        source.network, states_seed, env=env, env_kwargs=env_kwargs, states=log
    )
    assert isinstance(owner, Network)
    kind = "continuous" if isinstance(owner.action_space, Box) else "discrete"
    terms = Terms(
        secret=secret,
        owner=source.digest,
        owner_files=list(owner.origin.files.values()),
        slots=request.slots or SLOTS,
        draws=DRAWS,
        strength=request.strength or STRENGTH[kind],
        distant=bool(request.distant),
        beacon_source=request.beacon_source,
    )
    design = design_marks(owner, states, terms.strength, terms.distant, design_seed)
    inputs = [*owner.origin.as_inputs("owner"), *([states.log] if states.log else [])]
    warnings = [*owner.origin.warnings, *states.warnings]
    if request.seed is not None and request.seed < 2**48:
        warnings.append("Anyone who guesses the seed can remake this key. Leave it out in earnest.")
    key = MarkKey.of(
        terms, design, Ledger(name=owner.origin.name, inputs=inputs, warnings=warnings)
    )
    return key.noting(warnings=[*warnings, *_reach_notes(key, alpha)]), states.environment


def _reach_notes(key: MarkKey, alpha: float) -> list[str]:
    """A network may be too small to carry a code that tells this many slots apart."""
    design = key.design
    baseline = Baseline.on(design.head, design.carriers["behaviour"], design.queries["behaviour"])
    if Trials(baseline, baseline.actions, 1.0, False, 0).all_found(alpha / key.tests):
        return []
    problem = (
        f"The behaviour of {key.ledger.name} on these states is too simple to tell "
        f"{key.terms.slots:,} slots apart reliably at alpha {alpha:g}."
    )
    cure = "Give more varied states, fewer --slots or a higher --strength, or use a wider network."
    if not design.layers:
        raise InputError(f"{problem} {cure}")
    return [f"{problem} Count only on tracing a copy whose file you have. {cure}"]


def _with_beacon(key: MarkKey, beacon: str | None) -> MarkKey:
    if beacon is None or plain_beacon(beacon) == key.ledger.beacon:
        return key
    if not key.awaits_beacon:
        raise InputError("This key's codes are already fixed. Leave out --beacon.")
    return key.noting(beacon=plain_beacon(beacon))
