"""From a policy's fit and its shadows' to a score for each unit: higher is more like a member.

No function here is told who is a member, so under a random split every score gives an exact test.
"""

from dataclasses import dataclass

import numpy as np
from scipy import optimize, special, stats

from rlaudit.execution.tasks import progress, single_threaded
from rlaudit.policies.network import Network
from rlaudit.policies.policy import Policy
from rlaudit.policies.spaces import Array
from rlaudit.privacy.attacks.readings import Fit, measure_fit
from rlaudit.privacy.attacks.shadows import Shadows
from rlaudit.privacy.result import PaperMetrics, Threat
from rlaudit.training.experience import Experience


@dataclass(frozen=True, eq=False)
class Scores:
    threat: Threat
    by_attack: dict[str, Array]
    without_policy: Array
    """What the shadows alone make of each unit, shape (units, columns), for the blind control."""
    paper: PaperMetrics | None = None


def score(policy: Policy, shadows: Shadows, pool: Experience, *, weights: bool) -> Scores:
    progress("Scoring trajectories")
    weights &= all(isinstance(x, Network) for x in (policy, *shadows.policies))
    with single_threaded():
        target, *others = (
            measure_fit(x, pool, weights=weights) for x in (policy, *shadows.policies)
        )
        fit, fits = target.losses["fit"], np.array([other.losses["fit"] for other in others])
        by_attack = {
            "combined": _combined(target, others, shadows.trained_on, pool),
            "paired": fits.mean(axis=0) - fit,
            "lira": lira(fit, fits, shadows.trained_on),
            "rmia": rmia(fit, fits),
        }
    for name in sorted(target.losses.keys() & {"gradient", "critic"}):
        usual = np.mean([x.losses.get(name, 0 * fit) for x in others], axis=0)
        by_attack[name] = usual - target.losses[name]
    outside = ~shadows.trained_on / (len(others) / 2)
    residuals = sum(
        w[:, None] * pool.unit_means(x.errors) for w, x in zip(outside, others, strict=True)
    )
    without_policy = np.c_[fits.mean(axis=0), (fits * outside).sum(axis=0), residuals]
    return Scores("weights" if weights else "query", by_attack, without_policy)


def lira(fit: Array, fits: Array, trained_on: Array) -> Array:
    """The likelihood ratio of two normal laws for each unit (Carlini and others, arXiv 2112.03570).

    With few shadows, all units share one variance for "in" and one for "out".
    """
    fit, fits = fit - fit.mean(), fits - fits.mean(axis=1, keepdims=True)
    likelihoods = []
    for side in (trained_on, ~trained_on):
        mean = (fits * side).sum(axis=0) / side.sum(axis=0)
        spread = np.sqrt(np.square(fits - mean)[side].sum() / (side.sum() - len(mean)))
        likelihoods.append(stats.norm.logpdf(fit, mean, spread + 1e-9))
    return np.asarray(likelihoods[0] - likelihoods[1])


def rmia(fit: Array, fits: Array) -> Array:
    """The share of the pool whose likelihood ratio each unit beats (Zarifzadeh and others,
    arXiv 2312.03262). A likelihood here falls exponentially with the error."""
    scale = np.median(fits)
    target, others = (-np.exp(np.minimum(x - scale, 50)) for x in (fit, fits))
    return np.asarray(stats.rankdata(target - special.logsumexp(others, axis=0)) / len(fit))


def _combined(target: Fit, others: list[Fit], trained_on: Array, pool: Experience) -> Array:
    """All signals, weighted by how well they expose each shadow when the other pairs calibrate it.

    The shadows may leak in other ways than the policy, so the paired difference keeps a share.
    """
    names = [name for name in target.losses if all(name in other.losses for other in others)]
    examples = [
        _signals(shadow, [x for j, x in enumerate(others) if j // 2 != i // 2], names, pool)
        for i, shadow in enumerate(others)
    ]
    labels = trained_on - trained_on.mean(axis=1, keepdims=True)
    shares = optimize.nnls(np.concatenate(examples), labels.ravel())[0]
    shares /= shares.sum() + 1e-12
    shares[names.index("fit")] += 0.5
    return np.asarray(_signals(target, others, names, pool) @ shares)


def _signals(target: Fit, others: list[Fit], names: list[str], pool: Experience) -> Array:
    """Standardised, shape (units, signals)."""
    columns = [np.mean([x.losses[n] for x in others], axis=0) - target.losses[n] for n in names]
    errors = np.array([other.errors for other in others])
    usual, variance = errors.mean(axis=0), errors.var(axis=0).mean(axis=1)
    # How far the policy leans from the shadows' answer towards the logged action, counting most
    # where the shadows agree.
    lean = ((usual - target.errors) * usual).sum(axis=1) / (variance + variance.mean() + 1e-12)
    table = np.array([*columns, pool.unit_means(lean)]).T
    return np.asarray((table - table.mean(axis=0)) / (table.std(axis=0) + 1e-9))
