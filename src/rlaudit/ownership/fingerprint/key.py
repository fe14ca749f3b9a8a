"""A fingerprint key, and its file. `docs/formats.md` describes the layout."""

import hashlib
import json
import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, get_args

import numpy as np
from gymnasium.spaces import Box
from pydantic import Field

from rlaudit.core.errors import InputError
from rlaudit.core.results import Frozen, Input
from rlaudit.ownership.fingerprint.evidence import KeyEvidence
from rlaudit.ownership.fingerprint.flare import Masks
from rlaudit.ownership.fingerprint.probes import BoundaryPairs, BoundarySet, Probes
from rlaudit.ownership.fingerprint.queries import Queries
from rlaudit.ownership.fingerprint.references import Reference
from rlaudit.ownership.fingerprint.sampling import is_large, training_coverage, uses_boundary_probes
from rlaudit.ownership.fingerprint.settings import FlareSettings, ProbeSettings
from rlaudit.ownership.fingerprint.verdict import key_weakness
from rlaudit.ownership.result import KeyFacts
from rlaudit.policies.formats.native import from_record, to_record
from rlaudit.policies.network import Network
from rlaudit.policies.policy import Origin
from rlaudit.policies.spaces import (
    Array,
    features,
    is_integer_space,
    shape_of,
    space_from_arrays,
    space_to_arrays,
)
from rlaudit.storage.files import StrPath, existing, sha256
from rlaudit.storage.outputs import write_key
from rlaudit.storage.store import Record, is_ours, is_safetensors, open_record, stored_kind
from rlaudit.worlds.states import LONGEST_EPISODE, States

_MAX_MASKS = 32
_MAX_IMITATORS = 1000
_MIN_COVERAGE = 0.5
"""States cover the training data if their deviation is this share of the normaliser's."""


class KeyMetadata(Frozen):
    """The part of a key that is not arrays."""

    origin: Origin
    env: str | None
    """None if the key was made from a log alone, as are the returns."""
    env_is_code: bool
    env_kwargs: dict[str, bool | int | float | str | None] | None
    log: Input | None = None
    seed: int
    """Secret: with the owner's policy, it gives the probes."""
    probe_settings: ProbeSettings
    flare_settings: FlareSettings
    flare_note: str
    imitator_scores: list[float]
    floor: float
    """The minimum effect size: the least copy score that can be a finding."""
    pruned_scores: dict[int, float] = Field(default_factory=dict)
    """By percentage: how the owner's own pruned copies score."""
    student_score: float | None = None
    """The best score of the students in `imitators.py`, if any were trained."""
    widened: bool = False
    """Whether discrete probes were scaled to all that random play reaches."""
    shapes: str = ""
    """The imitators' architectures, in words."""
    common_seed: int | None = None
    """A common seed that gives the owner's initial weights. Some imitators started from those."""
    formula: bool = False
    """Whether the owner is a simple formula, which has no fingerprint."""
    handwritten: str = ""
    """Describes any code around the owner's network that was detected."""
    shared_with: str = ""
    """The name of a reference that has some of the owner's layers."""
    owner_return: float | None
    random_return: float | None
    warnings: list[str]

    @property
    def inputs(self) -> list[Input]:
        return [*self.origin.as_inputs("owner"), *([self.log] if self.log else [])]


