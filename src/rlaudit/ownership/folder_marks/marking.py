"""`mark` for a LeRobot policy: make a key or open the one that is there, and write the copies."""

import shutil
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import numpy as np

from rlaudit.core.errors import InputError, one_line
from rlaudit.core.seeds import Seed
from rlaudit.ownership.folder_marks.behaviour import (
    ChunkChange,
    Queries,
    design_behaviour,
    sample_queries,
)
from rlaudit.ownership.folder_marks.key import FolderKey
from rlaudit.ownership.folder_marks.source_folder import SourceFolder, folder_digest
from rlaudit.ownership.folder_marks.weight_code import SuspectRows, choose_rows
from rlaudit.ownership.marks.codes import all_codes, p_values_of
from rlaudit.ownership.marks.issuing import cost_reason
from rlaudit.ownership.marks.key import Ledger, Terms, new_secret, seed_from_secret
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
from rlaudit.ownership.marks.noninferiority import ReturnTest
from rlaudit.ownership.marks.readback import IDENTIFICATION_ALPHA, IdentifiedWatermark
from rlaudit.ownership.marks.result import CodeName, LicensedCopy, MarkResult
from rlaudit.ownership.marks.selection import CONTINUOUS_STRENGTHS, CodeSelection
from rlaudit.ownership.marks.staging import Rejection, StagedIssuer, check_outside
from rlaudit.ownership.marks.summary import strength_notes
from rlaudit.policies.lerobot.loading import load_lerobot
from rlaudit.policies.lerobot.policy import LeRobotPolicy
from rlaudit.policies.live import with_spaces
from rlaudit.policies.policy import Policy
from rlaudit.policies.spaces import Array
from rlaudit.policies.weight_loading import load_weights
from rlaudit.policies.weights import Weights
from rlaudit.settings.marks import MarkSettings
from rlaudit.worlds.environment import Environment, environment_for

_NOT_RUN = (
    "The policy was not run, so only its weights carry a watermark, which is too faint to matter. "
    "It is traced from a suspect's files, and not from a recording or from queries. For those, an "
    "ACT policy needs a new key, made with --states and --env."
)


def mark_folder(source: SourceFolder, settings: MarkSettings) -> MarkResult:
    names = licensee_names(settings)
    check_outside(settings.out, source.folder.path)
    with locked_folder(settings.out) as folder:
        check_not_a_copy(FolderKey, source.folder.path, source.digest, folder)
        stored = existing_key(FolderKey, folder, source.digest, settings)
        if stored is None:
            key, owner = _new_key(source, settings)
        else:
            key = with_beacon(stored, settings.beacon)
            if not key.queries and settings.env is not None:
                raise InputError(
                    "This key was made without running the policy, so its copies cannot be tested. "
                    "Leave out --env, or start a key with --states in another folder."
                )
            owner = load_lerobot(source.folder.path) if key.queries and names else None
        issuer = _Issuer(key, source.folder.path, "", folder, settings, source=source, owner=owner)
        return issuer.run(names, stored)


