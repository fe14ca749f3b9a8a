"""Tables as a hospital keeps them: dates, categories, gaps, and several stays a person."""

import json
import zipfile

import numpy as np
import pandas as pd
import pytest

from rlaudit import InputError, load_trajectories

TIMES = pd.date_range("2024-01-31 08:00", periods=12, freq="7h")
COLUMNS = {
    "episode_column": "stay",
    "step_column": "charttime",
    "observation_columns": "sex,unit,lactate",
    "action_columns": "dose",
    "group": "patient",
}
ENCODED = {
    "categories": {"sex": ["F", "M"], "dose": ["none", "low", "high"]},
    "one_hot": {"unit": ["MICU", "SICU", "CCU"]},
}
FLAGS = COLUMNS | ENCODED | {"fill": "forward"}


def stays():
    return pd.DataFrame(
        {
            "patient": np.repeat(["P1", "P2", "P1"], 4),
            "stay": np.repeat([11, 12, 13], 4),
            "charttime": TIMES,
            "sex": np.repeat(["M", "F", "M"], 4),
            "unit": ["CCU", None, "MICU", "MICU", None, "SICU", *["CCU"] * 6],
            "lactate": [1.5, np.nan, np.nan, 2.5, np.nan, 3.5, np.nan, 1.25, *[np.nan] * 4],
            "dose": ["none", "high", "low"] * 4,
        }
    )


def assert_is_the_stays(data, ids=("11", "12", "13")):
    table = stays()
    units = table.groupby("stay").unit.ffill()
    lactate = table.groupby("stay").lactate.ffill().fillna(0)
    expected = np.c_[table.sex == "M", units == "MICU", units == "SICU", units == "CCU", lactate]
    episodes = [next(e for e in data if e.id == id_) for id_ in ids]
    assert len(data) == 3 and [e.labels["patient"] for e in episodes] == ["P1", "P2", "P1"]
    assert np.array_equal(np.concatenate([e.observations for e in episodes]), expected)
    actions = np.concatenate([e.actions for e in episodes])
    assert actions.dtype == np.int64 and actions.tolist() == [0, 2, 1] * 4


@pytest.fixture(params=["csv", "parquet"])
def load(request, tmp_path):
    def write_and_load(table, **flags):
        getattr(table, f"to_{request.param}")(tmp_path / "icu", index=False)
        return load_trajectories(tmp_path / "icu", **flags)

    return write_and_load


def spelled(spelling):
    return lambda times: times.strftime(spelling)


