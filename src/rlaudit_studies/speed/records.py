"""What the speed study records, and its tables."""

from typing import Literal

from pydantic import computed_field

from rlaudit.core.results import Frozen, Measurement
from rlaudit_studies.markdown import table


class Time(Frozen):
    seconds: float
    cpu_seconds: float
    """Summed over threads and processes."""

    def __add__(self, other: "Time") -> "Time":
        return Time(
            seconds=self.seconds + other.seconds, cpu_seconds=self.cpu_seconds + other.cpu_seconds
        )

    def scaled(self, factor: float) -> "Time":
        return Time(seconds=self.seconds * factor, cpu_seconds=self.cpu_seconds * factor)


class Race(Frozen):
    """The same work, done by rlaudit and by a peer."""

    work: str
    peer: str
    ours: Time
    theirs: Time
    target: float
    """The least ratio of the peer's seconds to rlaudit's."""
    quality: str
    """rlaudit's, and then the peer's."""
    equal_quality: bool

    @computed_field  # type: ignore[prop-decorator]
    @property
    def ratio(self) -> float:
        return self.theirs.seconds / self.ours.seconds

    @computed_field  # type: ignore[prop-decorator]
    @property
    def met(self) -> bool:
        return self.equal_quality and self.ratio >= self.target


class Cost(Frozen):
    """Of one whole command."""

    command: str
    size: str
    factor: int
    """How many times the usual size that is."""
    time: Time
    peak_bytes: int | None
    """Of the command and its workers together; None where the system does not tell."""
    outcome: str


class SpeedStudy(Measurement):
    study: Literal["speed"] = "speed"
    cores: int
    races: list[Race]
    costs: list[Cost]


def tables(study: SpeedStudy) -> str:
    races = [
        [
            race.work,
            race.peer,
            f"{race.ours.seconds:.2f}",
            f"{race.theirs.seconds:.2f}",
            f"{race.ratio:.3g}",
            f"{race.target:g}, {'met' if race.met else 'missed'}",
            f"{race.theirs.cpu_seconds / max(race.ours.cpu_seconds, 0.01):.3g}",
            race.quality + ("" if race.equal_quality else " (not equal)"),
        ]
        for race in study.races
    ]
    costs = [
        [
            f"`{cost.command}`",
            f"{cost.factor}x: {cost.size}",
            f"{cost.time.seconds:.0f}",
            f"{cost.time.cpu_seconds:.0f}",
            f"{cost.peak_bytes / 1e9:.1f} GB" if cost.peak_bytes else "",
            cost.outcome,
        ]
        for cost in study.costs
    ]
    header = ["work", "peer", "rlaudit, s", "peer, s", "ratio", "target", "ratio of CPU time"]
    parts = [
        table(f"Beside peers (cores: {study.cores})", [*header, "quality: rlaudit, peer"], races),
        table(
            "Audits at their usual size and at ten times that",
            ["command", "size", "seconds", "CPU seconds", "peak memory", "outcome"],
            costs,
        ),
        *(f"Warning: {warning}" for warning in study.warnings),
    ]
    return "\n\n".join(filter(None, parts))
