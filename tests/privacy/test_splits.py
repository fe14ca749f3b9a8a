import json
from dataclasses import replace

import numpy as np
import pyarrow.csv
import pyarrow.parquet
import pytest
from support import SAMPLES

import rlaudit
from rlaudit import InputError
from rlaudit.privacy.splits import open_sets
from rlaudit.trajectories.person_columns import is_person_column
from rlaudit_studies.privacy.sources import least_squares

COLUMNS = ["--episode-column", "stay", "--observation-columns", "a,b", "--action-columns", "dose"]


def write_table(path, people=80, order=1, column="split", values=("train", "test")):
    """Two stays of three rows for each person, who is P0, P1 and so on."""
    rng, rows = np.random.default_rng(0), []
    for person in range(people):
        for stay in (2 * person, 2 * person + 1):
            for step, (a, b) in enumerate(rng.normal(size=(3, 2)).round(3)):
                rows.append(f"P{person},{stay},{step},{a},{b},{a + b:.3f},{values[person % 2]}")
    path.write_text("\n".join([f"person,stay,step,a,b,dose,{column}", *rows[::order]]))
    return path


def load(path, **options):
    names = {"episode_column": "stay", "observation_columns": "a,b", "action_columns": "dose"}
    return rlaudit.load_trajectories(path, **names, **options)


def divided(data, split, group=None):
    return open_sets(None, None, data, split, group, random_split=False)


@pytest.fixture
def table(tmp_path):
    return write_table(tmp_path / "table.csv")


def test_each_person_gets_a_fair_coin_of_their_own(table):
    data = load(table, group="person")
    splits = [rlaudit.split(data, group="person", holdout_share=0.25, seed=x) for x in range(100)]
    held_out = np.array([[f"P{i}" in x.holdout for i in range(80)] for x in splits])
    assert held_out.mean() == pytest.approx(0.25, abs=0.015)
    assert held_out.sum(axis=1).var() == pytest.approx(80 * 0.25 * 0.75, rel=0.4)
    assert all(len({*x.members, *x.holdout}) == 80 for x in splits)
    assert len({str(rlaudit.split(data, group="none").members) for _ in range(2)}) == 2


def test_the_command_writes_a_split_that_vouches_for_its_data_alone(cli, table, tmp_path):
    out = tmp_path / "split.json"
    command = ["split", table, "--group", "person", "--out", out, *COLUMNS]
    assert cli(*command)[0] == 0 and cli(*command)[0] == 2
    saved = json.loads(out.read_text())
    sets = divided(load(table, group="person"), out)
    assert (sets.kind, sets.group, sets.holdout_share) == ("drawn", "person", 0.5)
    assert {episode.labels["person"] for episode in sets.members} == set(saved["members"])

    saved_again = write_table(tmp_path / "again.csv", order=-1)
    assert divided(load(saved_again, group="person"), out).kind == "drawn"
    grown = divided(load(write_table(tmp_path / "grown.csv", people=81), group="person"), out)
    assert grown.kind == "unknown" and "has changed" in grown.warnings[0]
    assert len(grown.members) + len(grown.holdout) == 160
    with pytest.raises(InputError, match="not in"):
        divided(load(write_table(tmp_path / "less.csv", people=70), group="person"), out)
    with pytest.raises(InputError, match="made by 'person'"):
        divided(load(table), out, group="stay")

    saved["members"].append(saved["holdout"].pop())
    out.write_text(json.dumps(saved))
    edited = divided(load(table, group="person"), out)
    assert edited.kind == "unknown" and "edited" in edited.warnings[0]


def test_a_stored_split_is_still_as_drawn(tmp_path):
    data = load(write_table(tmp_path / "table.csv", people=6), group="person")
    assert divided(data, SAMPLES / "split-1.json").kind == "drawn"


@pytest.mark.parametrize(
    "column, values, first_is_member",
    [
        ("split", ("Train", "val"), True),
        ("in_training", ("0", "1"), False),
        ("is_holdout", ("no", "yes"), True),
        ("fold", ("0", "1"), None),
        ("not_train", ("0", "1"), None),
        ("split", ("train", "b"), None),
    ],
)
def test_a_column_gives_the_split_only_if_its_meaning_is_clear(
    tmp_path, column, values, first_is_member
):
    data = load(write_table(tmp_path / "t.csv", 4, column=column, values=values), labels=[column])
    if first_is_member is None:
        with pytest.raises(InputError, match="either set"):
            divided(data, column)
    else:
        sets = divided(data, column)
        assert (sets.kind, sets.members[0].id == "0") == ("unknown", first_is_member)