@dataclass(frozen=True, eq=False, repr=False)
class Key:
    """All that `verify` needs. Keep it secret: it lets a thief train a copy to evade the test."""

    facts: KeyMetadata
    owner: Network | None
    """None if the owner's policy is code, which a file cannot hold."""
    observation_space: Box
    probes: Probes
    visited: Queries
    visited_answers: Array
    references: list[Reference]
    masks: Masks | None
    boundary_pairs: BoundaryPairs = field(default_factory=dict)
    source: Input | None = None

    def __repr__(self) -> str:
        return f"<Key for {self.facts.origin.name!r}>"

    @property
    def digest(self) -> str | None:
        """A commitment to the owner's policy and environment, safe to publish."""
        if self.owner is None:
            return None
        record = to_record(self.owner)
        header = {key: record.header[key] for key in ("layers", "frames", "squash")}
        setting = [self.facts.env, self.facts.env_kwargs, self.owner.origin.wrappers]
        committed = [Record(header, record.arrays).digest(), *setting, self.owner.origin.env_kwargs]
        return hashlib.sha256(json.dumps(committed, sort_keys=True).encode()).hexdigest()

    @property
    def has_masks(self) -> bool:
        return self.masks is not None and len(self.masks.values) > 0

    @cached_property
    def visited_states(self) -> States:
        visited = self.visited.observations
        return States(self.observation_space, visited, np.ones(len(visited), int))

    @cached_property
    def evidence(self) -> KeyEvidence:
        facts = self.facts
        return KeyEvidence(
            owner=facts.origin.name,
            imitator_scores=facts.imitator_scores,
            floor=facts.floor,
            pruned_scores=facts.pruned_scores,
            predictability=self.probes.predictability(),
            student_score=facts.student_score,
            low_coverage=self._has_low_coverage(),
            formula=facts.formula,
            handwritten=facts.handwritten,
            shared_with=facts.shared_with,
            state_deviations=self._state_deviations(),
            same_start=facts.common_seed is not None,
            owner_is_code=self.owner is None,
            shapes=facts.shapes,
        )

    def _state_deviations(self) -> list[float]:
        if self.owner is None or self.owner.normalizer is None or is_large(self.visited_states):
            return []
        normalizer = replace(self.owner.normalizer, clip=np.inf)
        inputs = features(self.owner.observation_space, self.visited.observations)
        return list(map(float, np.median(np.abs(normalizer(inputs)), axis=0)))

    def _has_low_coverage(self) -> bool:
        """Whether discrete probes may lie among the states on which the owner was trained.

        That is so unless random play, or the owner's normaliser, showed how widely those vary.
        """
        states = self.visited_states
        if self.facts.widened or not uses_boundary_probes(states, self.probes.action_space):
            return False
        if is_integer_space(states.space):  # its probes lie at the ends of what can be observed
            return False
        return training_coverage(self.owner, states) < _MIN_COVERAGE

    def check_digest(self, digest: str) -> None:
        if self.digest is None:
            raise InputError(
                "This key holds no policy, so it has no digest. Fingerprint a policy file."
            )
        if digest.strip().lower() != self.digest:
            raise InputError(
                "The policy in this key is not the one that the digest commits to. "
                "Check the digest, or ask the owner for the key that it was published for."
            )

    def describe(self) -> KeyFacts:
        facts, where = self.facts, f" on {self.facts.env}" if self.facts.env else ""
        summary = (
            f"This key recognises copies of {facts.origin.name}{where}. Keep the key secret, and "
            "publish its digest now, somewhere that records the date."
        )
        if weakness := key_weakness(self.evidence):
            caution = f"{summary} It may find only copies that were hardly changed. "
            summary = f"{weakness.detail} {weakness.fix}"
            if not facts.formula:
                summary = caution + summary
        return KeyFacts(
            summary=summary,
            digest=self.digest,
            env=facts.env,
            imitators=len(facts.imitator_scores),
            references=len(self.references),
            flare_note=facts.flare_note,
            warnings=facts.warnings,
            inputs=[*([self.source] if self.source else []), *facts.inputs],
        )

    def save(self, path: StrPath, *, force: bool = False) -> Path | None:
        """Write the key so that only its owner can read it.

        Returns:
            Where the key that `force` replaced is now kept, if there was one.
        """
        arrays = {
            **space_to_arrays(self.observation_space, "observation_space"),
            **space_to_arrays(self.probes.action_space, "action_space"),
            **_query_arrays("probes", self.probes.queries, self.probes.answers),
            **_query_arrays("visited", self.visited, self.visited_answers),
            **{f"references.{i}": r.answers for i, r in enumerate(self.references)},
        }
        header: dict[str, Any] = {
            "facts": self.facts.model_dump(mode="json"),
            "references": [
                {
                    "inputs": [x.model_dump() for x in r.inputs],
                    "score": r.score,
                    "mean_return": r.mean_return,
                }
                for r in self.references
            ],
        }
        if self.probes.baseline is not None:
            arrays["probes.baseline"] = self.probes.baseline
        for name, pairs in self.boundary_pairs.items():
            arrays |= _query_arrays(name, pairs.queries, pairs.answers)
        if self.owner is not None:
            record = to_record(self.owner)
            header["owner"] = record.header
            arrays |= {f"owner.{name}": array for name, array in record.arrays.items()}
        if self.masks is not None:
            header["masks"] = {
                "tries": self.masks.tries,
                "episode_length": self.masks.episode_length,
            }
            arrays["masks"] = self.masks.values
        return write_key(path, "key", Record(header, arrays), force=force)


