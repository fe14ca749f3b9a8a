"""Keys, slots, names, and what a mark costs."""

import json
import shutil

import gymnasium as gym
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import box, random_network

import rlaudit
from rlaudit import InputError
from rlaudit.core.seeds import Seed
from rlaudit.ownership.marks.cost import Choice, Screening, choose
from rlaudit.ownership.marks.key import load_mark_key
from rlaudit.ownership.marks.names import file_name
from rlaudit.storage.files import sha256
from rlaudit.worlds.environment import open_environment


@pytest.fixture
def mark(licensed, cli, tmp_path):
    """Runs the command on a copy of the licensed folder."""
    shutil.copytree(licensed.key.parent, tmp_path / "out")
    owner, states = (licensed.folder / name for name in ("owner.safetensors", "states.npy"))
    return lambda *flags: cli("mark", owner, "--states", states, "--out", tmp_path / "out", *flags)


def contents(folder):
    return {path.name: sha256(path) for path in folder.iterdir()}


def test_a_log_gives_the_movement_and_says_that_the_return_was_not_checked(licensed):
    marks, actions = licensed.marks, licensed.owner.act(licensed.states)
    for record in marks.copies:
        moved = licensed.copies[record.licensee].act(licensed.states) - actions
        share = np.sqrt(np.square(moved).mean() / actions.var(axis=0).mean())
        assert 0.04 < share < 0.065 and record.actions_moved == pytest.approx(share, rel=0.1)
        assert record.return_kept is None
    assert any("was not checked" in warning for warning in marks.warnings)
    assert licensed.key.stat().st_mode & 0o777 == 0o600


def test_a_later_licensee_gets_the_next_slot_and_the_same_commitment(licensed, mark, tmp_path):
    before = contents(tmp_path / "out")
    status, out, _ = mark("--licensee", "../É <b>", "--json")
    marks = json.loads(out)
    assert (status, marks["commitment"], marks["free_slots"]) == (0, licensed.marks.commitment, 45)
    assert "traces 5 marked copies" in marks["summary"] and len(marks["copies"]) == 1
    after, file = contents(tmp_path / "out"), "%2E.%2FÉ %3Cb%3E.safetensors"
    assert {name for name in after if after[name] != before.get(name)} == {file, "marks.key"}
    assert rlaudit.trace(tmp_path / "out", tmp_path / "out" / file).licensees == ["../É <b>"]
    # A backup of the key from before that day still knows the slot, but not the name.
    (match,) = rlaudit.trace(licensed.key, tmp_path / "out" / file).matches
    assert (match.slot, match.licensee) == (4, None)


def test_a_code_belongs_to_a_slot_and_not_to_a_name(licensed, tmp_path):
    marks = rlaudit.mark(
        licensed.owner,
        states=licensed.states,
        licensees="Acme Ltd",
        out=tmp_path,
        slots=50,
        seed=2**60,
    )
    assert marks.copies[0].sha256 == licensed.marks.copies[0].sha256


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--licensee", "acme"], "already exists"),
        (["--licensee", "ACME"], "too alike"),
        (["--licensee", "x", "--licensee", "x"], "too alike"),
        (["--licensee", "Marks.key"], "could clash"),
        (["--licensee", "acme.safetensors"], "could clash"),
        (["--licensee", "a\nb"], "control character"),
        (["--licensee", "x", "--slots", "60"], "another --slots"),
        (["--licensee", "x", "--seed", "1"], "another --seed"),
        (["--licensee", "x", "--distant"], "another --distant"),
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
    with pytest.raises(InputError, match="would replace"):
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


@pytest.mark.parametrize(
    ("shares", "doubt", "expected"),
    [
        ({(0, 1): 0.995}, 0, Choice(0, 1, 0.995)),
        ({(0, 1): 0.9, (1, 1): 1.0}, 0, Choice(1, 1, 1.0)),
        ({(0, 1): 0.96}, 0.04, Choice(0, 1, 0.96)),
        ({(0, 1): 0.98, (1, 1): 0.975}, 0, Choice(0, 1, 0.98)),
        ({(0, 1): 0.5, (1, 1): 0.7, (1, 0.5): 0.99}, 0, Choice(1, 0.5, 0.99)),
        ({(0, 1): 0.7, (1, 1): 0.5, (0, 0.5): 0.6, (0, 0.25): 0.6}, 0, Choice(0, 1, 0.7)),
    ],
)
def test_a_costly_code_is_redrawn_and_then_weakened(shares, doubt, expected):
    assert choose(lambda *trial: (shares[trial], doubt), 2) == expected


class Exacting(gym.Env):
    """Pays less the further an action is from the owner's, and more or less by its start's luck."""

    observation_space, action_space = box(12, bound=50), box(6, bound=50)

    def __init__(self, owner, tolerance, luck=0):
        self.owner, self.tolerance, self.luck = owner, tolerance, luck

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.states, self.age = self.np_random.normal(size=(101, 12)).astype(np.float32), 0
        self.wanted = self.owner.act(self.states)
        return self.states[0], {}

    def step(self, action):
        error = np.square(action - self.wanted[self.age]).mean() / self.tolerance**2
        self.age += 1
        return (
            self.states[self.age],
            float(1 - error + self.luck * self.states[0, 0]),
            False,
            self.age == 100,
            {},
        )


def test_lucky_and_unlucky_starts_do_not_hide_what_a_mark_costs(licensed):
    tolerance = 0.2 * np.sqrt(licensed.owner.act(licensed.states).var(axis=0).mean())
    env = open_environment(lambda: Exacting(licensed.owner, tolerance, luck=0.5))
    screening = Screening.of(load_mark_key(licensed.key), licensed.owner, env, 4, Seed(0))
    assert screening.returns.std() > 0.2 * screening.returns.mean() and screening(0).scale < 1


def test_screening_weakens_a_mark_that_costs_return_and_it_is_still_traced(licensed, tmp_path):
    tolerance = 0.2 * np.sqrt(licensed.owner.act(licensed.states).var(axis=0).mean())

    def env():
        return Exacting(licensed.owner, tolerance)

    with rlaudit.running(workers=1):
        marks = rlaudit.mark(licensed.owner, env, licensees="a", out=tmp_path, episodes=4, seed=1)
    (record,), file = marks.copies, tmp_path / "a.safetensors"
    assert record.scale == 0.5 and any("weakened" in warning for warning in marks.warnings)
    assert rlaudit.evaluate(file, env).mean_return == pytest.approx(100 * record.return_kept, abs=1)
    full = rlaudit.evaluate(load_mark_key(tmp_path).marked(0, record.draw), env).mean_return
    assert full < 96 < 100 * record.return_kept
    assert rlaudit.trace(tmp_path, rlaudit.load_policy(file).act).licensees == ["a"]