@pytest.mark.parametrize("text", ["\ufeff0\r\n 3\r\n\r\n", "[0, 3]", '{"members": ["3", "0"]}'])
def test_a_list_of_episodes_names_the_members(table, tmp_path, text):
    (tmp_path / "list").write_bytes(text.encode())
    for split in (tmp_path / "list", [0, 3]):
        sets = divided(load(table), split)
        assert (sets.kind, [x.id for x in sets.members], len(sets.holdout)) == (
            "unknown",
            ["0", "3"],
            158,
        )


@pytest.mark.parametrize(
    "text, message",
    [
        ('{"members": ["0"], "holdout": ["0"]}', "both parts"),
        ('{"members": ["0"], "format": 2}', "Upgrade"),
        ('{"holdout": ["0"]}', "not a split"),
        ("[0,", "not a split"),
        ("[]", "no episodes"),
    ],
)
def test_a_bad_split_is_refused(table, tmp_path, text, message):
    (tmp_path / "split.json").write_text(text)
    with pytest.raises(InputError, match=message):
        divided(load(table), tmp_path / "split.json")


def test_the_two_ways_to_give_data_do_not_mix(table):
    data = load(table)
    for options in ({}, {"data": data}, {"members": data, "data": data, "split": [0]}):
        with pytest.raises(InputError, match="--data with --split"):
            rlaudit.audit_privacy(lambda x: x[:, :1], **options)


def test_under_a_drawn_split_every_copy_counts(table):
    data = load(table)
    data = rlaudit.Trajectories([*data, *(replace(x, id=f"copy {x.id}") for x in data[:30])])
    split = rlaudit.split(data, holdout_share=0.2, seed=0)
    result = rlaudit.audit_privacy(lambda x: x[:, :1], data=data, split=split, recipe=least_squares)
    assert (result.members, result.holdout) == (len(split.members), len(split.holdout))
    assert result.duplicates and result.p_value_kind == "exact"


@pytest.mark.parametrize("name", ["table.csv", "table.parquet"])
def test_people_are_not_split_by_stay_unless_the_user_says_so(cli, table, tmp_path, name):
    pyarrow.parquet.write_table(pyarrow.csv.read_csv(table), tmp_path / "table.parquet")
    out = tmp_path / "split.json"
    command = ["split", tmp_path / name, "--out", out, *COLUMNS]
    status, _, error = cli(*command)
    assert (status, out.exists()) == (2, False) and "--group person, or --group none" in error

    assert cli(*command, "--group", "none")[0] == 0
    sets = divided(load(tmp_path / name), out)
    assert (sets.kind, sets.group, sets.person_column) == ("drawn", None, None)
    assert len(sets.members) + len(sets.holdout) == 160
    assert divided(load(tmp_path / name), [0, 3]).person_column == "person"


def test_a_column_of_people_needs_no_group_where_each_has_one_episode(table):
    columns = {"observation_columns": "a,b", "action_columns": "dose"}
    table.write_text("\n".join(table.read_text().splitlines()[::6]))
    data = rlaudit.load_trajectories(table, episode_column="stay", **columns)
    split = rlaudit.split(data)
    assert len(split.members) + len(split.holdout) == 80


@pytest.mark.parametrize(
    "name, is_person",
    [
        *((name, True) for name in ("patient_id", "SUBJECT_ID", "PatientID", "MRN", "uniquepid")),
        *((name, True) for name in ("Participant No.", "user", "id_patient", "member id")),
        *((name, False) for name in ("stay_id", "member", "patient_weight", "pid_error", "id")),
    ],
)
def test_names_of_people_are_recognised(name, is_person):
    assert is_person_column(name) == is_person


def test_a_label_of_people_counts_like_a_column():
    episodes = [rlaudit.Trajectory([[i]], [0], labels={"patient": f"{i // 2}"}) for i in range(9)]
    with pytest.raises(InputError, match="--group patient"):
        rlaudit.split(episodes)


def test_a_split_never_replaces_its_data_and_is_closed_to_other_users(table, tmp_path):
    content, data = table.read_bytes(), load(table, group="person")
    (tmp_path / "link.json").symlink_to(table)
    for source in (table, data, data[:40], list(data)):
        for out in (table, tmp_path / "link.json"):
            with pytest.raises(InputError, match="never replaced"):
                rlaudit.split(source, group="person", out=out, force=True)
    assert table.read_bytes() == content
    rlaudit.split(data, group="person", out=tmp_path / "split.json")
    assert (tmp_path / "split.json").stat().st_mode & 0o077 == 0


def test_people_are_read_in_the_encoding_that_was_named(cli, tmp_path):
    table, out = tmp_path / "table.csv", tmp_path / "split.json"
    table.write_text(
        "patient,pulse,dose\n" + "".join(f"Zoë {i},1,1\n" for i in range(30)), "cp1252"
    )
    assert cli("split", table, "--group", "patient", "--encoding", "cp1252", "--out", out)[0] == 0
    assert json.loads(out.read_text())["members"][0].startswith("Zoë")
