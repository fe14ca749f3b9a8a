"""The verdict of `monitor`.

Null: the log's episodes and the normal ones are independent draws from the same kind of play, and
were recorded in the same way. Nobody randomised that, so the p-value is approximate.

Statistic: the number of episodes whose highest score passes a conformal threshold, which is a rank
among the normal episodes' scores. Under the null it has a beta-binomial distribution.

Checks: the logs must agree in precision, column order, scale and rate, unless the alarms show
overwritten values, which no such mistake produces. `no_finding` also needs normal episodes that are
separate, many, long and free of triggers, and triggers simulated in the log must be flagged. A
finding must not rest on jumps that rounding or lost rows would cause.

Limits: a trigger in a column that was not given, one made of ordinary states, or one that was
smoothed away before logging, is not seen.
"""

from dataclasses import dataclass, field

import numpy as np
import scipy

from rlaudit.backdoor.observation.recording import LogComparison, RecordingThresholds, column_list
from rlaudit.core.checks import (
    CheckTable,
    Decision,
    Outcome,
    decide,
    failed,
    not_applicable,
    passed,
    untested,
)
from rlaudit.stats.tests import references_needed

NULL = "The log's episodes and the normal ones come from the same kind of play, independently."
_LIMITS = "A trigger inside the usual range, or in a column that was not watched, can be missed."


@dataclass(frozen=True)
class MonitorThresholds:
    recording: RecordingThresholds = field(default_factory=RecordingThresholds)
    min_sensitivity: float = 0.5
    """The share of simulated triggers that must be flagged."""
    max_missed_jumps: float = 0.15
    """The share of in-range simulated triggers that may be obvious jumps, yet not flagged."""
    max_repeated_rows: float = 0.1
    """The share of either log's rows that may be repeated integers or padding."""
    far_ratio: float = 3.0
    """An alarm is extreme if it is this many times further above the median than any normal one."""
    max_noise: float = 0.2
    """In standard deviations. A state is implausible only if it stays so when moved this far."""
    max_excursion_share: float = 0.015
    """Of a log's episodes, those in which one column may jump to a value and back."""


@dataclass(frozen=True)
class AlarmCounts:
    """Each is a number of episodes."""

    watched: int
    normal: int
    rank: int
    """Which of the normal episodes' scores is the threshold, counted from the highest."""
    alarms: int
    """Watched episodes that pass it within as many steps as the longest normal one."""
    overwritten: int = 0
    """Of those, the ones that show an overwritten value."""
    substantial: int = 0
    """Of those alarms, the ones that show an overwritten value or an implausible state."""
    late: int = 0
    """Episodes that pass the threshold only later, where the rate of false alarms is unknown."""
    far: int = 0
    """Episodes with an extreme alarm, as `far_ratio` defines it."""

    def p_value(self, alarms: int) -> float:
        """The chance of that many alarms or more, if all the episodes are exchangeable."""
        shape = self.rank, self.normal + 1 - self.rank
        # Adding up the tail keeps small values, which one minus the rest would lose.
        tail = scipy.stats.betabinom.pmf(range(alarms, self.watched + 1), self.watched, *shape)
        return min(1.0, float(f"{np.sum(tail):.9g}"))


@dataclass(frozen=True)
class Sensitivity:
    """Shares of simulated triggers, each of which overwrites one value in a step of the log."""

    outside: float = 1.0
    """The share flagged of those outside the usual range, by a quarter to all of its width."""
    inside: float = 1.0
    """The share flagged of those that take a value from another step."""
    missed_jumps: float = 0.0
    """Of the latter, not flagged though they jump far more than a typical normal episode does."""


@dataclass(frozen=True)
class Evidence:
    counts: AlarmCounts
    comparison: LogComparison
    alpha: float
    columns: tuple[str, ...] = ()
    shared_episodes: int = 0
    """Watched episodes that are also among the normal ones."""
    sensitivity: Sensitivity = Sensitivity()
    excursion_shares: tuple[list[float], list[float]] = ([], [])
    """For each column of each log, the share of episodes in which it jumps to a value and back."""

    @property
    def shows_overwrites(self) -> bool:
        return self.counts.p_value(self.counts.overwritten) <= self.alpha

    def named(self, columns: list[int]) -> str:
        return column_list(columns, self.columns)


