"""What a page tells a reader who is no specialist: what to do next, and what its terms mean."""

import re

from rlaudit.core.results import AuditResult, Result
from rlaudit.privacy.result import DefenceResult

_AFTER_A_FINDING = {
    "check": "Do not open the flagged files with their usual library. Ask for the weights as "
    "safetensors or ONNX.",
    "trace": "Keep the key and the suspect's evidence unchanged, and have a third party repeat the "
    "test before you accuse anyone.",
    "ownership": "Ask how the suspect was trained. A common origin does not show who copied whom.",
    "lineage": "Ask which checkpoint the suspect started from. A common ancestor does not show who "
    "copied whom.",
    "privacy": "Do not release this policy as it is. Compare defences with rlaudit defend, and "
    "audit the one that you choose.",
    "backdoor": "Do not deploy this agent as it is. Replace it, or try rlaudit repair and scan the "
    "result.",
    "trigger": "Do not deploy this agent as it is. Replace it, or try rlaudit repair and scan the "
    "result.",
    "monitor": "Look at the flagged steps. A faulty sensor or a new situation can cause them, as "
    "an attack can.",
    "suite": "Follow the recommendation of each audit below that has a finding.",
}
_AFTER_NO_FINDING = (
    "This audit gives no reason to act. Read its limits before you rely on it, and repeat it "
    "when the inputs change."
)
_AFTER_INCONCLUSIVE = (
    'Treat this as neither a pass nor a failure. Do what "What would settle it" says, and run the '
    "audit again."
)
_AFTER_A_DEFENCE = (
    "The defended policy is a new model. Validate it as you did the original, and audit the saved "
    "file with rlaudit privacy before you release it."
)
_AFTER_NO_DEFENCE = (
    "Do not release a defended policy from this run. Settle any failed check below, try other "
    "strengths with --defence, or train on more people."
)

TERMS = {
    "p-value": "The chance of evidence at least this strong if the null hypothesis were true. It "
    "is exact if it rests on your own random draw, and otherwise approximate.",
    "alpha": "The largest p-value that counts as a finding.",
    "null": "The null hypothesis: the innocent account that the audit tries to reject.",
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


def recommendation(result: Result) -> str | None:
    if isinstance(result, DefenceResult):
        return _AFTER_NO_DEFENCE if result.chosen is None else _AFTER_A_DEFENCE
    if not isinstance(result, AuditResult):
        return None
    if result.verdict == "finding":
        return _AFTER_A_FINDING[result.audit]
    return _AFTER_NO_FINDING if result.verdict == "no_finding" else _AFTER_INCONCLUSIVE


def terms_in(text: str) -> dict[str, str]:
    """The terms that `text` uses, with their meanings."""
    return {
        term: meaning for term, meaning in TERMS.items() if re.search(rf"(?i)\b{term}s?\b", text)
    }
