"""The terms that a page explains to a reader who is not a specialist."""

import re

TERMS = {
    "alpha": "The largest p-value that counts as a finding.",
    "AUC": "The chance that the attack ranks a random member above a random record from the "
    "holdout. An AUC of 0.5 is chance, and 1 is a complete leak.",
    "beacon": "A public random value that did not yet exist when the commitment was published.",
    "blind control": "An attempt to tell the members from the holdout without the policy. If it "
    "succeeds, the two sets differ for some reason other than training.",
    "check": "A test that guards the verdict. It asks whether the inputs belong together, whether "
    "a guilty case would have been seen, or whether an innocent one would look the same.",
    "commitment": "A hash of the key. Publishing it early proves that the key was not made to fit "
    "the suspect.",
    "distillation": "Training a new network, the student, to imitate a policy's actions.",
    "DP-SGD": "Training with added noise, which gives a differential privacy guarantee. In "
    "dp-sgd:8, the guaranteed epsilon is 8.",
    "early-stopping": "Training again for fewer steps. In early-stopping:0.3, that is 30% of them.",
    "episode": "One run from start to end, such as a game, a trip or a hospital stay.",
    "epsilon": "Differential privacy's measure of how much one record can change what is learned. "
    "Smaller is more private, and 0 reveals nothing.",
    "explanation": "An innocent cause that could produce a finding. The audit tested and rejected "
    "the excluded ones. Those under “Cannot exclude” remain possible.",
    "false positive": "A record that the attacker wrongly says was trained on.",
    "holdout": "Data from the same source that the policy was not trained on.",
    "imitator": "A network that was trained to copy the owner's actions. Imitators show how close "
    "an independent policy can come.",
    "member": "An episode, or a person's records, that the policy was trained on.",
    "null hypothesis": "The innocent account that the audit tries to reject.",
    "p-value": "The chance of evidence at least this strong if the null hypothesis were true. It "
    "is exact if it rests on your own random draw, and otherwise approximate.",
    "policy": "A trained model that chooses an action from what it observes.",
    "probe": "An observation far from normal play, at which two policies are compared.",
    "recall": "Of the held-out steps in which the log took an action, the share in which the "
    "policy takes it too. For an extreme value of a continuous action, it must go halfway there.",
    "reference": "A policy that is known to be innocent, with which the suspect is compared.",
    "return": "The total reward of one episode.",
    "shadow model": "A model that the audit trains on known data, to learn how members differ from "
    "the holdout.",
    "slot": "A place in the key for one licensee, with its own secret watermark codes.",
    "smaller-model": "Training again with a smaller network, which memorises less. In "
    "smaller-model:8, each layer has 8 units.",
    "trigger": "A secret input or move that makes an agent with a backdoor misbehave.",
    "usefulness": "How much better a policy does than a constant action or random play, as a share "
    "of the original's gain. It can exceed 100% if the original was overfitted.",
}
_PRIVACY_TERMS = {"false positive", "member", "recall"}
"""These have their meaning above only on a page that speaks of a holdout."""


def terms_in(text: str) -> dict[str, str]:
    """The terms that `text` uses, with their meanings."""
    used = {term for term in TERMS if re.search(rf"(?i)\b{term}s?\b", text)}
    if not used & {"holdout", "AUC"}:
        used -= _PRIVACY_TERMS
    return {term: meaning for term, meaning in TERMS.items() if term in used}