def _new_key(
    source: SourceFolder, settings: MarkSettings
) -> tuple[FolderKey, LeRobotPolicy | None]:
    """The key, and the unmarked policy if it was run."""
    origin = source.weights.origin
    needs_to_run = settings.env is not None or settings.strength is not None
    if needs_to_run and settings.states is None:
        raise InputError(
            "--env and --strength need a sample of a LeRobot policy's observations. Name its "
            "data set with --states, or leave them out to watermark its weights alone."
        )
    owner = None
    warnings = list(origin.warnings)
    if settings.states is not None:
        try:
            owner = load_lerobot(source.folder.path)
        except InputError as error:
            if needs_to_run:
                raise
            warnings.append(f"--states was not used. {error}")
    default = CONTINUOUS_STRENGTHS.faint if owner is None else CONTINUOUS_STRENGTHS.default
    terms = Terms(
        secret=new_secret(),
        owner=source.digest,
        owner_files=list(origin.files.values()),
        slots=settings.slots or DEFAULT_SLOTS,
        draws=1 if owner is None else DRAWS,
        strength=settings.strength or default,
        beacon_source=settings.beacon_source,
    )
    inputs = origin.as_inputs("owner")
    queries: Queries = {}
    behaviour = None
    if owner is not None and settings.states is not None:
        queries, states = sample_queries(owner, settings.states)
        inputs += [states.log] if states.log else []
        warnings += [*owner.origin.warnings, *states.warnings]
        if not owner.draws_noise:
            behaviour = design_behaviour(owner, queries, terms.strength)
    last_layer = [] if behaviour is None else [f"{behaviour.layer}.weight"]
    tensors = choose_rows(source.weights, last_layer, seed_from_secret(terms.secret))
    if not tensors:
        raise InputError(f"{origin.name} has no weight matrix that can carry a watermark.")
    ledger = Ledger(name=origin.name, inputs=inputs, warnings=warnings)
    return FolderKey.of(terms, ledger, tensors, queries, behaviour, source.folder.files), owner


@dataclass(eq=False)
class _CopyWriter:
    """Writes each candidate to one path, so that what is tested is what LeRobot loads from disk."""

    key: FolderKey
    source: SourceFolder
    path: Path
    environment: Environment | None
    has_discrete_actions = False

    @property
    def terms(self) -> Terms:
        return self.key.terms

    def write(self, slot: int, draw: int, scale: float) -> None:
        shutil.rmtree(self.path, ignore_errors=True)
        self.source.write_copy(self.path, self._new_rows(slot, draw, scale))
        if not self.source.has_same_settings(self.path):
            raise Rejection(
                "A setting that the policy needs looks like private text, such as a path. Change "
                "it in the folder's JSON files."
            )

    def marked_network(self, slot: int, draw: int, scale: float) -> Policy:
        self.write(slot, draw, scale)
        return _in_environment(load_lerobot(self.path), self.environment)

    def _new_rows(self, slot: int, draw: int, scale: float) -> Iterator[tuple[str, Array, Array]]:
        key = self.key
        codes = {name: key.codebook.code(name, slot, draw, x) for name, x in key.shapes.items()}
        noise = key.weight_noise(scale)
        for tensor, values in key.weight_code.marked_values(codes["weights"], noise):
            yield tensor.name, tensor.rows, values
        if key.behaviour is not None:
            # A checkpoint of a compiled model has a prefix in its names that the module lacks.
            stored = {name.replace("_orig_mod.", ""): name for name in self.source.weights.tensors}
            for name, change in key.behaviour.changes(scale * codes["behaviour"]).items():
                values = self.source.weights.tensors[stored[name]].read().numpy() + change
                yield stored[name], np.arange(len(values)), values


def _in_environment(policy: Policy, environment: Environment | None) -> Policy:
    if environment is None:
        return policy
    return with_spaces(policy, environment.observation_space, environment.action_space)


