"""The text of a trace."""

from dataclasses import replace

from rlaudit.ownership.marks.trace_result import SlotMatch, SlotScores, TraceResult
from rlaudit.reports.view import Row, View, audit_view

_AFTER_A_FINDING = (
    "This shows which copy was used, not who passed it on. Keep the key and the evidence "
    "unchanged, and have a third party repeat the test before you accuse anyone."
)
_METHOD = [
    (
        "1. The watermarks",
        "Before any copy was issued, the owner made a secret key with a fixed number of slots, one "
        "for each possible licensee. Each slot has its own watermark codes: long lists of random "
        "numbers, computed from the key and the slot's number. A licensee's copy is the owner's "
        "network with that slot's codes added. The behaviour code shifts the actions slightly, in "
        "a pattern that depends on the state. The weights code is faint noise in the network's "
        "weights. Some older keys also have a distant code, which shifts the actions in states "
        "far from ordinary operation.",
    ),
    (
        "2. The commitment",
        "The commitment is a SHA-256 hash of the secret, the unmarked network, the states, the "
        "settings and the number of slots. The codes are computed from it, so a change to any of "
        "those changes every code. If it was published before the suspect was seen, the owner "
        "could not have chosen the codes to fit the suspect.",
    ),
    (
        "3. The estimated code",
        "The unmarked network is given the same observations as the suspect, and a regression on "
        "the differences between their actions estimates the code that would explain them. If the "
        "suspect's file is available, the differences between their weights give a second "
        "estimate. A log's rate, lag and units are found by agreement with the unmarked network. "
        "No slot's code is used until the estimates are complete.",
    ),
    (
        "4. The comparison",
        "A slot's score is the cosine of the angle between an estimated code and that slot's code: "
        "1 if they agree perfectly, and near 0 if they are unrelated. If the suspect was made "
        "without a code, that code points in a random direction, and geometry gives the exact "
        "probability of each score. This holds however the suspect was built, and however "
        "closely it resembles the owner's policy.",
    ),
    (
        "5. The p-value",
        "That probability is multiplied by the number of codes that could have been tried: every "
        "key, slot and kind of code, and each replacement code that a slot may draw (Bonferroni's "
        "correction). A licensee is named only if the product is at most alpha. So the probability "
        "of naming anyone whose copy was not used is at most alpha.",
    ),
    (
        "6. If nobody is named",
        "A suspect is cleared only if checks find no mistake in the inputs, such as swapped "
        "columns or another logging rate, and if trial watermarks can be read back from the same "
        "evidence. Otherwise the result is inconclusive.",
    ),
    (
        "7. What a match does not show",
        "A match shows which copy the suspect came from, directly or through logs of that copy at "
        "work. It does not show who passed the copy on, or whether that was allowed. The owner "
        "holds the key, and can build any licensee's copy. A match does not show that a log is "
        "genuine, or which machine made it. Whoever has the key can also frame an innocent robot "
        "by keeping only the steps of its log that agree with one code, or by passing the log "
        "through code that changes it. So a log counts only if it is whole, and any such code "
        "must be reviewed.",
    ),
]
_MOTION_METHOD = [
    *_METHOD[:2],
    (
        "3. The estimated code",
        "Copies of the policy with random trial codes, which belong to no slot, are played in a "
        "simulator. A small network, the decoder, learns from them to estimate a code from the "
        "robot's motion, and is then applied to the recording. Its random seed comes from the "
        "commitment, and it never sees a slot's code. A poor simulator can therefore hide a "
        "watermark, but cannot create one, unless its author used the key.",
    ),
    *_METHOD[3:],
]
_DATA_METHOD = [
    (
        "1. The watermarks",
        "Before any copy of the data set was issued, the owner made a secret key with a fixed "
        "number of slots, one for each possible licensee. Each slot has its own watermark code: a "
        "long list of random numbers, computed from the key and the slot's number. In a licensee's "
        "copy, that code adds a small, smooth change to the recorded actions.",
    ),
    (
        "2. The commitment",
        "The commitment is a SHA-256 hash of the secret, the unmarked data set, the settings and "
        "the number of slots. The codes are computed from it, and the test refuses any other data. "
        "If it was published before the suspect was seen, the owner could not have chosen the "
        "codes or the data to fit the suspect.",
    ),
    (
        "3. The estimated code",
        "A suspect policy is given the data set's observations. In a suspect data set, the steps "
        "are matched to the original's. The suspect's actions are then compared with the unmarked "
        "ones, and the differences give an estimate of the code that would explain them. No slot's "
        "code is used until the estimate is complete.",
    ),
    *_METHOD[3:5],
    (
        "6. If nobody is named",
        "A suspect is cleared only if its actions resemble the data set's, and if trial watermarks "
        "can be read back through its errors. The result says how faint a watermark would have "
        "shown. A policy that was trained only briefly can carry less than that.",
    ),
    (
        "7. What a match does not show",
        "A match shows which copy the suspect learned from, directly or through another policy. It "
        "does not show who passed the copy on, or whether that was allowed. The owner holds the "
        "key, and can build any licensee's copy and train a policy on it.",
    ),
]


