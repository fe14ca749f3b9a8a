"""`trace`: read a suspect, and only then compare the reading with every slot's codes."""

import os
import shlex
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

import numpy as np

from rlaudit.core.errors import InputError
from rlaudit.core.results import DEFAULT_ALPHA, Input, check_alpha
from rlaudit.core.seeds import Seed
from rlaudit.execution.tasks import progress, single_threaded
from rlaudit.ownership.marks.codes import all_codes, cosine_needed, cosines
from rlaudit.ownership.marks.key import Design, MarkKey, load_mark_key
from rlaudit.ownership.marks.power import Trials, found_in_weights, likeness
from rlaudit.ownership.marks.reading import Baseline, read
from rlaudit.ownership.marks.result import CodeName
from rlaudit.ownership.marks.suspects import Behaviour, asked, in_owners_spaces, is_log, logged
from rlaudit.ownership.marks.trace_result import Reading, SuspectKind, TraceResult
from rlaudit.ownership.marks.verdict import Sensitivity, decide, matches_in
from rlaudit.policies.loading import as_policy
from rlaudit.policies.network import Network
from rlaudit.policies.served.endpoint import Limits
from rlaudit.policies.served.model import ServedPolicy
from rlaudit.policies.spaces import Array
from rlaudit.storage.files import StrPath
from rlaudit.trajectories.loading import as_trajectories, load_trajectories

_LIKE_THE_OWNER = {"continuous": 0.5, "discrete": 0.8}
"""A log this like the owner's may be a noisy log of a copy, so its noise counts against power."""
_NULL = (
    "The suspect was made without the named slot's code. That code is then a random direction, "
    "independent of whatever is read from the suspect."
)
_UNCHECKED = (
    "The key was made after the suspect was seen, and chosen to fit it. To exclude that, pass the "
    "--commitment that was published before."
)


def trace(
    key: StrPath,
    suspect: object,
    *,
    commitment: str | None = None,
    beacon: str | None = None,
    batch_size: int = Limits.batch_size,
    timeout: float = Limits.timeout,
    retries: int = Limits.retries,
    max_queries: int = Limits.max_queries,
    alpha: float = DEFAULT_ALPHA,
    seed: int = 0,
) -> TraceResult:
    """Name the licensees from whose marked copies `suspect` was made.

    Args:
        key: The path of the marks.key that `mark` wrote.
        suspect: A policy, the URL of a served one, or a log of its observations and actions. A URL
            gets the token in RLAUDIT_TOKEN.
        commitment: For a judge, what the owner published. A key that does not fit it is refused.
        beacon: For a judge, the public random value that the commitment announced, if it did.
        batch_size: For a URL, the observations in one request.
        timeout: For a URL, the seconds that a request may take.
        retries: For a URL, how often a failed request is tried again.
        max_queries: For a URL, the most observations to send in all.
        alpha: The greatest chance of naming anyone whose copy was not used.
        seed: Of the trial marks that show what could have been seen. No p-value depends on it.
    """
    check_alpha(alpha)
    trial_seed, opened = Seed(seed).integer(), load_mark_key(key)
    if commitment is not None:
        opened.check(commitment, beacon)
    elif beacon is not None:
        raise InputError("--beacon is checked against a commitment. Pass --commitment too.")
    with single_threaded():
        evidence = gather(opened, suspect, Limits(batch_size, timeout, retries, max_queries))
        readings = [_compared(opened, *pair, alpha) for pair in evidence.readings.items()]
        licensees = {copy.slot: copy.licensee for copy in opened.ledger.copies}
        matches, p_value = matches_in(readings, licensees, opened.tests, alpha)
        sensitivity = None if matches else _sensitivity(opened, evidence, alpha, trial_seed)
    steps = len(evidence.behaviour.actions)
    fields = decide(matches, sensitivity, evidence.kind, steps)
    if matches:
        fields = _with_provenance(fields, opened, checked=commitment is not None)
    return TraceResult(
        **fields,
        **_record(opened, evidence, alpha),
        licensees=[match.licensee for match in matches if match.licensee is not None],
        matches=matches,
        readings=readings,
        p_value=p_value,
        steps=steps,
        steps_needed=sensitivity.steps_needed if sensitivity else None,
        commitment_checked=commitment is not None,
        seed=seed,
    )


@dataclass(frozen=True, eq=False)
class Evidence:
    """All that is taken from a suspect. No slot's code has gone into it."""

    kind: SuspectKind
    name: str
    readings: Mapping[CodeName, Array]
    behaviour: Behaviour
    inputs: list[Input]
    warnings: list[str]


