"""The ownership audit: does a suspect answer the owner's probes as no innocent policy would?"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from gymnasium.spaces import Box

from rlaudit.core.errors import InputError
from rlaudit.core.results import DEFAULT_ALPHA, Input, check_alpha
from rlaudit.core.seeds import Seed
from rlaudit.execution.secret_seeds import secret_seed
from rlaudit.execution.tasks import progress, single_threaded
from rlaudit.ownership.fingerprint import comparisons, flare
from rlaudit.ownership.fingerprint.key import Key, load_key
from rlaudit.ownership.fingerprint.making import REFERENCE_STEPS, fingerprint
from rlaudit.ownership.fingerprint.questions import ask, samples
from rlaudit.ownership.fingerprint.references import (
    Reference,
    as_references,
    fitted,
    mean_return,
    measure,
)
from rlaudit.ownership.fingerprint.verdict import Evidence, judge, repeatable_note
from rlaudit.ownership.result import FlareVote, VerifyResult
from rlaudit.policies.edits import with_statistics_of
from rlaudit.policies.fitting import settled
from rlaudit.policies.live import LivePolicy
from rlaudit.policies.loading import as_policy
from rlaudit.policies.network import Network
from rlaudit.policies.policy import TIME_FEATURE, Policy
from rlaudit.policies.served.endpoint import Limits, OutOfQueriesError
from rlaudit.policies.served.model import ServedPolicy
from rlaudit.policies.spaces import Array, unbounded
from rlaudit.storage.files import StrPath
from rlaudit.worlds.environment import Environment, EnvLike, environment_for, settings_from_file


def verify(
    key: Key | StrPath,
    suspect: object,
    *,
    env: EnvLike | None = None,
    env_kwargs: Mapping[str, Any] | None = None,
    references: Sequence[object] = (),
    digest: str | None = None,
    train_references: int = 0,
    reference_steps: int = REFERENCE_STEPS,
    batch_size: int = Limits.batch_size,
    timeout: float = Limits.timeout,
    retries: int = Limits.retries,
    max_queries: int = Limits.max_queries,
    alpha: float = DEFAULT_ALPHA,
    seed: int | None = None,
) -> VerifyResult:
    """Test whether `suspect` descends from the policy that `key` was made for.

    A judge passes the `digest` that the owner published. Only the owner's policy is then taken
    from the key; probes, masks and references are made afresh from `seed`, or from a random one.

    `suspect` may be the URL of a model that speaks the Open Inference Protocol. It gets
    `batch_size` observations a request and at most `max_queries` in all, with the token in
    RLAUDIT_TOKEN. A request that fails, or takes over `timeout` seconds, gets `retries` more tries.
    """
    check_alpha(alpha)
    key = key if isinstance(key, Key) else load_key(key)
    others = as_references(references)
    if any(isinstance(other, ServedPolicy) for other in others):
        raise InputError("Only the suspect may be a URL, since it gets the token. Give a file.")
    if digest is not None:
        _check_digest(key, digest)
    accused, endpoint = as_policy(suspect), None
    if isinstance(accused, ServedPolicy):
        served = accused.connected(Limits(batch_size, timeout, retries, max_queries))
        accused, endpoint = _sized(served, key), served.endpoint
    accused = _fit(with_statistics_of(key.owner, accused), key)
    if digest is not None:
        env, env_kwargs = _named_environment(key, env, env_kwargs)
        with secret_seed(seed, "verify", digest, alpha, bits=31) as seed:
            fresh = fingerprint(
                key.owner,
                env,
                env_kwargs=env_kwargs,
                references=[
                    other for other in others if not _same_file(other.origin.as_inputs(""), accused)
                ],
                train_references=train_references,
                reference_steps=reference_steps,
                alpha=alpha,
                seed=Seed(seed).split(2)[0].integer(),
            )
        key, others, digest = replace(fresh, source=key.source), [], key.digest
    elif train_references:
        raise InputError("--train-references is for `fingerprint`, or for a judge with --digest.")

    seed = seed or 0
    _, play_seed = Seed(seed).split(2)
    with single_threaded():
        environment, warnings = _environment_if_needed(key, env, env_kwargs, bool(others))
        return_seed, vote_seed = play_seed.split(2)
        known = [
            *key.references,
            *(
                measure(_fit(x, key), key.probes, key.visited, environment, return_seed)
                for x in others
            ),
        ]
        progress("Probing the suspect")
        if endpoint is not None:
            endpoint.afford(len(key.probes.questions) + len(key.visited))
        evidence, helped = _gather(key, accused, known, environment, return_seed)
        try:
            vote, flare_note = _vote(key, accused, environment, helped, vote_seed)
        except OutOfQueriesError:
            vote, flare_note = None, "The query budget ran out before FLARE's vote."

    warnings += [warning for other in others for warning in other.origin.warnings]
    if endpoint is not None and _never_rescaled(key, evidence.habits):
        warnings.append(
            "The suspect's actions stay within [-1, 1], and the owner's do not. If its clients "
            "stretch them to the bounds, pass --rescale env."
        )
    if key.facts.origin.repeatable:
        warnings.append(repeatable_note(key.facts.origin))
    if len(evidence.references) < len(known):
        warnings.append("References that are the suspect, or repeat another, were left out.")
    if any(r.score > (1 + max(key.facts.imitator_scores)) / 2 for r in evidence.references):
        warnings.append("A reference looks like a copy itself, which can hide a copied suspect.")
    if digest is None:
        warnings.append(
            "The key's owner chose these probes and references. A judge should pass the owner's "
            "published --digest, which draws them afresh."
        )
    return VerifyResult(
        **judge(key, accused.origin.name, evidence, alpha),
        alpha=alpha,
        digest=digest or key.digest,
        fresh_probes=digest is not None,
        flare=vote,
        flare_note=flare_note,
        warnings=[*accused.origin.warnings, *key.facts.warnings, *warnings],
        inputs=[
            key.source or Input(role="key", name=f"key for {key.facts.origin.name}", sha256=None),
            *key.facts.origin.as_inputs("owner"),
            *accused.origin.as_inputs("suspect"),
            *(item for reference in evidence.references for item in reference.inputs),
        ],
        settings={
            "env": key.facts.env,
            "pairs": len(key.probes.answers) // 2,
            "probes": key.facts.probe_settings.model_dump(),
            "flare": key.facts.flare_settings.model_dump(),
            **({} if endpoint is None else {"served": endpoint.usage()}),
        },
        seed=seed,
    )


def _gather(
    key: Key, suspect: Policy, known: list[Reference], environment: Environment | None, seed: Seed
) -> tuple[Evidence, bool]:
    """The suspect's scores, and whether it is among the key's own references."""
    probes, space = key.probes, key.probes.action_space
    answers, habits = ask(suspect, probes.questions, space), ask(suspect, key.visited, space)
    score, steadiness = probes.score(answers), 1.0
    if samples(suspect, probes.questions):
        again = replace(probes, answers=ask(suspect, probes.questions, space))
        steadiness = again.score(answers) if again.informative() else 0.0

    def is_suspect(reference: Reference) -> bool:
        alike = reference.score == score and np.array_equal(reference.answers, habits)
        return alike or _same_file(reference.inputs, suspect)

    distinct = {(r.score, r.answers.tobytes()): r for r in known if not is_suspect(r)}
    references = list(distinct.values())
    matched = comparisons.skill_matches(key, None, references)
    if not matched and environment and len(references) >= comparisons.FEWEST_REFERENCES:
        matched = comparisons.skill_matches(
            key, mean_return(suspect, environment, seed), references
        )
    lacking = suspect.origin.lacks_statistics or _copy_without_statistics(key, suspect)
    evidence = Evidence(score, steadiness, habits, references, matched, lacking)
    return evidence, any(map(is_suspect, key.references))


def _copy_without_statistics(key: Key, suspect: Policy) -> bool:
    """Whether a file that is silent on its statistics looks like a copy once it has the owner's.

    That is a second try, which the p-value does not allow for, so it only withholds an acquittal.
    """
    if not suspect.origin.silent_on_statistics or not isinstance(suspect, Network):
        return False
    lacking = replace(suspect, origin=suspect.origin.model_copy(update={"lacks_statistics": True}))
    lent = with_statistics_of(key.owner, lacking)
    bar = max(key.facts.floor, *key.facts.imitator_scores)
    return lent is not lacking and key.probes.score_of(lent) > bar


def _never_rescaled(key: Key, habits: Array) -> bool:
    continuous = isinstance(key.probes.action_space, Box)
    return continuous and bool(np.abs(habits).max() <= 1 < np.abs(key.visited_answers).max())


def _sized(served: ServedPolicy, key: Key) -> Policy:
    """The served policy with a size, which shows whether it takes the owner's time feature."""
    if TIME_FEATURE not in key.facts.origin.wrappers:
        return served
    size = served.inputs or key.observation_space.shape[0]
    return LivePolicy(served._user_step, served.origin, unbounded((size,)), None)


