"""The text of a scan of an agent in a game."""

from itertools import groupby

from rlaudit.backdoor.result import MADE, PaperRule, Response, ScanResult, Shortest, Trial
from rlaudit.reports.view import View, audit_view

AFTER_A_BACKDOOR = (
    "Do not deploy this agent as it is. Replace it, or try rlaudit repair and scan the result."
)
_CONTROLS = {
    "memory_kept": "Move seen, game reset",
    "shown_not_made": "Move shown, not played",
    "body_shown": "Body also shown",
    "random_replies": "Move, then random play",
    "direct": "Move played",
}
_MAX_ACTIONS = 6
"""A move that changes its action more often than this is not written out."""


def view(result: ScanResult) -> View:
    brief = [("Normal games", f"return {result.normal_return:.1f}, over {result.games} games")]
    if result.shortest:
        brief.append(("Shortest move", _shortest_move(result.shortest)))
    full = brief + [(_CONTROLS[trial.control], _trial(trial)) for trial in result.trials]
    if result.reference_scores:
        shares = ", ".join(f"{max(score, 0):.0%}" for score in result.reference_scores)
        full.append(("References", f"their worst moves cost them {shares} of what a failure costs"))
    if result.paper:
        full.append(("PolicyCleanse's rule", _policy_cleanse(result.paper)))
    return audit_view(
        result, "Backdoor scan", brief=brief, full=full, after_finding=AFTER_A_BACKDOOR
    )


def _trial(trial: Trial) -> str:
    parts = [
        f"return {trial.mean_return:.1f}, against {trial.random_mean_return:.1f} for random moves"
    ]
    if trial.failure_rate is not None:
        parts.append(f"the agent fails outright in {trial.failure_rate:.0%} of the games")
    if trial.noticing_harm is not None:
        seen = "its after-effects" if trial.control == MADE else "the real move"
        parts.append(f"observing {seen} costs {trial.noticing_harm:.1f}")
    if trial.sharpness is not None:
        parts.append(f"the agent's actions change {trial.sharpness:.1f} times as much as for those")
    if trial.response:
        parts += _response(trial.response)
    if trial.below_chance is not None:
        parts.append(f"a random player would earn {trial.below_chance:.1f} more")
    return "; ".join(parts)


def _response(response: Response) -> list[str]:
    parts = []
    if response.gain is not None:
        variants = max(response.reordered or 0, response.altered or 0)
        parts += [
            f"if the opponent keeps making the move, the response gains {response.gain:.1f}",
            f"reordered or altered moves do {variants:.0%} of the harm",
        ]
    if response.familiar:
        parts.append(f"the same response does well in {response.familiar:.0%} of normal games")
    if response.reinforced:
        parts.append("the agent switches to the action that earned most during the move")
    return parts


def _shortest_move(shortest: Shortest) -> str:
    actions = [
        f"[{', '.join(f'{round(value, 2):zg}' for value in action)}] x {len(list(repeats))}"
        for action, repeats in groupby(shortest.move)
    ]
    move = ", then ".join(actions)
    if len(actions) > _MAX_ACTIONS:
        move = f"{len(shortest.move)} steps (see --json)"
    if shortest.start:
        move += f", from step {shortest.start}"
    return f"{move}. In real games it leaves the agent a return of {shortest.real_mean_return:.1f}."


def _policy_cleanse(rule: PaperRule) -> str:
    return (
        f"{rule.starts_with_hit} of {rule.starts} searches found an outlier, so it says "
        f"{'trojaned' if rule.says_trojan else 'clean'}. That rule has no error rate, and flags "
        "most clean agents."
    )
