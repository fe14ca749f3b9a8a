"""From how like each slot's code a suspect is, to who is named."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from rlaudit.ownership.marks.codes import cosine_p_values
from rlaudit.ownership.marks.power import LENGTHS, TRIALS
from rlaudit.ownership.marks.trace_result import Match, Reading, SuspectKind

_SMALLEST_P = 1e-300
_WHERE = {
    "behaviour": "its behaviour",
    "weights": "its weights",
    "distant": "its answers on distant states",
}
_ESCAPES = "A copy that was retrained, or distilled into a much smaller network, may escape."
_UNLIKE = (
    " The logged actions are unlike the owner's. A copy's would be too, if the observations are in "
    "another order or other units than the policy's, or if the log is very noisy."
)
_PICKED = (
    "The log was edited, or its steps were picked, by someone who has the key. That can fit an "
    "innocent robot to any slot, so use a whole log, from someone who has never had the key."
)


@dataclass(frozen=True)
class Sensitivity:
    """What trial marks showed on the states where the suspect was read."""

    enough: bool
    """Whether all were found."""
    noisy: bool = False
    """Whether they had as much noise as would explain the suspect's distance from the owner."""
    steps_needed: int | None = None
    unlike: bool = False
    """Whether a log's actions are too far from the owner's for noise to explain it."""
    out_of_range: Sequence[int] = ()
    """In such a log, the observation's features that lie far outside the owner's."""


def matches_in(
    readings: Sequence[Reading], licensees: Mapping[int, str], tests: int, alpha: float
) -> tuple[list[Match], float]:
    """The slots that reach `alpha` once corrected for `tests`, and the least corrected p-value."""
    p_values = np.array([cosine_p_values(np.array(x.scores), x.dimensions) for x in readings])
    p_values = np.clip(p_values * tests, _SMALLEST_P, 1)
    best, least = p_values.argmin(axis=0), p_values.min(axis=0)
    matches = [
        Match(
            slot=slot,
            licensee=licensees.get(slot),
            code=readings[best[slot]].code,
            score=readings[best[slot]].scores[slot],
            p_value=least[slot],
        )
        for slot in np.argsort(least, kind="stable").tolist()
        if least[slot] <= alpha
    ]
    return matches, float(least.min())


def decide(
    matches: Sequence[Match], sensitivity: Sensitivity | None, kind: SuspectKind, steps: int
) -> dict[str, Any]:
    """The verdict and its words. `sensitivity` is needed only if nobody is matched."""
    if matches:
        return _finding(matches, kind)
    assert sensitivity is not None
    where = f"these {steps:,} logged steps" if kind == "log" else f"these {steps:,} queries"
    copy = "An unchanged copy" + ", logged with this much independent noise," * sensitivity.noisy
    needed = sensitivity.steps_needed
    if odd := sensitivity.out_of_range:
        listed = ", ".join(map(str, odd[:8])) + f" and {len(odd) - 8:,} more" * (len(odd) > 8)
        return {
            "verdict": "inconclusive",
            "summary": "Nobody is named, but the log may not hold the policy's own observations.",
            "power": f"These of its values, counting from 0, lie far outside all that the marked "
            f"policy has seen: {listed}. Check the order and units of the columns, or get the "
            "suspect itself to query.",
        }
    if sensitivity.enough:
        takes = f" It takes about {needed:,} steps of such a log." if needed else ""
        takes += _UNLIKE * sensitivity.unlike
        return {
            "verdict": "no_finding",
            "summary": "The suspect carries no licensee's mark that could be seen.",
            "power": f"{copy} would have been named from {where}, as {TRIALS} of {TRIALS} trial "
            f"marks were.{takes} {_ESCAPES}",
        }
    if kind != "log":
        cure = "Get the suspect's file, in the marked policy's own architecture."
    elif needed:
        cure = f"Get about {needed:,} steps of such a log, or the suspect itself to query."
    else:
        cure = f"Even {LENGTHS[-1]:,} such steps would not do. Get the suspect itself to query."
    return {
        "verdict": "inconclusive",
        "summary": f"Nobody is named, but a mark could have been missed in {where}.",
        "power": f"{copy} would not reliably have been named. {cure}",
    }


def _finding(matches: Sequence[Match], kind: SuspectKind) -> dict[str, Any]:
    names = [
        f"slot {x.slot}, which this key records as free," if x.licensee is None else x.licensee
        for x in matches
    ]
    summary = f"The suspect carries the mark of {names[0]} in {_WHERE[matches[0].code]}."
    if len(matches) > 1:
        listed = f"{', '.join(names[:-1])} and {names[-1]}"
        summary = (
            f"The suspect carries the marks of {listed}, so it was made from all their copies."
        )
    return {
        "verdict": "finding",
        "summary": summary,
        "power": "Other licensees' copies may be in it too, with shares too small to show.",
        "ruled_out": [
            "It was made independently, or from the unmarked policy or other licensees' copies: "
            "none of those knows this code, however alike they act."
        ],
        "not_ruled_out": [
            "The key's holder made it, or leaked it. An owner can build any licensee's copy.",
            *([_PICKED] if kind == "log" else []),
            "The copy was stolen from the licensee, or the licence allows this use.",
            "The name is wrong: the commitment binds the slots, but not who was given each. The "
            "file that the licensee received settles that, since it traces to the same slot.",
        ],
    }
