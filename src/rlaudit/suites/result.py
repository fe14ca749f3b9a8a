"""What a suite returns."""

from typing import Annotated, Literal

from pydantic import Field

from rlaudit.backdoor.observation.scan_result import TriggerResult
from rlaudit.backdoor.result import ScanResult
from rlaudit.core.results import AuditResult, Frozen, Verdict
from rlaudit.ownership.inventory.result import InventoryResult
from rlaudit.ownership.marks.trace_result import TraceResult
from rlaudit.ownership.result import LineageResult, LineageSearchResult, VerifyResult
from rlaudit.privacy.result import PrivacyResult
from rlaudit.safety.result import CheckResult

SingleResult = (
    CheckResult
    | InventoryResult
    | TraceResult
    | VerifyResult
    | LineageResult
    | LineageSearchResult
    | PrivacyResult
    | ScanResult
    | TriggerResult
)


class Entry(Frozen):
    """One audit of one policy."""

    audit: str
    """The table that asked for it: check, inventory, trace, verify, lineage, privacy or scan."""
    policy: str
    against: str
    """The key, the owner, the members, the game or the task. A check has none."""
    verdict: Verdict | Literal["not_audited"]
    summary: str
    """For a policy that was not audited, the cause."""
    summary_may_quote_data: bool = False
    """Whether that cause is a fault in a log, which shared reports then leave out."""
    corrected_p_value: float | None = None
    """To be compared with the suite's alpha."""
    result: Annotated[SingleResult, Field(discriminator="audit")] | None = None

    @property
    def shares_alpha(self) -> bool:
        """Whether it counts in the Bonferroni correction. File checks are not statistical tests."""
        return self.audit not in ("check", "inventory")


class SuiteResult(AuditResult):
    """Its p-value is the least of the corrected ones."""

    audit: Literal["suite"] = "suite"
    correction: Literal["bonferroni"] = "bonferroni"
    alpha_each: float
    """The level at which every audit ran."""
    status: int
    """The command's exit status."""
    audits: list[Entry]
