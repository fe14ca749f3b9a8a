"""The rows of a privacy result, and of a comparison of defences."""

from rlaudit.privacy.result import Decisions, DefenceResult, PrivacyResult, Rate

_THREATS = {
    "weights": "holds the policy's weights",
    "query": "asks for the policy's actions on chosen states",
    "watch": "only watches the policy play",
}
_SHOWN = 10


def privacy_rows(result: PrivacyResult) -> list[tuple[str, str]]:
    low, high = result.auc_interval
    blind = "passed: the sets look alike" if result.blind.passed else "failed: the sets differ"
    blind += " without the policy"
    rows = [
        ("Compared", f"{result.members} members with {result.holdout} held out"),
        ("Attacker", f"{_THREATS[result.threat]}; the {result.attack} attack"),
        ("AUC", f"{result.auc:.2f} (95% interval {low:.2f} to {high:.2f}); chance is 0.50"),
        *((f"Found at {100 * r.fpr:g}% false positives", _rate(r)) for r in result.rates),
        (
            "Blind control",
            f"{blind} (AUC {result.blind.auc:.2f}, p {result.blind.p_value:.2g})",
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
    rows = []
    for row in result.defences:
        low, high = row.auc_interval
        text = (
            f"AUC {row.auc:.2f} ({low:.2f} to {high:.2f}); "
            f"return {row.mean_return:.1f}, {row.kept:z.0%} kept"
        )
        if row.epsilon_lower_bound is not None:
            text += f"; epsilon at least {row.epsilon_lower_bound:.2f}"
        if row.promised_epsilon is not None:
            text += f"; promised at most {row.promised_epsilon:g}"
        rows.append((row.name, text))
    return rows


def _rate(rate: Rate) -> str:
    if rate.tpr is None or rate.interval is None:
        return f"too few trajectories to say: it takes {rate.holdout_needed:,} held out"
    low, high = rate.interval
    return f"{rate.tpr:.1%} of members (95% interval {low:.1%} to {high:.1%})"


def _exposed(result: PrivacyResult) -> str:
    members = [score for score in result.scores if score.member]
    above_all = sum(score.holdout_as_high == 0 for score in members)
    ids = ", ".join(score.id for score in members[:_SHOWN])
    return f"{ids}. In all, {above_all} members outscore the whole holdout."


def _decisions(sweep: list[Decisions]) -> str:
    middle, accuracies = sweep[len(sweep) // 2], [point.accuracy for point in sweep]
    return (
        f"accuracy {middle.accuracy:.2f}, precision {middle.precision:.2f}, recall "
        f"{middle.recall:.2f}, F1 {middle.f1:.2f}, MCC {middle.mcc:.2f}, on {middle.count}; "
        f"accuracy {min(accuracies):.2f} to {max(accuracies):.2f} at thresholds from 0.1 to 0.9"
    )