@dataclass(eq=False, kw_only=True)
class _Issuer(StagedIssuer[FolderKey]):
    source: SourceFolder
    owner: LeRobotPolicy | None = field(repr=False)
    """None if the key was made without running the policy."""

    def build(self, copy: LicensedCopy, path: Path) -> tuple[LicensedCopy, str]:
        if twin := self.source.hidden_twin:
            raise Rejection(
                f"The tensor {one_line(twin, 100)} is a vector that could hold the unmarked "
                "weights. Save the policy without it."
            )
        writer = _CopyWriter(self._usable_key, self.source, path, self._environment)
        if self.owner is None:
            copy = copy.model_copy(update={"accepted_as": "faint"})
            writer.write(copy.slot, copy.draw, copy.scale)
        elif copy.sha256 is not None:  # A copy that was issued before gets the same watermark.
            self._change.of(writer.marked_network(copy.slot, copy.draw, copy.scale))
        else:
            copy = self._with_acceptable_cost(copy, writer)
        weights = load_weights(path)
        traced_by = self._codes_traced(copy, weights)
        if "weights" not in traced_by:
            raise Rejection(
                "Its watermark could not be traced when its files were read back. Use fewer "
                "--slots, or a larger network."
            )
        return copy.model_copy(update={"traced_by": traced_by}), folder_digest(weights)

    def identify(self, path: Path) -> IdentifiedWatermark | None:
        weights = _read(path)
        if weights is None:
            return None
        key = self._usable_key
        estimate = key.weight_estimate(SuspectRows.find(key.tensors, weights).rows)
        codes = all_codes(key.codebook, "weights", key.terms.slots, key.terms.draws, estimate.size)
        p_values = key.tests * p_values_of(estimate, codes)
        if p_values.min() > IDENTIFICATION_ALPHA:
            return None
        slot, draw = divmod(int(p_values.argmin()), key.terms.draws)
        # The record of its test is lost, so if it is ever written again it must be faint.
        return IdentifiedWatermark(slot, draw, key.faint_scale)

    def digest_of(self, file: str) -> str | None:
        weights = _read(self.folder / file)
        return None if weights is None else folder_digest(weights)

    def closing_notes(self) -> list[str]:
        if not self.written:
            return []
        strength = [_NOT_RUN] if self.owner is None else strength_notes(self.written)
        return [*strength, *self.source.notes]

    @cached_property
    def _usable_key(self) -> FolderKey:
        return with_trial_beacon(self.key)

    @cached_property
    def _environment(self) -> Environment | None:
        settings = self.settings
        if self.owner is None or settings.env is None or not settings.episodes:
            return None
        return environment_for(self.owner, settings.env, settings.env_kwargs)

    @cached_property
    def _change(self) -> ChunkChange:
        assert self.owner is not None
        return ChunkChange(self.owner, self.key.queries, self.key.behaviour)

    @cached_property
    def _return_test(self) -> ReturnTest | None:
        if self.owner is None or self._environment is None:
            return None
        seed = self.settings.seed
        root = seed_from_secret(self.key.terms.secret) if seed is None else Seed(seed)
        owner = _in_environment(self.owner, self._environment)
        return ReturnTest(owner, self._environment, self.settings.episodes, root.split(1)[0])

    def _with_acceptable_cost(self, copy: LicensedCopy, writer: _CopyWriter) -> LicensedCopy:
        """The candidate that is accepted is the last one that `writer` wrote."""
        settings = self.settings
        selection = CodeSelection(
            writer,
            self._change,
            self._return_test,
            strength_given=settings.strength is not None,
            unchecked=settings.unchecked,
        )
        candidate = selection(copy.slot)
        assert candidate is not None
        if not candidate.accepted_as:
            raise Rejection(cost_reason(candidate))
        return copy.model_copy(update=candidate.as_fields())

    def _codes_traced(self, copy: LicensedCopy, weights: Weights) -> list[CodeName]:
        key = self._usable_key
        estimates: dict[CodeName, Array] = {}
        if key.behaviour is not None:
            chunks = self._change.last_chunks
            response = key.behaviour.response(chunks.shape[1])
            actions = chunks.reshape(response.actions.shape)
            estimates["behaviour"] = response.estimate(key.behaviour.basis, actions)
        estimates["weights"] = key.weight_estimate(SuspectRows.find(key.tensors, weights).rows)
        traced = []
        for name, estimate in estimates.items():
            code = key.codebook.code(name, copy.slot, copy.draw, estimate.shape)
            if key.tests * p_values_of(estimate, code[None])[0] <= self.settings.alpha:
                traced.append(name)
        return traced


def _read(path: Path) -> Weights | None:
    try:
        source = SourceFolder.find(path)
    except (InputError, OSError):
        return None
    return None if source is None else source.weights
