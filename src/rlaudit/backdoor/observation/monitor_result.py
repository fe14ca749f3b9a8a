"""What `monitor` returns, and its rule."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
import scipy

from rlaudit.core.results import AuditResult, Frozen, Verdict

FAR = 3.0
"""An alarm is far if it lies this many times further from the usual score than any normal one."""
LEAST_SENSITIVITY = 0.5


class Alarm(Frozen):
    """One episode with steps that normal play does not explain."""

    episode: str
    score: float
    """Of its least likely step."""
    flagged_steps: int
    steps: list[int]
    """The first hundred of those, counted from 0."""
    features: list[int]
    """The positions in the observation that were most often to blame."""
    feature_names: list[str]
    """Their columns, if the log is a table."""


class MonitorResult(AuditResult):
    audit: Literal["monitor"] = "monitor"
    episodes: int
    alarms: list[Alarm]
    level: float
    """How often a normal episode raises an alarm."""
    threshold: float
    sensitivity: float
    """The share of normal states that were flagged once stamped outside their range."""
    scores: list[float]
    normal_scores: list[float]
    """Both hold each episode's highest score."""


@dataclass(frozen=True)
class Evidence:
    watched: int
    normal: int
    rank: int
    """Which of the normal episodes' scores is the threshold, counted from the highest."""
    alarms: int
    """Watched episodes that pass it within as many steps as the longest normal one."""
    late_alarms: int = 0
    """Those that pass it only later, where the rate of false alarms is unknown."""
    far_alarms: int = 0
    sensitivity: float = 1.0

    def p_value(self, alarms: int) -> float:
        """The chance of that many alarms or more, if all the episodes are exchangeable."""
        shape = self.rank, self.normal + 1 - self.rank
        # Adding up the tail keeps small values, which one minus the rest would lose.
        tail = scipy.stats.betabinom.pmf(range(alarms, self.watched + 1), self.watched, *shape)
        return min(1.0, float(f"{np.sum(tail):.9g}"))


Reason = Literal["many", "few", "late", "too few normal", "insensitive", "chance"]


def decide(evidence: Evidence, alpha: float) -> tuple[Verdict, Reason]:
    """A long log has some alarms by chance, so a finding needs more of them than that."""
    if evidence.p_value(evidence.alarms) <= alpha:
        return "finding", "many"
    if evidence.p_value(evidence.watched) > alpha:
        return "inconclusive", "too few normal"
    if evidence.late_alarms:
        return "inconclusive", "late"
    if evidence.far_alarms:
        return "inconclusive", "few"
    if evidence.sensitivity < LEAST_SENSITIVITY:
        return "inconclusive", "insensitive"
    return "no_finding", "chance"
