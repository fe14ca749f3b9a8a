"""Keys, slots and names, and that no run loses a key, an input or a record."""

import contextvars
import json
import shutil

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import SAMPLES, box, random_network

import rlaudit
from rlaudit import InputError
from rlaudit.ownership.marks.key import fixed_secret, load_mark_key
from rlaudit.ownership.marks.licensee_names import file_name
from rlaudit.ownership.marks.slots import free_slot
from rlaudit.policies import writing
from rlaudit.storage.files import sha256


@pytest.fixture
def mark(licensed, cli, tmp_path):
    """Runs the command on a copy of the licensed folder."""
    shutil.copytree(licensed.key.parent, tmp_path / "out")
    owner, states = (licensed.folder / name for name in ("owner.safetensors", "states.npy"))
    return lambda *flags: cli("mark", owner, "--states", states, "--out", tmp_path / "out", *flags)


def contents(folder):
    return {path.name: sha256(path) for path in folder.iterdir()}


def slots(folder):
    return {copy.licensee: copy.slot for copy in load_mark_key(folder).ledger.copies}


def test_a_later_licensee_gets_a_free_slot_and_the_same_commitment(licensed, mark, tmp_path):
    before = contents(tmp_path / "out")
    status, out, _ = mark("--licensee", "../É <b>", "--json")
    marks = json.loads(out)
    assert (status, marks["commitment"], marks["free_slots"]) == (0, licensed.marks.commitment, 45)
    assert "traces 5 watermarked copies" in marks["summary"] and len(marks["copies"]) == 1
    after, file = contents(tmp_path / "out"), "%2E.%2FÉ %3Cb%3E.safetensors"
    assert {name for name in after if after[name] != before.get(name)} == {file, "marks.key"}
    assert rlaudit.trace(tmp_path / "out", tmp_path / "out" / file).licensees == ["../É <b>"]
    (cited,) = (
        x for x in rlaudit.trace(tmp_path / "out", licensed.owner).inputs if "key" in x.role
    )
    assert cited.sha256 == licensed.marks.commitment
    # A backup of the key from before that day still knows the slot, but not the name.
    (match,) = rlaudit.trace(licensed.key, tmp_path / "out" / file).matches
    assert (match.slot, match.licensee) == (marks["copies"][0]["slot"], None)
    assert (tmp_path / "out" / "marks.key").stat().st_mode & 0o777 == 0o600


def test_a_seed_never_makes_the_same_key_twice(licensed, tmp_path):
    def mark(name):
        return rlaudit.mark(
            licensed.owner,
            states=licensed.states,
            licensees=name,
            out=tmp_path / name,
            slots=1,
            seed=7,
        )

    # An empty context is outside the `fixed_secret` of these tests.
    acme, bolt = (contextvars.Context().run(mark, name) for name in ("acme", "bolt"))
    assert acme.commitment != bolt.commitment
    leak = tmp_path / "bolt" / "bolt.safetensors"
    assert rlaudit.trace(tmp_path / "acme", leak, alpha=1e-6).licensees == []


def test_a_restored_key_does_not_give_out_the_slot_of_a_copy_that_was_shipped(
    licensed, mark, tmp_path
):
    out = tmp_path / "out"
    mark("--licensee", "eon")
    shipped = shutil.move(out / "eon.safetensors", tmp_path)
    slot = slots(out)["eon"]
    shutil.copy(licensed.key, out)
    mark("--licensee", "fin")
    assert rlaudit.trace(out, shipped).licensees == []
    mark("--licensee", "eon")
    assert slots(out)["eon"] == slot


def test_a_restored_key_finds_the_copies_in_its_folder(licensed, tmp_path):
    """With two slots, and one of them used, only the folder can show which one is free."""

    def mark(*names):
        return rlaudit.mark(
            licensed.owner, states=licensed.states, licensees=names, out=tmp_path, slots=2
        )

    mark("acme")
    backup = (tmp_path / "marks.key").read_bytes()
    (bolt,) = mark("bolt").copies
    (tmp_path / "marks.key").write_bytes(backup)
    with pytest.raises(InputError, match="do not fit"):
        mark("cog")
    assert any("bolt.safetensors" in warning for warning in mark("acme").warnings)
    assert mark("bolt").copies == []
    restored = load_mark_key(tmp_path).ledger.copies[1]
    assert (restored.slot, restored.sha256, restored.scale) == (bolt.slot, bolt.sha256, bolt.scale)


