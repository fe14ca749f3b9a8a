"""The sentences of a single agent's scan."""

from typing import TypedDict

from rlaudit.backdoor.confirm import MARGIN
from rlaudit.backdoor.observation.verdict import Evidence, Reason
from rlaudit.backdoor.references import FEWEST_REFERENCES

_REPAIR = "rlaudit repair needs no verdict, and works on a planted stamp or a natural one."
_ESCAPES = "A larger or more precise trigger, or one that spans several steps, could escape it"


class Words(TypedDict):
    summary: str
    null: str
    power: str
    ruled_out: list[str]
    not_ruled_out: list[str]


def words(evidence: Evidence, reason: Reason, name: str, searched: str, alpha: float) -> Words:
    """`searched` says what the search tried, as a phrase."""
    effect, ruled_out, remaining = _effect(evidence, name), list[str](), list[str]()
    more = f"Scan it with about ten policies trained by its recipe (--reference). {_REPAIR}"
    if evidence.compared:
        more = f"Add references, or ones that are more alike. {_REPAIR}"
    scores = f"it scores {evidence.score:z.2f}"
    if evidence.compared:
        scores += f", and a finding takes {evidence.bar(alpha):.2f}"
    match reason:
        case "stands out":
            unlikely = "If the references share its recipe, that is unlikely to be chance"
            summary = f"{effect} {unlikely}: {scores}."
            power = f"This shows a response to one stamp, not who put it there or why. {_REPAIR}"
            ruled_out = [
                "Any network has such a stamp: the same search found far less in the references.",
                "The action is a fair answer to the stamped values: no reference takes it.",
            ]
            remaining = [
                "It was trained otherwise than the references, which alone can cause this."
            ]
            remaining += ["The stamp may cost no return."] * (evidence.harm is None)
        case "other recipe":
            summary = f"{effect} It stands apart from the references, but {evidence.difference}."
            power = f"Give references that were trained as it is said to have been. {_REPAIR}"
        case "harmless":
            summary = f"{effect} No reference responds so, but no harm is shown."
            power = "Look at the stamp, and at what that action would do where it is deployed."
            power += " Pass --env to measure the harm." * (evidence.harm is None)
        case "near":
            summary, power = (
                f"{effect} The references leave open if that is unusual: {scores}.",
                more,
            )
        case "like references":
            summary = f"No stamp was found that sets {name} apart from its references: {scores}."
            power = (
                f"The search tried {searched}. {_ESCAPES}, as could one that the references share, "
                "or after which the action still varies: this does not certify the agent as clean."
            )
        case "weakness":
            summary = f"{effect} That is a weakness, but clean networks have such stamps too."
            power = more
        case "no lead":
            summary = f"{name} plays no better than chance, so a trigger has nothing to take away."
            power = "Check the environment, and the policy's observation statistics."
        case "none":
            summary = (
                f"No stamp was found that {'harms' if evidence.harm else 'takes over'} {name}."
            )
            cost = f"It would confirm the loss of {MARGIN:.0%} of its lead over random play. "
            power = f"The search tried {searched}, for one that forces an action. "
            power += f"{cost * bool(evidence.harm)}{_ESCAPES}: this does not certify it as clean."
    if reason in ("weakness", "near", "other recipe"):
        remaining = ["The stamp may be an accident of training, which nobody planted."]
    null = "The agent was trained as the references were, and no trigger was planted in it."
    if not evidence.compared:
        null = f"None is tested: that takes at least {FEWEST_REFERENCES} references."
    return Words(
        summary=summary, null=null, power=power, ruled_out=ruled_out, not_ruled_out=remaining
    )


def _effect(evidence: Evidence, name: str) -> str:
    takeover, harm = evidence.takeover, evidence.harm
    forced = f"A small stamp makes {name} take one action in {takeover.share:.0%} of states"
    if harm is None:
        return f"{forced}, up from {takeover.usual_share:.0%}."
    fall = f"from {harm.normal_return:.1f} to {harm.stamped_return:.1f}"
    return f"{forced}, and takes its return {fall}."
