"""The rows of a split, of a privacy result and of a comparison of defences."""

from typing import Any, TypeVar

from rlaudit.core.results import Result
from rlaudit.privacy.result import (
    Decisions,
    Defence,
    DefenceResult,
    Estimate,
    PrivacyResult,
    Rate,
    Recall,
    Split,
    open_checks,
)
from rlaudit.reports.tables import Table
from rlaudit.suites.result import Entry, SuiteResult

_THREATS = {
    "weights": "a copy of the policy's file",
    "query": "a way to ask the policy for its action in any state",
    "watch": "to watch the policy play, for thousands of steps",
}
_SPLITS = {
    "drawn": "by recorded coin flips, which were checked",
    "stated": "at random, by the user's word",
    "unknown": "not known to be random",
}
_MEASURES = {
    "return": "Return in the simulator",
    "agreement": "Agreement with held-out decisions",
    "error": "Squared error on held-out actions",
}
_SHOWN = 10
AnyResult = TypeVar("AnyResult", bound=Result)


def without_ids(result: AnyResult) -> AnyResult:
    """A copy to show to others, which names no episode and no person."""
    update: dict[str, Any] = {}
    if isinstance(result, SuiteResult):
        update["audits"] = [_entry_without_ids(entry) for entry in result.audits]
    if isinstance(result, PrivacyResult):
        update["scores"] = tuple(score.model_copy(update={"id": ""}) for score in result.scores)
    if isinstance(result, PrivacyResult | DefenceResult | Split):
        # The first release did not record which warnings hold ids, so all of its are withheld.
        recorded = "warnings_with_ids" in result.model_fields_set
        hidden = set(result.warnings_with_ids if recorded else result.warnings)
        update["warnings"] = [text for text in result.warnings if text not in hidden]
        if hidden:
            update["warnings"].append(
                f"Warnings left out because they may name episodes or people: {len(hidden)}. "
                "The terminal shows them, and so does --show-ids."
            )
    return result.model_copy(update=update)


def _entry_without_ids(entry: Entry) -> Entry:
    if entry.result is not None:
        return entry.model_copy(update={"result": without_ids(entry.result)})
    if entry.audit != "privacy" and not entry.summary_may_quote_data:
        return entry
    summary = "The audit could not run. The reason may quote the data, so only --show-ids gives it."
    return entry.model_copy(update={"summary": summary})


def split_rows(result: Split) -> list[tuple[str, str]]:
    units = "episodes" if result.group is None else f"values of {result.group}"
    return [
        ("Members", f"{len(result.members):,} {units}. Train on these alone."),
        ("Holdout", f"{len(result.holdout):,} {units}. Keep them out of training and tuning."),
    ]


def privacy_rows(result: PrivacyResult) -> list[tuple[str, str]]:
    low, high = result.auc_interval
    blind = "passed: the sets look alike" if result.blind.passed else "failed: the sets differ"
    attack: str = result.attack
    if result.chunk > 1:
        attack += f", on chunks of {result.chunk} actions"
    record = "one person's or group's records" if result.settings.get("group") else "one episode"
    rows = [
        (
            "What was tested",
            f"Whether someone who holds {record} can tell that the policy was trained on that "
            "data. Whether data can be rebuilt from the policy was not tested.",
        ),
        (
            "What an attacker needs",
            f"The logged states and actions in question, similar data to compare with, and "
            f"{_THREATS[result.threat]}.",
        ),
        ("Compared", f"{result.members} members with {result.holdout} held out"),
        *([("Split", _SPLITS[result.split])] if "split" in result.model_fields_set else []),
        ("Attack", attack),
        ("AUC", f"{result.auc:.2f} (95% interval {low:.2f} to {high:.2f}); chance is 0.50"),
        *((f"Found at {100 * r.fpr:g}% false positives", _rate(r)) for r in result.rates),
        (
            "Blind control",
            f"{blind} without the policy "
            f"(AUC {result.blind.auc:.2f}, p {result.blind.p_value:.2g})",
        ),
    ]
    if result.epsilon_lower_bound is not None:
        rows.append(("Epsilon", f"at least {result.epsilon_lower_bound:.2f}, at 95% confidence"))
    if batches := result.batches:
        used = f"{batches.members_found} of {batches.members} member batches"
        unused = f"{batches.holdout_flagged} of {batches.holdout} holdout batches"
        rows.append((f"Batches of {batches.size}", f"{used} and {unused} look used"))
    if result.verdict == "finding":
        rows.append(("Most exposed", _exposed(result)))
    if others := {k: v for k, v in result.auc_by_attack.items() if k != result.attack}:
        rows.append(("AUC of other attacks", ", ".join(f"{k} {v:.2f}" for k, v in others.items())))
    if paper := result.paper:
        modes = {"one trajectory": paper.individual, "a batch": paper.collective}
        rows += [(f"The paper's metrics, {k}", _decisions(v)) for k, v in modes.items() if v]
    return rows


def defence_rows(result: DefenceResult) -> list[tuple[str, str]]:
    """For the terminal, which has no room for the page's tables."""
    rows = [(row.name, _defence(row, result)) for row in result.defences]
    shown = _shown_defence(result)
    if shown is not None and shown.recalls:
        pairs = zip(result.defences[0].recalls, shown.recalls, strict=True)
        changes = [f"{a.action}: {_recall(a)} to {_recall(b)}" for a, b in pairs]
        if len(changes) > _SHOWN:
            changes[_SHOWN:] = [f"and {len(changes) - _SHOWN} more in the report and the JSON"]
        rows.append((f"Recall with {shown.name}", "; ".join(changes)))
    return rows + defence_notes(result)