def test_a_key_from_an_earlier_release_takes_a_licensee_without_the_distant_code(tmp_path):
    shutil.copy(SAMPLES / "key-3-marks.safetensors", tmp_path / "marks.key")
    before = load_mark_key(tmp_path)
    marks = rlaudit.mark(
        before.design.head.network, states=before.design.states[0], licensees="new", out=tmp_path
    )
    assert marks.commitment == before.commitment
    assert load_mark_key(tmp_path).ledger.copies[:-1] == before.ledger.copies
    result = rlaudit.trace(tmp_path, tmp_path / "new.safetensors")
    assert result.licensees == ["new"]
    assert rlaudit.trace(tmp_path, SAMPLES / "policy-1-marked.safetensors").licensees == ["bolt"]
    head = before.design.head
    copy = load_mark_key(tmp_path).marked_network(marks.copies[0].slot)
    code = before.codebook.code("behaviour", marks.copies[0].slot, 0, before.shapes["behaviour"])
    expected = before.design.bases["behaviour"].embed(head, code).weight
    np.testing.assert_array_equal(copy.nodes[head.node_indices[0]].tensors["weight"], expected)


def test_a_stored_key_of_format_4_keeps_its_commitment_and_its_slots():
    commitment = "9a717c1952ef519f91139369d13e90bed7e79c46ef817b24377f4f96aacc327f"
    key, copy = (SAMPLES / f"{x}.safetensors" for x in ("key-4-marks", "policy-1-marked-faint"))
    (match,) = rlaudit.trace(key, copy, commitment=commitment).matches
    assert (match.licensee, match.slot) == ("bolt", 33)
    assert free_slot(load_mark_key(key), "Bolt", taken=()) == 33


def test_a_licensees_copy_is_not_watermarked_again(licensed, tmp_path):
    copy = licensed.key.with_name("acme.safetensors")
    with pytest.raises(InputError, match="watermarked copy of 'acme'"):
        rlaudit.mark(copy, states=licensed.states, licensees="b", out=tmp_path, force=True)


def test_force_keeps_the_key_that_it_replaces(licensed, mark, tmp_path):
    with fixed_secret("another"):
        status, out, _ = mark("--licensee", "acme", "--slots", "9", "--force", "--json")
    kept = tmp_path / "out" / "marks.replaced-1.key"
    assert status == 0 and kept.read_bytes() == licensed.key.read_bytes()
    assert any(str(kept) in warning for warning in json.loads(out)["warnings"])


def test_force_does_not_replace_a_damaged_key(mark, tmp_path):
    (tmp_path / "out" / "marks.key").write_bytes(b"\0" * 100)
    assert mark("--licensee", "new", "--force")[0] == 2
    assert (tmp_path / "out" / "marks.key").read_bytes() == b"\0" * 100


def test_a_linked_key_is_updated_where_it_lies(mark, tmp_path):
    key = tmp_path / "out" / "marks.key"
    key.rename(vault := tmp_path / "vault.key")
    key.symlink_to(vault)
    assert mark("--licensee", "new")[0] == 0
    assert key.is_symlink() and "new" in slots(vault)


@pytest.mark.parametrize("target", ["marks.key", "acme.safetensors", "notes.txt"])
def test_a_copy_is_not_written_through_a_link_to_another_file(mark, tmp_path, target):
    (tmp_path / "out" / "notes.txt").write_text("mine")
    (tmp_path / "out" / "new.safetensors").symlink_to(target)
    before = contents(tmp_path / "out")
    force = [] if target == "notes.txt" else ["--force"]
    assert mark("--licensee", "new", *force)[0] == 2 and contents(tmp_path / "out") == before


@pytest.mark.parametrize("name", ["marks.key", "acme.safetensors"])
def test_a_report_cannot_take_the_name_of_a_file_that_is_yet_to_be_written(
    licensed, cli, tmp_path, name
):
    owner, states = (licensed.folder / x for x in ("owner.safetensors", "states.npy"))
    flags = "--licensee", "acme", "--out", tmp_path, "--report", tmp_path / name
    assert cli("mark", owner, "--states", states, *flags)[0] == 2 and not contents(tmp_path)


@pytest.mark.parametrize("writes", [0, 1, 2])
def test_an_interrupted_run_is_finished_by_the_same_command(mark, tmp_path, monkeypatch, writes):
    write, allowed = writing.write_atomically, list(range(writes))

    def until_the_disk_is_full(*arguments, **keywords):
        if not allowed:
            raise InputError("The disk is full.")
        allowed.pop()
        write(*arguments, **keywords)

    flags = "--licensee", "x", "--licensee", "y"
    with monkeypatch.context() as patch:
        patch.setattr(writing, "write_atomically", until_the_disk_is_full)
        assert mark(*flags)[0] == (0 if writes == 2 else 2)
    assert mark(*flags)[0] == 0
    recorded = {x.file: x.sha256 for x in load_mark_key(tmp_path / "out").ledger.copies}
    assert len(recorded) == 6 and recorded.items() <= contents(tmp_path / "out").items()


