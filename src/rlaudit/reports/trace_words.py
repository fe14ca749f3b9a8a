"""The wording of a trace."""

from rlaudit.ownership.marks.trace_result import TraceResult

Rows = list[tuple[str, str]]

METHOD: Rows = [
    (
        "1. The marks",
        "Before any copy was given out, the owner made a secret key with a fixed number of slots. "
        "Each slot has its own codes: long lists of random numbers, computed from the key and the "
        "slot's number. A licensee's copy is the owner's network with that slot's codes added. "
        "The behaviour code shifts the actions slightly, in a pattern that depends on the state. "
        "The weights code is faint noise in the network's numbers. The distant code, if it is "
        "used, shifts the actions in states far from ordinary work.",
    ),
    (
        "2. The commitment",
        "The commitment is a SHA-256 hash of the secret, the unmarked network, the states, the "
        "settings and the number of slots. The codes are computed from it, so to change any of "
        "those changes every code. If it was published before the suspect was seen, the owner "
        "could not have chosen the codes to fit the suspect.",
    ),
    (
        "3. The reading",
        "The unmarked network is given the same observations as the suspect, and the differences "
        "between their actions are summed up as one list of numbers, the reading. If the "
        "suspect's file is at hand, the differences between their weights give another. No code "
        "is looked at until the readings are complete.",
    ),
    (
        "4. The comparison",
        "A slot's score is the cosine of the angle between a reading and that slot's code: 1 if "
        "they agree perfectly, and near 0 if they are unrelated. If the suspect was made without "
        "a code, that code points in a random direction, and geometry gives the exact chance of "
        "each score. This holds however the suspect was built, and however like the owner's "
        "policy it acts.",
    ),
    (
        "5. The p-value",
        "That chance is multiplied by the number of codes that could have been tried: every "
        "slot, every kind of code and every permitted redraw. A licensee is named only if the "
        "product is at most alpha. So the chance of naming anyone whose copy was not used is at "
        "most alpha.",
    ),
    (
        "6. What it does not show",
        "A match shows which copy the suspect came from. It does not show who passed that copy "
        "on, or whether that was allowed. The owner holds the key, and can build any licensee's "
        "copy. Nor does it show that a log is genuine, or which machine made it. Whoever has the "
        "key can also pick, from a long and genuine log of an innocent robot, just the steps that "
        "agree with one code. So a log counts only if it is whole.",
    ),
]


def trace_rows(result: TraceResult) -> Rows:
    source = {
        "log": f"{result.steps:,} logged steps",
        "queries": f"its answers in {result.steps:,} states",
        "file": f"its weights, and its answers in {result.steps:,} states",
    }
    named = [
        (
            "Named",
            f"{'nobody' if x.licensee is None else x.licensee}, in slot {x.slot}: {x.code} score "
            f"{x.score:.2f}, corrected p-value {x.p_value:.1g}",
        )
        for x in result.matches
    ]
    scores = [
        (
            f"{x.code.capitalize()} code",
            f"the best of {len(x.scores):,} slots scores {max(x.scores):.2f}, and {x.needed:.2f} "
            "is needed"
            if x.dimensions
            else "nothing differs from the unmarked policy",
        )
        for x in result.readings
    ]
    checked = "checked against the key" if result.commitment_checked else "as the key gives it"
    return [
        *named,
        ("Read from", source[result.read_from]),
        *scores,
        ("Corrected for", f"{result.tests:,} codes: every slot, kind and permitted redraw"),
        ("Commitment", f"{result.commitment} ({checked})"),
        *([("Beacon", result.beacon_source)] if result.beacon_source else []),
        ("Date", f"{result.date} (UTC)"),
        ("To repeat it", result.command),
    ]
