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
    """The share of the policy's lead over random play that is left. None if it has no lead."""
    kept_interval: Interval | None
    """Its 95% confidence interval. Also None if there is only one episode."""
    failures_before: int | None = None
    failures_after: int | None = None
    """Episodes that lost half of the lead, or ended early with a low return."""
