"""A sequential non-inferiority test of a watermarked copy against its owner, in a simulator.

Null:
    The copy loses at least `margin` of the owner's return, or it ends early more often by at least
    that share of episodes. A copy passes only if both are rejected, so an erratic owner makes the
    test harder to pass, and never easier.
Statistic:
    The paired differences from the same initial states, in a test martingale (testing by betting,
    Waudby-Smith and Ramdas, 2024). It assumes no distribution, and stays valid however often it is
    looked at. Episodes that all agree with the owner's need about 90 to exclude rare failures.
Checks:
    A copy is also rejected as soon as it is significantly worse, even within the margin, since
    another code usually costs less. The first batch can only reject, so the reported cost is from
    later ones. A watermark above the default strength must also be shown to keep 99% of the return.
Limits:
    One episode's difference counts as at most the owner's whole mean return. The simulator is used
    as it is, so it must apply any disturbances that matter.
"""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np
import scipy

from rlaudit.core.seeds import Seed
from rlaudit.policies.policy import Policy
from rlaudit.policies.spaces import Array
from rlaudit.stats.tests import bounded_mean_p_value
from rlaudit.worlds.disturbance import Rollouts, roll_out_from
from rlaudit.worlds.environment import Environment
from rlaudit.worlds.paired import Loss, PairedRollouts

Outcome = Literal["non_inferior", "worse", "undecided"]


@dataclass(frozen=True)
class Thresholds:
    margin: float = 0.05
    """The loss of return, and the rise in the rate of early endings, that must be excluded."""
    alpha: float = 0.05
    """The chance that a candidate at the margin passes, and the level for "worse" at each look."""
    negligible_loss: float = 0.007
    """A smaller loss of return never rejects a code. In a smooth task any is significant."""
    strict_margin: float = 0.01
    """The loss that a watermark above the default strength must exclude, by a paired t-test."""
    typical_episodes: int = 96
    """About how many episodes the test takes for a harmless copy."""
    faint_alpha: float = 0.001
    """The level at which a faint watermark is rejected for costing more than the margin."""
    min_batch: int = 32
    """Episodes between two looks, unless the first batch is larger."""
    max_batches: int = 20
    """The test is undecided once this many batches have followed the first."""
    standard_errors_needed: float = 3.0
    """The test typically ends once the margin is this many standard errors wide."""


THRESHOLDS = Thresholds()


@dataclass(frozen=True, eq=False)
class Comparison(PairedRollouts):
    """A copy's losses relative to the owner's mean return, which needs no random baseline."""

    @property
    def return_scale(self) -> float:
        """The owner's mean return, or its standard deviation where the mean is close to zero."""
        return float(max(abs(self.before.returns.mean()), self.before.returns.std(), 1e-9))

    @property
    def return_gains(self) -> Array:
        return np.asarray((self.after.returns - self.before.returns) / self.return_scale)

    @property
    def return_loss(self) -> Loss:
        return Loss.of(-self.return_gains)

    @property
    def return_kept(self) -> float:
        return 1 - self.return_loss.estimate

    @property
    def early_endings(self) -> tuple[Array, Array]:
        """Whether each of the copy's episodes, and each of the owner's, ended in a failure.

        A failure is a termination that earns less than the owner's full-length episodes do. That
        counts a fall, and does not count reaching a goal.
        """
        full_length = self.before.returns[~self.before.terminated]
        typical = np.median(full_length) if len(full_length) else -np.inf
        copy, owner = (x.terminated & (x.returns < typical) for x in (self.after, self.before))
        return copy, owner

    @property
    def gains(self) -> tuple[Array, Array]:
        """The copy's gain in each pair, in return and in avoided early endings, from -1 to 1."""
        copy, owner = self.early_endings
        return self.return_gains.clip(-1, 1), owner.astype(float) - copy

    def more_early_endings_p_value(self) -> float:
        """The p-value of McNemar's exact test that the copy ends early more often."""
        copy, owner = self.early_endings
        only_copy = int((copy & ~owner).sum())
        return float(scipy.stats.binom.sf(only_copy - 1, int((copy != owner).sum()), 0.5))

    def is_worse(self, alpha: float, by: float = 0.0) -> bool:
        """Whether the copy loses significantly more than `by` of the return, or fails more."""
        loss = self.return_loss
        lower_return = loss.estimate > THRESHOLDS.negligible_loss and loss.p_value(by) <= alpha
        return lower_return or self.more_early_endings_p_value() <= alpha

    def is_non_inferior(self) -> bool:
        p_values = [bounded_mean_p_value(gains, -THRESHOLDS.margin) for gains in self.gains]
        return max(p_values) <= THRESHOLDS.alpha

    def can_resolve_strict_margin(self) -> bool:
        """Whether the returns are so alike that a typical test could exclude so small a loss."""
        final_error = self.return_gains.std() / math.sqrt(THRESHOLDS.typical_episodes)
        return bool(2 * final_error <= THRESHOLDS.strict_margin)


