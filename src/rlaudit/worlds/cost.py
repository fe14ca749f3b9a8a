"""What replacing a policy costs, as results store it."""

from rlaudit.core.results import Frozen
from rlaudit.stats.intervals import Interval


class Cost(Frozen):
    """Both policies on the same fresh episodes, which did not train or choose the new one."""

    episodes: int
    before: float
    after: float
    random: float
    """These three are mean returns."""
    kept: float | None
    """The share of the policy's lead over random play that is left. None if it has no lead."""
    kept_interval: Interval | None
    """95% confidence; None for one episode too."""
    failures_before: int | None = None
    failures_after: int | None = None
    """Episodes that lost half of the lead, or ended early with a low return."""