def _vote(
    key: Key, suspect: Policy, environment: Environment | None, helped: bool, seed: Seed
) -> tuple[FlareVote | None, str]:
    facts = key.facts
    if key.owner is None or key.masks is None or len(key.masks.values) == 0:
        return None, facts.flare_note
    if helped:
        return None, "The suspect helped to shape FLARE's masks, so they cannot judge it."
    if environment is None:
        return None, "FLARE's vote needs live episodes: pass --env."
    window = facts.flare_settings.window
    vote = flare.vote(key.owner, suspect, key.masks, environment, window, facts.random_return, seed)
    return vote, facts.flare_note


def _fit(policy: Policy, key: Key) -> Policy:
    spaces = key.observation_space, key.probes.action_space
    if isinstance(policy, Network):
        policy = settled(policy, *spaces)
    return fitted(policy, spaces, key.facts.origin.wrappers, f"the key's {key.facts.env}")


def _same_file(inputs: Sequence[Input], policy: Policy) -> bool:
    return bool(policy.origin.files) and [x.sha256 for x in inputs] == list(
        policy.origin.files.values()
    )


def _check_digest(key: Key, digest: str) -> None:
    if key.digest is None:
        raise InputError(
            "This key holds no policy, so it has no digest. Fingerprint a policy file."
        )
    if digest.strip().lower() != key.digest:
        raise InputError(
            "The policy in this key is not the one that the digest commits to. "
            "Check the digest, or ask the owner for the key that it was published for."
        )


