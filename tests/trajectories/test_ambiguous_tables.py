"""Tables that could be read in two ways get the right values, or a message that says why not."""

import csv
import re
import subprocess
import uuid

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from rlaudit import InputError, load_trajectories


@pytest.fixture
def load(tmp_path):
    def write_and_load(text, saved_as="utf-8", **options):
        (tmp_path / "log.csv").write_bytes(text.encode(saved_as))
        return load_trajectories(tmp_path / "log.csv", **options)

    return write_and_load


def observations(data):
    return [episode.observations.tolist() for episode in data]


TEMPERATURES = "episode,obs,action,T\n1,1,0,20.3\n1,2,0,20.1\n1,3,0,20.2\n"
MIXED_MARKS = "episode;obs_0;obs_1;action\n1;0.5;7,352;0\n1;0.6;7,401;1\n"
MODE = "episode,angle,speed,state\n1,0.5,2.5,1\n1,0.7,500,2\n"


@pytest.mark.parametrize(
    ("text", "options", "expected"),
    [
        ('episode,state,action\n1,"(3,4)",1\n1,"(3,5)",0\n', {}, [[[3, 4], [3, 5]]]),
        ("episode;obs;action\n1;(3,4);1\n1;3,5;0\n", {}, [[-3.4, 3.5]]),
        (TEMPERATURES, {"step_column": "none"}, [[1, 2, 3]]),
        (TEMPERATURES, {"step_column": "T"}, [[2, 3, 1]]),
        (TEMPERATURES, {"observation_columns": "T"}, [[20.3, 20.1, 20.2]]),
        (MIXED_MARKS, {"decimal": "."}, [[[0.5, 7352], [0.6, 7401]]]),
        ("episode;obs;action\n1;0.5;0\n1;7,352;1\n", {}, [[0.5, 7352]]),
        ("bed,episode,obs,action\n# 4,1,1,0\n# 5,2,2,0\n", {}, [[1], [2]]),
        ("episode,obs,action\n1,1,0\n# wait, then, go\n1,2,0\n", {}, [[1, 2]]),
        ("# episode,obs,action\n1,1,0\n# episode,obs,action\n1,2,0\n", {}, [[1, 2]]),
        ('episode,obs,action,note\n1,1,0,"one, two\nthree"\n1,2,0,\n', {}, [[1, 2]]),
        ("obs,action\n1,0\n2,1\n3,0\n", {}, [[1, 2, 3]]),
        ("step,obs,action\n0,1,0\n1,2,1\n0,3,0\n1,4,0\n", {}, [[1, 2], [3, 4]]),
        (MODE, {"observations_only": True, "observation_columns": "speed"}, [[2.5, 500]]),
    ],
)
def test_the_values_are_those_that_were_meant(load, text, options, expected):
    assert observations(load(text, **options)) == expected


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ('episode,obs,action\n1,"(10,200)",1\n1,"(10,300)",0\n', {}, "be a negative number"),
        ("episode;obs;action\n1;[1,5 2,5];0,5\n", {}, "hold decimal commas"),
        (TEMPERATURES, {}, "--step-column T to sort by it, or --step-column none"),
        ("T,speed\n20,1\n21,1\n25,1\n24,1\n", {"observations_only": True}, "--step-column none"),
        (MIXED_MARKS, {}, "Line 2 .* 7,352, which may be a fraction or thousands"),
        ("episode;obs_0;obs_1;action\n1;0,5;7.352;0\n", {}, "7.352, which may be a fraction"),
        ('episode\tobs\taction\tnote\n1\t1\t0\t"\n1\t2\t0\t"\n', {}, "Line 2 .* opens a quote"),
        ('size,episode,obs,action\n"big,1,1,0\nx,1,2,0\n5",1,3,0\n', {}, "opens a quote"),
        ("bed,episode,obs,action\n# 4,1,1,0\nICU,2,2,0\n", {}, "Line 2 .* data or a comment"),
        ("episode,obs,action\n1,1,0\n1,3,0\nMittelwert,2,0\n", {}, "may be a summary"),
        (MODE, {"observations_only": True}, "angle, speed may be observations too"),
    ],
)
def test_an_ambiguity_is_named(load, text, options, message):
    with pytest.raises(InputError, match=message):
        load(text, **options)


@pytest.mark.parametrize(
    ("encoding", "name"), [("cp1252", "Müller"), ("cp1250", "Łukasz"), ("cp932", "山田")]
)
def test_another_encoding_is_asked_for_and_then_keeps_the_names(load, encoding, name):
    text = f"episode,obs,action\nKoch,1,0\n{name},2,0\n"
    with pytest.raises(InputError, match=r"Line 3 .* --encoding"):
        load(text, encoding)
    assert {episode.id for episode in load(text, encoding, encoding=encoding)} == {"Koch", name}


@pytest.mark.parametrize("encoding", ["utf-9", "zlib"])
def test_an_unknown_encoding_is_refused(load, encoding):
    with pytest.raises(InputError, match="not a text encoding"):
        load("episode,obs,action\n1,1,0\n", encoding=encoding)


def test_a_suggested_flag_reaches_the_shell_as_text(load):
    values = ["St Mary's", "x'$(echo run)'", "a, b"]
    rows = "".join(f'1,"{value}",0\n' for value in values)
    with pytest.raises(InputError) as refusal:
        load(f"episode,obs,action\n{rows}")
    argument = re.search(r"--categories (.*?) numbers them", str(refusal.value))[1]
    received = subprocess.check_output(["sh", "-c", f"printf %s {argument}"], text=True)
    assert next(csv.reader([received.removeprefix("obs=")])) == sorted(values)


def test_a_long_cell_is_read_up_to_the_limit_and_then_refused_by_name(load):
    assert len(load(f"episode,obs,action,note\n1,1,0,{'x' * 2**18},\n")) == 1
    with pytest.raises(InputError, match="past the limit of 1 MB"):
        load(f"episode,action,obs_0\n1,1,{'1' * 2**21}\n")


def test_parquet_uuids_are_ids_in_their_usual_spelling(tmp_path):
    ids = [uuid.UUID(int=number) for number in (1, 1, 2**100)]
    episodes = pa.array([value.bytes for value in ids], pa.uuid())
    pq.write_table(
        pa.table({"episode": episodes, "obs": [1, 2, 3], "action": [0] * 3}), tmp_path / "log"
    )
    lengths = {episode.id: len(episode) for episode in load_trajectories(tmp_path / "log")}
    assert lengths == {str(ids[0]): 2, str(ids[2]): 1}


def test_ids_that_a_spreadsheet_has_rounded_do_not_merge_people(load):
    text = "episode,mrn,obs,action\n1,1.23457E+11,1,0\n2,1.23457E+11,2,0\n"
    for options in ({"episode_column": "mrn"}, {"group": "mrn"}):
        with pytest.raises(InputError, match="spreadsheet has rounded"):
            load(text, **options)
    assert load(f"episode,obs,action\n{123456789012:.18e},1,0\n")[0].id == "123456789012"