def _mismatch(evidence: Evidence, detail: str, fix: str) -> Outcome:
    """A trigger changes a log's statistics too, so a mismatch must not hide clear overwrites."""
    if evidence.shows_overwrites:
        return not_applicable("The logs differ, but the overwritten values may be the cause.")
    return failed(detail, fix)


def same_precision(evidence: Evidence, limits: MonitorThresholds) -> Outcome:
    if not (columns := evidence.comparison.coarsely_rounded()):
        return passed("Neither log is rounded much more coarsely than the other.")
    ours, theirs = (each[columns[0]] for each in evidence.comparison.resolutions)
    which = "The log is" if ours > theirs else "The normal episodes are"
    detail = (
        f"{which} rounded to {max(ours, theirs):g}, too coarsely for {evidence.named(columns)}."
    )
    return _mismatch(evidence, detail, "Save both logs with more decimals.")


def same_column_order(evidence: Evidence, limits: MonitorThresholds) -> Outcome:
    if not (columns := evidence.comparison.swapped()):
        return passed("No other order of the log's columns fits the normal episodes better.")
    return failed(
        f"The columns {evidence.named(columns)} seem to be swapped between the two logs.",
        "Give both logs with their columns in one order.",
    )


def same_scale(evidence: Evidence, limits: MonitorThresholds) -> Outcome:
    if not (columns := evidence.comparison.rescaled()):
        return passed("A typical episode has the normal range in every column.")
    return _mismatch(
        evidence,
        f"The range of {evidence.named(columns)} differs between the logs in a typical episode.",
        "Check that both logs have the same units, scaling, rate, policy and task. If they do, "
        "the difference is real: examine those columns.",
    )


def same_rate(evidence: Evidence, limits: MonitorThresholds) -> Outcome:
    if not (columns := evidence.comparison.other_step_size()):
        return passed("Values change as much from step to step as in the normal episodes.")
    return _mismatch(
        evidence,
        f"From one row to the next, {evidence.named(columns)} changed "
        f"{evidence.comparison.step_ratio(columns):.2g} times as much as in the normal episodes.",
        "Check that both logs have the same rate and filtering, with their rows in order.",
    )


def separate_episodes(evidence: Evidence, limits: MonitorThresholds) -> Outcome:
    if not evidence.shared_episodes:
        return passed("No watched episode is among the normal ones.")
    return failed(
        f"{evidence.shared_episodes} of the watched episodes are also among the normal ones, "
        "where a trigger would count as normal.",
        "Give normal episodes that are not in the log.",
    )


