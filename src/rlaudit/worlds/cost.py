"""The change in performance when a policy is replaced, as results store it."""

from rlaudit.core.results import Frozen
from rlaudit.stats.intervals import Interval


class Cost(Frozen):
    """Both policies on the same fresh episodes, which did not train or choose the new one."""

    episodes: int
    before: float
    after: float
    random: float
    """The mean returns of the original, the new policy and random play."""
    kept: float | None
    """The normalised return, (after - random) / (before - random). None if before <= random."""
    kept_interval: Interval | None
    """Its 95% confidence interval. Also None if there is only one episode."""
    failures_before: int | None = None
    failures_after: int | None = None
    """Episodes that fell halfway to random play's return, or ended early with a low return."""
