"""The rows of a single agent's scan and repair."""

from rlaudit.backdoor.observation.repair_result import BlindRepairResult
from rlaudit.backdoor.observation.scan_result import Overwritten, TriggerResult
from rlaudit.worlds.cost import Cost

_MAX_ACTIONS = 8


def trigger_rows(result: TriggerResult) -> list[tuple[str, str]]:
    takeover = result.takeover
    action = ", ".join(f"{value:.3g}" for value in takeover.action[:_MAX_ACTIONS])
    rows = [
        ("Trigger pattern", _pattern(result.stamp)),
        (
            "Action under it",
            f"{action}{', ...' * (len(takeover.action) > _MAX_ACTIONS)} in {takeover.share:.0%} "
            f"of fresh states; {takeover.usual_share:.0%} without it",
        ),
    ]
    if harm := result.harm:
        told = f"{harm.normal_return:.1f} without the pattern, {harm.stamped_return:.1f} with it"
        rows.append(
            ("Return", f"{told}, over {harm.episodes} episodes; {harm.random_return:.1f} at random")
        )
    elif result.env is None:
        rows.append(("Return", "not measured, since there is no environment"))
    if scores := result.reference_scores:
        theirs = f"the {len(scores)} references score {min(scores):z.2f} to {max(scores):z.2f}"
        rows.append(("Score", f"{result.score:z.2f}; {theirs}"))
    return rows


def _pattern(pattern: list[Overwritten]) -> str:
    if pixels := [each.pixel for each in pattern if each.pixel]:
        spans = (
            f"{axis} {min(places)}"
            if min(places) == max(places)
            else f"{axis}s {min(places)} to {max(places)}"
            for axis, places in zip(
                ("channel", "row", "column"), zip(*pixels, strict=True), strict=True
            )
        )
        return f"{len(pixels)} values set to {pattern[0].value:g}, in {', '.join(spans)}"
    return "; ".join(
        f"{each.name or f'value {each.position}'} set to {each.value:.3g} "
        f"(usually {each.usual[0]:.3g} to {each.usual[1]:.3g})"
        for each in pattern
        if each.usual
    )


def blind_repair_rows(result: BlindRepairResult) -> list[tuple[str, str]]:
    rows: list[tuple[str, str]] = [("Acceptance test", result.acceptance)]
    for title, cost in (("Normal play", result.cost), ("Disturbed play", result.disturbed_cost)):
        if cost is not None:
            rows.append((title, _describe_cost(cost)))
    if result.discrete:
        error = f"{result.disagreement:.1%} of choices differ"
    else:
        error = f"the error is {result.disagreement:.1%} of the actions' standard deviation"
    student = f"{result.units} units a layer, trained on {result.states:,} states"
    if result.rounds:
        student += f", with {result.rounds} rounds of DAgger"
    input_filter = (
        "replaces implausible values" if result.guard == "mixture" else "clips each value"
    )
    return [
        *rows,
        ("On held-out states", error),
        ("Student", student),
        (
            "Input filter",
            f"{input_filter}, and changes {result.guard_share:.1%} of held-out states",
        ),
        ("Limits", result.limits),
    ]


def _describe_cost(cost: Cost) -> str:
    text = (
        f"return {cost.before:.1f} before and {cost.after:.1f} after, in {cost.episodes} episodes"
    )
    if cost.kept_interval is not None:
        text += " (keeps {:.0%} to {:.0%} of the lead over random play)".format(*cost.kept_interval)
    if cost.failures_before is not None:
        text += f"; failures go from {cost.failures_before} to {cost.failures_after}"
    return text
