from dataclasses import replace

from support import box, random_network

import rlaudit
from rlaudit.policies.policy import Origin
from rlaudit.reports.terminal import show

HOSTILE = "<script>alert(1)</script>[red]{{ 7 * 7 }}\x1b[2J$x$"


def test_a_name_stays_text_on_the_page_and_the_terminal(tmp_path, capsys):
    owner, suspect = (random_network(box(4), box(2), seed) for seed in (0, 1))
    origin = Origin(name=HOSTILE, warnings=(HOSTILE,))
    result = rlaudit.lineage(owner, replace(suspect, origin=origin))
    rlaudit.write_report(result, tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text()
    assert "<script" not in page and page.count("&lt;script&gt;alert(1)") == 3
    assert "{{ 7 * 7 }}" in page
    show(result)
    out = capsys.readouterr().out
    assert "</script>[red]" in out and "\x1b" not in out
