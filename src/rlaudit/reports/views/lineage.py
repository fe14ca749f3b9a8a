"""The text of a comparison of two policies' weights."""

from rlaudit.ownership.result import LineageResult
from rlaudit.reports.view import Row, View, audit_view, p_value_text

_AFTER_A_FINDING = "Ask which checkpoint the suspect started from, before you accuse anyone."


def view(result: LineageResult) -> View:
    brief, tests = [], []
    if result.same_order_p_value is not None and result.any_order_p_value is not None:
        similarities = ", ".join(f"{value:.3f}" for value in result.similarities)
        brief = [("Similarity", f"{similarities} (by layer; 1 is identical)"), _distance(result)]
        tests = [
            ("Units in their order", f"p-value {p_value_text(result.same_order_p_value)} (exact)"),
            (
                "Units in any order",
                f"p-value {p_value_text(result.any_order_p_value)} (approximate)",
            ),
        ]
    return audit_view(
        result,
        "Lineage of weights",
        brief=brief,
        full=tests + brief,
        after_finding=_AFTER_A_FINDING,
    )


def _distance(result: LineageResult) -> Row:
    if update := result.update:
        return "Shared training", (
            f"the suspect has {update.kept:.0%} of the owner's change from the base (standard "
            f"error {update.error:.0%}), and is {update.further:.2f} times as far from the "
            "owner as the base is"
        )
    if result.drift is None:
        return "Drift", "unknown, since the owner's own layers show no training"
    return "Drift", (
        f"{result.drift:.2f} of the distance that training moved the owner; above "
        f"{result.allowed_drift}, a shared seed could explain the match"
    )