class ReturnTest:
    """Compares copies with one owner, whose episodes are played only once."""

    def __init__(
        self, owner: Policy, environment: Environment, first_batch: int, seed: Seed
    ) -> None:
        self._owner = owner
        self._environment = environment
        self._batch_size = max(first_batch, THRESHOLDS.min_batch)
        first, *later = seed.split(1 + THRESHOLDS.max_batches)
        self._seeds = [first.integers(first_batch), *(x.integers(self._batch_size) for x in later)]
        self._owner_episodes: dict[int, Rollouts] = {}

    def run(self, copy: Policy, *, strict: bool = False) -> tuple[Outcome, Comparison]:
        """If `strict`, the copy must also be within the strict margin."""
        screening = self._batch(copy, 0)
        if screening.is_worse(THRESHOLDS.alpha):
            return "worse", screening
        if strict and not screening.can_resolve_strict_margin():
            return "undecided", screening
        comparison = self._batch(copy, 1)
        for batches in range(1, THRESHOLDS.max_batches + 1):
            if batches > 1:
                comparison += self._batch(copy, batches)
            if comparison.is_worse(THRESHOLDS.alpha):
                return "worse", comparison
            if strict and not comparison.can_resolve_strict_margin():
                break
            if comparison.is_non_inferior():
                largest_loss = comparison.return_loss.bounds(1 - THRESHOLDS.alpha)[1]
                if strict and largest_loss > THRESHOLDS.strict_margin:
                    break
                return "non_inferior", comparison
            if self.too_variable(comparison):
                break
        return "undecided", comparison

    def run_first_batch(self, copy: Policy) -> tuple[Outcome, Comparison]:
        """For a faint watermark, which is accepted unless it clearly costs more than the margin."""
        comparison = self._batch(copy, 0)
        worse = comparison.is_worse(THRESHOLDS.faint_alpha, by=THRESHOLDS.margin)
        return "worse" if worse else "undecided", comparison

    def too_variable(self, comparison: Comparison) -> bool:
        """The futility rule: even a harmless copy would not pass within the episodes allowed."""
        return self._exceeds_budget(*comparison.gains)

    def owner_is_erratic(self, comparison: Comparison) -> bool:
        """Whether two independent runs of the owner itself would differ too much for the test."""
        returns = comparison.before.returns / comparison.return_scale
        early_endings = comparison.early_endings[1]
        return self._exceeds_budget(math.sqrt(2) * returns, math.sqrt(2) * early_endings)

    def _exceeds_budget(self, *gains: Array) -> bool:
        max_episodes = THRESHOLDS.max_batches * self._batch_size
        final_error = max(x.std() for x in gains) / math.sqrt(max_episodes)
        return bool(THRESHOLDS.standard_errors_needed * final_error > THRESHOLDS.margin)

    def _batch(self, copy: Policy, number: int) -> Comparison:
        seeds = self._seeds[number]
        if number not in self._owner_episodes:
            self._owner_episodes[number] = roll_out_from(self._owner, self._environment, seeds)
        return Comparison(
            self._owner_episodes[number], roll_out_from(copy, self._environment, seeds)
        )
