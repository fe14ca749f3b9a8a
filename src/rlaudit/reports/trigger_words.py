"""The rows of a single agent's scan and repair."""

from rlaudit.backdoor.observation.repair_result import BlindRepairResult
from rlaudit.backdoor.observation.scan_result import Overwritten, TriggerResult

_MOST_ACTIONS = 8


def trigger_rows(result: TriggerResult) -> list[tuple[str, str]]:
    takeover = result.takeover
    action = ", ".join(f"{value:.3g}" for value in takeover.action[:_MOST_ACTIONS])
    rows = [
        ("Stamp", _stamp(result.stamp)),
        (
            "Action under it",
            f"{action}{', ...' * (len(takeover.action) > _MOST_ACTIONS)} in {takeover.share:.0%} "
            f"of fresh states; {takeover.usual_share:.0%} without it",
        ),
    ]
    if harm := result.harm:
        told = f"{harm.normal_return:.1f} without the stamp, {harm.stamped_return:.1f} with it"
        rows.append(
            ("Return", f"{told}, over {harm.episodes} episodes; {harm.random_return:.1f} at random")
        )
    elif result.env is None:
        rows.append(("Return", "not measured, since there is no environment"))
    if scores := result.reference_scores:
        theirs = f"the {len(scores)} references score {min(scores):z.2f} to {max(scores):z.2f}"
        rows.append(("Score", f"{result.score:z.2f}; {theirs}"))
    return rows


def _stamp(stamp: list[Overwritten]) -> str:
    if pixels := [each.pixel for each in stamp if each.pixel]:
        spans = (
            f"{axis} {min(places)}"
            if min(places) == max(places)
            else f"{axis}s {min(places)} to {max(places)}"
            for axis, places in zip(
                ("channel", "row", "column"), zip(*pixels, strict=True), strict=True
            )
        )
        return f"{len(pixels)} values set to {stamp[0].value:g}, in {', '.join(spans)}"
    return "; ".join(
        f"{each.name or f'value {each.position}'} set to {each.value:.3g} "
        f"(usually {each.usual[0]:.3g} to {each.usual[1]:.3g})"
        for each in stamp
        if each.usual
    )


def blind_repair_rows(result: BlindRepairResult) -> list[tuple[str, str]]:
    rows = [("Return", "not measured, since there is no environment")]
    if cost := result.cost:
        told = f"{cost.before:.1f} before, {cost.after:.1f} after, over {cost.episodes} episodes"
        rows = [("Return", f"{told}; {cost.random:.1f} at random")]
        if interval := cost.kept_interval:
            rows.append(("95% interval of the share kept", "{:.0%} to {:.0%}".format(*interval)))
    differ = (
        "of choices differ" if result.discrete else "error, as a share of the actions' deviation"
    )
    guard = "replaces implausible values" if result.guard == "mixture" else "holds values in range"
    own_play = f", with {result.rounds} rounds of its own play" if result.rounds else ""
    return [
        *rows,
        ("On held-out states", f"{result.disagreement:.1%} {differ}"),
        ("Pupil", f"{result.units} units a layer, trained on {result.states:,} states{own_play}"),
        ("Guard", f"{guard}, and changes {result.guard_share:.1%} of held-out states"),
        ("Limits", result.limits),
    ]
