"""Making a key: probes, the owner's answers to them, and how close innocent policies come."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from gymnasium.spaces import Discrete

from rlaudit.core.errors import InputError
from rlaudit.core.results import DEFAULT_ALPHA, check_alpha
from rlaudit.core.seeds import Seed
from rlaudit.execution.content import content_hash
from rlaudit.execution.secret_seeds import secret_seed
from rlaudit.execution.tasks import progress, single_threaded
from rlaudit.ownership.fingerprint import references as independent
from rlaudit.ownership.fingerprint.flare import Masks, make_masks
from rlaudit.ownership.fingerprint.imitators import Imitators, train_imitators
from rlaudit.ownership.fingerprint.key import Facts, Key
from rlaudit.ownership.fingerprint.probes import make_probes, score_floor
from rlaudit.ownership.fingerprint.questions import ask, samples
from rlaudit.ownership.fingerprint.settings import FlareSettings, ProbeSettings
from rlaudit.ownership.fingerprint.visits import Visits, visit
from rlaudit.policies.edits import prune
from rlaudit.policies.live import with_spaces
from rlaudit.policies.loading import as_policy
from rlaudit.policies.network import Network
from rlaudit.policies.policy import Policy, plain_settings
from rlaudit.worlds.environment import EnvLike, environment_for
from rlaudit.worlds.rollouts import random_policy

REFERENCE_STEPS = 100_000
_HELPERS = 5


def fingerprint(
    policy: object,
    env: EnvLike | None = None,
    *,
    env_kwargs: Mapping[str, Any] | None = None,
    references: Sequence[object] = (),
    train_references: int = 0,
    reference_steps: int = REFERENCE_STEPS,
    flare: FlareSettings | None = None,
    alpha: float = DEFAULT_ALPHA,
    seed: int | None = None,
) -> Key:
    """Make the secret key with which `verify` tells copies of `policy` from other policies.

    `references` are policies that were trained independently of it; `train_references` more are
    trained here, for `reference_steps` each. The key can reach any alpha from `alpha` up.
    The seed is drawn in secret unless one is given, and an interrupted call resumes with it.
    """
    check_alpha(alpha)
    if train_references < 0 or reference_steps < 1:
        raise InputError("The number of references to train, or of their steps, is out of range.")
    owner = as_policy(policy)
    environment = environment_for(owner, env, env_kwargs)
    actions, flare, settings = environment.action_space, flare or FlareSettings(), ProbeSettings()
    owner = with_spaces(owner, environment.observation_space, actions)
    others = independent.as_references(references)

    job = (owner if content_hash(owner) else owner.origin.name, environment.name, alpha)
    with secret_seed(seed, "fingerprint", *job) as drawn, single_threaded():
        (
            visit_seed,
            probe_seed,
            imitator_seed,
            mask_seed,
            training_seed,
            return_seed,
            sample_seed,
        ) = Seed(drawn).split(7)
        visits = visit(owner, environment, visit_seed)
        others = [
            independent.fitted(
                other, (visits.space, actions), owner.origin.wrappers, environment.name
            )
            for other in others
        ]
        visited = visits.draw(500 if visits.pixels else 2000, sample_seed.rng())
        if samples(owner, visited):
            raise InputError(
                f"{owner.origin.name} samples its actions. Give its deterministic version."
            )
        progress("Making probes")
        probes = make_probes(owner, visits, actions, settings, probe_seed)
        imitators = train_imitators(owner, visits, actions, alpha, imitator_seed)
        if train_references:
            others += independent.train_references(
                environment, train_references, reference_steps, training_seed
            )
        progress("Scoring references")
        imitator_scores = [probes.score(answers) for answers in imitators.answers(probes.questions)]
        measured = [
            independent.measure(other, probes, visited, environment, return_seed)
            for other in others
        ]
        masks, flare_note = _flare_masks(owner, others, imitators, visits, flare, mask_seed)
        network = replace(owner, critic=()) if isinstance(owner, Network) else None
        pruned = {n: probes.score_of(prune(network, n / 100)) for n in (10, 25, 50, 75) if network}
        facts = Facts(
            origin=owner.origin,
            env=environment.name,
            env_is_code=not environment.registered,
            env_kwargs=None if env_kwargs is None else plain_settings(env_kwargs),
            seed=drawn,
            probe_settings=settings,
            flare_settings=flare,
            flare_note=flare_note,
            imitator_scores=imitator_scores,
            floor=score_floor(visits, probes),
            pruned_scores=pruned,
            owner_return=visits.returns.mean(),
            random_return=independent.mean_return(
                random_policy(environment, return_seed), environment, return_seed
            ),
            warnings=[
                *owner.origin.warnings,
                *environment.notices,
                *(warning for other in others for warning in other.origin.warnings),
            ],
        )
        answers = ask(owner, visited, actions)
    return Key(facts, network, visits.space, probes, visited, answers, measured, masks)


def _flare_masks(
    owner: Policy,
    others: Sequence[Policy],
    imitators: Imitators,
    visits: Visits,
    settings: FlareSettings,
    seed: Seed,
) -> tuple[Masks | None, str]:
    """The masks where FLARE applies, and a sentence on how they were made or why not."""
    if not isinstance(owner.action_space, Discrete):
        return None, "FLARE's vote is defined only for one discrete action."
    if not isinstance(owner, Network) or owner.recurrent:
        return None, "FLARE's masks need the gradients of a policy without memory."
    helpers = [x for x in others if isinstance(x, Network) and not x.recurrent][:_HELPERS]
    kind = "independent" if helpers else "imitator"
    helpers = helpers or [imitators.population[k] for k in range(_HELPERS)]
    masks = make_masks(owner, helpers, visits, settings, seed)
    return masks, (
        f"{len(masks.values)} masks passed FLARE's gates in {masks.tries} tries, against "
        f"{len(helpers)} {kind} helper{'s' * (len(helpers) > 1)}."
    )