def _named_environment(
    key: Key, env: EnvLike | None, kwargs: Mapping[str, Any] | None
) -> tuple[EnvLike, Mapping[str, Any] | None]:
    """The user's choice, or what the key says, which is as untrusted as any file."""
    facts = key.facts
    if env is None and (facts.env_is_code or ":" in facts.env):
        raise InputError(
            f"The key was made on the owner's own code, '{facts.env}'. Name it with --env."
        )
    if kwargs is None and facts.env_kwargs is not None:
        kwargs = settings_from_file(facts.env_kwargs, "The key")
    return env or facts.env, kwargs


def _environment_if_needed(
    key: Key, env: EnvLike | None, kwargs: Mapping[str, Any] | None, new_references: bool
) -> tuple[Environment | None, list[str]]:
    """Probes need no environment, so one that cannot be made costs only the live checks."""
    if not (env or new_references or key.references or (key.masks and len(key.masks.values))):
        return None, []
    spaces = key.observation_space, key.probes.action_space
    stand_in = LivePolicy(lambda seen, state: (seen, state), key.facts.origin, *spaces)
    try:
        return environment_for(key.owner or stand_in, *_named_environment(key, env, kwargs)), []
    except InputError as error:
        if env is not None:
            raise
        return None, [f"Nothing was played live. {error}"]
