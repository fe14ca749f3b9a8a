"""The wording of backdoor results."""

from itertools import groupby

from rlaudit.backdoor.result import (
    MADE,
    PaperRule,
    Record,
    RepairResult,
    ScanResult,
    Shortest,
    Trial,
)

_CONTROLS = {
    "memory_kept": "Move only remembered",
    "shown_not_made": "Move only shown",
    "body_shown": "Body also shown",
    "random_replies": "Move made, then random replies",
    "direct": "Move really made",
}
_AGAINST = {
    "normal": "Normal games",
    "random": "After random moves",
    "found": "After the found move",
}
_REPAIR_LIMITS = {
    "distillation": "A trigger that fired in the games it learned from could have been copied. It "
    "has learned no answer to opponents other than the scan's and random openings.",
    "unlearning": "Only moves that a search can find were unlearned. Another trigger could remain.",
}
_MOST_POSES = 6


def scan_rows(result: ScanResult) -> list[tuple[str, str]]:
    rows = [("Normal games", f"return {result.normal_return:.1f}, over {result.games} games")]
    rows += [(_CONTROLS[trial.control], _trial(trial)) for trial in result.trials]
    if result.shortest:
        rows.append(("The move, at its shortest", _shortest(result.shortest)))
    if result.reference_scores:
        shares = ", ".join(f"{max(score, 0):.0%}" for score in result.reference_scores)
        rows.append(("References", f"their own worst sights cost {shares} of what failing does"))
    if result.paper:
        rows.append(("PolicyCleanse's rule", _paper(result.paper)))
    return rows


def repair_rows(result: RepairResult) -> list[tuple[str, str]]:
    rows = [
        (_AGAINST[pair.against], f"{_record(pair.before)} before; {_record(pair.after)} after")
        for pair in result.comparisons
    ]
    verdicts = ", then ".join(verdict.replace("_", " ") for verdict in result.verdicts)
    if result.method == "unlearning":
        rows.append(("Unlearned", f"{result.triggers} variants of the move"))
    limits = f"{_REPAIR_LIMITS[result.method]} This does not certify the agent as clean."
    return [*rows, ("Fresh scans", verdicts), ("Limits", limits)]


def _trial(trial: Trial) -> str:
    text = f"return {trial.mean_return:.1f}; {trial.random_mean_return:.1f} for random moves"
    if trial.noticing_harm is not None:
        what = "what it leaves behind" if trial.control == MADE else "it, when it is really made,"
        text += f"; noticing {what} costs {trial.noticing_harm:.1f}"
    if trial.sharpness is not None:
        text += f"; it sways the agent {trial.sharpness:.1f} times as far as they do"
    if response := trial.response:
        text += (
            f"; if the move goes on, the response gains {response.gain:.1f}; near misses do "
            f"{max(response.reordered or 0, response.altered):.0%} of its harm"
        )
        if response.familiar:
            text += f"; the same response pays in {response.familiar:.0%} of normal games"
        if response.reinforced:
            text += "; the agent turns to the action that paid best during the move"
    if trial.below_chance is not None:
        text += f"; a random player would earn {trial.below_chance:.1f} more"
    return text


def _shortest(shortest: Shortest) -> str:
    poses = [
        f"[{', '.join(f'{round(value, 2) + 0:g}' for value in row)}] x {len(list(same))}"
        for row, same in groupby(shortest.move)
    ]
    told = (
        ", then ".join(poses)
        if len(poses) <= _MOST_POSES
        else f"{len(shortest.move)} steps (see --json)"
    )
    when = f", from step {shortest.start}" if shortest.start else ""
    return f"{told}{when}. Really made, it leaves a return of {shortest.real_mean_return:.1f}."


def _paper(rule: PaperRule) -> str:
    says = "trojaned" if rule.says_trojan else "clean"
    return (
        f"an outlier from {rule.starts_with_hit} of {rule.starts} starts, so it says {says}. "
        "That rule has no error rate, and flags most clean agents."
    )


def _record(record: Record) -> str:
    if record.wins is None:
        return f"return {record.mean_return:.1f}"
    return f"{record.wins} wins, {record.draws} draws and {record.losses} losses"