def test_the_hash_of_a_shipped_copy_is_never_replaced(licensed, tmp_path):
    def mark(note, **more):
        torch.save(weights | {"note": note}, source)
        policy = rlaudit.load_policy(source, module=network)
        return rlaudit.mark(policy, states=licensed.states, licensees="a", out=out, **more)

    def network():
        return torch.nn.Sequential(torch.nn.Linear(12, 32), torch.nn.Tanh(), torch.nn.Linear(32, 4))

    torch.manual_seed(0)
    weights, source, out = {"state_dict": network().state_dict()}, tmp_path / "m.pt", tmp_path / "o"
    (shipped,) = mark(1, slots=5).copies
    (out / "a.pt").unlink()
    assert mark(2).rejected and not (out / "a.pt").exists()
    (again,) = mark(2, force=True).copies
    assert again.sha256 == shipped.sha256 != sha256(out / "a.pt") == again.reissues[0]["a.pt"]


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_it_works_where_gradients_are_off(licensed, tmp_path, mode):
    with mode():
        owner = rlaudit.load_policy(licensed.folder / "owner.safetensors")
        marks = rlaudit.mark(owner, states=licensed.states, licensees="a", out=tmp_path, slots=5)
    assert marks.copies[0].traced_by == ["behaviour", "weights"]


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--licensee", "ACME"], "too alike"),
        (["--licensee", "x", "--licensee", "x"], "too alike"),
        (["--licensee", "Marks.key"], "could clash"),
        (["--licensee", "acme.safetensors"], "could clash"),
        (["--licensee", "a\nb"], "control character"),
        (["--licensee", "x", "--slots", "60"], "another --slots"),
        (["--licensee", "x", "--strength", "0.1"], "another --strength"),
        (["--licensee", "x", "--beacon", "f" * 32], "already fixed"),
        ([word for n in range(47) for word in ("--licensee", n)], "do not fit"),
        ([], "No licensee"),
    ],
)
def test_a_refusal_changes_nothing(mark, tmp_path, flags, words):
    before = contents(tmp_path / "out")
    status, _, err = mark(*flags)
    assert status == 2 and words in err and contents(tmp_path / "out") == before


def test_a_lost_copy_is_written_again_as_it_was(mark, tmp_path):
    before = contents(tmp_path / "out")
    (tmp_path / "out" / "cog.safetensors").unlink()
    assert mark("--licensee", "acme", "--licensee", "cog")[0] == 0
    assert mark("--licensee", "acme", "--force")[0] == 0
    assert contents(tmp_path / "out") == before


def test_no_copy_replaces_the_unmarked_policy(licensed, tmp_path):
    owner = shutil.copy(licensed.folder / "owner.safetensors", tmp_path)
    with pytest.raises(InputError, match="is an input"):
        rlaudit.mark(owner, states=licensed.states, licensees="owner", out=tmp_path, force=True)


def test_no_copy_replaces_a_new_key(licensed, tmp_path):
    owner = shutil.copy(licensed.folder / "owner.safetensors", tmp_path / "owner.key")
    out, states = tmp_path / "out", licensed.states[:200]
    with pytest.raises(InputError, match="clash with the key"):
        rlaudit.mark(owner, states=states, licensees="marks", out=out, force=True)
    assert not out.exists()


def test_a_policy_that_cannot_carry_a_mark_is_refused(tmp_path):
    linear = random_network(box(2), box(1, bound=9), seed=0, hidden=())
    states = np.random.default_rng(0).uniform(-1, 1, (500, 2))
    for policy, words in ((linear, "too simple"), (linear.act, "is code")):
        with pytest.raises(InputError, match=words):
            rlaudit.mark(policy, states=states, licensees="a", out=tmp_path / "out")
    assert not (tmp_path / "out").exists()


@given(st.lists(st.text("aA./\\%2F :~-con", min_size=1, max_size=6).filter(str.strip), unique=True))
def test_different_names_get_different_files_inside_the_folder(names):
    files = [file_name(name, "") for name in names]
    assert len(set(files)) == len(files)
    assert not any({*file} & {*"/\\:"} or file[0] in ".-~" or file == "con" for file in files)
