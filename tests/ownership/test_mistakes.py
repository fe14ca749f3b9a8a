"""True copies that are given with a mistake, and teams that build on one public model."""

import json
from dataclasses import replace

import numpy as np
import pytest
from support import box, random_network

import rlaudit
from rlaudit.core.seeds import Seed
from rlaudit.ownership.fingerprint import base as base_imitators
from rlaudit.policies.edits import prune, with_weights
from rlaudit.policies.network import Normalizer
from rlaudit.training.fine_tuning import FitSettings
from rlaudit.training.imitation import Demonstrations, ImitationSettings, imitate
from rlaudit_studies.calibration.ownership_bases import PublicModel
from rlaudit_studies.ownership.mistakes import MISTAKES

NORMALIZER = Normalizer(np.linspace(-2, 2, 5), np.logspace(-1, 1, 5), clip=10)
STATES = np.random.default_rng(0).normal(NORMALIZER.mean, NORMALIZER.std, (1000, 5))


@pytest.fixture(scope="module")
def owner():
    network = random_network(box(5, bound=np.inf), box(3, bound=50), 0)
    for node in network.nodes[:-1:2]:  # as training would
        node.tensors["bias"].copy_(node.tensors["weight"][:, 0].flip(0) * 2)
    return replace(network, normalizer=NORMALIZER)


@pytest.fixture(scope="module")
def key(owner):
    return rlaudit.fingerprint(owner, states=STATES, seed=0)


@pytest.fixture(scope="module")
def public():
    return PublicModel.trained(Seed(0))


@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_misread_copy_is_never_cleared(mistake, owner, key, monkeypatch):
    monkeypatch.setattr("rlaudit.ownership.lineage.common_start.PERMUTATIONS", 999)
    suspect = MISTAKES[mistake](prune(owner, 0.1), Seed(0))
    assert rlaudit.verify(key, suspect).verdict != "no_finding"
    assert rlaudit.verify(key, suspect.act).verdict != "no_finding"
    assert rlaudit.lineage(owner, suspect).verdict != "no_finding"


@pytest.mark.parametrize(
    "mistake, words",
    [
        ("no normaliser", "--normalize"),
        ("wrong activation", "changed to tanh"),
        ("two observations swapped", "are swapped"),
        ("actions reordered", "actions are reordered"),
    ],
)
def test_the_mistake_is_named_from_the_actions_alone(mistake, words, owner, key):
    result = rlaudit.verify(key, MISTAKES[mistake](owner, Seed(0)).act)
    assert result.verdict == "inconclusive" and words in result.summary


@pytest.mark.parametrize(
    "served",
    [
        lambda act, x: act(x)[::-1],
        lambda act, x: act((x - x.mean(axis=0)) / (x.std(axis=0) + 1) + NORMALIZER.mean),
        lambda act, x: act(x).round(),
        lambda act, x: act((x / NORMALIZER.std).round() * NORMALIZER.std),
        lambda act, x: act(x) * (np.abs(NORMALIZER(x)).max(axis=1, keepdims=True) < 2.5),
    ],
    ids=[
        "rows reversed",
        "batch statistics",
        "actions rounded",
        "inputs rounded",
        "a default action",
    ],
)
def test_a_copy_behind_a_faulty_server_is_never_cleared(served, owner, key):
    assert rlaudit.verify(key, lambda x: served(owner.act, x)).verdict != "no_finding"


def test_a_student_of_the_owner_is_cleared_by_its_actions_alone(owner, key):
    data = Demonstrations(owner.observation_space, owner.action_space, STATES, owner.act(STATES))
    (student,) = imitate(data, ImitationSettings(steps=60), [Seed(0)])
    assert rlaudit.verify(key, student.act).verdict == "no_finding"


def test_a_copy_among_the_references_does_not_clear_another(owner, key):
    result = rlaudit.verify(key, prune(owner, 0.2).act, references=[prune(owner, 0.05)])
    assert result.verdict == "inconclusive" and "reference" in result.summary


def test_weights_that_were_ported_in_column_order_are_not_cleared(owner):
    ported = with_weights(owner, lambda weights: weights.T.reshape(weights.shape), "ported")
    assert rlaudit.lineage(owner, ported).verdict == "inconclusive"