def gather(key: MarkKey, suspect: Any, limits: Limits) -> Evidence:
    design, spread = key.design, key.weight_code
    progress("Reading the suspect")
    if is_log(suspect):
        given = isinstance(suspect, str | os.PathLike)
        log = (
            load_trajectories(suspect, observations_only=True)
            if given
            else as_trajectories(suspect)
        )
        behaviour = logged(log, design)
        reading = read(behaviour.baseline, behaviour.actions)
        inputs, notes = [log.as_input("suspect")], list(behaviour.notes)
        return Evidence("log", log.name, {"behaviour": reading}, behaviour, inputs, notes)
    policy = as_policy(suspect)
    if isinstance(policy, ServedPolicy):
        policy = policy.connected(limits)
        policy.endpoint.afford(sum(len(x) for part in design.queries.values() for x in part))
    policy = in_owners_spaces(policy, design.head.network)
    answers = {
        code: asked(policy, _baseline(design, code), queries)
        for code, queries in design.queries.items()
    }
    readings = {code: read(x.baseline, x.actions) for code, x in answers.items()}
    if isinstance(policy, Network) and (in_weights := spread.read(policy)) is not None:
        readings["weights"] = in_weights
    origin = policy.origin
    kind: SuspectKind = "file" if "weights" in readings else "queries"
    inputs, warnings = origin.as_inputs("suspect"), list(origin.warnings)
    if isinstance(policy, Network) and design.layers and kind != "file":
        warnings.append(
            "The suspect's layers are not those of the marked policy, so the code in the weights "
            "could not be read. If its file was converted, trace the file that it came from too."
        )
    return Evidence(kind, origin.name, readings, answers["behaviour"], inputs, warnings)


def _baseline(design: Design, code: CodeName) -> Baseline:
    return Baseline.on(design.head, design.carriers[code], design.queries[code])


def _compared(key: MarkKey, code: CodeName, reading: Array, alpha: float) -> Reading:
    """Every permitted draw is tried, so nothing rests on which of them the owner says it used."""
    progress(f"Comparing the suspect with each slot's {code} code")
    slots, dimensions = key.terms.slots, int(np.count_nonzero(reading))
    codes = all_codes(key.book, code, slots, key.terms.draws, reading.size)
    scores = cosines(reading, codes).reshape(slots, -1).max(axis=1).tolist()
    needed = cosine_needed(alpha / key.tests, dimensions)
    return Reading(code=code, dimensions=dimensions, scores=scores, needed=needed)


def _sensitivity(key: MarkKey, evidence: Evidence, alpha: float, seed: int) -> Sensitivity:
    progress("Finding out what could have been seen")
    baseline, actions = evidence.behaviour.baseline, evidence.behaviour.actions
    similar = likeness(baseline, actions)
    alike = similar > _LIKE_THE_OWNER["continuous" if baseline.continuous else "discrete"]
    if not alike and evidence.behaviour.out_of_range:
        return Sensitivity(enough=False, out_of_range=evidence.behaviour.out_of_range)
    noisy = evidence.kind == "log" and alike and similar < 1 - 1e-6
    weakest = min((copy.scale for copy in key.ledger.copies), default=1.0)
    trials, needed = Trials(baseline, actions, weakest, noisy, seed), alpha / key.tests
    enough = trials.all_found(needed)
    if evidence.kind != "log":
        in_file = evidence.kind == "file"
        return Sensitivity(enough or (in_file and found_in_weights(key, weakest, needed, seed)))
    ordinary = Baseline.on(baseline.head, baseline.carriers, key.design.states)
    steps = trials.steps_needed(needed, ordinary, beyond=0 if enough else len(actions))
    steps = min(steps or len(actions), len(actions)) if enough else steps
    return Sensitivity(enough, noisy, steps, unlike=not alike)


def _with_provenance(fields: dict[str, Any], key: MarkKey, checked: bool) -> dict[str, Any]:
    """Adds what a commitment and a beacon exclude, which is a key that was chosen to fit."""
    excluded, open_questions = [], [_UNCHECKED]
    if checked:
        excluded = ["The secret, the network or the settings were changed after the commitment."]
        open_questions = [
            "The commitment is newer than the suspect, or is one of many. Check where and when it "
            "was published."
        ]
    if checked and key.terms.beacon_source:
        excluded.append("The key was picked, before its commitment, to fit policies like this one.")
        open_questions.append(
            f"The beacon is not what '{key.terms.beacon_source}' gave, or was known before the "
            "commitment. Look its value and date up yourself."
        )
    elif checked:
        open_questions.append(
            "The key was picked, before its commitment, to fit policies like this one. It uses no "
            "later public random value, which would exclude that."
        )
    return fields | {
        "ruled_out": fields["ruled_out"] + excluded,
        "not_ruled_out": fields["not_ruled_out"] + open_questions,
    }


def _record(key: MarkKey, evidence: Evidence, alpha: float) -> dict[str, Any]:
    """The fields that let someone else repeat the verdict."""
    assert key.source is not None
    terms, beacon = key.terms, key.ledger.beacon
    command = ["rlaudit", "trace", key.source.name, evidence.name, "--commitment", key.commitment]
    command += [*(["--beacon", beacon] if beacon else []), "--alpha", f"{alpha:g}"]
    return {
        "p_value_kind": "exact",
        "alpha": alpha,
        "null": _NULL,
        "given_slots": [copy.slot for copy in key.ledger.copies],
        "draws": terms.draws,
        "tests": key.tests,
        "read_from": evidence.kind,
        "commitment": key.commitment,
        "beacon_source": terms.beacon_source,
        "date": datetime.now(UTC).date().isoformat(),
        "command": shlex.join(command),
        "warnings": evidence.warnings,
        "inputs": [key.source, *key.ledger.inputs, *evidence.inputs],
        "settings": {"slots": terms.slots, "strength": terms.strength, "codes": list(key.shapes)},
    }
