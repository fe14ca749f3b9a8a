"""Membership scores, from the losses of a policy and of its shadow models.

A higher score is more like a member. No function here sees the membership labels, so under a random
split every score gives an exact test.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from gymnasium.spaces import Box
from scipy import optimize, special, stats

from rlaudit.core.errors import InputError
from rlaudit.core.seeds import Seed
from rlaudit.execution.tasks import progress, single_threaded
from rlaudit.policies.network import Network
from rlaudit.policies.policy import Policy
from rlaudit.policies.spaces import Array
from rlaudit.privacy.attacks.losses import Fit, fit_by_queries, fit_by_weights, fit_of
from rlaudit.privacy.attacks.own_loss import own_loss
from rlaudit.privacy.attacks.queries import probabilities
from rlaudit.privacy.attacks.shadows import Shadows
from rlaudit.privacy.controls import ShadowFeatures
from rlaudit.privacy.result import PaperMetrics
from rlaudit.settings.privacy import Threat
from rlaudit.training.experience import Experience

OWN_LOSS = "own loss"
PRIOR_WEIGHT = 0.25
"""Added to the fitted weights of the action error and the alignment signal. The policy may leak in
other ways than its shadow models, so these two general signals always count."""
MAX_ABSOLUTE_ERRORS = 12
MAX_SIGNED_ERRORS = 50
"""How many action values' mean errors the blind control gets as features."""


@dataclass(frozen=True, eq=False)
class Scores:
    """The outcome of the attacks on one policy."""

    threat: Threat
    by_attack: dict[str, Array]
    without_policy: ShadowFeatures
    fits: Sequence[Fit]
    """The policy's, and then each shadow model's."""
    with_planted_leak: Callable[[Array], Array]
    """The chosen attack's scores after each unit's errors are reduced by the given fraction."""
    chunk: int = 1
    warnings: Sequence[str] = ()
    paper: PaperMetrics | None = None


def score(
    policy: Policy,
    shadows: Shadows,
    pool: Experience,
    seed: Seed,
    *,
    weights: bool,
    attack: str = "combined",
    max_queries: int | None = None,
) -> Scores:
    """Run every attack. With `weights`, they also use the networks or the policy's own loss."""
    progress("Scoring trajectories")
    policies = [policy, *shadows.policies]
    if pool.chunk > 1:  # a recipe may give shorter chunks than the policy does
        lengths = (x.plan(pool.observations[:1])[0].shape[1] for x in policies)
        pool = replace(pool, chunk=min(pool.chunk, *lengths))
    networks = [x for x in policies if isinstance(x, Network)]
    white_box = weights and len(networks) == len(policies)
    with single_threaded():
        if white_box:
            target, *others = (fit_by_weights(x, pool, seed) for x in networks)
        else:
            target = fit_by_queries(policy, pool, seed, max_queries)
            others = [_shadow_fit(target, x, pool, seed) for x in shadows.policies]
        warnings = _add_own_losses(policies, [target, *others], pool, seed) if weights else []
        attacks = _attacks(target, others, shadows.trained_on, pool)
        by_attack = {name: run(target) for name, run in attacks.items()}
    threat: Threat = "weights" if white_box or OWN_LOSS in target.losses else "query"
    view = shadow_features(others, shadows.trained_on, pool)

    def with_planted_leak(shares: Array) -> Array:
        return attacks[attack](target.with_smaller_errors(shares, pool))

    fits = [target, *others]
    return Scores(threat, by_attack, view, fits, with_planted_leak, pool.chunk, warnings)


def _add_own_losses(
    policies: list[Policy], fits: list[Fit], pool: Experience, seed: Seed
) -> list[str]:
    """A method named `loss` may be meant for something else, so its failure is only a warning."""
    if policies[0].loss is None:
        return []
    try:
        losses = [None if x.loss is None else own_loss(x, pool, seed) for x in policies]
    except InputError as error:
        return [str(error)]
    for fit, loss in zip(fits, losses, strict=True):
        if loss is not None:
            fit.losses[OWN_LOSS] = loss
    return []


def _shadow_fit(target: Fit, shadow: Policy, pool: Experience, seed: Seed) -> Fit:
    """Averaged discrete actions are probabilities, so the shadow model must give those too."""
    if (
        target.predictions.samples > 1
        and isinstance(shadow, Network)
        and not isinstance(pool.action_space, Box)
    ):
        return fit_of(shadow, probabilities(shadow, pool), pool)
    return fit_by_queries(shadow, pool, seed)


def _attacks(
    target: Fit, others: list[Fit], trained_on: Array, pool: Experience
) -> dict[str, Callable[[Fit], Array]]:
    """Each attack, as a function from a fit with the signals of `target` to the units' scores."""
    fits = np.array([other.losses["fit"] for other in others])
    attacks: dict[str, Callable[[Fit], Array]] = {
        "combined": _combined_attack(target, others, trained_on, pool),
        "paired": partial(_paired, name="fit", others=others),
        "lira": lambda own: lira(own.losses["fit"], fits, trained_on),
        "rmia": lambda own: rmia(own.losses["fit"], fits),
    }
    for name in sorted(target.losses.keys() & {"gradient", "critic"}):
        attacks[name] = partial(_paired, name=name, others=others)
    if OWN_LOSS in target.losses:
        attacks[OWN_LOSS] = lambda own: -own.losses[OWN_LOSS]
    return attacks


