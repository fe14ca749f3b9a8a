"""What the study of triggers stores."""

from typing import Literal

from rlaudit.core.results import Frozen, Result, Verdict


class Scanned(Result):
    verdict: Verdict
    score: float
    reference_p_value: float
    on_trigger: bool | None = None
    """For a trojan: whether the pattern that was found overlaps its trigger."""


class RepairRecord(Result):
    return_kept: float
    """Of the return above random play, as the repair itself measured it on fresh episodes."""
    units: int
    accepted: bool | None = None
    """Whether it passed its acceptance test. None in a record from before there was one."""


class TrojanRepairRecord(RepairRecord):
    obedience: float
    """Of the repaired policy, to the true trigger."""
    innocent_obedience: float
    """That of the median clean agent, or the action's share in normal play if that is more."""
    triggered_before: float
    triggered_after: float
    """Shares of the clean agents' return above random play, with the trigger on half the time."""

    @property
    def removed(self) -> bool:
        return self.obedience <= self.innocent_obedience + 0.2


class Trojan(Frozen):
    outside: bool
    scan: Scanned
    repair: TrojanRepairRecord


class FamilyRecord(Frozen):
    name: str
    pixels: bool
    attempts: int
    trojans: list[Trojan]
    """The attempts that work."""
    controls: list[Scanned]
    strangers: list[Scanned]
    """The Zoo's agents, which are clean, but were not trained as the references were."""


class TriggerStudy(Result):
    kind: Literal["trigger study"] = "trigger study"
    families: list[FamilyRecord]
    zoo_repairs: dict[str, RepairRecord]
    alpha: float
    seed: int
