"""CSV and Parquet logs, written by pandas, NumPy and PyArrow."""

import json

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import box, random_network

from rlaudit import InputError, load_trajectories, save_policy

IDS, LENGTHS = [0, 1, 2, 10], [4, 2, 5, 3]
OBS = [f"obs_{i}" for i in range(11)]


def log():
    rng, rows = np.random.default_rng(0), sum(LENGTHS)
    step = np.concatenate([np.arange(n) for n in LENGTHS])
    episode = np.repeat(IDS, LENGTHS)
    return pd.DataFrame(
        {
            "episode": episode,
            "step": step,
            **dict(zip(OBS, rng.normal(size=(11, rows)).round(4), strict=True)),
            **{f"action_{i}": rng.normal(size=rows).round(4) for i in range(2)},
            "reward": (2000 * rng.normal(size=rows)).round(2),
            "terminated": (step == np.repeat(LENGTHS, LENGTHS) - 1) & (episode < 2),
            "driver": np.repeat(["Zoë", "=1+1", "Zoë", "a, b; c"], LENGTHS),
        }
    )


def assert_is_the_log(data, ids=IDS):
    clean = log()
    assert [(e.id, len(e)) for e in data] == list(zip(map(str, ids), LENGTHS, strict=True))
    assert [e.terminated for e in data] == [True, True, False, False] and not data.warnings
    expected = {"observations": OBS, "actions": ["action_0", "action_1"], "rewards": "reward"}
    for name, columns in expected.items():
        assert np.array_equal(np.concatenate([getattr(e, name) for e in data]), clean[columns])


def as_lists(frame):
    vectors = {"obs": frame[OBS], "action": frame[["action_0", "action_1"]]}
    lists = {name: values.to_numpy().tolist() for name, values in vectors.items()}
    return frame.drop(columns=[*OBS, "action_0", "action_1"]).assign(**lists)


def with_last_observations(frame):
    last = frame.groupby("episode").tail(1)
    blank = dict.fromkeys(("action_0", "action_1", "reward"), np.nan)
    return pd.concat([frame, last.assign(step=last.step + 1, obs_0=9.0, **blank)])


@pytest.fixture(params=["csv", "parquet"])
def load(request, tmp_path):
    def write_and_load(frame, **options):
        getattr(frame, f"to_{request.param}")(tmp_path / "log")
        return load_trajectories(tmp_path / "log", **options)

    return write_and_load


FRAMES = {
    "a pandas index": lambda f: f,
    "an index of episode and step": lambda f: f.set_index(["episode", "step"]),
    "unsorted rows": lambda f: f.sample(frac=1, random_state=0),
    "columns in alphabetical order": lambda f: f[sorted(f)],
    "upper case": lambda f: f.rename(columns=str.upper),
    "spaces": lambda f: f.rename(columns=lambda c: f" {c.replace('_', ' ').title()} "),
    "brackets": lambda f: f.rename(columns={f"obs_{i}": f"obs[{i}]" for i in range(11)}),
    "counting from one": lambda f: f.rename(
        columns={f"obs_{i}": f"obs_{i + 1}" for i in range(11)}
    ),
    "units": lambda f: f.rename(columns={"obs_0": "obs_0 (m/s)", "reward": "reward [points]"}),
    "ids as floats": lambda f: f.astype({"episode": float, "step": float, "terminated": float}),
    "ids as categories": lambda f: f.astype({"episode": "category", "driver": "category"}),
    "a time for a step": lambda f: f.assign(step=f.step * 0.02),
    "no step": lambda f: f.drop(columns="step"),
    "next observations": lambda f: f.assign(next_obs_0=1.0),
    "lists": as_lists,
    "last observations": with_last_observations,
}


@pytest.mark.parametrize("variant", FRAMES)
def test_every_shape_of_the_log_reads_the_same(load, variant):
    data = load(FRAMES[variant](log()), group="driver")
    assert_is_the_log(data)
    assert [e.labels["driver"] for e in data] == ["Zoë", "=1+1", "Zoë", "a, b; c"]


def test_without_ids_the_flags_end_episodes(load):
    frame = log()
    cut = (frame.episode != frame.episode.shift(-1)) & ~frame.terminated
    assert_is_the_log(load(frame.drop(columns="episode").assign(truncated=cut)), range(4))


