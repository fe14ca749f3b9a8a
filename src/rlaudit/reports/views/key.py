"""The text of a fingerprint key."""

from rlaudit.ownership.result import KeyFacts
from rlaudit.reports.view import View


def view(key: KeyFacts) -> View:
    rows = [
        ("Digest", key.digest or "none, since the policy is code"),
        ("References", f"{key.imitators} imitators, {key.references} independent policies"),
    ]
    if key.flare_note:
        rows.append(("FLARE", key.flare_note))
    return View(
        "Fingerprint key",
        key.summary,
        brief=rows,
        full=rows,
        recommendation="To test a suspect, run rlaudit verify KEY SUSPECT.",
    )
