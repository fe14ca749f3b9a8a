"""Commands that audit policies whose truth is known."""

import json as jsonlib
from pathlib import Path
from typing import Annotated, Literal

import typer
from typer import Argument, Option

from rlaudit.cli import options as o
from rlaudit.cli.output import working
from rlaudit.cli.running import Running


def demo(
    *,
    out: Annotated[Path, Option(metavar="DIR", help="Where to write.")] = Path("rlaudit-demo"),
    alpha: o.Alpha = 0.01,
    seed: o.Seed = 0,
    json: o.Json = False,
    running: Running,
) -> None:
    """Train a guilty and an innocent policy for each audit, and audit all six."""
    from rlaudit.reports.page import write_page
    from rlaudit.reports.terminal import show, show_line
    from rlaudit.storage.files import make_folder, write_atomically
    from rlaudit_studies.demo.cases import run_demo

    cases, out = [], make_folder(out)
    steps = run_demo(out / "inputs", alpha, seed)
    while True:
        with working(running):
            case = next(steps, None)
        if case is None:
            break
        cases.append(case)
        write_atomically(out / f"{case.name}.json", case.result.to_json().encode(), force=True)
        if not json:
            show_line(f"Truth: {case.truth}")
            show(case.result, brief=True)
    write_page([(case.result, case.truth) for case in cases], out / "report.html")
    right = sum(case.right for case in cases)
    if json:
        results = {case.name: case.result.model_dump(mode="json") for case in cases}
        typer.echo(jsonlib.dumps({"format": 1, "right": right, "results": results}, indent=2))
    else:
        show_line(f"{right} of {len(cases)} verdicts are right. Open {out / 'report.html'}")
    raise typer.Exit(0 if right == len(cases) else 1)


def bench(
    *,
    study: Annotated[
        Literal["ownership", "privacy", "backdoor", "calibration", "speed"],
        Argument(help="Which study to run."),
    ] = "ownership",
    zoo: Annotated[
        Path | None, Option(metavar="DIR", help="A copy of rl-trained-agents, for real agents.")
    ] = None,
    pong: Annotated[
        Path | None, Option(metavar="DIR", help="FLARE's Pong agents: a2c.pt, dqn.pt and ppo.pt.")
    ] = None,
    arena: Annotated[
        Path | None,
        Option(metavar="DIR", help="The agent-zoo folder of openai/multiagent-competition."),
    ] = None,
    task: Annotated[
        list[str] | None, Option(metavar="NAME", help="Run only this task. Repeatable.")
    ] = None,
    size: Annotated[
        Literal["quick", "full"], Option(help="Of the privacy study. Full takes many hours.")
    ] = "quick",
    out: Annotated[
        Path, Option(metavar="DIR", help="Where work is kept. The same command resumes it.")
    ] = Path("rlaudit-bench"),
    alpha: o.Alpha = 0.01,
    seed: o.Seed = 0,
    json: o.Json = False,
    running: Running,
) -> None:
    """Measure an audit on policies whose truth is known, in about an hour, or rlaudit's speed."""
    from rlaudit.core.errors import InputError
    from rlaudit.reports.page import write_report
    from rlaudit_studies.backdoor import study as backdoor_study
    from rlaudit_studies.backdoor import tables as backdoor_tables
    from rlaudit_studies.calibration import study as calibration
    from rlaudit_studies.ownership import study as ownership_study
    from rlaudit_studies.ownership import tables as ownership_tables
    from rlaudit_studies.privacy import study as privacy_study
    from rlaudit_studies.privacy import tables as privacy_tables
    from rlaudit_studies.speed import study as speed_study

    for folder in (zoo, pong, arena):
        if folder is not None and not folder.is_dir():
            raise InputError(f"{folder} is not a folder. Check the path.")
    with working(running):
        if study == "ownership":
            owners = ownership_study.run_study(out, task or [], zoo, pong, alpha, seed)
            text = owners.to_json() if json else ownership_tables.tables(owners)
        elif study == "backdoor":
            agents = backdoor_study.run_study(out, task or [], arena, alpha, seed)
            write_report(agents, out / "backdoor" / "report.html")
            text = agents.to_json() if json else backdoor_tables.tables(agents)
        elif study == "calibration":
            innocents = calibration.run_study(out, task or [], alpha, seed)
            write_report(innocents, out / "calibration" / "report.html")
            text = innocents.to_json() if json else calibration.tables(innocents)
        elif study == "speed":
            times = speed_study.run_study(out, task or [], zoo, alpha, seed)
            text = times.to_json() if json else speed_study.tables(times)
        else:
            leaks = privacy_study.run_study(out, task or [], zoo, size, alpha, seed)
            text = leaks.to_json() if json else privacy_tables.tables(leaks)
    typer.echo(text)
