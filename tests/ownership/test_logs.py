"""Keys that are made from a log, with no environment."""

import json

import numpy as np
import pytest
from support import SAMPLES, SHARED, box, random_network

import rlaudit
from rlaudit.ownership.fingerprint import verify
from rlaudit.policies.edits import prune

FIELD = SHARED / "field"


def table(path, width, rows=500, stem="obs"):
    values = np.random.default_rng(0).normal(0, 0.3, (rows, width))
    header = ",".join(f"{stem}_{i}" for i in range(width))
    np.savetxt(path, values, delimiter=",", header=header, comments="")
    return path


def test_a_key_from_a_table_serves_its_owner_a_judge_and_a_suite(cli, tmp_path):
    owner, stranger = (random_network(box(12), box(3, bound=20), seed) for seed in (0, 1))
    for name, policy in {"owner": owner, "copy": prune(owner, 0.2), "other": stranger}.items():
        rlaudit.save_policy(policy, tmp_path / name)
    log = ("--states", table(tmp_path / "log.csv", 12, stem="q"), "--observation-columns", "q")
    key, common = tmp_path / "key", ("--alpha", 0.1, "--seed", 0, "--json")
    made = json.loads(cli("fingerprint", tmp_path / "owner", *log, "--out", key, *common[2:])[1])
    assert made["env"] is None and any("skipped" in line for line in made["warnings"])
    assert [cli("verify", key, tmp_path / x, *common)[0] for x in ("copy", "other")] == [1, 0]

    judge = ("verify", key, tmp_path / "copy", "--digest", made["digest"], *common)
    status, _, error = cli(*judge)
    assert status == 2 and "--states" in error
    judged = json.loads(cli(*judge, *log)[1])
    assert (judged["verdict"], judged["fresh_probes"]) == ("finding", True)
    assert "states" in {item["role"] for item in judged["inputs"]}

    (tmp_path / "audit.toml").write_text(
        f'alpha = 0.1\n[[verify]]\nkey = "key"\npolicies = ["copy"]\ndigest = "{made["digest"]}"\n'
        'states = "log.csv"\nobservation_columns = "q"\nseed = 0\n'
    )
    assert rlaudit.audit_suite(tmp_path / "audit.toml").verdict == "finding"


def test_what_a_log_cannot_give_is_refused(tmp_path):
    owner = random_network(box(4), box(1), 0)
    with pytest.raises(rlaudit.InputError, match="cannot be trained from a log"):
        rlaudit.fingerprint(owner, states=table(tmp_path / "log.csv", 4), train_references=3)
    with pytest.raises(rlaudit.InputError, match="too few"):
        rlaudit.fingerprint(owner, states=table(tmp_path / "short.csv", 4, rows=9))


def test_a_stored_key_from_a_log_keeps_its_digest_and_its_verdict():
    key = rlaudit.load_key(SAMPLES / "key-3-log.safetensors")
    assert key.digest == "cc0fbba3217e1021a70189d556a906af2f78be5bca051b9b5ecff0bd6bbe1581"
    assert rlaudit.verify(key, key.owner, alpha=0.1).verdict == "finding"


@pytest.mark.slow
@pytest.mark.skipif(not FIELD.is_dir(), reason="the robots' policies are not in ../shared")
def test_a_robots_key_finds_a_pruned_copy_and_clears_another_run(tmp_path, full_imitators):
    owner = rlaudit.load_policy(FIELD / "onnx/berkeley-a.onnx")
    log = table(tmp_path / "log.csv", owner.observation_space.shape[0], rows=2000)
    key = rlaudit.fingerprint(owner, states=log, seed=0)
    assert rlaudit.verify(key, prune(owner, 0.25)).verdict == "finding"
    assert rlaudit.verify(key, FIELD / "onnx/berkeley-legs.onnx").verdict == "no_finding"


def test_a_suite_does_the_owners_work_once_for_all_its_suspects(tmp_path, monkeypatch):
    policies = [random_network(box(12), box(3, bound=20), seed) for seed in range(5)]
    for i, policy in enumerate(policies):
        rlaudit.save_policy(policy, tmp_path / ("reference" if i == 4 else f"suspect-{i}"))
    key = rlaudit.fingerprint(policies[0], states=table(tmp_path / "log.csv", 12), seed=0)
    key.save(tmp_path / "key")
    calls = []

    def counted(work):
        return lambda *arguments, **options: calls.append(work) or work(*arguments, **options)

    for name in ("fingerprint", "score_reference"):
        monkeypatch.setattr(verify, name, counted(getattr(verify, name)))
    owners = '[[verify]]\nkey = "key"\npolicies = "suspect-*"\nreferences = "reference"\n'
    judges = f'{owners}digest = "{key.digest}"\nstates = "log.csv"\n'
    (tmp_path / "audit.toml").write_text(owners + judges)
    verdicts = [entry.verdict for entry in rlaudit.audit_suite(tmp_path / "audit.toml").audits]
    assert verdicts == ["finding", *["no_finding"] * 3] * 2
    assert [work.__name__ for work in calls] == ["score_reference", "fingerprint"]