def is_key(path: StrPath) -> bool:
    return (
        os.path.isfile(path)
        and is_safetensors(existing(path))
        and is_ours(existing(path))
        and stored_kind(existing(path)) == "key"
    )


def load_key(path: StrPath) -> Key:
    """Read a key that `Key.save` or `rlaudit fingerprint` wrote."""
    source = existing(path)
    if not is_safetensors(source):
        raise InputError(f"{source} is not a fingerprint key. Make one with `rlaudit fingerprint`.")
    with open_record(source, "key") as record:
        header, arrays = record.header, record.arrays
        facts = KeyMetadata.model_validate(header["facts"])
        owner, origin = None, facts.origin
        if "owner" in header:
            kept = {k[len("owner.") :]: v for k, v in arrays.items() if k.startswith("owner.")}
            owner = from_record(Record(header["owner"], kept), origin.name, origin.files)
        observations = space_from_arrays(arrays, "observation_space")
        assert isinstance(observations, Box)
        actions = space_from_arrays(arrays, "action_space")
        key = Key(
            facts,
            owner,
            observations,
            Probes(actions, *_stored_queries(arrays, "probes"), arrays.get("probes.baseline")),
            *_stored_queries(arrays, "visited"),
            [
                Reference(
                    [Input.model_validate(item) for item in entry["inputs"]],
                    None if entry["score"] is None else float(entry["score"]),
                    arrays[f"references.{i}"],
                    entry["mean_return"],
                )
                for i, entry in enumerate(header["references"])
            ],
            Masks(arrays["masks"], **header["masks"]) if "masks" in header else None,
            {
                name: Probes(actions, *_stored_queries(arrays, name))
                for name in get_args(BoundarySet)
                if f"{name}.answers" in arrays
            },
            Input(role="key", name=str(source), sha256=sha256(source)),
        )
        if not all(
            np.isfinite(a).all()
            for name, a in arrays.items()
            if "space" not in name and "clip" not in name
        ):
            raise ValueError("it holds NaN")
        _check_shapes(key)
        return key


def _check_shapes(key: Key) -> None:
    """A key is untrusted: its checksum shows only that it was not damaged by accident."""
    observation, action = shape_of(key.observation_space), shape_of(key.probes.action_space)
    pairs = [key.probes, *key.boundary_pairs.values()]
    answered = [
        *((probes.queries, probes.answers) for probes in pairs),
        *((key.visited, x) for x in (key.visited_answers, *(r.answers for r in key.references))),
    ]
    for queries, answers in answered:
        count = len(queries)
        context = queries.context.shape
        if (
            count < 2
            or queries.observations.shape != (count, *observation)
            or (context[0], *context[2:]) != (count, *observation)
            or answers.shape != (count, *action)
        ):
            raise ValueError("its queries and answers do not fit its spaces")
    scores = [*key.facts.imitator_scores, *(r.score or 0 for r in key.references)]
    returns = [r.mean_return for r in key.references if r.mean_return is not None]
    if len(key.facts.imitator_scores) < 2 or not np.isfinite([*scores, *returns]).all():
        raise ValueError("its scores are missing or not finite")
    if any(len(probes.answers) % 2 or not probes.informative() for probes in pairs):
        raise ValueError("its probes are not pairs that the owner tells apart")
    baseline, values = key.probes.baseline, len(key.probes.responses(key.probes.answers))
    if baseline is not None and (baseline.shape[1:] != (values,) or len(baseline) > _MAX_IMITATORS):
        raise ValueError("its imitators' responses do not fit its probes")
    if (masks := key.masks) and not (
        masks.values.shape[1:] == observation
        and len(masks.values) <= _MAX_MASKS
        and isinstance(masks.episode_length, int)
        and 0 < masks.episode_length <= LONGEST_EPISODE
    ):
        raise ValueError("its masks do not fit its spaces")


def _stored_queries(arrays: Mapping[str, Array], name: str) -> tuple[Queries, Array]:
    queries = Queries(arrays[f"{name}.observations"], arrays[f"{name}.context"])
    return queries, arrays[f"{name}.answers"]


def _query_arrays(name: str, queries: Queries, answers: Array) -> dict[str, Array]:
    parts = {
        "observations": queries.observations,
        "context": queries.context,
        "answers": answers,
    }
    return {f"{name}.{part}": array for part, array in parts.items()}
