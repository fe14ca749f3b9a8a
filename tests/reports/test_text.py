import re
from dataclasses import replace

from support import SAMPLES, box, random_network

import rlaudit
from rlaudit.policies.policy import Origin
from rlaudit.reports.model_card import markdown
from rlaudit.reports.terminal import show
from rlaudit.suites.result import SuiteResult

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


def test_innocent_explanations_reach_the_terminal_the_page_and_the_card(tmp_path, capsys):
    suite = SuiteResult.model_validate_json((SAMPLES / "result-1-suite.json").read_text())
    entry = next(entry for entry in suite.audits if entry.result)
    told = {"ruled_out": ["It is chance."], "not_ruled_out": ["They share a teacher."]}
    result = entry.result.model_copy(update=told)
    suite = suite.model_copy(update={"audits": [entry.model_copy(update={"result": result})]})
    texts = [markdown(suite)]
    for shown in (result, suite):
        show(shown, verbose=True)
        rlaudit.write_report(shown, tmp_path / "report.html")
        page = (tmp_path / "report.html").read_text().replace("</dt><dd>", ": ")
        texts += [capsys.readouterr().out, page]
    for text in texts:
        assert re.search(r"(?i)excluded explanation:? +It is chance\.", text)
        assert re.search(r"(?i)cannot exclude:? +They share a teacher\.", text)