SPELLINGS = {
    "native": lambda times: times,
    "zones": lambda times: [
        t.tz_localize("UTC")
        .tz_convert(["Asia/Tokyo", "America/Lima"][i % 2])
        .strftime("%d %b %Y %H:%M %z")
        for i, t in enumerate(times)
    ],
    "durations": lambda times: (times - times[2]).astype(str),
    "serial numbers": lambda times: (times - pd.Timestamp("1899-12-30")) / pd.Timedelta(days=1),
    **{
        spelling: spelled(spelling)
        for spelling in (
            "%Y-%m-%dT%H:%M:%SZ",
            "%Y/%m/%d %H:%M",
            "%Y%m%dT%H:%M:%S.%f",
            "%d/%m/%Y %H:%M",
            "%m/%d/%Y %I:%M:%S %p",
            "%d.%m.%Y, %H:%M",
            "%A, %B %d, %Y at %I%p",
            "%d-%b-%y %H:%M UTC",
            "%d%b%Y:%H:%M:%S",
        )
    },
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_shuffled_rows_are_ordered_by_their_dates_in_any_spelling(load, spelling):
    table = stays().assign(charttime=SPELLINGS[spelling](TIMES)).sample(frac=1, random_state=0)
    data = load(table, **FLAGS)
    assert_is_the_stays(data)
    assert len(data.warnings) == 1 and "(14 in the observations)" in data.warnings[0]


def test_dates_are_asked_about_only_if_the_order_depends_on_the_answer(load):
    table = pd.DataFrame({"episode": 0, "step": ["01/02/2024", "02/01/2024"], "obs": [1, 2]})
    table["action"] = 0
    with pytest.raises(InputError, match=r"'0./0./2024'.*--dates day-first or --dates month-first"):
        load(table)
    assert load(table, dates="day-first")[0].observations.tolist() == [2, 1]
    assert load(table, dates="month-first")[0].observations.tolist() == [1, 2]
    same_month = table.assign(step=["02/03/2024", "01/03/2024"])
    assert load(same_month)[0].observations.tolist() == [2, 1]


def with_times(*times):
    return lambda table: table.assign(charttime=list(times) * (12 // len(times)))


@pytest.mark.parametrize(
    "edit, flags, message",
    [
        (with_times("13/01/2024", "01/14/2024"), {}, "'01/14/2024' .* fits the others"),
        (with_times("2024-02-28", "2024-02-30"), {}, "'2024-02-30' under 'charttime'"),
        (with_times("22:00", "23:00", "00:00", "01:00"), {}, "'00:00' .* next day"),
        (with_times("2024-01-01 10:00Z", "2024-01-01 12:00"), {}, "Only some times"),
        (with_times("2024-01-01", None), {}, "row 2 .* no step"),
        (with_times("1 Jan 2024"), {}, "has step 1 Jan 2024 twice"),
        (with_times("1/13/2024"), {"dates": "day-first"}, "fits the others"),
        (None, {"one_hot": None}, "--categories unit=CCU,MICU,SICU .*--one-hot"),
        (None, {"one_hot": {"unit": ["MICU", "CCU"]}}, "'SICU' under 'unit', .* not one of"),
        (None, {"one_hot": {"ward": ["A"]}}, "no column 'ward'.*--one-hot"),
        (None, {"one_hot": {"sex": ["F", "M"]}}, "two encodings"),
        (None, {"one_hot": {"unit": "MICU,CCU"}}, "must be a list"),
        (None, {"fill": None}, "NaN .* --fill forward"),
        (None, {"fill": "mean"}, "Choose 'forward'"),
        (lambda t: t.assign(stay=1), {}, "--episode-column patient,stay"),
        (None, {"preprocess": "nowhere:prepare"}, "could not be imported"),
        (None, {"preprocess": "prepare.py"}, "module:function"),
        (None, {"preprocess": lambda t: t["age"]}, "failed on .*KeyError"),
        (None, {"preprocess": lambda t: None}, "Return a pandas DataFrame"),
    ],
)
def test_what_a_table_leaves_open_is_asked_about(load, edit, flags, message):
    with pytest.raises(InputError, match=message):
        load(edit(stays()) if edit else stays(), **FLAGS | flags)


def test_stays_that_are_counted_for_each_patient_get_ids_from_both_columns(load):
    table = stays().assign(stay=np.repeat([1, 1, 2], 4), split="train")
    data = load(table, **FLAGS | {"episode_column": "patient,stay"}, labels=["split"])
    assert_is_the_stays(data, ["P1/1", "P2/1", "P1/2"])
    assert data[0].labels == {"patient": "P1", "split": "train"}


def test_a_spreadsheets_table_reads_the_same_as_a_clean_one(tmp_path):
    table = stays().assign(charttime=TIMES.strftime("%d.%m.%Y %H:%M"))
    table["unit"] = table.unit.str.lower() + " "
    text = table.rename(columns=str.title).to_csv(sep=";", decimal=",", na_rep="#N/A", index=False)
    (tmp_path / "icu.csv").write_bytes(
        f"Stays;;;;;;\n;;;;;;\n{text}Total;;;;;8,75;\n;;;;;;\n".encode("utf-16")
    )
    assert_is_the_stays(load_trajectories(tmp_path / "icu.csv", **FLAGS))


def test_a_first_row_with_no_digit_is_not_taken_for_units(load):
    table = pd.DataFrame({"episode": "ann", "obs": ["F", "F", "M"], "action": ["go", "stop", "go"]})
    data = load(table, categories={"obs": ["F", "M"], "action": ["stop", "go"]})
    assert data[0].actions.tolist() == [1, 0, 1]


def test_numbers_can_be_categories_and_close_spellings_stay_apart(load):
    table = pd.DataFrame({"episode": 0, "obs": ["a", "A", "a"], "action": [5.0, 0.0, 2.5]})
    (episode,) = load(table, categories={"obs": ["A", "a"], "action": [0, 2.5, 5]})
    assert episode.observations.tolist() == [1, 0, 1] and episode.actions.tolist() == [2, 0, 1]


def prepare(table):
    assert table.stay.dtype == np.int64 and table.code[0] == "007"
    table["acid"] = table.pop("lactate").groupby(table.stay).ffill().fillna(0)
    table["male"] = table.sex == "M"
    table["dose"] = table.dose.astype("category")
    return table.set_index(["patient", "stay"])


def test_the_users_function_is_given_typed_columns_and_its_table_is_read(load):
    flags = FLAGS | {"observation_columns": "male,unit,acid", "preprocess": prepare}
    assert_is_the_stays(load(stays().assign(code="007"), **flags))


def test_the_command_line_takes_the_flags(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    stays().to_csv("icu.csv")
    (tmp_path / "first_stays.py").write_text("def keep(t):\n    return t[t.stay < 13]\n")
    flags = [
        "--episode-column",
        "stay",
        "--step-column",
        "charttime",
        "--observation-columns",
        "sex,unit,lactate",
        "--action-columns",
        "dose",
        "--categories",
        "sex=F,M",
        "--categories",
        "dose=none,low,high",
        "--json",
        "--fill",
        "forward",
        "--dates",
        "day-first",
        "--preprocess",
        "first_stays:keep",
        "--one-hot",
    ]
    status, out, _ = cli("inspect", "icu.csv", *flags, "unit=MICU, SICU, CCU")
    assert (status, json.loads(out)["steps"], json.loads(out)["observation_shape"]) == (0, 8, [5])
    status, _, err = cli("inspect", "icu.csv", *flags, "unit")
    assert status == 2 and "sex=F,M" in err


def test_a_workbook_is_refused_with_the_way_to_save_it(tmp_path):
    with zipfile.ZipFile(tmp_path / "stays.XLSX", "w") as book:
        book.writestr("xl/workbook.xml", "<workbook/>")
    with pytest.raises(InputError, match="Save its sheet as CSV"):
        load_trajectories(tmp_path / "stays.XLSX")
