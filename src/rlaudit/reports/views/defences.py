"""The text of a comparison of defences."""

from dataclasses import replace

from rlaudit.privacy.result import Defence, DefenceResult, Estimate, Recall, open_checks
from rlaudit.reports.view import Row, Table, View, failed_check_rows
from rlaudit.reports.views.privacy import rate_text

MEASURES = {
    "return": "Return in the simulator",
    "agreement": "Agreement with held-out decisions",
    "error": "Squared error on held-out actions",
}
_CHANCE = 0.5
"""The AUC of an attacker who guesses."""
_AFTER_A_DEFENCE = (
    "The defended policy is a new model. Validate it as you did the original, and audit the saved "
    "file with rlaudit privacy before you release it."
)
_AFTER_NO_DEFENCE = (
    "Do not release a defended policy from this run. Fix any failed check, try other strengths "
    "with --defence, or train on more people."
)
_WHAT_WAS_TESTED = (
    "Whether someone who holds a policy's file and a record can tell that the record was used to "
    "train it. An AUC of 0.5 is chance, and 1 is certainty."
)
_OFF_POLICY_ESTIMATE = (
    "An episode's total reward, estimated from the holdout. Its interval covers chance, but not "
    "model error, rarely logged actions, or unrecorded reasons for an action."
)


def view(result: DefenceResult) -> View:
    failures = failed_check_rows(result.checks)
    full = [*failures, ("What was tested", _WHAT_WAS_TESTED)]
    if result.constant is not None:
        full.append(("Best constant action", f"{MEASURES[result.measure]}: {result.constant:.3g}"))
    if any(defence.off_policy for defence in result.defences):
        full.append(("Off-policy estimate", _OFF_POLICY_ESTIMATE))
    view = View(
        "Privacy defences",
        result.summary,
        outcome="none accepted",
        colour="inconclusive",
        brief=[*(_brief_row(defence, result) for defence in result.defences), *failures],
        full=full,
        recommendation=_AFTER_NO_DEFENCE,
        tables=[*_before_and_after(result), _all_defences(result)],
    )
    chosen = next((x for x in result.defences if x.name == result.chosen), None)
    if chosen is None:
        return view
    if chosen.auc_interval[0] <= _CHANCE:
        return replace(view, outcome="chosen", colour="plain", recommendation=_AFTER_A_DEFENCE)
    remaining = (
        "Decide whether the remaining leak is acceptable: given one record that was trained on and "
        f"one that was not, an attacker still picks the right one {chosen.auc:.0%} of the time, "
        "where guessing gives 50%."
    )
    return replace(view, outcome="a leak remains", recommendation=f"{remaining} {_AFTER_A_DEFENCE}")


def defence_name(defence: Defence) -> str:
    return "original" if defence.name == "none" else defence.name


def _brief_row(defence: Defence, result: DefenceResult) -> Row:
    parts = [f"AUC {_auc(defence)}"]
    if defence.accepted is not None:
        parts.append(f"{defence.kept:z.0%} of the usefulness")
        parts.append(_acceptance(defence))
    if defence.name == result.chosen:
        parts.append("chosen")
    return defence_name(defence), "; ".join(parts)


def _before_and_after(result: DefenceResult) -> list[Table]:
    """The original beside the chosen defence, or else beside the one that leaks least."""
    original, *tried = result.defences
    if not tried:
        return []
    best = min(tried, key=lambda defence: (defence.name != result.chosen, defence.auc))
    role = "chosen" if best.name == result.chosen else "leaks least, but was not accepted"
    before = _figures(original, result)
    after = _figures(best, result)
    header = ("", "Original", f"With {best.name} ({role})")
    rows = [(label, before[label], after.get(label, "")) for label in before]
    return [Table("Before and after, with 95% intervals", header, rows)]


def _all_defences(result: DefenceResult) -> Table:
    header = (
        "Defence",
        "Attack's AUC",
        MEASURES[result.measure],
        "Usefulness kept",
        "Acceptance test",
    )
    rows = [
        (defence_name(x), _auc(x), _usefulness(x), f"{x.kept:z.0%}", _acceptance(x))
        for x in result.defences
    ]
    return Table("Every defence that was tried", header, rows)


def _figures(defence: Defence, result: DefenceResult) -> dict[str, str]:
    epsilon = defence.promised_epsilon
    figures = {
        "How often an attacker picks the member from a pair (AUC; chance is 0.50)": _auc(defence),
        "Members identified at 1% false positives": rate_text(defence.rates[0]),
        "Differential privacy guarantee": "none" if epsilon is None else f"epsilon {epsilon:g}",
    }
    if defence.epsilon_lower_bound is not None:
        figures["Epsilon, as measured by the attack"] = (
            f"at least {defence.epsilon_lower_bound:.2f}"
        )
    figures[MEASURES[result.measure]] = _usefulness(defence)
    if any(other.off_policy for other in result.defences):
        estimate = "none" if defence.off_policy is None else _estimate(defence.off_policy)
        figures["Off-policy estimate of the return"] = estimate
    for recall in defence.recalls:
        figures[f"Recall of {recall.action} ({recall.steps:,} held-out steps)"] = _recall(recall)
    return figures


def _auc(defence: Defence) -> str:
    low, high = defence.auc_interval
    return f"{defence.auc:.2f} ({low:.2f} to {high:.2f})"


def _usefulness(defence: Defence) -> str:
    if defence.held_out is not None:
        return _estimate(defence.held_out)
    low, high = defence.return_interval or (0, 0)
    return f"{defence.mean_return or 0:.1f} ({low:.1f} to {high:.1f})"


def _estimate(estimate: Estimate) -> str:
    low, high = estimate.interval
    return f"{estimate.value:.3g} ({low:.3g} to {high:.3g})"


def _recall(recall: Recall) -> str:
    return "not in the holdout" if recall.recall is None else f"{recall.recall:.0%}"


def _acceptance(defence: Defence) -> str:
    if defence.accepted is None:
        return ""
    reasons = open_checks(defence.checks)
    if not reasons:
        return "passed" if defence.accepted else "not accepted, since a check of the inputs failed"
    if defence.accepted:
        return f"accepted unchecked. {reasons[0].detail}"
    return f"{'failed' if reasons[0].passed is False else 'incomplete'}. {reasons[0].detail}"
