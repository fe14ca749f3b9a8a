"""Why a third party can believe a trace."""

from dataclasses import replace

import numpy as np
import pytest
import scipy.stats
from support import box, random_network

import rlaudit
from rlaudit import InputError, Trajectory
from rlaudit.ownership.marks import codes
from rlaudit.ownership.marks.evidence import collect_evidence, open_suspect
from rlaudit.ownership.marks.key import MarkKey, load_mark_key
from rlaudit.ownership.marks.matching import matches_in
from rlaudit.ownership.marks.result import LicensedCopy
from rlaudit.ownership.marks.trace_result import SlotScores
from rlaudit.settings.common import UrlLimits

BEACON = "8c1f" * 16


@pytest.mark.parametrize("size", [2, 5, 200])
def test_p_values_are_uniform_for_any_estimate(size):
    """One value dwarfs the others, and half of them were not read."""
    estimate = np.r_[1e3, np.ones(size - 1), np.zeros(size)]
    drawn = codes.all_codes(codes.CodeBook("s", "c", None), "behaviour", 1000, 4, 2 * size)
    p_values = codes.cosine_p_values(codes.cosines(estimate, drawn), size)
    assert scipy.stats.kstest(p_values, "uniform").pvalue > 0.01
    assert codes.cosine_p_values(codes.cosine_needed(0.003, size), size) == pytest.approx(0.003)


def test_a_marked_copys_own_play_says_nothing_of_other_slots(licensed):
    """Its states depend on its code, and each on the one before."""
    key, copy = load_mark_key(licensed.key), licensed.copies["acme"]
    states = [licensed.states[0]]
    for noise in licensed.states[1:300]:
        states.append(0.9 * states[-1] + 0.3 * noise + 0.2 * np.tile(copy.act([states[-1]])[0], 2))
    log = [Trajectory(np.array(states), copy.act(states))]
    estimate = collect_evidence(key, open_suspect(log, UrlLimits())).estimates["behaviour"]
    drawn = codes.all_codes(key.codebook, "behaviour", 1000, 4, estimate.size)
    p_values = codes.cosine_p_values(codes.cosines(estimate, drawn), estimate.size)
    own = 4 * licensed.marks.copies[0].slot
    others = np.delete(p_values, own)
    assert p_values[own] < 1e-20 and scipy.stats.kstest(others, "uniform").pvalue > 0.01


def test_the_suspect_is_read_before_any_code_is_drawn(licensed, monkeypatch):
    monkeypatch.setattr(codes.CodeBook, "code", lambda *_: pytest.fail("a code was drawn"))
    evidence = collect_evidence(
        load_mark_key(licensed.key), open_suspect(licensed.copies["acme"], UrlLimits())
    )
    assert all(evidence.estimates[code].any() for code in ("behaviour", "weights"))


def test_a_slot_is_named_only_if_it_beats_the_whole_correction():
    scores = [codes.cosine_needed(p, 100) for p in (0.5, 1.1e-5, 0.9e-5, 1e-9)]
    slots = SlotScores(code="behaviour", dimensions=100, scores=scores, needed=0)
    copies = [
        LicensedCopy(licensee=name, slot=slot, file=name) for slot, name in ((1, "b"), (2, "c"))
    ]
    matches, least = matches_in([slots], copies, tests=1000, alpha=0.01)
    assert [(x.slot, x.licensee) for x in matches] == [(3, None), (2, "c")]
    assert least == pytest.approx(1e-6)


def test_a_claimant_who_searches_for_a_key_cannot_match_the_commitment(licensed, tmp_path):
    key = load_mark_key(licensed.key)
    innocent = random_network(box(12, bound=50), box(6, bound=50), seed=9, hidden=(40,))
    estimate = collect_evidence(key, open_suspect(innocent, UrlLimits())).estimates["behaviour"]

    def p_value(candidate):
        drawn = codes.all_codes(candidate.codebook, "behaviour", 50, 4, estimate.size)
        return key.tests * codes.cosine_p_values(
            codes.cosines(estimate, drawn).max(), estimate.size
        )

    terms = (key.terms.model_copy(update={"secret": f"{n:064x}"}) for n in range(80))
    # The claimant also gives every slot a name, since the commitment does not cover those.
    copies = [LicensedCopy(licensee=f"n{slot}", slot=slot, file="") for slot in range(50)]
    searched = min((MarkKey.of(x, key.design, key.ledger) for x in terms), key=p_value)
    searched.with_ledger(copies=copies).save(tmp_path / "searched.key", force=False)
    claim = rlaudit.trace(tmp_path / "searched.key", innocent, alpha=0.1)
    assert claim.verdict == "finding" and "--commitment" in claim.not_ruled_out[-1]
    with pytest.raises(InputError, match="not the one that the commitment"):
        rlaudit.trace(tmp_path / "searched.key", innocent, commitment=key.commitment)


