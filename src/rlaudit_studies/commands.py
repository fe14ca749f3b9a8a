"""The `demo` and `bench` commands. They import their work late, to keep `--help` quick."""

from pathlib import Path
from typing import Annotated, Literal

import typer
from typer import Argument, Option

from rlaudit.cli.progress import working
from rlaudit.cli.running import Running
from rlaudit.settings.common import SeedSettings, SignificanceSettings

Json = Annotated[bool, Option("--json", help="Print the result as JSON, and nothing else.")]


def demo(
    *,
    out: Annotated[Path, Option(metavar="DIR", help="Where to write.")] = Path("rlaudit-demo"),
    significance: SignificanceSettings,
    seeding: SeedSettings,
    json: Json = False,
    running: Running,
) -> None:
    """Trace a leaked copy to its customer, and try each audit on cases with known answers."""
    from rlaudit_studies.demo.command import show_demo

    all_right = show_demo(out, significance.alpha, seeding.seed, json, running)
    raise typer.Exit(0 if all_right else 1)


def bench(
    *,
    study: Annotated[
        Literal[
            "marks",
            "ownership",
            "inventory",
            "privacy",
            "backdoor",
            "triggers",
            "monitor",
            "calibration",
            "speed",
        ],
        Argument(metavar="STUDY", help="Which study to run."),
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
    demonstrations: Annotated[
        Path | None, Option(metavar="DATA", help="For privacy and marks: a robot's episodes.")
    ] = None,
    policy: Annotated[
        Path | None,
        Option(
            metavar="FILE",
            help="For marks: your own policy, as the task 'own'; or a ResNet-18 for 'lerobot'.",
        ),
    ] = None,
    env: Annotated[
        str | None, Option(metavar="ID", help="For marks: the environment of --policy.")
    ] = None,
    task: Annotated[
        list[str] | None, Option(metavar="NAME", help="Run only this task. Repeatable.")
    ] = None,
    size: Annotated[
        Literal["quick", "full"], Option(help="Full runs more cases, and may take hours.")
    ] = "quick",
    out: Annotated[
        Path, Option(metavar="DIR", help="Where work is kept. The same command resumes it.")
    ] = Path("rlaudit-bench"),
    significance: SignificanceSettings,
    seeding: SeedSettings,
    json: Json = False,
    running: Running,
) -> None:
    """Measure an audit on policies whose truth is known, in about an hour, or rlaudit's speed."""
    from rlaudit_studies.bench import run_bench

    with working(running):
        own = None if policy is None else (policy, env)
        record, tables = run_bench(
            study,
            out,
            task or [],
            significance.alpha,
            seeding.seed,
            zoo=zoo,
            pong=pong,
            arena=arena,
            size=size,
            own=own,
            demonstrations=demonstrations,
        )
    typer.echo(record.to_json() if json else tables)
