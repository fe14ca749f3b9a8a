"""The study of tracing from motion, as Markdown."""

from collections.abc import Sequence
from statistics import fmean, median

from rlaudit_studies.markdown import table
from rlaudit_studies.marks.motion import NOISE_DEGREES
from rlaudit_studies.marks.records import MotionSuspect, outcome_counts


def motion_tables(suspects: Sequence[MotionSuspect], alpha: float) -> str:
    groups: dict[tuple[str, str], list[MotionSuspect]] = {}
    for suspect in suspects:
        groups.setdefault((suspect.policy, suspect.kind), []).append(suspect)
    header = ["", "Actions moved", "Mean return", "Least return"]
    header += [f"{noise:g}° of noise" for noise in NOISE_DEGREES]
    rows = [_row(f"{policy}, {kind}", group) for (policy, kind), group in groups.items()]
    traces = [trace for suspect in suspects for trace in suspect.traces]
    seconds = [trace.seconds for trace in traces]
    note = (
        "Each cell counts the recordings that named the right licensee, were inconclusive, and "
        f"were cleared. {sum(x.innocent_named > 0 for x in traces)} of all {len(traces):,} traces "
        f"matched an innocent slot, where alpha allows {alpha * len(traces):.2g} on average. The "
        f"slowest trace took {max(seconds):.0f} CPU-seconds, and the median one "
        f"{median(seconds):.1f}."
    )
    return f"{table('Tracing from motion', header, rows)}\n\n{note}"


def _row(label: str, group: Sequence[MotionSuspect]) -> list[str]:
    returns = [x.return_kept for x in group if x.return_kept is not None]
    cost = ["", "", ""]
    if returns:
        moved = fmean(x.actions_moved or 0 for x in group)
        cost = [f"{moved:.1%}", f"{fmean(returns):.1%}", f"{min(returns):.1%}"]
        label += f" ({len(group)})"
    cells = [
        outcome_counts([x for suspect in group for x in suspect.traces if x.noise == noise])
        for noise in NOISE_DEGREES
    ]
    return [label, *cost, *cells]
