"""What every audit returns."""

import json
import platform
import re
from importlib.metadata import version
from typing import Literal

from pydantic import BaseModel, ConfigDict, Field, JsonValue

from rlaudit.core.errors import InputError

Verdict = Literal["finding", "no_finding", "inconclusive"]
DEFAULT_ALPHA = 0.01


class Frozen(BaseModel):
    """Immutable data that round-trips through strict JSON."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False, defer_build=True)


class Input(Frozen):
    """A file or object that a result depends on. An in-memory object has no hash."""

    role: str
    name: str
    sha256: str | None


def _versions() -> dict[str, str]:
    packages = ("rlaudit", "torch", "numpy", "scipy", "gymnasium")
    return {name: version(name) for name in packages} | {"python": platform.python_version()}


class Result(Frozen):
    format: int = 1

    def to_json(self) -> str:
        text = json.dumps(self.model_dump(mode="json"), indent=2, ensure_ascii=False)
        # JSON is Unicode, so the bytes of a file name that is not UTF-8 are written as \xe9.
        return re.sub("[\udc80-\udcff]", lambda byte: rf"\\x{ord(byte[0]) & 0xFF:02x}", text)


class Measurement(Result):
    """A result that depends on a seed, with what is needed to repeat it."""

    warnings: list[str]
    inputs: list[Input]
    settings: dict[str, JsonValue]
    seed: int
    versions: dict[str, str] = Field(default_factory=_versions)


class Check(Frozen):
    name: str
    passed: bool | None
    """None if the check did not apply, or could not be made."""
    detail: str


class AuditResult(Measurement):
    """A verdict, with the hypothesis that was tested and the test's error rate."""

    audit: str
    verdict: Verdict
    summary: str
    p_value: float | None
    p_value_kind: Literal["exact", "approximate"]
    alpha: float
    error_rate: str | None = None
    """A statement of the false positive rate, where the p-value and alpha alone do not give it."""
    null: str
    power: str
    """What the audit could have seen; for an inconclusive one, what would settle it."""
    ruled_out: list[str] = Field(default_factory=list)
    """Innocent explanations that the audit tested and rejected, each a plain sentence."""
    not_ruled_out: list[str] = Field(default_factory=list)
    """Innocent explanations that remain possible, each a plain sentence."""
    checks: list[Check] = Field(default_factory=list)
    thresholds: dict[str, JsonValue] = Field(default_factory=dict)
    """The tuned constants that the checks used."""


def check_alpha(alpha: float) -> None:
    if not 0 < alpha <= 0.5:
        raise InputError(f"alpha is {alpha}. Give a number above 0 and at most 0.5, such as 0.01.")