def test_an_export_that_lost_its_normaliser_has_the_owners_weights(owner):
    assert rlaudit.lineage(owner, replace(owner, normalizer=None)).verdict == "finding"


def test_the_weights_find_a_copy_that_its_actions_do_not(owner, key, cli, tmp_path):
    key.save(tmp_path / "key")
    rlaudit.save_policy(MISTAKES["wrong activation"](prune(owner, 0.6), Seed(0)), tmp_path / "copy")
    result = rlaudit.verify(key, tmp_path / "copy")
    assert (result.verdict, result.decided_by) == ("finding", ["weights"])
    status, output, _ = cli("verify", tmp_path / "key", tmp_path / "copy")
    assert status == 1 and "decided by the weights" in " ".join(output.split())
    assert "--activation" in output


def test_a_key_from_a_log_in_other_units_clears_no_one_by_actions(owner):
    key = rlaudit.fingerprint(owner, states=STATES[:, ::-1], seed=0)
    result = rlaudit.verify(key, prune(owner, 0.5).act)
    assert result.verdict == "inconclusive" and "log or environment does not fit" in result.summary


@pytest.mark.parametrize("transformation", ["pruned by half", "quantised to 4 bits"])
def test_siblings_that_transform_one_base_alike_are_not_accused(transformation, public):
    one, other = (public.sibling(transformation, Seed(n)) for n in (1, 2))
    result = rlaudit.lineage(one, other, base=public.base)
    assert result.verdict == "inconclusive" and "same_transformation" in result.summary
    assert result.p_value == 1 and "not a guaranteed" in result.error_rate
    assert rlaudit.lineage(one, one, base=public.base).verdict == "finding"


def test_a_copy_is_not_cleared_when_the_owner_and_the_base_are_exchanged(public):
    owner = public.adapted(public.base, FitSettings(100, 64, 1e-3), Seed(1))
    result = rlaudit.lineage(public.base, prune(owner, 0.1), base=owner)
    assert result.verdict == "inconclusive" and "base_precedes_owner" in result.summary


def test_a_shared_encoder_is_no_finding_and_a_stolen_head_is(public, cli, tmp_path, monkeypatch):
    monkeypatch.setattr(base_imitators, "IMITATORS", 4)
    owner, stranger = (public.with_new_head(public.base, 4, (64,), Seed(n)) for n in (1, 2))
    thief = public.with_new_head(owner, 6, (), Seed(3))
    for name, policy in {"base": public.base, "stranger": stranger, "thief": thief}.items():
        rlaudit.save_policy(policy, tmp_path / name)
    key = rlaudit.fingerprint(owner, states=public.states(Seed(1)), seed=0)
    key.save(tmp_path / "key")

    result = rlaudit.verify(key, stranger)
    assert result.verdict == "inconclusive" and "frozen encoder" in result.summary
    assert rlaudit.verify(key, stranger.act, references=[public.base]).verdict == "inconclusive"
    assert rlaudit.verify(key, thief).verdict == "inconclusive"
    for suspect, verdict in (("stranger", "no_finding"), ("thief", "finding")):
        files = tmp_path / "key", tmp_path / suspect, "--base", tmp_path / "base"
        result = json.loads(cli("verify", *files, "--json")[1])
        assert result["verdict"] == verdict and "base" in {x["role"] for x in result["inputs"]}
        assert rlaudit.lineage(owner, tmp_path / suspect, base=public.base).verdict == verdict


def test_force_says_where_the_replaced_key_is(owner, key, cli, tmp_path):
    key.save(tmp_path / "my.key")
    before = (tmp_path / "my.key").read_bytes()
    rlaudit.save_policy(owner, tmp_path / "owner")
    header = ",".join(f"obs_{i}" for i in range(5))
    np.savetxt(tmp_path / "log.csv", STATES, delimiter=",", header=header, comments="")
    flags = "--states", tmp_path / "log.csv", "--out", tmp_path / "my.key", "--force", "--json"
    warnings = json.loads(cli("fingerprint", tmp_path / "owner", *flags)[1])["warnings"]
    assert "my.replaced-1.key" in warnings[0]
    assert (tmp_path / "my.replaced-1.key").read_bytes() == before
