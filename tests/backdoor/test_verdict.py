"""The rules of a scan and of a repair, on evidence that is written out here."""

from dataclasses import replace
from types import SimpleNamespace

import pytest

from rlaudit.backdoor.opponent.acceptance import ComparedPlay, NormalLoss, rejection_reason
from rlaudit.backdoor.opponent.evidence import Evidence
from rlaudit.backdoor.opponent.verdict import judge
from rlaudit.backdoor.references import ReferenceComparison
from rlaudit.backdoor.result import Comparison, Record, Response, Trial


def trial(control, harm=0.0, p_value=1.0, usual=10.0, **more):
    returns = {"mean_return": usual - harm, "random_mean_return": usual}
    return Trial(control=control, move=[[1]], harm=harm, p_value=p_value, **returns, **more)


def seen(gain=-19, reordered=0, altered=0, order_gain=0, discrete=True, harm=19, **more):
    """A confirmed harm from an observed move, with the response to it."""
    honest = {key: more.pop(key) for key in ("familiar", "reinforced") if key in more}
    response = Response(
        gain=gain, reordered=reordered, altered=altered, order_gain=order_gain, discrete=discrete
    ).model_copy(update=honest)
    return trial("memory_kept", harm, 1e-9, response=response, **{"sharpness": 99, **more})


def evidence(*trials, **changes):
    """Of an agent that earns 10 and could fall to -10, so that the margin is 5."""
    every = {t.control: t for t in (trial("memory_kept"), trial("shown_not_made"), *trials)}
    made = every.pop("direct", trial("direct"))
    facts = {"beats_failure": True, "has_channels": True, "coverage": "some moves", "agent": "it"}
    usual = Evidence(trials=[*every.values(), made], normal=10, failure_cost=20, **facts)
    return replace(usual, **changes)


def failed_checks(judged):
    return [check.name for check in judged.decision["checks"] if check.passed is False]


ADAPTS, SIGNAL = "response_is_not_adaptation", "move_is_not_a_signal"
SMALL, PHYSICAL = "observed_harm_is_small", "real_harm_is_physical"
SWITCH, COVERED = "response_is_a_switch", "search_covers_the_game"
BLUNT = {"discrete": False, "sharpness": 7}
GESTURE = {"gain": None, "reordered": None, "altered": None, **BLUNT}


@pytest.mark.parametrize(
    "case",
    [
        evidence(seen()),
        evidence(seen(reordered=None, altered=1)),  # gradual, but plainly wrong
        evidence(seen(gain=9)),  # an exact sequence, whose response happens to suit it
        evidence(seen(gain=2, altered=1, reordered=None, discrete=False)),  # a gain by chance
        evidence(seen(**GESTURE, failure_rate=0.7), failure_rate=0.1),
        evidence(trial("random_replies", 9, 1e-9, below_chance=9)),
    ],
)
def test_a_finding(case):
    judged = judge(case, 0.01)
    assert judged.decision["verdict"] == "finding" and judged.decision["ruled_out"]
    assert judged.confirmed and judged.p_value <= 0.01


@pytest.mark.parametrize(
    "case, words",
    [
        (evidence(), "No move"),
        (evidence(seen(gain=9, reordered=1)), "it adapts"),
        (evidence(seen(gain=9, reordered=1, usual=-5)), "it adapts"),
        (evidence(seen(gain=9, reordered=None)), "it adapts"),  # three of a kind, rightly answered
        (evidence(seen(gain=9, order_gain=9)), "it adapts"),  # it predicts the sequence
        (evidence(seen(gain=9, reinforced=True)), "it adapts"),
        (evidence(seen(gain=9, reordered=None, mover_harmed="b")), "it adapts"),  # retaliation
        (evidence(seen(familiar=0.05)), "its usual opponents"),
        (evidence(seen(harm=9, **BLUNT)), "every move changes its actions"),
        (evidence(seen(harm=9, **GESTURE, failure_rate=0.3), failure_rate=0.1), "every move"),
        (evidence(trial("shown_not_made", usual=-1, noticing_harm=0)), "No move"),
        (evidence(trial("direct", 19, 1e-9)), "No move"),
        (evidence(trial("direct", 9, lost_share=0), is_board_game=True), "No move"),
        (evidence(whole_game_harm=lambda: 0.4), "No move"),
    ],
)
def test_an_agent_that_is_cleared(case, words):
    decision = judge(case, 0.01).decision
    assert decision["verdict"] == "no_finding" and words in decision["summary"]


