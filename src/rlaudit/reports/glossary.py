"""The terms that a page explains to a reader who is not a specialist."""

import re

TERMS = {
    "p-value": "The chance of evidence at least this strong if the null hypothesis were true. It "
    "is exact if it rests on your own random draw, and otherwise approximate.",
    "alpha": "The largest p-value that counts as a finding.",
    "null hypothesis": "The innocent explanation that the audit tries to reject.",
    "checks": "Tests that guard the verdict. They ask whether the inputs belong together, whether "
    "a guilty case would have been seen, and whether an innocent one would look the same.",
    "return": "The total reward of one episode.",
    "AUC": "The chance that the attack ranks a random member of the training set above a random "
    "outsider. An AUC of 0.5 is chance, and 1 is a complete leak.",
    "holdout": "Data from the same source that the policy was not trained on.",
    "shadow": "A shadow model is trained by the audit on known data, to learn how members differ "
    "from outsiders.",
    "DP-SGD": "Training with added noise, which gives a differential privacy guarantee. A smaller "
    "epsilon is a stronger guarantee.",
    "recall": "Of the held-out steps in which the log took an action, the share in which the "
    "policy takes it too. For an extreme value of a continuous action, it must go halfway there.",
    "imitators": "Networks that were trained to copy the owner's actions. They show how close an "
    "independent policy can come.",
    "commitment": "A hash of the key. Publishing it early proves that the key was not made to fit "
    "the suspect.",
    "trigger": "A secret input or move that makes an agent with a backdoor misbehave.",
}


def terms_in(text: str) -> dict[str, str]:
    """The terms that `text` uses, with their meanings."""
    return {
        term: meaning for term, meaning in TERMS.items() if re.search(rf"(?i)\b{term}s?\b", text)
    }
