"""`rlaudit demo`: show each case as it is ready, and write them all on one page."""

import json
from dataclasses import replace
from pathlib import Path

import typer

from rlaudit.cli.progress import working
from rlaudit.cli.running import Running
from rlaudit.reports.page import section_of, write_page
from rlaudit.reports.terminal import show_headline, show_line
from rlaudit.reports.view import view_of
from rlaudit.storage.outputs import make_folder, write_atomically
from rlaudit_studies.demo.cases import Case, run_demo


def show_demo(out: Path, alpha: float, seed: int, as_json: bool, running: Running) -> bool:
    """Whether every verdict was right."""
    cases, out = [], make_folder(out)
    steps = run_demo(out / "inputs", alpha, seed)
    while True:
        with working(running):
            case = next(steps, None)
        if case is None:
            break
        cases.append(case)
        folder = make_folder(out / "marks") if case.result.audit == "trace" else out
        write_atomically(folder / f"{case.name}.json", case.result.to_json().encode(), force=True)
        if not as_json:
            show_line(f"Truth: {case.truth}")
            show_headline(view_of(case.result))
            show_line("")
    page = out / "report.html"
    sections = [replace(section_of(view_of(case.result)), truth=case.truth) for case in cases]
    write_page(sections, page)
    # The six audits' files and JSON keys are documented, so the traces get their own of each.
    traces = [case for case in cases if case.result.audit == "trace"]
    audits = [case for case in cases if case.result.audit != "trace"]
    if as_json:
        typer.echo(json.dumps({"format": 1, **_tally(audits), "marks": _tally(traces)}, indent=2))
    else:
        traced, judged = (f"{_tally(x)['right']} of {len(x)}" for x in (traces, audits))
        show_line(f"{traced} traces and {judged} verdicts are right. Open {page}")
    return all(case.right for case in cases)


def _tally(cases: list[Case]) -> dict[str, object]:
    results = {case.name: case.result.model_dump(mode="json") for case in cases}
    return {"right": sum(case.right for case in cases), "results": results}
