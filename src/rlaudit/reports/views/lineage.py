"""The text of a comparison of two policies' weights."""

from rlaudit.ownership.result import LineageResult
from rlaudit.reports.view import Row, View, abbreviated, audit_view, p_value_text

_MAX_LISTED_LAYERS = 8
AFTER_A_FINDING = "Ask which checkpoint the suspect started from, before you accuse anyone."


def view(result: LineageResult) -> View:
    brief = _part_rows(result)
    tests = []
    if result.same_order_p_value is not None and result.any_order_p_value is not None:
        brief = [("Similarity", _similarities(result.similarities)), *brief, _distance(result)]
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
        after_finding=AFTER_A_FINDING,
    )


def _similarities(values: tuple[float, ...]) -> str:
    if len(values) > _MAX_LISTED_LAYERS:
        return f"{min(values):z.3f} to {max(values):.3f} over {len(values)} layers (1 is identical)"
    return ", ".join(f"{value:z.3f}" for value in values) + " (by layer; 1 is identical)"


def _part_rows(result: LineageResult) -> list[Row]:
    """Which parts are shared, unless all of them or none are."""
    shared = [f"{x.name} ({x.shared} of {x.layers} layers)" for x in result.parts if x.shared]
    others = [part.name for part in result.parts if not part.shared]
    if not shared or all(part.shared == part.layers for part in result.parts):
        return []
    rows = [("Shared", abbreviated(shared, _MAX_LISTED_LAYERS))]
    if others:
        rows.append(("Not shared", abbreviated(others, _MAX_LISTED_LAYERS)))
    return rows


def _distance(result: LineageResult) -> Row:
    if update := result.update:
        return "Shared training", (
            f"the suspect has {update.kept:.0%} of the owner's change from the base (standard "
            f"error {update.error:.0%}), and is {update.further:.2f} times as far from the "
            "owner as the base is"
        )
    if result.drift is None:
        return "Drift", "unknown, since some part of the owner shows too little training"
    return "Drift", (
        f"{result.drift:.2f} of the distance that training moved the owner; above "
        f"{result.allowed_drift}, a shared seed could explain the match"
    )
