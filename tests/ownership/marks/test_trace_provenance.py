"""Several keys, the user's own code, and the command that repeats a trace."""

import hashlib
import json
import shlex
import shutil
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from support import box, random_network

import rlaudit
from rlaudit import InputError
from rlaudit.ownership.marks.key import load_mark_key
from rlaudit.policies.policy import Origin

STATES = np.random.default_rng(5).normal(size=(600, 12)).astype(np.float32)


def mark(policy, name, out, states=STATES):
    rlaudit.mark(
        policy, states=states, licensees=[name], out=out, slots=50, strength=0.05, unchecked=True
    )
    return out / f"{name}.safetensors"


@pytest.fixture
def versions(licensed, tmp_path):
    """A folder with the key of version 1 in it."""
    (tmp_path / "v1").mkdir()
    shutil.copy(licensed.key, tmp_path / "v1")
    return tmp_path


def test_a_folder_of_keys_is_corrected_for_their_number(licensed, versions, cli):
    second = random_network(box(12, bound=50), box(6, bound=50), seed=7, hidden=(48, 48))
    leak = mark(second, "zed", versions / "v2")
    alone, both = (rlaudit.trace(keys, leak) for keys in (versions / "v2", versions))
    assert both.licensees == ["zed"] and both.tests == 2 * alone.tests
    assert both.matches[0].key == str(versions / "v2" / "marks.key") and len(both.keys) == 2
    assert rlaudit.trace(versions, licensed.copies["cog"]).licensees == ["cog"]
    assert rlaudit.trace(versions, licensed.owner).verdict == "no_finding"

    again = json.loads(cli(*shlex.split(both.command)[1:], "--json")[1])
    assert again["p_value"] == both.p_value and again["commitment_checked"]
    judged = rlaudit.trace(versions, leak, commitment=alone.commitment)
    assert judged.tests == alone.tests and "not used" in judged.warnings[0]
    with pytest.raises(InputError, match="not the one that the commitment"):
        rlaudit.trace(versions, leak, commitment="0" * 64)


def test_a_key_for_other_observations_is_reported_as_untested(licensed, versions):
    narrow = random_network(box(8, bound=50), box(6, bound=50), seed=7, hidden=(48, 48))
    mark(narrow, "zed", versions / "v0", STATES[:, :8])
    result = rlaudit.trace(versions, licensed.copies["cog"])
    assert result.licensees == ["cog"] and result.keys[0].p_value is None
    assert "v0/marks.key was not tested" in result.warnings[0]


def test_a_watermark_that_a_later_version_inherited_is_not_blamed_on_its_licensee(
    licensed, versions
):
    leak = mark(replace(licensed.copies["acme"], origin=Origin()), "zed", versions / "v2")
    assert rlaudit.trace(versions / "v1", leak).licensees == ["acme"]
    assert rlaudit.trace(versions, leak).licensees == ["zed"]
    own = rlaudit.trace(versions, licensed.copies["acme"])
    assert own.licensees == ["acme"] and any("v2/marks.key" in x for x in own.not_ruled_out)


def test_a_stale_key_reports_a_slot_without_a_licensee_and_a_backup_fills_it(licensed, tmp_path):
    key = load_mark_key(licensed.key)
    others = [copy for copy in key.ledger.copies if copy.licensee != "dyno"]
    key.with_ledger(copies=others).save(tmp_path / "marks.key", force=False)
    stale = rlaudit.trace(tmp_path, licensed.copies["dyno"])
    assert stale.licensees == [] and "records no licensee in slot" in stale.summary

    shutil.copy(licensed.key, tmp_path / "marks.replaced-1.key")
    merged = rlaudit.trace(tmp_path, licensed.copies["dyno"])
    assert merged.licensees == ["dyno"] and merged.tests == stale.tests

    (dyno,) = (copy for copy in key.ledger.copies if copy.licensee == "dyno")
    reused = [*others, dyno.model_copy(update={"licensee": "innocent"})]
    key.with_ledger(copies=reused).save(tmp_path / "fork.key", force=False)
    torn = rlaudit.trace(tmp_path, licensed.copies["dyno"])
    assert (torn.verdict, torn.licensees) == ("inconclusive", [])


def write_table(path, policy):
    table = pd.DataFrame(STATES).add_prefix("obs_")
    table.join(pd.DataFrame(policy.act(STATES)).add_prefix("action_")).to_csv(path, index=False)
    return path


@pytest.mark.parametrize("keeps_original", [False, True])
def test_preprocessing_that_plants_a_watermark_names_nobody(licensed, tmp_path, keeps_original):
    def frame(table):
        actions = [f"action_{i}" for i in range(6)]
        planted = licensed.copies["bolt"].act(STATES)
        if keeps_original:
            planted = table[actions].to_numpy() + planted - licensed.owner.act(STATES)
        table[actions] = planted
        return table[1:] if keeps_original else table

    path = write_table(tmp_path / "innocent.csv", licensed.owner)
    log = rlaudit.load_trajectories(path, preprocess=frame, observations_only=True)
    result = rlaudit.trace(licensed.key, log)
    assert (result.verdict, result.licensees) == ("inconclusive", [])
    assert "user_code_added_the_watermark" in result.summary
    assert result.p_value_kind == "approximate" and "planted" in result.user_code.source


@pytest.mark.parametrize("body", ["table[5:]", "table.assign(action_0=4 * table.action_0 - 1)"])
def test_honest_preprocessing_is_recorded_and_is_not_exact(
    licensed, tmp_path, cli, monkeypatch, body
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    module = f"tidy_{len(body)}"
    source = f"def tidy(table):\n    return {body}\n"
    (tmp_path / f"{module}.py").write_text(source)
    write_table("leak.csv", licensed.copies["bolt"])
    out = cli("trace", licensed.key, "leak.csv", "--preprocess", f"{module}:tidy", "--json")[1]
    result, digest = json.loads(out), hashlib.sha256(source.encode()).hexdigest()
    assert result["licensees"] == ["bolt"] and result["p_value_kind"] == "approximate"
    assert (result["user_code"]["source"], result["user_code"]["sha256"]) == (source, digest)
    assert digest in [x["sha256"] for x in result["inputs"]]
    for words in ("can frame", "learned from logs"):
        assert any(words in sentence for sentence in result["not_ruled_out"])
    assert f"--preprocess {module}:tidy" in result["command"]


@pytest.mark.parametrize("name", ["rival  2", "-rival", "it's $(rival)"])
def test_the_printed_command_repeats_the_verdict(licensed, tmp_path, cli, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    shutil.copy(licensed.key.with_name("cog.safetensors"), tmp_path / name)
    status, out, _ = cli("trace", "--alpha", "0.00123456789", "--", licensed.key, name)
    command = out.split("To repeat it: rlaudit ")[1].splitlines()[0]
    again, out, _ = cli(*shlex.split(command), "--json")
    assert status == again == 1 and json.loads(out)["alpha"] == 0.00123456789


def test_the_command_from_python_has_the_columns_that_were_named(licensed, tmp_path, cli):
    path = write_table(tmp_path / "leak.csv", licensed.copies["bolt"])
    log = rlaudit.load_trajectories(
        path, action_columns=["action_1", "action_4"], observations_only=True
    )
    result = rlaudit.trace(licensed.key, log)
    again = json.loads(cli(*shlex.split(result.command)[1:], "--json")[1])
    assert again["p_value"] == result.p_value < 1e-9
