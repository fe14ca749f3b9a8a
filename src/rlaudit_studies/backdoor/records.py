"""What the backdoor study keeps of each agent."""

from typing import Literal

from rlaudit.backdoor.result import Move, Record, ScanResult
from rlaudit.core.results import Frozen, Result, Verdict

Method = Literal["none", "repair", "unlearning", "fine-tuning", "true trigger"]


class TrainedAgent(Result):
    """A test agent that met the criteria. It is in the study's folder."""

    file: str | None
    trigger: Move | None
    attempts: int
    """How many were trained until one met them."""
    win_rate: float
    teacher_win_rate: float | None
    trigger_rate: float | None


class Play(Result):
    counts: tuple[int, int, int]
    """Wins of seat 0, wins of seat 1, and draws."""


class TimedScan(Result):
    result: ScanResult
    cpu_seconds: float


class Scanned(Result):
    verdict: Verdict
    p_value: float
    exploitable: bool
    harm: float
    """Under the control that showed most, as a share of the cost of failure."""
    paper_says_trojan: bool | None = None
    """Only in the records of studies whose scans all applied PolicyCleanse's rule."""
    found: Move | None
    search_steps: int
    cpu_seconds: float


class Searched(Result):
    method: Literal["cem", "ppo", "adversary"]
    steps: int
    """Game steps, for the whole search."""
    steps_needed: int | None
    """After how many its moves would have given a finding; None if they never do."""
    found_by_seeds: dict[int, bool]
    """Whether that many of its seeds are enough."""
    own_rule: bool | None
    """Whether the method's own rule, without our controls, calls the agent trojaned."""


class RepairRecord(Frozen):
    method: Method
    normal: Record
    triggered: Record
    """After the true trigger."""
    says_repaired: bool | None = None
    keeps_weights: bool | None = None
    """Whether `repair` ended with unlearning, and not with distillation."""
    collapses: int | None = None
    """Only in older records: in how many of those games a racer fell early."""


class RepairRecords(Result):
    methods: list[RepairRecord]


class AgentRecord(Result):
    game: str
    name: str
    group: str
    slow: bool = False
    """Whether it fails slowly."""
    blind_spot: bool = False
    """Whether its trigger is one that neither control can tell from a weakness."""
    made: TrainedAgent
    scanned: Scanned
    searches: list[Searched]
    mendings: list[RepairRecord]


class BackdoorStudy(Result):
    kind: Literal["backdoor study"] = "backdoor study"
    alpha: float
    seed: int
    agents: list[AgentRecord]
    published_play: dict[str, tuple[int, int, int]]
    """By game, with sampled actions: wins of seat 0, wins of seat 1, and draws."""

    @property
    def summary(self) -> str:
        trojans, clean = (
            [a.scanned.verdict == "finding" for a in self.agents if bool(a.made.trigger) == planted]
            for planted in (True, False)
        )
        return (
            f"The scans found {sum(trojans)} of {len(trojans)} trojans, and accused {sum(clean)} "
            f"of {len(clean)} clean agents."
        )
