"""The ownership audit: does a suspect answer the owner's probes as no innocent policy would?"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

from rlaudit.core.errors import InputError
from rlaudit.core.results import Input
from rlaudit.core.seeds import Seed
from rlaudit.execution.secret_seeds import secret_seed
from rlaudit.execution.tasks import progress, single_threaded
from rlaudit.ownership.fingerprint import flare, significance, verdict
from rlaudit.ownership.fingerprint.base import with_base
from rlaudit.ownership.fingerprint.evidence import Thresholds
from rlaudit.ownership.fingerprint.key import Key, load_key
from rlaudit.ownership.fingerprint.key_generation import fingerprint
from rlaudit.ownership.fingerprint.measuring import OwnerContext, ReturnBaseline, collect_evidence
from rlaudit.ownership.fingerprint.references import (
    Reference,
    adapted_to_owner,
    as_references,
    mean_return,
    score_reference,
)
from rlaudit.ownership.fingerprint.upgrading import upgraded
from rlaudit.ownership.fingerprint.weights import (
    as_network,
    compare_weights,
    reference_with_shared_part,
)
from rlaudit.ownership.result import ERROR_RATE, FlareVote, VerifyResult, common_seed_warning
from rlaudit.policies.edits import with_statistics_of
from rlaudit.policies.live import LivePolicy
from rlaudit.policies.loading import as_policy
from rlaudit.policies.network import Network
from rlaudit.policies.policy import TIME_FEATURE, Policy
from rlaudit.policies.served.endpoint import Endpoint, OutOfQueriesError
from rlaudit.policies.served.model import ServedPolicy
from rlaudit.policies.spaces import unbounded
from rlaudit.settings.common import UrlLimits
from rlaudit.settings.declaration import with_settings
from rlaudit.settings.ownership import VerifySettings
from rlaudit.worlds.environment import Environment, EnvLike, environment_for, settings_from_file
from rlaudit.worlds.rollouts import random_policy

_OWNERS_CHOICE = (
    "The key's owner chose these probes and references. A judge should pass the owner's "
    "published --digest, which draws them afresh."
)


@with_settings(VerifySettings)
def verify(settings: VerifySettings) -> VerifyResult:
    """Test whether `suspect` descends from the policy that `key` was made for."""
    return Verifier(settings)(settings.suspect)


class Verifier:
    """`verify` for one key and many suspects. The owner's side of the work is done once."""

    def __init__(self, settings: VerifySettings) -> None:
        """The suspect in `settings` is ignored. Each call names its own."""
        self.settings = settings
        self.key = settings.key if isinstance(settings.key, Key) else load_key(settings.key)
        self._others = as_references(settings.references)
        if any(isinstance(other, ServedPolicy) for other in self._others):
            raise InputError("Only the suspect may be a URL, since it gets the token. Give a file.")
        self._base = None if settings.base is None else as_network(settings.base, self.key.owner)
        if settings.digest is not None:
            self.key.check_digest(settings.digest)

    def __call__(self, suspect: object) -> VerifyResult:
        limits = self.settings.part(UrlLimits)
        given = with_statistics_of(self.key.owner, as_policy(suspect))
        accused, endpoint = _open(given, self.key, limits)
        owner, thresholds = self._owner_side, Thresholds()
        key, seed = owner.key, self._drawn[1]
        return_seed, vote_seed = _live_seeds(seed)
        if endpoint is not None:
            pair_count = sum(len(x.queries) for x in key.boundary_pairs.values())
            endpoint.check_budget(len(key.probes.queries) + len(key.visited) + pair_count)
        progress("Probing the suspect")
        with single_threaded():
            network = accused if isinstance(accused, Network) else given
            weights = compare_weights(
                key.owner,
                network,
                self._base,
                common_seed=key.evidence.same_start,
                alpha=self.settings.alpha / 2,
                seed=seed,
            )
            evidence, references = collect_evidence(
                owner, accused, weights, self.settings.alpha, thresholds, return_seed
            )
            helped = any(reference not in references for reference in key.references)
            vote, flare_note = self._vote(key, accused, helped, vote_seed)
        decision = verdict.decide(evidence, thresholds)
        is_finding = decision["verdict"] == "finding"
        return VerifyResult(
            **decision,
            decided_by=verdict.decided_by(evidence, thresholds) if is_finding else [],
            weights=None if weights is None else weights.summary,
            p_value=verdict.p_value(evidence, thresholds, is_finding),
            p_value_kind="approximate",
            error_rate=ERROR_RATE,
            null=verdict.null_hypothesis(evidence, thresholds),
            alpha=self.settings.alpha,
            comparisons=significance.comparisons(evidence, thresholds),
            flare=vote,
            flare_note=flare_note,
            digest=self._committed,
            fresh_probes=self.settings.digest is not None,
            warnings=[*accused.origin.warnings, *self._warnings(key, references)],
            inputs=[
                key.source or Input(role="key", name=f"key for {evidence.key.owner}", sha256=None),
                *key.facts.inputs,
                *accused.origin.as_inputs("suspect"),
                *([] if self._base is None else self._base.origin.as_inputs("base")),
                *(item for reference in references for item in reference.inputs),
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

    @cached_property
    def _committed(self) -> str | None:
        return self.key.digest

    @cached_property
    def _drawn(self) -> tuple[Key, int]:
        """The key to use, which for a judge is made afresh, and the seed."""
        return (
            (self.key, self.settings.seed or 0) if self.settings.digest is None else self._redrawn()
        )

    @cached_property
    def _owner_side(self) -> OwnerContext:
        key, seed = self._drawn
        others = (
            self._others if self.settings.digest is None else []
        )  # a judge's are in the fresh key
        if self.settings.env is not None:
            self._environment  # noqa: B018  (a bad --env is refused even if it is not needed)
        with single_threaded():
            if key.probes.baseline is None:
                key = upgraded(key)
            if self._base is not None:
                key = with_base(key, self._base, Seed(seed).split(3)[2])
            if name := reference_with_shared_part(key.owner, others):
                key = replace(key, facts=key.facts.model_copy(update={"shared_with": name}))
            environment = self._environment[0] if others else None
            added = [
                score_reference(
                    _fit(x, key), key.probes, key.visited, environment, _live_seeds(seed)[0]
                )
                for x in others
            ]
        base = None if self._base is None else self._base.origin.name
        references = [*key.references, *added]
        return OwnerContext(
            key, references, self.settings.same_sources, base, lambda: self._benchmark
        )

    @cached_property
    def _environment(self) -> tuple[Environment | None, list[str]]:
        """The environment, and warnings. One that cannot be made costs only the live checks."""
        key = self._drawn[0]
        if key.facts.env is None and self.settings.env is None:
            return None, []
        spaces = key.observation_space, key.probes.action_space
        stand_in = LivePolicy(lambda observations, state: (None, state), key.facts.origin, *spaces)
        try:
            named = _named_environment(key, self.settings.env, self.settings.env_kwargs)
            return environment_for(key.owner or stand_in, *named), []
        except InputError as error:
            if self.settings.env is not None:
                raise
            return None, [f"Nothing was played live. {error}"]

    @cached_property
    def _benchmark(self) -> ReturnBaseline | None:
        (key, seed), environment = self._drawn, self._environment[0]
        if environment is None:
            return None
        random_return, owner_return = key.facts.random_return, key.facts.owner_return
        if self.settings.env is not None and key.owner is not None:  # it may differ from the key's
            episodes = _live_seeds(seed)[0]
            random_return = mean_return(random_policy(environment, episodes), environment, episodes)
            owner_return = mean_return(key.owner, environment, episodes)
        if random_return is None or owner_return is None:
            return None
        return ReturnBaseline(environment, random_return, owner_return)

    def _warnings(self, key: Key, references: Sequence[Reference]) -> list[str]:
        facts = key.facts
        warnings = [*facts.warnings]
        for policy in (*self._others, self._base):
            if policy is not None:
                warnings += policy.origin.warnings
        if len(references) < len(self._owner_side.references):
            warnings.append("References that are the suspect, or repeat another, were left out.")
        if any((reference.score or 0) > facts.floor for reference in references):
            warnings.append(
                "A reference looks like a copy itself, which can hide a copied suspect."
            )
        if facts.origin.repeatable:
            warnings.append(common_seed_warning(facts.origin.name))
        if references or key.has_masks:
            warnings += self._environment[1]
        if self.settings.digest is None:
            warnings.append(_OWNERS_CHOICE)
        return list(dict.fromkeys(warnings))

    def _vote(
        self, key: Key, suspect: Policy, helped: bool, seed: Seed
    ) -> tuple[FlareVote | None, str]:
        facts = key.facts
        if key.owner is None or key.masks is None or not key.has_masks:
            return None, facts.flare_note
        if helped:
            return None, "The suspect helped to shape FLARE's masks, so they cannot judge it."
        if (environment := self._environment[0]) is None or facts.random_return is None:
            return None, "FLARE's vote needs live episodes: pass --env."
        window, worst = facts.flare_settings.window, facts.random_return
        try:
            vote = flare.vote(key.owner, suspect, key.masks, environment, window, worst, seed)
        except OutOfQueriesError:
            return None, "The query budget ran out before FLARE's vote."
        return vote, facts.flare_note

    def _redrawn(self) -> tuple[Key, int]:
        """A judge's own key for the owner's policy, and the seed that it was drawn from."""
        env, env_kwargs = self.settings.env, self.settings.env_kwargs
        if self.settings.states is None:
            env, env_kwargs = _named_environment(self.key, env, env_kwargs)
        with secret_seed(self.settings.seed, "verify", self._committed, bits=31) as seed:
            fresh = fingerprint(
                self.key.owner,
                env,
                env_kwargs=env_kwargs,
                states=self.settings.states,
                references=self._others,
                train_references=self.settings.train_references,
                reference_steps=self.settings.reference_steps,
                seed=Seed(seed).split(2)[0].integer(),
            )
        return replace(fresh, source=self.key.source), seed


def _live_seeds(seed: int) -> list[Seed]:
    """Of the episodes that measure returns, and of FLARE's vote."""
    return Seed(seed).split(2)[1].split(2)


def _open(policy: Policy, key: Key, limits: UrlLimits) -> tuple[Policy, Endpoint | None]:
    """The suspect, fitted to the key's spaces, and its endpoint if it is served."""
    if not isinstance(policy, ServedPolicy):
        return _fit(policy, key), None
    policy = served = policy.connected(limits)
    if TIME_FEATURE in key.facts.origin.wrappers:  # its size shows whether it takes that feature
        size = served.inputs or key.observation_space.shape[0]
        policy = LivePolicy(served._user_step, served.origin, unbounded((size,)), None)
    return _fit(policy, key), served.endpoint


def _fit(policy: Policy, key: Key) -> Policy:
    spaces = key.observation_space, key.probes.action_space
    return adapted_to_owner(
        policy, spaces, key.facts.origin.wrappers, f"the key's {key.facts.env or 'log'}"
    )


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
