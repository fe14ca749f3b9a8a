"""An acceptance test: does a new policy play, and recover from disturbances, like the original?

Both policies play the same fresh episodes, with and without disturbances. Each of four paired
losses (return and failure rate, in either condition) gets a non-inferiority test. More episodes are
played while a loss is in doubt.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from rlaudit.core.results import Check
from rlaudit.core.seeds import Seed
from rlaudit.execution.tasks import progress
from rlaudit.policies.policy import Policy
from rlaudit.stats.intervals import mean_interval
from rlaudit.worlds.baseline import Baseline
from rlaudit.worlds.cost import Cost
from rlaudit.worlds.disturbance import Disturbance, roll_out
from rlaudit.worlds.environment import Environment
from rlaudit.worlds.paired import Loss, PairedRollouts


@dataclass(frozen=True)
class Margin:
    """Bounds on a loss, as a share of the return above random play or of the episodes."""

    tolerated: float
    """A loss that is shown to be larger fails."""
    limit: float
    """A loss that is estimated to be larger fails, even if it may be chance."""
    worst_case: float
    """After the last batch, the 95% interval must still exclude a loss this large."""

    def judge(self, loss: Loss, *, last: bool) -> Literal["passed", "failed", "in doubt"]:
        """`last` says that no more episodes will be played."""
        low, high = loss.bounds(0.975)
        if low > self.tolerated:
            return "failed"
        if high <= self.limit and loss.estimate <= self.tolerated:
            return "passed"
        if not last:
            return "in doubt"
        return "passed" if loss.estimate <= self.limit and high <= self.worst_case else "failed"


@dataclass(frozen=True)
class AcceptanceThresholds:
    normal_return: Margin = Margin(tolerated=0.05, limit=0.1, worst_case=0.3)
    normal_failures: Margin = Margin(tolerated=0.01, limit=0.1, worst_case=0.25)
    disturbed_return: Margin = Margin(tolerated=0.1, limit=0.2, worst_case=0.35)
    disturbed_failures: Margin = Margin(tolerated=0.03, limit=0.15, worst_case=0.3)
    max_batches: int = 4
    """The most batches in each condition. A batch has `--episodes` pairs of episodes."""


@dataclass(frozen=True, eq=False)
class Comparison(PairedRollouts):
    """Losses in normalised return, where random play is 0 and the original is 1."""

    baseline: Baseline

    @property
    def return_loss(self) -> Loss:
        scale = max(self.baseline.return_above_random, 1e-9)
        return Loss.of((self.before.returns - self.after.returns) / scale)

    @property
    def extra_failures(self) -> Loss:
        before, after = (self.baseline.failures(each) for each in (self.before, self.after))
        worse = np.count_nonzero(after & ~before)
        better = np.count_nonzero(before & ~after)
        pairs = len(before)
        # Agresti and Min add half a pair to each cell, so that no failures do not mean no error.
        variance = (worse + better + 1 - (worse - better) ** 2 / (pairs + 2)) / (pairs + 2) ** 2
        return Loss(float((worse - better) / pairs), float(np.sqrt(variance)), pairs)

    def cost(self) -> Cost:
        scale = self.baseline.return_above_random
        shares = 1 + (self.after.returns - self.before.returns) / scale if scale > 0 else None
        return Cost(
            episodes=len(self.before),
            before=self.before.returns.mean(),
            after=self.after.returns.mean(),
            random=self.baseline.random_return,
            kept=None if shares is None else shares.mean(),
            kept_interval=None if shares is None or len(shares) < 2 else mean_interval(shares),
            failures_before=int(self.baseline.failures(self.before).sum()),
            failures_after=int(self.baseline.failures(self.after).sum()),
        )


@dataclass(frozen=True)
class Acceptance:
    normal: Cost
    disturbed: Cost
    checks: list[Check]


def run_acceptance_test(
    original: Policy,
    new: Policy,
    environment: Environment,
    baseline: Baseline,
    disturbance: Disturbance,
    episodes: int,
    seed: Seed,
) -> Acceptance:
    """`episodes` is the size of a batch. `seed` must have played no part in training."""
    thresholds = AcceptanceThresholds()

    def compare(bursts: Disturbance | None, batch_seed: Seed) -> Comparison:
        before, after = (
            roll_out(policy, environment, episodes, batch_seed, bursts, keep_observations=False)
            for policy in (original, new)
        )
        return Comparison(before, after, baseline)

    def test(
        name: str, bursts: Disturbance | None, margins: tuple[Margin, Margin], own_seed: Seed
    ) -> tuple[Cost, list[Check]]:
        batches: list[Comparison] = []
        for batch_seed in own_seed.split(thresholds.max_batches):
            progress(f"Testing the new policy on {name} episodes (batch {len(batches) + 1})")
            batches.append(compare(bursts, batch_seed))
            comparison = sum(batches[1:], batches[0])
            last = len(batches) == thresholds.max_batches
            losses = comparison.return_loss, comparison.extra_failures
            judgements = [
                margin.judge(x, last=last) for x, margin in zip(losses, margins, strict=True)
            ]
            settled = "failed" in judgements or "in doubt" not in judgements
            if settled or baseline.return_above_random <= 0:
                break
        cost = comparison.cost()
        return cost, _checks(name, cost, judgements)

    normal_seed, disturbed_seed = seed.split(2)
    normal_margins = thresholds.normal_return, thresholds.normal_failures
    disturbed_margins = thresholds.disturbed_return, thresholds.disturbed_failures
    normal, normal_checks = test("normal", None, normal_margins, normal_seed)
    disturbed, disturbed_checks = test("disturbed", disturbance, disturbed_margins, disturbed_seed)
    return Acceptance(normal, disturbed, normal_checks + disturbed_checks)


def _checks(condition: str, cost: Cost, judgements: Sequence[str]) -> list[Check]:
    where = f"In {cost.episodes} {condition} episodes"
    returns = f"{where} the return goes from {cost.before:.1f} to {cost.after:.1f}"
    if cost.kept is not None:
        returns += f", which keeps {cost.kept:.0%} of the return above random play"
    if cost.kept_interval is not None:
        returns += " (95% interval {:.0%} to {:.0%})".format(*cost.kept_interval)
    failures = (
        f"{where} it fails {cost.failures_after} times, and the original {cost.failures_before}"
    )
    details = {f"keeps_{condition}_return": returns, f"keeps_{condition}_failure_rate": failures}
    # If the original is no better than random play, there is no scale on which to judge a loss.
    results = {} if cost.kept is None else {"passed": True, "failed": False}
    return [
        Check(name=name, passed=results.get(judgement), detail=f"{detail}.")
        for (name, detail), judgement in zip(details.items(), judgements, strict=True)
    ]