def _paired(target: Fit, name: str, others: list[Fit]) -> Array:
    """Difficulty calibration (Watson and others): the shadow models' mean loss minus the policy's.

    A shadow model that lacks the loss counts as zero.
    """
    loss = target.losses[name]
    return np.asarray(np.mean([x.losses.get(name, 0 * loss) for x in others], axis=0) - loss)


def shadow_features(others: list[Fit], trained_on: Array, pool: Experience) -> ShadowFeatures:
    """Each unit's losses and errors under the shadow models, for the blind control."""
    unseen = (~trained_on / (len(others) / 2)).astype(np.float32)
    fits = np.array([other.losses["fit"] for other in others])
    errors = np.zeros_like(others[0].errors)
    for weights, other in zip(unseen, others, strict=True):
        errors += np.repeat(weights[pool.unit_of], pool.lengths)[:, None] * other.errors
    spread = pool.unit_means(np.abs(errors[:, :MAX_ABSOLUTE_ERRORS]))
    losses = np.c_[fits.mean(axis=0), (fits * unseen).sum(axis=0), spread]
    return ShadowFeatures(np.c_[losses, pool.unit_means(errors[:, :MAX_SIGNED_ERRORS])], errors)


def lira(fit: Array, fits: Array, trained_on: Array) -> Array:
    """LiRA: the likelihood ratio of two Gaussians (Carlini and others, arXiv 2112.03570).

    There are few shadow models, so all units share one variance for "in" and one for "out".
    """
    fit = fit - fit.mean()
    fits = fits - fits.mean(axis=1, keepdims=True)
    likelihoods = []
    for side in (trained_on, ~trained_on):
        mean = (fits * side).sum(axis=0) / side.sum(axis=0)
        spread = np.sqrt(np.square(fits - mean)[side].sum() / (side.sum() - len(mean)))
        likelihoods.append(stats.norm.logpdf(fit, mean, spread + 1e-9))
    return np.asarray(likelihoods[0] - likelihoods[1])


def rmia(fit: Array, fits: Array) -> Array:
    """RMIA: the share of the pool with a lower likelihood ratio (Zarifzadeh and others, arXiv
    2312.03262). The likelihood is taken to fall exponentially with the action error."""
    scale = np.median(fits)
    target, others = (-np.exp(np.minimum(x - scale, 50)) for x in (fit, fits))
    return np.asarray(stats.rankdata(target - special.logsumexp(others, axis=0)) / len(fit))


def _combined_attack(
    target: Fit, others: list[Fit], trained_on: Array, pool: Experience
) -> Callable[[Fit], Array]:
    """A weighted sum of all signals.

    Each shadow model is attacked in turn, with the other pairs as its reference. Non-negative least
    squares on their known membership labels gives the weights.
    """
    names = [name for name in target.losses if all(name in other.losses for other in others)]
    use_residual = all(x.last_layer for x in (target, *others))
    signals = partial(_signals, names=names, use_residual=use_residual, pool=pool)
    examples = [
        signals(shadow, [x for j, x in enumerate(others) if j // 2 != i // 2])
        for i, shadow in enumerate(others)
    ]
    labels = trained_on - trained_on.mean(axis=1, keepdims=True)
    weights = optimize.nnls(np.concatenate(examples), labels.ravel())[0]
    weights /= weights.sum() + 1e-12
    weights[[names.index("fit"), -1]] += PRIOR_WEIGHT

    def attack(own: Fit) -> Array:
        combined = signals(own, others) @ weights
        if OWN_LOSS in own.losses:
            # The shadow models may lack such a loss, so it is regressed on their action errors.
            reference = np.mean([x.losses.get(OWN_LOSS, x.losses["fit"]) for x in others], axis=0)
            terms = np.c_[reference, np.ones(len(reference))]
            gain = terms @ np.linalg.lstsq(terms, own.losses[OWN_LOSS])[0] - own.losses[OWN_LOSS]
            combined = combined / (combined.std() + 1e-9) + gain / (gain.std() + 1e-9)
        return np.asarray(combined)

    return attack


def _signals(
    target: Fit, others: list[Fit], names: list[str], use_residual: bool, pool: Experience
) -> Array:
    """The calibrated losses and then the alignment signals, standardised: shape (units, signals).

    The alignment signal is the component of the policy's deviation from the shadow models that
    points at the logged action, divided by the size of that deviation.
    """
    columns = [_paired(target, name, others) for name in names]
    shadow_error = sum(other.errors for other in others[1:]) + others[0].errors
    shadow_error /= len(others)
    variance = np.mean([np.square(x.errors - shadow_error).mean(axis=1) for x in others], axis=0)
    weights = 1 / (variance + variance.mean() + 1e-12)  # highest where the shadow models agree
    deviations = [shadow_error - target.errors]
    if use_residual and target.last_layer:
        deviations.append(target.last_layer.residual(deviations[0]))
    for deviation in deviations:
        alignment = pool.unit_means(weights * (deviation * shadow_error).sum(axis=1))
        size = pool.unit_means(weights * (deviation * deviation).sum(axis=1))
        columns.append(alignment / np.sqrt(size + 1e-12))
    table = np.array(columns).T
    return np.asarray((table - table.mean(axis=0)) / (table.std(axis=0) + 1e-9))
