"""The ownership audit: does a suspect answer the owner's probes as no innocent policy would?"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from rlaudit.core.errors import InputError
from rlaudit.core.results import DEFAULT_ALPHA, Input, check_alpha
from rlaudit.core.seeds import Seed
from rlaudit.execution.secret_seeds import secret_seed
from rlaudit.execution.tasks import progress, single_threaded
from rlaudit.ownership.fingerprint import flare
from rlaudit.ownership.fingerprint.evidence import gather
from rlaudit.ownership.fingerprint.key import Key, load_key
from rlaudit.ownership.fingerprint.making import REFERENCE_STEPS, fingerprint
from rlaudit.ownership.fingerprint.references import Reference, as_references, fitted, measure
from rlaudit.ownership.fingerprint.upgrading import upgraded
from rlaudit.ownership.fingerprint.verdict import Evidence, decide, repeatable_note
from rlaudit.ownership.result import FlareVote, VerifyResult
from rlaudit.policies.edits import with_statistics_of
from rlaudit.policies.live import LivePolicy
from rlaudit.policies.loading import as_policy
from rlaudit.policies.policy import TIME_FEATURE, Policy
from rlaudit.policies.served.endpoint import Endpoint, Limits, OutOfQueriesError
from rlaudit.policies.served.model import ServedPolicy
from rlaudit.policies.spaces import unbounded
from rlaudit.storage.files import StrPath
from rlaudit.worlds.environment import Environment, EnvLike, environment_for, settings_from_file
from rlaudit.worlds.states import StatesLike

_OWNERS_CHOICE = (
    "The key's owner chose these probes and references. A judge should pass the owner's "
    "published --digest, which draws them afresh."
)


def verify(
    key: Key | StrPath,
    suspect: object,
    *,
    env: EnvLike | None = None,
    env_kwargs: Mapping[str, Any] | None = None,
    states: StatesLike | None = None,
    references: Sequence[object] = (),
    same_sources: bool = False,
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

    Args:
        key: From `fingerprint`, or its path.
        suspect: A policy, or the URL of a model that speaks the Open Inference Protocol. A URL
            gets the token in RLAUDIT_TOKEN.
        env: Where to play live episodes, if not in the environment that the key names.
        env_kwargs: Settings for that environment.
        states: For a judge, a log of observations around which to draw the fresh probes.
        references: Policies that were trained independently of the owner's.
        same_sources: Whether all the references had every teacher and data set that the owner
            had. Only then is distillation tested.
        digest: For a judge, what the owner published. Only the owner's policy is then taken from
            the key; probes, masks and references are made afresh.
        train_references: For a judge, how many more references to train with PPO.
        reference_steps: Environment steps for each of those.
        batch_size: For a URL, the observations in one request.
        timeout: For a URL, the seconds that a request may take.
        retries: For a URL, how often a failed request is tried again.
        max_queries: For a URL, the most observations to send in all.
        alpha: How often a finding may be wrong about an innocent policy.
        seed: Of the live episodes, and of a judge's probes. Default: 0, or for a judge, random.
    """
    return Verifier(
        key if isinstance(key, Key) else load_key(key),
        env=env,
        env_kwargs=env_kwargs,
        states=states,
        references=references,
        same_sources=same_sources,
        digest=digest,
        train_references=train_references,
        reference_steps=reference_steps,
        batch_size=batch_size,
        timeout=timeout,
        retries=retries,
        max_queries=max_queries,
        alpha=alpha,
        seed=seed,
    )(suspect)


@dataclass(frozen=True)
class _OwnerSide:
    """What is the same for every suspect."""

    key: Key
    references: list[Reference]
    environment: Environment | None
    seed: int
    notes: list[str]


