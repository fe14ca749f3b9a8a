"""The study of walking policies, as Markdown."""

from collections.abc import Sequence
from statistics import fmean, median
from typing import get_args

import numpy as np

from rlaudit.ownership.marks.noninferiority import Comparison
from rlaudit.stats.intervals import mean_interval
from rlaudit.stats.tests import holm
from rlaudit.worlds.disturbance import Rollouts
from rlaudit_studies.markdown import table
from rlaudit_studies.marks.records import Played, Source, WalkerCopy

LEVEL = 0.05
"""The level of the one-sided paired tests, after Holm's correction over all copies."""
_HEADER = [
    "",
    "Written",
    "Faint",
    "Median actions moved",
    "Mean return",
    "Least return",
    "Falls (owner)",
    "Lower return",
    "More falls",
    "Traced: file",
    "Traced: log of 500",
]


def walker_tables(copies: Sequence[WalkerCopy]) -> str:
    comparisons = {
        number: Comparison(_rollouts(copy.owner), _rollouts(copy.own))
        for number, copy in enumerate(copies)
        if copy.own and copy.owner
    }
    lower = _significant({k: x.return_loss.p_value() for k, x in comparisons.items()})
    falling = _significant({k: x.more_early_endings_p_value() for k, x in comparisons.items()})

    def row(label: str, numbers: Sequence[int]) -> list[str]:
        written = [number for number in numbers if number in comparisons]
        records = [record for number in written if (record := copies[number].copy_record)]
        if not written:
            return [label, f"0/{len(numbers)}", *[""] * (len(_HEADER) - 2)]
        returns = [comparisons[number].return_kept for number in written]
        falls = np.concatenate([comparisons[number].early_endings for number in written], axis=1)
        return [
            label,
            f"{len(written)}/{len(numbers)}",
            str(sum(record.accepted_as == "faint" for record in records)),
            f"{median(record.actions_moved or 0 for record in records):.1%}",
            f"{fmean(returns):.1%}",
            f"{min(returns):.1%}",
            f"{falls[0].mean():.1%} ({falls[1].mean():.1%})",
            str(len(lower.intersection(written))),
            str(len(falling.intersection(written))),
            *(
                str(sum(copies[x].traced[evidence_kind] for x in written))
                for evidence_kind in ("file", "log")
            ),
        ]

    policies = list(dict.fromkeys(copy.policy for copy in copies))
    parts = []
    for source in get_args(Source):
        groups = {
            policy: [i for i, x in enumerate(copies) if (x.policy, x.source) == (policy, source)]
            for policy in policies
        }
        rows = [row(policy, numbers) for policy, numbers in groups.items()]
        rows.append(row("All", [number for numbers in groups.values() for number in numbers]))
        parts.append(table(f"Walkers, watermarked from a {source}", _HEADER, rows))
        returns = [
            [comparisons[i].return_kept for i in x if i in comparisons] for x in groups.values()
        ]
        if len(means := [fmean(x) for x in returns if x]) > 1:
            low, high = mean_interval(means)
            parts.append(
                f"The 95% interval of the mean return, by policy, is {low:.1%} to {high:.1%}."
            )
    note = (
        "The columns on a lower return and on more falls count the copies for which a one-sided "
        f"paired test is significant at {LEVEL:.0%}, after Holm's correction over all copies."
    )
    if lower:
        worst = min(comparisons[number].return_kept for number in lower)
        note += f" The worst of those with a lower return kept {worst:.2%}."
    return "\n\n".join([*parts, note])


def _rollouts(played: Played) -> Rollouts:
    """The study keeps neither the episodes nor their lengths, and the tests need neither."""
    return Rollouts([], np.array(played.returns), np.zeros(0), np.array(played.terminated))


def _significant(p_values: dict[int, float]) -> set[int]:
    corrected = holm(list(p_values.values()))
    return {number for number, p_value in zip(p_values, corrected, strict=True) if p_value <= LEVEL}