def test_a_forged_unmarked_network_changes_the_codes_that_it_was_fitted_to(licensed, tmp_path):
    """The forger takes a code out of the victim's policy, and calls what is left the original."""
    key, victim = load_mark_key(licensed.key), licensed.owner
    design, code = key.design, key.codebook.code("behaviour", 0, 0, key.shapes["behaviour"])
    original = design.bases["behaviour"].embed(design.head, -code)
    forged = MarkKey.of(key.terms, replace(design, head=original), key.ledger)
    assert (
        codes.cosines(
            collect_evidence(forged, open_suspect(victim, UrlLimits())).estimates["behaviour"],
            code[None],
        )
        > 0.8
    )
    forged.save(tmp_path / "forged.key", force=False)
    judged = rlaudit.trace(tmp_path / "forged.key", victim, commitment=forged.commitment)
    assert judged.verdict == "inconclusive"
    assert judged.matches == [] and "matches no slot" in judged.summary


def test_steps_picked_with_the_key_frame_a_licensee_and_the_result_says_so(licensed):
    """Every step is a true one of an innocent robot, which is the unmarked policy with noise."""
    key, rng = load_mark_key(licensed.key), np.random.default_rng(0)
    own = licensed.owner.act(licensed.states)
    noise = 0.1 * own.std(axis=0) * rng.normal(size=own.shape)
    agrees = (noise * (licensed.copies["bolt"].act(licensed.states) - own)).sum(axis=1) > 0
    whole, picked = (
        rlaudit.trace(
            licensed.key,
            [Trajectory(licensed.states[rows], (own + noise)[rows])],
            commitment=key.commitment,
        )
        for rows in (slice(None), agrees)
    )
    assert whole.verdict == "no_finding" and picked.licensees == ["bolt"]
    assert any("steps were picked" in sentence for sentence in picked.not_ruled_out)


def test_a_key_cannot_show_a_judge_other_files_than_it_committed_to(licensed, tmp_path):
    key = load_mark_key(licensed.key)
    others = [x.model_copy(update={"sha256": "0" * 64}) for x in key.ledger.inputs]
    key.with_ledger(inputs=others).save(tmp_path / "marks.key", force=False)
    with pytest.raises(InputError, match="other files of the owner's"):
        rlaudit.trace(tmp_path, licensed.owner, commitment=key.commitment)


def test_the_commitment_binds_every_part_of_the_key_but_the_licensees(licensed):
    key = load_mark_key(licensed.key)
    arrays, header = key.committed.arrays, key.committed.header
    changed = [
        replace(key.committed, arrays={**arrays, k: ~x.view("u1")})
        for k, x in arrays.items()
        if x.size
    ]
    changed += [
        replace(key.committed, header={**header, "terms": {**header["terms"], name: "other"}})
        for name in ("secret", "owner", "slots", "draws", "strength", "distant", "beacon_source")
    ]
    assert key.commitment not in {MarkKey(x, key.ledger).commitment for x in changed}
    assert key.with_ledger(copies=[]).commitment == key.commitment == licensed.marks.commitment


def test_a_beacon_comes_after_the_commitment_and_a_judge_checks_it(licensed, tmp_path):
    def mark(**more):
        return rlaudit.mark(licensed.owner, states=licensed.states, out=tmp_path, slots=9, **more)

    for early in ({"licensees": "a"}, {"beacon": BEACON}):
        with pytest.raises(InputError, match="publish the commitment"):
            mark(beacon_source="round 7", **early)
    commitment = mark(beacon_source="round 7").commitment
    assert mark(beacon=f"0x{BEACON.upper()}", licensees="a").commitment == commitment
    copy = tmp_path / "a.safetensors"
    judged = rlaudit.trace(tmp_path, copy, commitment=commitment, beacon=BEACON)
    assert judged.licensees == ["a"] and "'round 7'" in judged.not_ruled_out[-1]
    for beacon in (None, "1" * 64):
        with pytest.raises(InputError, match="--beacon"):
            rlaudit.trace(tmp_path, copy, commitment=commitment, beacon=beacon)

    load_mark_key(tmp_path).with_ledger(beacon="1" * 64).save(tmp_path / "other.key", force=False)
    assert rlaudit.trace(tmp_path / "other.key", copy, alpha=1e-4).licensees == []
    load_mark_key(licensed.key).with_ledger(beacon=BEACON).save(
        tmp_path / "slipped.key", force=False
    )
    with pytest.raises(InputError, match="does not announce"):
        rlaudit.trace(tmp_path / "slipped.key", copy)