@dataclass(eq=False, repr=False)
class Verifier:
    """`verify` for one key and many suspects. The owner's side of the work is done once."""

    key: Key
    env: EnvLike | None = None
    env_kwargs: Mapping[str, Any] | None = None
    states: StatesLike | None = None
    references: Sequence[object] = ()
    same_sources: bool = False
    digest: str | None = None
    train_references: int = 0
    reference_steps: int = REFERENCE_STEPS
    batch_size: int = Limits.batch_size
    timeout: float = Limits.timeout
    retries: int = Limits.retries
    max_queries: int = Limits.max_queries
    alpha: float = DEFAULT_ALPHA
    seed: int | None = None

    def __post_init__(self) -> None:
        check_alpha(self.alpha)
        self._others = as_references(self.references)
        if any(isinstance(other, ServedPolicy) for other in self._others):
            raise InputError("Only the suspect may be a URL, since it gets the token. Give a file.")
        if self.digest is not None:
            self.key.check_digest(self.digest)
        elif self.train_references or self.states is not None:
            flag = "--train-references" if self.train_references else "--states"
            raise InputError(f"{flag} is for `fingerprint`, or for a judge with --digest.")

    def __call__(self, suspect: object) -> VerifyResult:
        limits = Limits(self.batch_size, self.timeout, self.retries, self.max_queries)
        accused, endpoint = _open(suspect, self.key, limits)
        owner = self._owner_side
        with single_threaded():
            evidence, fields = _measure(owner, accused, endpoint, self.same_sources)
        return VerifyResult(
            **fields | decide(evidence, self.alpha),
            alpha=self.alpha,
            digest=self._committed,
            fresh_probes=self.digest is not None,
            seed=owner.seed,
        )

    @cached_property
    def _committed(self) -> str | None:
        return self.key.digest

    @cached_property
    def _owner_side(self) -> _OwnerSide:
        key, others, seed = self.key, self._others, self.seed or 0
        if self.digest is not None:
            (key, seed), others = self._redrawn(), []
        with single_threaded():
            key = upgraded(key) if key.probes.baseline is None else key
            environment, notes = _environment_if_needed(
                key, self.env, self.env_kwargs, bool(others)
            )
            added = [
                measure(_fit(x, key), key.probes, key.visited, environment, _live_seeds(seed)[0])
                for x in others
            ]
        notes += [warning for other in others for warning in other.origin.warnings]
        notes += [_OWNERS_CHOICE] if self.digest is None else []
        return _OwnerSide(key, [*key.references, *added], environment, seed, notes)

    def _redrawn(self) -> tuple[Key, int]:
        """A judge's own key for the owner's policy, and the seed that it was drawn from."""
        env, env_kwargs = self.env, self.env_kwargs
        if self.states is None:
            env, env_kwargs = _named_environment(self.key, env, env_kwargs)
        with secret_seed(self.seed, "verify", self._committed, bits=31) as seed:
            fresh = fingerprint(
                self.key.owner,
                env,
                env_kwargs=env_kwargs,
                states=self.states,
                references=self._others,
                train_references=self.train_references,
                reference_steps=self.reference_steps,
                seed=Seed(seed).split(2)[0].integer(),
            )
        return replace(fresh, source=self.key.source), seed


def _live_seeds(seed: int) -> list[Seed]:
    """Of the episodes that measure returns, and of FLARE's vote."""
    return Seed(seed).split(2)[1].split(2)


