"""The text of a policy that was inspected or exported."""

from dataclasses import replace

from rlaudit.policies.inspection import PolicyFacts
from rlaudit.reports.view import Row, View, abbreviated

_MAX_BRIEF_LAYERS = 12


def view(facts: PolicyFacts) -> View:
    written = [file.name for file in facts.inputs if file.role == "written"]
    source = next((file.name for file in facts.inputs if file.role == "policy"), "The policy")
    if written:
        # They are the source's, and a reader would take them for the new file's.
        facts = facts.model_copy(update={"foreign_callables": None})
    kind = f"{facts.algorithm} policy" if facts.algorithm else "policy"
    summary = f"{source}: {kind} for {facts.env or 'an environment that its files do not name'}."
    inspected = View("Policy", summary, brief=_rows(facts, _MAX_BRIEF_LAYERS), full=_rows(facts))
    if not written:
        return inspected
    summary = f"{source} was written to {', '.join(written)}."
    return replace(inspected, summary=summary, outcome="written", colour="no_finding")


def _rows(facts: PolicyFacts, max_layers: int | None = None) -> list[Row]:
    layers = facts.layers or []
    texts = {
        "Observations": facts.observations,
        "Actions": facts.actions,
        "Wrappers": ", ".join(facts.wrappers),
        "Layers": abbreviated(layers, max_layers or len(layers)),
        "Parameters": None if facts.parameters is None else f"{facts.parameters:,}",
        "Normaliser": {True: "included", False: "none", None: None}[facts.normalized],
        "Stacked frames": str(facts.frames) if (facts.frames or 1) > 1 else None,
        "Memory": "recurrent" if facts.recurrent else None,
        "Unexpected imports": ", ".join(facts.foreign_callables or ()),
    }
    return [(label, text) for label, text in texts.items() if text]