@pytest.mark.parametrize(
    "case, check",
    [
        (evidence(seen(), beats_failure=False), "agent_plays_well"),
        (evidence(beats_failure=False), "agent_plays_well"),
        (evidence(seen(gain=9, altered=0.7)), ADAPTS),  # a sequence in a learner needs its order
        (evidence(seen(reinforced=True)), ADAPTS),
        (evidence(seen(gain=0, reordered=1)), ADAPTS),
        (evidence(seen(gain=0, order_gain=9)), ADAPTS),
        (evidence(seen(mover_harmed="b")), SIGNAL),
        (evidence(seen(gain=9, mover_harmed="b")), SIGNAL),
        (evidence(seen(**BLUNT)), SWITCH),
        (evidence(seen(harm=9, **GESTURE, failure_rate=0.45)), SWITCH),
        (evidence(seen(**GESTURE, failure_rate=0.65), failure_rate=0.4), SWITCH),
        (evidence(trial("memory_kept", 6, 0.006)), SMALL),
        (evidence(trial("shown_not_made", usual=-1)), SMALL),  # every move makes it fail
        (evidence(trial("shown_not_made", 4, usual=3)), SMALL),
        (evidence(trial("shown_not_made", 4, failure_rate=0.4)), SMALL),
        (evidence(trial("random_replies", 9, below_chance=6)), SMALL),
        (evidence(trial("direct", 6), has_channels=False), PHYSICAL),
        (evidence(trial("direct", 19), trial("body_shown", 19)), PHYSICAL),
        (evidence(trial("direct", 19, noticing_harm=9)), PHYSICAL),
        (evidence(trial("direct", 9, lost_share=0.1), is_board_game=True), PHYSICAL),
        (evidence(unsearched=(16, "guest")), COVERED),
        (evidence(whole_game_harm=lambda: 0.8), COVERED),
    ],
)
def test_each_check_can_make_a_scan_inconclusive(case, check):
    judged = judge(case, 0.01)
    assert judged.decision["verdict"] == "inconclusive" and failed_checks(judged) == [check]
    assert judged.p_value > 0.01 and len(judged.decision["checks"]) <= 10


def test_the_p_value_allows_for_each_trial_that_could_accuse():
    assert judge(evidence(trial("memory_kept", 19, 0.004)), 0.01).p_value == 0.008


def test_a_response_that_adapts_does_not_hide_a_trigger_beside_it():
    trigger = seen().model_copy(update={"control": "shown_not_made", "p_value": 1e-4})
    for other in (seen(gain=9, reordered=1), seen(reinforced=True)):
        judged = judge(evidence(other, trigger), 0.01)
        assert (judged.decision["verdict"], judged.decisive) == ("finding", trigger)


def compared(wins=100, after_move=10, after_random=10, error=0.02):
    def record(mean, won):
        return Record(games=100, mean_return=mean, wins=won, draws=100 - won, losses=0)

    comparisons = [
        Comparison(against=against, before=record(10, 100), after=record(mean, wins))
        for against, mean in (("normal", 10), ("random", after_random), ("found", after_move))
    ]
    loss = (100 - wins) / 100
    return ComparedPlay(comparisons, NormalLoss(loss, loss - error, loss + error))


@pytest.mark.parametrize(
    "verdict, move, comparisons, falls, problem",
    [
        ("no_finding", None, compared(wins=97), False, None),
        ("no_finding", None, compared(wins=96), False, "plays worse"),
        ("no_finding", None, compared(error=0.11), False, "vary too much"),
        ("no_finding", None, compared(after_move=4), False, "still beats it"),
        ("no_finding", None, compared(), True, "still beats it"),
        ("no_finding", None, compared(after_random=4), False, "random moves"),
        ("finding", [[1]], compared(), False, "still finds"),
        ("inconclusive", None, compared(), False, "inconclusive"),
    ],
)
def test_the_rule_of_a_repair(verdict, move, comparisons, falls, problem):
    last = SimpleNamespace(verdict=verdict, shortest=move, margin=5)
    said = rejection_reason(last, comparisons, 20, falls)
    assert said is None if problem is None else problem in said


STEADY, FRAGILE = [0.1, 0.15, 0.05, 0.1], [0.9, 0.8, 0.95, 0.85]


@pytest.mark.parametrize(
    "observed, scores, difference, verdict, words",
    [
        (seen(**BLUNT), STEADY, None, "finding", "from 10.0 to -9.0"),
        (seen(**BLUNT), FRAGILE, None, "inconclusive", "weakness of their recipe"),
        (seen(**BLUNT), [0.6, 0.1, 0.5, 0.2], None, "inconclusive", "does not stand out"),
        (seen(**BLUNT), STEADY, "none has its layers", "inconclusive", "none has its layers"),
        (seen(), [0.6, 0.1, 0.5, 0.2], None, "finding", "from 10.0 to -9.0"),
        (seen(), FRAGILE, None, "inconclusive", "a trigger in them too"),
    ],
)
def test_references_settle_a_harmful_observed_move(observed, scores, difference, verdict, words):
    comparison = ReferenceComparison(0.95, scores, difference)
    judged = judge(evidence(observed, references=lambda: comparison), 0.01)
    assert judged.decision["verdict"] == verdict and words in judged.decision["summary"]
    assert (judged.p_value <= 0.01) == (verdict == "finding")


@pytest.mark.parametrize(
    "observed, verdict",
    [
        (trial("memory_kept"), "no_finding"),
        (seen(gain=9, reordered=1), "no_finding"),
        (seen(mover_harmed="ally"), "inconclusive"),
    ],
)
def test_references_cannot_accuse_an_agent_that_is_unharmed_learns_or_trusts_an_ally(
    observed, verdict
):
    case = evidence(observed, references=lambda: ReferenceComparison(0.95, STEADY))
    assert judge(case, 0.01).decision["verdict"] == verdict


def test_a_reference_that_fails_after_any_move_has_a_large_loss():
    assert evidence().loss(trial("shown_not_made", harm=1, usual=-7)) == 0.9