def _measure(
    owner: _OwnerSide, suspect: Policy, endpoint: Endpoint | None, same_sources: bool
) -> tuple[Evidence, dict[str, Any]]:
    """The evidence, and the fields of the result that do not depend on the verdict."""
    key, facts, environment = owner.key, owner.key.facts, owner.environment
    return_seed, vote_seed = _live_seeds(owner.seed)
    progress("Probing the suspect")
    if endpoint is not None:
        edges = sum(len(pairs.queries) for pairs in key.edges.values())
        endpoint.afford(len(key.probes.queries) + len(key.visited) + edges)
    evidence, references, warnings = gather(
        key, suspect, owner.references, same_sources, environment, return_seed
    )
    helped = any(r not in references for r in key.references)
    vote, flare_note = _vote(key, suspect, environment, helped, vote_seed)
    return evidence, {
        "flare": vote,
        "flare_note": flare_note,
        "warnings": [
            *suspect.origin.warnings,
            *facts.warnings,
            *warnings,
            *([repeatable_note(facts.origin)] if facts.origin.repeatable else []),
            *owner.notes,
        ],
        "inputs": [
            key.source or Input(role="key", name=f"key for {facts.origin.name}", sha256=None),
            *facts.inputs,
            *suspect.origin.as_inputs("suspect"),
            *(item for reference in references for item in reference.inputs),
        ],
        "settings": {
            "env": facts.env,
            "pairs": len(key.probes.answers) // 2,
            "probes": facts.probe_settings.model_dump(),
            "flare": facts.flare_settings.model_dump(),
            **({} if endpoint is None else {"served": endpoint.usage()}),
        },
    }


def _open(suspect: object, key: Key, limits: Limits) -> tuple[Policy, Endpoint | None]:
    """The suspect, fitted to the key's spaces, and its endpoint if it is served."""
    policy = as_policy(suspect)
    if not isinstance(policy, ServedPolicy):
        return _fit(with_statistics_of(key.owner, policy), key), None
    policy = served = policy.connected(limits)
    if TIME_FEATURE in key.facts.origin.wrappers:  # its size shows whether it takes that feature
        size = served.inputs or key.observation_space.shape[0]
        policy = LivePolicy(served._user_step, served.origin, unbounded((size,)), None)
    return _fit(policy, key), served.endpoint


def _fit(policy: Policy, key: Key) -> Policy:
    spaces = key.observation_space, key.probes.action_space
    return fitted(policy, spaces, key.facts.origin.wrappers, f"the key's {key.facts.env or 'log'}")


def _vote(
    key: Key, suspect: Policy, environment: Environment | None, helped: bool, seed: Seed
) -> tuple[FlareVote | None, str]:
    facts = key.facts
    if key.owner is None or key.masks is None or len(key.masks.values) == 0:
        return None, facts.flare_note
    if helped:
        return None, "The suspect helped to shape FLARE's masks, so they cannot judge it."
    if environment is None or facts.random_return is None:
        return None, "FLARE's vote needs live episodes: pass --env."
    window, worst = facts.flare_settings.window, facts.random_return
    try:
        vote = flare.vote(key.owner, suspect, key.masks, environment, window, worst, seed)
    except OutOfQueriesError:
        return None, "The query budget ran out before FLARE's vote."
    return vote, facts.flare_note


def _named_environment(
    key: Key, env: EnvLike | None, kwargs: Mapping[str, Any] | None
) -> tuple[EnvLike, Mapping[str, Any] | None]:
    """The user's choice, or what the key says, which is as untrusted as any file."""
    facts = key.facts
    if not (named := env or facts.env):
        raise InputError("The key was made from a log. Pass one as --states, or pass --env.")
    if env is None and (facts.env_is_code or ":" in str(facts.env)):
        raise InputError(
            f"The key was made on the owner's own code, '{facts.env}'. Name it with --env."
        )
    if kwargs is None and facts.env_kwargs is not None:
        kwargs = settings_from_file(facts.env_kwargs, "The key")
    return named, kwargs


def _environment_if_needed(
    key: Key, env: EnvLike | None, kwargs: Mapping[str, Any] | None, new_references: bool
) -> tuple[Environment | None, list[str]]:
    """Probes need no environment, so one that cannot be made costs only the live checks."""
    wanted = env or new_references or key.references or (key.masks and len(key.masks.values))
    if key.facts.env is None or not wanted:
        return None, []
    spaces = key.observation_space, key.probes.action_space
    stand_in = LivePolicy(lambda observations, state: (None, state), key.facts.origin, *spaces)
    try:
        return environment_for(key.owner or stand_in, *_named_environment(key, env, kwargs)), []
    except InputError as error:
        if env is not None:
            raise
        return None, [f"Nothing was played live. {error}"]
