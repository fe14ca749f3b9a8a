"""The rule of `lineage`, on plain numbers."""

from dataclasses import replace

import pytest

from rlaudit.ownership.lineage.evidence import Evidence, LayerEvidence, UpdateEvidence
from rlaudit.ownership.lineage.updates import UpdateShape
from rlaudit.ownership.lineage.verdict import Thresholds, decide, p_value
from rlaudit.ownership.result import SharedUpdate


def layers(*similarities, related=True, **fields):
    return tuple(
        LayerEvidence(i < len(similarities) - 1, x, x if related else None, related, **fields)
        for i, x in enumerate(similarities)
    )


COPY = Evidence("a", "b", 0.01, layers(0.8, 0.8, 0.8), "", 0.005, 0.5, drift=0.3)
STRANGER = replace(COPY, same_order_p_value=0.006, layers=layers(0.5, 0.5, 0.5, related=False))
TRAINED = UpdateShape(0.3, 0.05, structure=3, suspect_structure=2, newly_pruned=0)


def shared(kept, error, further, plainly_further=None):
    plain = further if plainly_further is None else plainly_further
    return SharedUpdate(kept=kept, error=error, further=further, plainly_further=plain)


def with_base(update, shape=TRAINED, control=1.0, reverse=None, suspect_from_base=1.0, **fields):
    evidence = UpdateEvidence(update, shape, shared(control, 0.05, 1), reverse, suspect_from_base)
    inherited = layers(0.99, 0.99, 0.99, in_base=True, **fields)
    return replace(COPY, layers=inherited, base="base", update=evidence, common_seed=True)


def with_own_head(evidence):
    """The base is only a backbone, and the suspect's head is unlike the owner's."""
    return replace(evidence, layers=(*evidence.layers[:-1], *layers(0.2, 0.2, related=False)))


def outcome(evidence):
    """The verdict, or if it is inconclusive, the first check that failed."""
    decision = decide(evidence, Thresholds())
    failures = [check.name for check in decision["checks"] if check.passed is False]
    assert bool(failures) == (decision["verdict"] == "inconclusive")
    return failures[0] if failures else decision["verdict"]


@pytest.mark.parametrize(
    "evidence, expected",
    [
        (COPY, "finding"),
        (replace(COPY, drift=0.31), "shared_seed"),
        (replace(COPY, drift=None), "shared_seed"),
        (replace(COPY, common_seed=True), "shared_seed"),
        (replace(COPY, common_seed=True, trained_apart=False), "finding"),
        (replace(COPY, layers=layers(0.8, 0.8, 0.79)), "shared_part_only"),
        (replace(COPY, layers=layers(1, 1, 0.95)), "shared_part_only"),
        (replace(COPY, layers=layers(0.999, 0.99, 0.95)), "finding"),
        (replace(COPY, same_order_p_value=0.006), "no_resemblance_remains"),
        (replace(COPY, base="base"), "owner_descends_from_base"),
        (STRANGER, "no_finding"),
        (replace(STRANGER, smallest_p_value=0.02), "copy_would_be_seen"),
        (replace(STRANGER, control_is_seen=False), "copy_would_be_seen"),
    ],
)
def test_the_rule(evidence, expected):
    assert outcome(evidence) == expected


@pytest.mark.parametrize(
    "evidence, expected",
    [
        (with_base(shared(1.0, 0.0, 0.0)), "finding"),
        (with_base(shared(0.95, 0.05, 1.5)), "finding"),
        (with_base(shared(0.95, 0.05, 1.5, 0.75)), "independent_fine_tuning"),
        (
            replace(with_base(shared(1.0, 0.05, 1.6)), trained_apart=False),
            "independent_fine_tuning",
        ),
        (with_own_head(with_base(shared(1.0, 0.01, 1.0))), "independent_fine_tuning"),
        (with_own_head(with_base(shared(1.0, 0.01, 0.3))), "finding"),
        (with_base(shared(0.96, 0.007, 0.58)), "independent_fine_tuning"),
        (with_base(shared(1.0, 0.05, 1.6)), "independent_fine_tuning"),
        (with_base(shared(1.0, 0.1, 1.0)), "no_resemblance_remains"),
        (with_base(shared(0.9, 0.01, 1.0)), "no_resemblance_remains"),
        (with_base(shared(0.7, 0.1, 3.0)), "no_resemblance_remains"),
        (with_base(shared(0.7, 0.05, 3.0)), "no_finding"),
        (with_base(shared(0.5, 0.05, 1), reverse=shared(1, 0.02, 1)), "no_resemblance_remains"),
        (with_base(shared(0.7, 0.05, 3.0), control=0.7), "copy_would_be_seen"),
        (with_base(shared(0.7, 0.05, 3.0), smaller_than_base=True), "base_precedes_owner"),
        (with_base(shared(0.0, 0.0, 1.0), suspect_from_base=0), "base_precedes_owner"),
        (with_base(shared(1, 0.01, 0.5), replace(TRAINED, flatness=0.6)), "same_transformation"),
        (
            with_base(shared(1, 0.01, 0.5), replace(TRAINED, newly_pruned=0.5)),
            "same_transformation",
        ),
        (with_base(shared(1, 0.0, 0.0), replace(TRAINED, structure=1)), "same_transformation"),
        (
            with_base(shared(1, 0, 0), replace(TRAINED, flatness=0.6, suspect_structure=0)),
            "finding",
        ),
    ],
)
def test_the_rule_with_a_base(evidence, expected):
    assert outcome(evidence) == expected
    found = expected == "finding"
    assert (p_value(evidence, Thresholds(), found) <= 0.01) == found
