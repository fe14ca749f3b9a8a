"""Running an attack with no more than the attacker is assumed to have."""

from dataclasses import replace

from rlaudit.core.errors import InputError
from rlaudit.core.seeds import Seed
from rlaudit.policies.network import Network
from rlaudit.privacy.attacks.paper import replay_attack
from rlaudit.privacy.attacks.scores import Scores, score
from rlaudit.privacy.attacks.shadows import Shadows
from rlaudit.privacy.case import Case
from rlaudit.settings.privacy import AttackSettings
from rlaudit.training.experience import imitate_units, record_play
from rlaudit.training.imitation import ImitationSettings

_WATCHED_STEPS = 20_000
"""How many steps an attacker who can only watch the policy records."""
_CLONING = ImitationSettings(hidden=(128, 128), steps=3000, batch=256)


def run_attack(case: Case, shadows: Shadows, settings: AttackSettings, seed: Seed) -> Scores:
    if settings.attack == "paper":
        return replay_attack(case, shadows, settings.batch_size, seed)
    policies = [case.policy, *shadows.policies]
    if settings.threat == "watch":
        # An attacker who can only watch clones what it sees, and then attacks the clone.
        watch_seeds, clone_seeds = (part.split(len(policies)) for part in seed.split(2))
        watched = record_play(policies, case.env, _WATCHED_STEPS, watch_seeds)
        clone, *clones = imitate_units(watched, _CLONING, clone_seeds)
        cloned = replace(shadows, policies=clones)
        scores = score(clone, cloned, case.pool, seed, weights=True, attack=settings.attack)
        return replace(scores, threat="watch")
    has_weights = all(isinstance(x, Network) for x in policies) or case.policy.loss
    if settings.threat == "weights" and not has_weights:
        raise InputError("The policy or a shadow is code, with no weights. Use --threat query.")
    return score(
        case.policy,
        shadows,
        case.pool,
        seed,
        weights=settings.threat != "query",
        attack=settings.attack,
        max_queries=settings.max_queries,
    )
