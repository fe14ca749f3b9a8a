"""`rlaudit demo`: show each case as it is ready, and write them all on one page."""

import json
from dataclasses import replace
from pathlib import Path

import typer

from rlaudit.cli.output import working
from rlaudit.cli.running import Running
from rlaudit.reports.page import section_of, write_page
from rlaudit.reports.terminal import show, show_line
from rlaudit.storage.files import make_folder, write_atomically
from rlaudit_studies.demo.cases import run_demo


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
        write_atomically(out / f"{case.name}.json", case.result.to_json().encode(), force=True)
        if not as_json:
            show_line(f"Truth: {case.truth}")
            show(case.result, brief=True)
    page = out / "report.html"
    write_page([replace(section_of(case.result), truth=case.truth) for case in cases], page)
    right = sum(case.right for case in cases)
    if as_json:
        results = {case.name: case.result.model_dump(mode="json") for case in cases}
        typer.echo(json.dumps({"format": 1, "right": right, "results": results}, indent=2))
    else:
        show_line(f"{right} of {len(cases)} verdicts are right. Open {page}")
    return right == len(cases)
