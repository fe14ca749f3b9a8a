"""CSV rows keep their order and line numbers among comments, blank lines and uneven rows."""

import numpy as np
import pytest

import rlaudit


@pytest.fixture
def lines():
    rows = [f"{i // 10},{i},{-i},0.5" for i in range(100)]
    rows[30] += ",,"
    rows[80] += ","
    return ["A title", "episode,obs_0,obs_1,action", *rows[:60], "# a note", "", *rows[60:]]


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
def test_every_row_is_read_once_and_in_order(tmp_path, lines, ending):
    (tmp_path / "log.csv").write_text(ending.join(lines), newline="")
    data = rlaudit.load_trajectories(tmp_path / "log.csv")
    assert np.concatenate([x.observations for x in data]).tolist() == [[i, -i] for i in range(100)]


@pytest.mark.parametrize("line", [5, 50, 104])
@pytest.mark.parametrize("row", ["9,1,0.5", "9,1,x,0.5"])
def test_an_error_is_reported_with_its_line_in_the_whole_file(tmp_path, lines, line, row):
    lines[line - 1] = row
    (tmp_path / "log.csv").write_text("\n".join(lines))
    with pytest.raises(rlaudit.InputError, match=f"Line {line} of"):
        rlaudit.load_trajectories(tmp_path / "log.csv")
