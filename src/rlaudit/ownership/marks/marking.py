"""`mark`: make a key or open the one that is there, and write a copy for each licensee."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from gymnasium.spaces import Box

from rlaudit.core.errors import InputError
from rlaudit.core.seeds import Seed
from rlaudit.execution.tasks import single_threaded
from rlaudit.ownership.data_marks.marking import mark_data
from rlaudit.ownership.folder_marks.marking import mark_folder
from rlaudit.ownership.folder_marks.source_folder import SourceFolder
from rlaudit.ownership.marks.design import design_marks
from rlaudit.ownership.marks.episodes import is_large
from rlaudit.ownership.marks.issuing import UNTRACEABLE_FIX, Issuer, check_no_clash, copies_to_write
from rlaudit.ownership.marks.key import (
    Ledger,
    MarkKey,
    Terms,
    new_secret,
    seed_from_secret,
)
from rlaudit.ownership.marks.key_setup import (
    DEFAULT_SLOTS,
    DRAWS,
    check_not_a_copy,
    existing_key,
    licensee_names,
    locked_folder,
    with_beacon,
    with_trial_beacon,
)
from rlaudit.ownership.marks.licensee_names import check_distinct, file_name
from rlaudit.ownership.marks.noninferiority import ReturnTest
from rlaudit.ownership.marks.readback import ReadBack
from rlaudit.ownership.marks.result import MarkResult, RejectedCopy
from rlaudit.ownership.marks.selection import ActionChange, CodeSelection, strengths_for
from rlaudit.ownership.marks.shaping import shaped
from rlaudit.ownership.marks.slots import unlisted_copies, with_slots, with_unlisted
from rlaudit.ownership.marks.source_policy import SourcePolicy
from rlaudit.ownership.marks.summary import summarize, unlisted_note
from rlaudit.policies.loading import holds_log
from rlaudit.policies.network import Network
from rlaudit.policies.writing import source_files
from rlaudit.settings.declaration import with_settings
from rlaudit.settings.marks import MarkSettings
from rlaudit.storage.files import StrPath, sha256
from rlaudit.trajectories.loading import load_trajectories
from rlaudit.trajectories.trajectories import Trajectories
from rlaudit.worlds.environment import Environment, EnvLike, environment_for
from rlaudit.worlds.states import StatesLike, states_for


@with_settings(MarkSettings)
def mark(settings: MarkSettings) -> MarkResult:
    """Write a watermarked copy of a policy or data set for each licensee, and their secret key.

    If `out` already holds a key for this original, new licensees get its free slots. A copy that
    fails the acceptance test is not written, and is listed in the result's `rejected`.
    """
    original = settings.policy
    if isinstance(original, str | os.PathLike) and holds_log(original):
        original = load_trajectories(original, observations_only=True)
    if isinstance(original, Trajectories):
        return mark_data(original, settings)
    if (folder_source := SourceFolder.find(original)) is not None:
        with single_threaded():
            return mark_folder(folder_source, settings)
    names = licensee_names(settings)
    given_seed = None if settings.seed is None else Seed(settings.seed)
    # Finding the last layer takes gradients, whatever mode the caller is in.
    with torch.inference_mode(False), torch.enable_grad(), single_threaded():
        source = SourcePolicy.of(settings.policy)
        files = {name: file_name(name, source.suffix) for name in names}
        with locked_folder(settings.out) as folder:
            if loaded := source.network.origin.source:
                path, digest = next(iter(loaded.files.items()))
                check_not_a_copy(MarkKey, Path(path), digest, folder)
            stored = existing_key(MarkKey, folder, source.digest, settings)
            environment = None
            if stored is not None:
                key = with_beacon(stored, settings.beacon)
                if settings.episodes and (
                    settings.env is not None
                    or (settings.states is None and source.network.origin.env)
                ):
                    environment = environment_for(source.network, settings.env, settings.env_kwargs)
            else:
                where = _StateSource(
                    settings.env,
                    settings.env_kwargs,
                    settings.states,
                    simulates=settings.episodes > 0,
                )
                key, environment = _new_key(source, settings, where, given_seed)
                _check_traceable(key, settings.alpha)
            source = source.with_spaces_of(key.design.head.network)
            return_test = None
            if environment is not None:
                test_seed = (given_seed or seed_from_secret(key.terms.secret)).split(3)[2]
                return_test = ReturnTest(source.network, environment, settings.episodes, test_seed)
            run = _Run(
                folder=folder,
                inputs=[*source_files(source.network), *_log_paths(settings.states)],
                return_test=return_test,
                strength_given=settings.strength is not None,
                unchecked=settings.unchecked,
                force=settings.force,
                alpha=settings.alpha,
            )
            return _issue(key, stored, source, files, run)


@dataclass(frozen=True, eq=False)
class _StateSource:
    env: EnvLike | None
    env_kwargs: Mapping[str, Any] | None
    log: StatesLike | None
    simulates: bool
    """Whether the copies are to be tested in the environment, if there is one."""


@dataclass(frozen=True, eq=False)
class _Run:
    """The settings of this call that the key does not fix."""

    folder: Path
    inputs: list[StrPath]
    return_test: ReturnTest | None
    strength_given: bool
    unchecked: bool
    force: bool
    alpha: float


def _issue(
    key: MarkKey, stored: MarkKey | None, source: SourcePolicy, files: Mapping[str, str], run: _Run
) -> MarkResult:
    """Write the copies in `files`. `stored` is the key as it was on disk, unless it is new."""
    # A format that cannot hold a watermark must be refused before a commitment is given out.
    template = list(source.files(with_trial_beacon(key).marked_network(0), f"trial{source.suffix}"))
    readback = ReadBack(key, run.alpha)
    notes = []
    if stored is not None and files:
        unlisted = unlisted_copies(key, run.folder, source, readback)
        key = with_unlisted(key, unlisted, files, lambda file: sha256(run.folder / file))
        if forgotten := [
            name for name, x in unlisted.items() if x.slot in key.ledger.reserved_slots
        ]:
            notes.append(unlisted_note(forgotten))
    all_files = dict(files) | {copy.licensee: copy.file for copy in key.ledger.copies}
    check_distinct(list(all_files))
    check_no_clash(list(all_files.values()), run.folder, source.suffix)
    copies = with_slots(key, files)
    wanted = copies_to_write(copies, template, run.folder, run.inputs, run.force)

    action_change = ActionChange(source.network, key.design.states)
    # A fresh object holds no cached values, which would have to be sent to each worker.
    builder = key.with_ledger() if run.return_test else key
    selection = CodeSelection(
        builder, action_change, run.return_test, run.strength_given, run.unchecked
    )
    issuer = Issuer(key, source, selection, readback, run.folder, run.force)
    if source.format is not None and source.format.hides_twin:
        issuer.rejected = [RejectedCopy(licensee=x.licensee, reason=_HIDDEN_TWIN) for x in wanted]
    else:
        issuer.issue(wanted)
    has_key = bool(stored or issuer.written or not files)
    if has_key and not issuer.written and (stored is None or stored.ledger != key.ledger):
        issuer.save_key()
    return summarize(issuer, notes, unchanged=len(copies) - len(wanted), has_key=has_key)


_HIDDEN_TWIN = (
    "The source file holds the policy's weights a second time, in a form that cannot be "
    "overwritten, so the licensee would receive an unmarked policy. Write the policy alone with "
    "`rlaudit export`, and watermark that file."
)


def _log_paths(states: StatesLike | None) -> list[StrPath]:
    if isinstance(states, Trajectories):
        return [states.name]
    return [states] if isinstance(states, str | os.PathLike) else []


def _new_key(
    source: SourcePolicy, settings: MarkSettings, where: _StateSource, seed: Seed | None
) -> tuple[MarkKey, Environment | None]:
    """The key, and the environment in which its copies are to be tested."""
    secret = new_secret()
    # The third seed is that of the acceptance test, whose episodes must be new.
    states_seed, design_seed, _, shaping_seed = (seed or seed_from_secret(secret)).split(4)
    owner, states = states_for(
        source.network, states_seed, env=where.env, env_kwargs=where.env_kwargs, states=where.log
    )
    assert isinstance(owner, Network)
    environment = states.environment if where.simulates else None
    strengths = strengths_for(owner.action_space)
    terms = Terms(
        secret=secret,
        owner=source.digest,
        owner_files=list(owner.origin.files.values()),
        slots=settings.slots or DEFAULT_SLOTS,
        draws=DRAWS,
        strength=settings.strength or strengths.default,
        max_scale=1.0 if settings.strength else strengths.max_scale,
        beacon_source=settings.beacon_source,
    )
    # Reinitialising units can change the actions by more than a faint watermark may.
    may_reinitialize = environment is not None or settings.strength is not None
    design = design_marks(
        owner, states, terms.strength, design_seed, may_reinitialize=may_reinitialize
    )
    # A strength that the user gave is an upper limit for every action.
    if environment is not None and not settings.strength and isinstance(owner.action_space, Box):
        design = shaped(design, environment, shaping_seed)
    inputs = [*owner.origin.as_inputs("owner"), *([states.log] if states.log else [])]
    warnings = [*owner.origin.warnings, *states.warnings]
    ledger = Ledger(name=owner.origin.name, inputs=inputs, warnings=warnings)
    return MarkKey.of(terms, design, ledger), environment


def _check_traceable(key: MarkKey, alpha: float) -> None:
    """A network may be too small to carry a code that tells this many slots apart."""
    if is_large(key.design.head.network) and key.design.layers:
        return
    trial = with_trial_beacon(key)
    readback = ReadBack(trial, alpha)
    draws = range(key.terms.draws)
    if not any(readback.codes_traced(trial.marked_network(0, draw), 0, draw) for draw in draws):
        raise InputError(
            f"{key.ledger.name} is too simple, on these states, to tell {key.terms.slots:,} slots "
            f"apart at alpha {alpha:g}. {UNTRACEABLE_FIX}"
        )
