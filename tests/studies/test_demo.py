import json
import re


def test_the_demo_gives_six_right_verdicts_and_a_page_that_needs_no_network(
    cli, tmp_path, full_imitators
):
    status, out, _ = cli("demo", "--out", tmp_path)
    assert status == 0 and "2 of 2 traces and 6 of 6 verdicts are right" in out
    verdicts = {
        path.stem: json.loads(path.read_text())["verdict"] for path in tmp_path.glob("*.json")
    }
    assert verdicts == {
        f"{audit}-{case}": verdict
        for audit in ("ownership", "privacy", "backdoor")
        for case, verdict in (("guilty", "finding"), ("innocent", "no_finding"))
    }
    leak = json.loads((tmp_path / "marks" / "trace-guilty.json").read_text())
    assert leak["read_from"] == "log" and f"copy of {leak['licensees'][0]}." in out
    page = (tmp_path / "report.html").read_text()
    assert page.count("<figure>") == 8
    assert not re.search(r"<script|<link|\ssrc=\"(?!data:)|href=\"(?!#)|url\((?!#)", page)
