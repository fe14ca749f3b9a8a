"""The text of a scan for a trigger pattern in a single agent's observations."""

from rlaudit.backdoor.observation.scan_result import Overwritten, TriggerResult
from rlaudit.reports.view import View, abbreviated, audit_view
from rlaudit.reports.views.backdoor import AFTER_A_BACKDOOR

_MAX_ACTIONS = 8


def view(result: TriggerResult) -> View:
    takeover = result.takeover
    action = abbreviated([f"{value:.3g}" for value in takeover.action], _MAX_ACTIONS)
    shares = f"{takeover.share:.0%} of states with the pattern, {takeover.usual_share:.0%} without"
    brief = [("Strongest pattern", _pattern(result.stamp))]
    if scores := result.reference_scores:
        references = f"the {len(scores)} references score {min(scores):z.2f} to {max(scores):z.2f}"
        brief.append(("Score", f"{result.score:z.2f}; {references}"))
    full = [*brief, ("Forced action", f"{action}, in {shares}")]
    if harm := result.harm:
        returns = (
            f"{harm.normal_return:.1f} without the pattern and {harm.stamped_return:.1f} with it, "
            f"over {harm.episodes} episodes; random play earns {harm.random_return:.1f}"
        )
        full.append(("Return", returns))
    elif result.env is None:
        full.append(("Return", "not measured, since there is no environment"))
    return audit_view(
        result, "Trigger scan", brief=brief, full=full, after_finding=AFTER_A_BACKDOOR
    )


def _pattern(pattern: list[Overwritten]) -> str:
    if pixels := [entry.pixel for entry in pattern if entry.pixel]:
        channels, rows, columns = zip(*pixels, strict=True)
        place = f"{_span('channel', channels)}, {_span('row', rows)}, {_span('column', columns)}"
        return f"{len(pixels)} values set to {pattern[0].value:g}, in {place}"
    return "; ".join(
        f"{entry.name or f'value {entry.position}'} set to {entry.value:.3g} "
        f"(usually {entry.usual[0]:.3g} to {entry.usual[1]:.3g})"
        for entry in pattern
        if entry.usual
    )


def _span(axis: str, indices: tuple[int, ...]) -> str:
    first, last = min(indices), max(indices)
    return f"{axis} {first}" if first == last else f"{axis}s {first} to {last}"