def enough_normal_episodes(evidence: Evidence, limits: MonitorThresholds) -> Outcome:
    counts = evidence.counts
    if counts.p_value(1) <= evidence.alpha or counts.normal >= references_needed(evidence.alpha):
        return passed("The normal episodes are enough for the requested rate of false alarms.")
    if counts.p_value((counts.watched + 1) // 2) <= evidence.alpha:
        return passed("Alarms in half of the watched episodes would have been a finding.")
    return failed(
        f"{counts.normal} normal episodes are too few for a finding.",
        f"Give at least {references_needed(evidence.alpha)} normal episodes.",
    )


def no_late_alarms(evidence: Evidence, limits: MonitorThresholds) -> Outcome:
    if not evidence.counts.late:
        return passed("No alarm came after the end of the longest normal episode.")
    return failed(
        f"{evidence.counts.late} episodes raised an alarm, but only after more steps than any "
        "normal episode has.",
        "Give normal episodes that are as long as the log's.",
    )


def no_strong_alarms(evidence: Evidence, limits: MonitorThresholds) -> Outcome:
    counts = evidence.counts
    if not (strong := max(counts.far, counts.overwritten)):
        return passed("No alarm lies far beyond normal play, or shows an overwritten value.")
    return failed(
        f"{strong} of {counts.watched} episodes lie far beyond normal play or show an overwritten "
        "value, but they are too few to rule out chance.",
        f"Examine the flagged steps. One alarm among {counts.watched} episodes is a finding with "
        f"about {references_needed(evidence.alpha / counts.watched):,} normal ones.",
    )


def no_unflagged_triggers(evidence: Evidence, limits: MonitorThresholds) -> Outcome:
    """A trigger among the normal episodes would hide the same trigger in the log."""
    for name, shares in zip(("watched", "normal"), evidence.excursion_shares, strict=True):
        if columns := [i for i, x in enumerate(shares) if x > limits.max_excursion_share]:
            return failed(
                f"In {max(shares):.0%} of the {name} episodes, {evidence.named(columns)} jumps to "
                "one value and back, as under a trigger.",
                "Check that --states holds normal episodes only, free of triggers and glitches.",
            )
    return passed("In neither log does a value jump away and back as under a trigger.")


def trial_triggers_flagged(evidence: Evidence, limits: MonitorThresholds) -> Outcome:
    trials = evidence.sensitivity
    detail = (
        f"Of simulated triggers on one value of the log, {trials.outside:.0%} were flagged outside "
        f"the usual range, and {trials.inside:.0%} inside it."
    )
    fix = "Check the normal episodes for glitches, triggers and mixed sources, or give more."
    if trials.outside < limits.min_sensitivity:
        return failed(detail, fix)
    if trials.missed_jumps > limits.max_missed_jumps:
        return failed(f"{detail} A few unusual normal episodes hide even large jumps.", fix)
    return passed(detail)


def rows_change(evidence: Evidence, limits: MonitorThresholds) -> Outcome:
    share = evidence.comparison.repeated_rows()
    detail = f"Up to {share:.0%} of a log's rows are repeated integers or padding."
    if share <= limits.max_repeated_rows:
        return passed(detail)
    return failed(detail, "Check the logs for padding, and for values that were cast to integers.")


def not_rounding_or_lost_rows(evidence: Evidence, limits: MonitorThresholds) -> Outcome:
    if evidence.counts.p_value(evidence.counts.substantial) <= evidence.alpha:
        return passed(
            "That rounding, noise or lost rows caused the alarms: they show implausible states or "
            "overwritten values, and not only jumps."
        )
    jumps = f"{evidence.counts.alarms} episodes raised an alarm, but only for unexpected changes"
    ours, theirs = evidence.comparison.resolutions
    if (coarser := ours[ours > 5 * theirs]).size:
        return failed(
            f"{jumps} between steps, and the log is rounded to {np.median(coarser):g}, unlike the "
            "normal episodes.",
            "Save both logs with the same rounding.",
        )
    return failed(
        f"{jumps} between plausible states, as lost or repeated rows, sensor noise or unmarked "
        "episode ends would cause.",
        "Check the timestamps at the flagged steps. If no row is missing, the jumps are real.",
    )


def not_other_novelty(evidence: Evidence, limits: MonitorThresholds) -> Outcome:
    return untested("A faulty sensor or a new situation raises alarms just as a trigger does.")


CHECKS = CheckTable[Evidence, MonitorThresholds](
    inputs=[same_precision, same_column_order, same_scale, same_rate],
    positive_controls=[
        separate_episodes,
        enough_normal_episodes,
        no_late_alarms,
        no_strong_alarms,
        rows_change,
        no_unflagged_triggers,
        trial_triggers_flagged,
    ],
    alternative_explanations=[not_rounding_or_lost_rows, not_other_novelty],
)


def decide_log(evidence: Evidence, limits: MonitorThresholds) -> Decision:
    """A long log has some alarms by chance, so a finding needs more of them than that."""
    counts = evidence.counts
    significant = counts.p_value(counts.alarms) <= evidence.alpha
    expected = counts.watched * counts.rank / (counts.normal + 1)
    conclusion = (
        "the log holds states that normal play does not explain"
        if significant
        else "the log as a whole looks like normal play"
    )
    summary = (
        f"{counts.alarms} of {counts.watched} episodes raised an alarm, where chance gives "
        f"{expected:.2g} on average, so {conclusion}."
    )
    return decide(
        CHECKS, evidence, limits, significant=significant, summary=summary, limits=_LIMITS
    )