@settings(max_examples=120)
@given(
    dialect=st.sampled_from([",.", ";.", ";,", "\t.", "\t,", "|.", ",,"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
    ending=st.sampled_from(["\n", "\r\n", "\r"]),
    title=st.sampled_from(
        ["", "Run 7", "Episode, step and reward of a run", "sep=;", "# a\n\n# b"]
    ),
    blank=st.sampled_from([None, "", "   ", "SEPARATORS", "# a comment", "HEADER"]),
    style=st.sampled_from([None, "%.6e", "GROUPED"]),
    quoting=st.sampled_from([0, 1]),
    index=st.booleans(),
    order=st.permutations(range(sum(LENGTHS))),
)
def test_every_way_to_save_a_csv_reads_the_same(
    tmp_path_factory, dialect, encoding, ending, title, blank, style, quoting, index, order
):
    separator, decimal = dialect
    frame = log().iloc[list(order)]
    marks = str.maketrans(",.", ",." if decimal == "." else ".,")
    for column in frame.select_dtypes(float) if style else ():
        written = "{:,.4f}".format if style == "GROUPED" else style.__mod__
        frame[column] = [written(value).translate(marks) for value in frame[column]]
    lines = frame.to_csv(sep=separator, decimal=decimal, quoting=quoting, index=index).splitlines()
    if blank is not None:
        filler = {"SEPARATORS": separator * 16, "HEADER": lines[0]}.get(blank, blank)
        lines = [*lines[:5], filler, *lines[5:], filler]
    path = tmp_path_factory.getbasetemp() / "saved.csv"
    path.write_bytes(ending.join([*title.splitlines(), *lines]).encode(encoding))
    assert_is_the_log(load_trajectories(path, encoding="cp1252" if encoding == "cp1252" else None))


def test_numpys_own_text_and_printed_arrays_are_read(tmp_path):
    frame = log().drop(columns="driver")
    np.savetxt(tmp_path / "log.txt", frame.to_numpy(float), header=" ".join(frame))
    assert_is_the_log(load_trajectories(tmp_path / "log.txt"))
    arrays = as_lists(frame)
    arrays["obs"] = [np.array(row) for row in arrays.obs]  # printed over two lines, no commas
    arrays["action"] = [str(list(np.array(row))) for row in arrays.action]  # np.float64(...)
    arrays.to_csv(tmp_path / "log.csv")
    assert_is_the_log(load_trajectories(tmp_path / "log.csv"))


def test_columns_are_named_by_list_stem_or_pattern(load):
    names = {"episode": "run", "step": "tick", "reward": "score", "action_0": "gas"}
    names |= {"action_1": "brake"} | {f"obs_{i}": f"joint{i}_angle" for i in range(11)}
    frame = log().rename(columns=names)
    frame = frame[sorted(frame)].sample(frac=1, random_state=0)
    named = {"episode_column": "Run", "step_column": "tick", "reward_column": "score"}
    for actions in ("gas, brake", ["gas", "brake"]):
        assert_is_the_log(
            load(frame, **named, observation_columns="joint*", action_columns=actions)
        )
    with pytest.raises(InputError, match=r"its columns are .*brake.*--observation-columns"):
        load(frame)


def test_a_pattern_never_reorders_columns_by_their_words(load):
    frame = log().rename(columns={"action_0": "pedal_gas", "action_1": "pedal_brake"})
    with pytest.raises(InputError, match="the file has pedal_gas,pedal_brake"):
        load(frame, action_columns="pedal_*")
    assert_is_the_log(load(frame, action_columns="pedal_gas,pedal_brake"))


def test_a_discrete_action_is_whole_however_it_was_written(load):
    frame = log().drop(columns=["action_0", "action_1"]).assign(action=np.arange(14) % 3 * 1.0)
    actions = load(frame)[0].actions
    assert actions.dtype == np.int64 and actions.tolist() == [0, 1, 2, 0]


def change(frame, row, column, value):
    return frame.assign(**{column: frame[column].where(frame.index != row, value)})


@pytest.mark.parametrize(
    "edit, options, message",
    [
        (lambda f: pd.concat([f, f[:1]]), {}, "Episode 0 .* step 0 twice"),
        (lambda f: f.drop(columns="step").sample(frac=1, random_state=0), {}, "mixed"),
        (
            lambda f: f.drop(columns="terminated").rename(columns={"episode": "trip_id"}),
            {},
            "--episode-column trip_id",
        ),
        (
            lambda f: f.drop(columns=["episode", "terminated"]).assign(
                step=[0, 1, 2, 9, *range(5, 15)]
            ),
            {},
            "go back at data row 5",
        ),
        (lambda f: f.drop(columns="episode"), {}, "go back at data row 12"),
        (lambda f: f.drop(columns="obs_4"), {}, "skip number 4"),
        (lambda f: f.assign(OBS_1=0.0), {}, "two columns called"),
        (lambda f: f.assign(obs=0.0), {}, "both 'obs' and numbered"),
        (lambda f: f.rename(columns={"step": "t"}).assign(timestep=0), {}, "--step-column"),
        (lambda f: change(f, 5, "obs_3", np.nan), {}, "Episode 1 .* NaN .* at step 1"),
        (lambda f: change(f, 3, "action_0", np.nan), {}, "NaN or infinite actions"),
        (lambda f: change(f, 3, "reward", 1e300), {}, "NaN or infinite rewards"),
        (lambda f: change(f, 3, "episode", np.nan), {}, "row 4 .* no episode"),
        (lambda f: change(f, 3, "step", np.nan), {}, "row 4 .* no step"),
        (lambda f: f.assign(obs_0="left"), {}, "'obs_0'.* number"),
        (lambda f: f.assign(terminated=2), {}, "other than 0 and 1"),
        (lambda f: as_lists(f).assign(obs=[[1.5]] * 13 + [[1.5, 2]]), {}, "lists? of 1 "),
        (lambda f: f[:0], {}, "no episodes"),
        (lambda f: f, {"group": "step"}, "changes within an episode"),
        (lambda f: f, {"reward_column": "points"}, "no column 'points'"),
        (lambda f: f, {"action_columns": "obs_0"}, "named twice"),
    ],
)
def test_an_ambiguous_or_broken_table_is_refused_with_the_cause(load, edit, options, message):
    with pytest.raises(InputError, match=message):
        load(edit(log()), **options)


@pytest.mark.parametrize(
    "edit, message",
    [
        (lambda f: f.drop(index=8), "(?:Line 10|Data row 9) of .* skips steps"),
        (
            lambda f: change(f, 7, "terminated", True),
            "(?:Line 9|Data row 8) of .* 'terminated', but",
        ),
        (lambda f: f.assign(obs_speed=1.0), "also has obs_speed"),
    ],
)
def test_a_suspicious_table_gives_a_warning(load, edit, message):
    (warning,) = load(edit(log())).warnings
    assert pd.Series([warning]).str.contains(message).all()


@pytest.mark.parametrize("cell", ["(1,234.5)", "1 234.5-", "\N{MINUS SIGN}1'234.5", "'-1234.5"])
def test_a_spreadsheets_negative_number_is_read_below_a_row_of_units(tmp_path, cell):
    text = f"episode;obs;action\n-;m/s;N\n0;{cell};1\n0;2.5;1\n"
    (tmp_path / "log.csv").write_text(text, encoding="utf-8")
    assert load_trajectories(tmp_path / "log.csv")[0].observations.tolist() == [-1234.5, 2.5]


def test_numbers_that_can_be_read_two_ways_are_asked_about(tmp_path):
    path = tmp_path / "log.csv"
    path.write_text("episode;step;obs;action\n0;0;1,234;1\n0;1;2,500;0\n")
    with pytest.raises(InputError, match=r"Line 2 .* 1,234.*--decimal"):
        load_trajectories(path)
    assert load_trajectories(path, decimal=",")[0].observations.tolist() == [1.234, 2.5]
    assert load_trajectories(path, decimal=".")[0].observations.tolist() == [1234, 2500]


@pytest.mark.parametrize(
    "rows, message",
    [
        ("0,0,0,5,1", "Line 2 .* has 5 values, but its header names 4"),
        ("0,0,0.5,1\n0,1,0.", "Line 3 .* has 3 values"),
        ('0,0,0.5,1\n0,1,"0,5",1', "Line 3 .* '0,5' under 'obs'"),
        ("0,0,[1. 2. ... 4.],1", "Line 2 .* not a whole list"),
        ("0,0,0.5,1\n0,1,-,1", "Line 3 .* '-' under 'obs'"),
        ('0,0,0.5,"1\n0,1,0.5,1', "never closed"),
        ("0,0,1_0,1", "Line 2 .* '1_0'"),
    ],
)
def test_a_bad_line_is_named(tmp_path, rows, message):
    (tmp_path / "log.csv").write_text(f"episode,step,obs,action\n{rows}")
    with pytest.raises(InputError, match=message):
        load_trajectories(tmp_path / "log.csv")


def test_parquets_nested_columns_keep_their_values(tmp_path):
    images = np.arange(24, dtype=np.uint8).reshape(2, 3, 4)
    columns = {
        "episode": ["b", "b"],
        "obs": pa.array(images.tolist(), pa.list_(pa.list_(pa.uint8(), 4))),
        "parts": [{"speed": [1.5, 2.5], "goal": 7.0}] * 2,
        "action": pa.FixedShapeTensorArray.from_numpy_ndarray(np.eye(2, dtype=np.float32)),
    }
    pq.write_table(pa.table(columns), tmp_path / "log", row_group_size=1, compression="zstd")
    (episode,) = load_trajectories(tmp_path / "log")
    assert episode.observations.dtype == np.uint8 and np.array_equal(episode.observations, images)
    assert np.array_equal(episode.actions, np.eye(2))
    (episode,) = load_trajectories(tmp_path / "log", observation_columns="parts")
    assert episode.observations.tolist() == [[7, 1.5, 2.5]] * 2


def test_the_privacy_command_takes_the_flags_and_refuses_nan_and_an_empty_holdout(cli, tmp_path):
    save_policy(random_network(box(11), box(2), 0), tmp_path / "policy")
    frame = log().rename(columns={"episode": "run"})
    frame[frame.run < 2].to_csv(tmp_path / "members.csv", sep=";", decimal=",")

    def audit(holdout, *more):
        holdout.to_parquet(tmp_path / "holdout")
        sets = "--members", tmp_path / "members.csv", "--holdout", tmp_path / "holdout"
        flags = "--episode-column", "run", "--recipe-steps", 2, "--workers", 1, "--json"
        return cli("privacy", tmp_path / "policy", *sets, *flags, *more)

    status, out, _ = audit(frame[frame.run >= 2])
    assert status == 3 and {s["id"] for s in json.loads(out)["scores"]} == set(map(str, IDS))
    _, out, _ = audit(frame[frame.run >= 2].replace("Zoë", "ZOË"), "--group", "driver")
    assert any("'ZOË' and 'Zoë' were counted as two" in w for w in json.loads(out)["warnings"])
    for holdout, cause in ((frame[:0], "no episodes"), (frame.assign(obs_0=np.nan), "NaN")):
        status, out, err = audit(holdout)
        assert (status, out) == (2, "") and cause in err


@pytest.mark.parametrize("column", ["time", "Timestamp", "time (s)", "charttime"])
@pytest.mark.parametrize("as_dates", [False, True])
def test_rows_that_a_time_column_shows_to_be_reversed_are_refused(load, column, as_dates):
    frame = log().rename(columns={"step": column})
    if as_dates:
        frame[column] = pd.Timestamp("2024-01-31") + pd.to_timedelta(frame[column], unit="h")
    assert_is_the_log(load(frame))
    with pytest.raises(InputError, match="not in the order of"):
        load(frame[::-1])
    assert_is_the_log(load(frame[::-1], step_column=column))
    assert len(load(frame[::-1], step_column="none")) == len(IDS)


def test_a_column_that_only_resembles_a_time_refuses_nothing(load):
    frame = log().drop(columns="step")
    assert_is_the_log(load(frame.assign(time_left=np.arange(len(frame))[::-1], date="unknown")))


@pytest.mark.parametrize("column", ["env_idx", "agent"])
def test_interleaved_runs_that_share_episode_numbers_are_refused(load, column):
    frame = pd.DataFrame({column: [0, 1] * 3, "episode": 0, "obs": [1, 7, 2, 8, 3, 9], "action": 0})
    with pytest.raises(InputError, match="several runs may be mixed"):
        load(frame)
    data = load(frame.sort_values(column, kind="stable"), episode_column=f"{column},episode")
    assert [episode.observations.tolist() for episode in data] == [[1, 2, 3], [7, 8, 9]]