def view(result: TraceResult) -> View:
    several_keys = len(result.keys) > 1
    brief = [("Match", _match(match, several_keys)) for match in result.matches]
    brief.append(("Evidence", _source(result)))
    for code in filter(None, (result.user_code, result.simulator_code)):
        digest = f"SHA-256 {code.sha256} of {code.file}" if code.sha256 else "which has no file"
        brief.append(("Your code", f"{code.flag} {code.name}, {digest}"))
    full = [
        *brief,
        *((f"{each.code.capitalize()} code", _scores(each)) for each in result.readings),
        ("Corrected for", f"{result.tests:,} codes: every key, slot, kind and replacement code"),
        *_commitment_rows(result),
        ("Date", f"{result.date} (UTC)"),
    ]
    audit = audit_view(
        result, "Watermark trace", brief=brief, full=full, after_finding=_AFTER_A_FINDING
    )
    method = _DATA_METHOD if result.read_from.startswith("data") else _METHOD
    if result.read_from == "motion":
        method = _MOTION_METHOD
    return replace(audit, command=result.command, method=method)


def _commitment_rows(result: TraceResult) -> list[Row]:
    checked = "checked against the key" if result.commitment_checked else "as the key gives it"
    rows = [("Commitment", f"{result.commitment} ({checked})")]
    if len(result.keys) > 1:
        rows = [
            ("Commitment", f"{key.commitment} for {key.name} ({checked})") for key in result.keys
        ]
    if result.beacon_source:
        rows.append(("Beacon", result.beacon_source))
    return rows


def _match(match: SlotMatch, several_keys: bool) -> str:
    name = "no recorded licensee" if match.licensee is None else match.licensee
    slot = f"slot {match.slot} of {match.key}" if several_keys else f"slot {match.slot}"
    return (
        f"{name}, in {slot}: {match.code} score {match.score:.2f}, corrected p-value "
        f"{match.p_value:.2g}"
    )


def _source(result: TraceResult) -> str:
    if result.read_from == "log":
        return f"{result.steps:,} logged steps"
    if result.read_from == "motion":
        return f"{result.steps:,} steps of motion (rows for each step: {result.rows_per_step:.3g})"
    if result.read_from == "data copy":
        return f"{result.steps:,} steps of the data set that the suspect holds"
    actions = f"actions in {result.steps:,} states"
    if result.read_from == "file":
        return "the suspect's weights" + (f", and its {actions}" if result.steps else "")
    return f"the suspect's {actions}"


def _scores(estimate: SlotScores) -> str:
    if not estimate.dimensions:
        return "nothing differs from the unmarked original"
    return (
        f"the best of {len(estimate.scores):,} slots scores {max(estimate.scores):.2f}, and "
        f"a match needs {estimate.needed:.2f}"
    )