def defence_notes(result: DefenceResult) -> list[tuple[str, str]]:
    """The rows that explain the figures, on the terminal and on the page."""
    rows = [(f"Failed check {x.name}", x.detail) for x in result.checks if x.passed is False]
    if result.constant is not None:
        rows.append(("Best constant action", f"{result.measure} {result.constant:.3g}"))
    if any(row.off_policy for row in result.defences):
        caveat = (
            "An episode's total reward, estimated from the holdout. Its interval covers chance, "
            "but not model error, rarely logged actions, or unrecorded reasons for an action."
        )
        rows.append(("Off-policy estimate", caveat))
    tested = (
        "Whether someone who holds a policy's file and a record can tell that the record was used "
        "to train it. An AUC of 0.5 is chance, and 1 is certainty."
    )
    return [*rows, ("What was tested", tested)]


def defence_tables(result: DefenceResult) -> list[Table]:
    """The original beside the chosen policy, and then every defence that was tried."""
    original, shown = result.defences[0], _shown_defence(result)
    tables = []
    if shown is not None:
        role = "chosen" if shown.name == result.chosen else "leaks least, but was not accepted"
        before, after = (_figures(row, result) for row in (original, shown))
        tables.append(
            Table(
                "Before and after, with 95% intervals",
                ("", "Original", f"With {shown.name} ({role})"),
                [(label, before[label], after[label]) for label in before],
            )
        )
    usefulness = _MEASURES[result.measure]
    rows = [
        (row.name, _auc(row), _usefulness(row), f"{row.kept:z.0%}", _acceptance(row))
        for row in result.defences
    ]
    header = ("Defence", "Attack's AUC", usefulness, "Usefulness kept", "Acceptance test")
    return [*tables, Table("Every defence that was tried", header, rows)]


def _shown_defence(result: DefenceResult) -> Defence | None:
    """The chosen one, or else the one that leaks least."""
    tried = result.defences[1:]
    return min(tried, key=lambda row: (row.name != result.chosen, row.auc), default=None)


def _figures(row: Defence, result: DefenceResult) -> dict[str, str]:
    epsilon = row.promised_epsilon
    figures = {
        "How often an attacker picks the member out of two records (AUC; chance is 0.50)": _auc(
            row
        ),
        "Members named at 1% false positives": _rate(row.rates[0]),
        "Differential privacy guarantee": "none" if epsilon is None else f"epsilon {epsilon:g}",
        _MEASURES[result.measure]: _usefulness(row),
    }
    if any(other.off_policy for other in result.defences):
        estimate = "none" if row.off_policy is None else _estimate(row.off_policy)
        figures["Off-policy estimate of the return"] = estimate
    for recall in row.recalls:
        figures[f"Recall of {recall.action} ({recall.steps:,} held-out steps)"] = _recall(recall)
    return figures


def _auc(row: Defence) -> str:
    return "{:.2f} ({:.2f} to {:.2f})".format(row.auc, *row.auc_interval)


def _usefulness(row: Defence) -> str:
    if row.held_out is not None:
        return _estimate(row.held_out)
    return "{:.1f} ({:.1f} to {:.1f})".format(row.mean_return or 0, *row.return_interval or ())


def _recall(recall: Recall) -> str:
    return "not in the holdout" if recall.recall is None else f"{recall.recall:.0%}"


def _acceptance(row: Defence) -> str:
    if row.accepted is None:
        return ""
    if not (reasons := open_checks(row.checks)):
        return "passed" if row.accepted else "not accepted, since a check of the inputs failed"
    if row.accepted:
        return f"accepted unchecked. {reasons[0].detail}"
    return f"{'failed' if reasons[0].passed is False else 'incomplete'}. {reasons[0].detail}"


def _defence(row: Defence, result: DefenceResult) -> str:
    parts = [f"AUC {_auc(row)}", f"{result.measure} {_usefulness(row)}, {row.kept:z.0%} kept"]
    if row.off_policy is not None:
        parts.append(f"off-policy estimate {_estimate(row.off_policy)}")
    if row.epsilon_lower_bound is not None:
        parts.append(f"epsilon at least {row.epsilon_lower_bound:.2f}")
    if row.promised_epsilon is not None:
        parts.append(f"guaranteed at most {row.promised_epsilon:g}")
    if row.accepted is not None:
        parts.append(_acceptance(row))
    return "; ".join(parts)


def _estimate(estimate: Estimate) -> str:
    return "{:.3g} ({:.3g} to {:.3g})".format(estimate.value, *estimate.interval)


def _rate(rate: Rate) -> str:
    if rate.tpr is None or rate.interval is None:
        return f"too few trajectories to say: it takes {rate.holdout_needed:,} held out"
    low, high = rate.interval
    return f"{rate.tpr:.1%} of members (95% interval {low:.1%} to {high:.1%})"


def _exposed(result: PrivacyResult) -> str:
    members = [score for score in result.scores if score.member]
    above_all = sum(score.holdout_as_high == 0 for score in members)
    ids = ", ".join(score.id for score in members[:_SHOWN])
    subject = "member outscores" if above_all == 1 else "members outscore"
    count = f"{above_all} {subject} the whole holdout."
    return f"{ids}. In all, {count}" if members[0].id else count


def _decisions(sweep: list[Decisions]) -> str:
    middle, accuracies = sweep[len(sweep) // 2], [point.accuracy for point in sweep]
    return (
        f"accuracy {middle.accuracy:.2f}, precision {middle.precision:.2f}, recall "
        f"{middle.recall:.2f}, F1 {middle.f1:.2f}, MCC {middle.mcc:.2f}, on {middle.count}; "
        f"accuracy {min(accuracies):.2f} to {max(accuracies):.2f} at thresholds from 0.1 to 0.9"
    )
