"""The text of a privacy audit."""

from rlaudit.privacy.result import Decisions, PrivacyResult, Rate
from rlaudit.reports.view import Row, View, audit_view

_THREATS = {
    "weights": "a copy of the policy's file",
    "query": "a way to ask the policy for its action in any state",
    "watch": "to watch the policy play, for thousands of steps",
}
_SPLITS = {
    "drawn": "by recorded coin flips, which were checked",
    "stated": "at random, as the user stated",
    "unknown": "in a way that is not known to be random",
}
_ATTACKS = {
    "combined": "every sign of overfitting, weighted by how well it exposes the shadow models",
    "paired": "the policy's error against that of the shadow models",
    "lira": "the likelihood ratio attack (LiRA)",
    "rmia": "the robust membership inference attack (RMIA)",
    "paper": "the trajectory classifier of Gomrokchi and others",
}
_MAX_IDS = 10
_AFTER_A_FINDING_WITHOUT_DEFEND = (
    "Do not release this policy if it must stay secret which episodes it learned from. Audit an "
    "earlier checkpoint, or train on more episodes."
)
_AFTER_A_FINDING = (
    "Do not release this policy as it is. Compare defences with rlaudit defend, and audit the one "
    "that you choose."
)


def view(result: PrivacyResult) -> View:
    low, high = result.auc_interval
    auc = ("AUC", f"{result.auc:.2f} (95% interval {low:.2f} to {high:.2f}); chance is 0.50")
    data = f"{result.members:,} members and {result.holdout:,} held out"
    if "split" in result.model_fields_set:  # the first release did not record it
        data += f", split {_SPLITS[result.split]}"
    brief = [auc, ("Data", data)]
    full = [*_scope_rows(result), *brief, *_leakage_rows(result), *_attack_rows(result)]
    advice = _AFTER_A_FINDING_WITHOUT_DEFEND if result.scored_steps else _AFTER_A_FINDING
    return audit_view(result, "Privacy audit", brief=brief, full=full, after_finding=advice)


def rate_text(rate: Rate) -> str:
    if rate.tpr is None or rate.interval is None:
        return f"not measured, since that needs a holdout of {rate.holdout_needed:,}"
    low, high = rate.interval
    return f"{rate.tpr:.1%} (95% interval {low:.1%} to {high:.1%})"


def _scope_rows(result: PrivacyResult) -> list[Row]:
    record = "one person's or group's records" if result.settings.get("group") else "one episode"
    tested = (
        f"Whether someone who holds {record} can tell that the policy was trained on that data. "
        "Whether data can be rebuilt from the policy was not tested."
    )
    needs = (
        "The logged states and actions in question, similar data to compare with, and "
        f"{_THREATS[result.threat]}."
    )
    return [("What was tested", tested), ("What an attacker needs", needs)]


def _leakage_rows(result: PrivacyResult) -> list[Row]:
    rows = [
        ("Members identified", f"at {100 * rate.fpr:g}% false positives: {rate_text(rate)}")
        for rate in result.rates
    ]
    if result.epsilon_lower_bound is not None:
        rows.append(("Epsilon", f"at least {result.epsilon_lower_bound:.2f}, at 95% confidence"))
    if batches := result.batches:
        members = f"{batches.members_found} of {batches.members} batches of members"
        holdout = f"{batches.holdout_flagged} of {batches.holdout} from the holdout"
        rows.append(
            (f"Batches of {batches.size}", f"{members} and {holdout} look like training data")
        )
    if result.verdict == "finding":
        rows.append(("Most exposed", _most_exposed(result)))
    return rows


def _attack_rows(result: PrivacyResult) -> list[Row]:
    attack = f"{result.attack}: {_ATTACKS[result.attack]}"
    if result.chunk > 1:
        attack += f", on chunks of {result.chunk} actions"
    if result.scored_steps:
        attack += f", at {result.scored_steps:,} steps"
    rows = [("Attack", attack)]
    others = [
        f"{name} {auc:.2f}" for name, auc in result.auc_by_attack.items() if name != result.attack
    ]
    if others:
        rows.append(("AUC of other attacks", ", ".join(others)))
    blind = result.blind
    outcome = "passed: the sets look alike" if blind.passed else "failed: the sets differ"
    figures = f"AUC {blind.auc:.2f}, p-value {blind.p_value:.2g}"
    rows.append(("Blind control", f"{outcome} without the policy ({figures})"))
    if paper := result.paper:
        sweeps = {"one trajectory": paper.individual, "a batch": paper.collective}
        rows += [
            ("The paper's metrics", f"for {unit}: {_metrics(sweep)}")
            for unit, sweep in sweeps.items()
            if sweep
        ]
    return rows


def _most_exposed(result: PrivacyResult) -> str:
    members = [score for score in result.scores if score.member]
    above_all = sum(score.holdout_as_high == 0 for score in members)
    subject = "member scores" if above_all == 1 else "members score"
    count = f"{above_all} {subject} higher than the whole holdout."
    if not members[0].id:  # a copy for others has no ids
        return count
    return f"{', '.join(score.id for score in members[:_MAX_IDS])}. In all, {count}"


def _metrics(sweep: list[Decisions]) -> str:
    middle = sweep[len(sweep) // 2]
    accuracies = [point.accuracy for point in sweep]
    return (
        f"accuracy {middle.accuracy:.2f}, precision {middle.precision:.2f}, recall "
        f"{middle.recall:.2f}, F1 {middle.f1:.2f}, MCC {middle.mcc:.2f}, on {middle.count}; "
        f"accuracy {min(accuracies):.2f} to {max(accuracies):.2f} at thresholds from 0.1 to 0.9"
    )
