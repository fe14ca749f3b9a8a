"""The layout of `--help`: commands grouped by job, and options by what they describe."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from typer.core import TyperCommand, TyperGroup

from rlaudit.cli import backdoor, check, files, marks, ownership, privacy, studies, suite


@dataclass(frozen=True)
class Listing:
    """How one command appears in the help."""

    function: Callable[..., None]
    summary: str
    example: str
    """The arguments of a typical call."""


COMMANDS_BY_JOB = {
    "Look at files": [
        Listing(files.inspect, "Show what a policy, a log or a key holds.", "model.zip"),
        Listing(check.check, "Say whether loading a file would run code.", "downloads"),
        Listing(
            check.inventory,
            "List a folder's policies, with their safety and families.",
            "registry --report registry.html",
        ),
        Listing(
            files.evaluate, "Play a policy and report its return.", "model.zip --env Hopper-v5"
        ),
        Listing(files.export, "Convert a policy to another format.", "model.zip --out model.onnx"),
    ],
    "Ownership": [
        Listing(
            marks.mark,
            "Give each licensee a watermarked copy of a policy.",
            "model.zip --env Hopper-v5 --licensee acme --licensee bolt --out licensed",
        ),
        Listing(
            marks.trace,
            "Name the licensee whose copy leaked.",
            "licensed/marks.key rival.csv --report trace.html",
        ),
        Listing(
            ownership.fingerprint,
            "Make the secret key that verify needs.",
            "model.zip --env Hopper-v5 --out model.key",
        ),
        Listing(ownership.verify, "Test for a copy by its actions.", "model.key suspect.zip"),
        Listing(ownership.lineage, "Test for a copy by its weights.", "model.zip suspect.zip"),
    ],
    "Privacy": [
        Listing(
            privacy.split,
            "Draw a random holdout set, before training.",
            "icu.csv --group patient --out split.json",
        ),
        Listing(
            privacy.privacy,
            "Test whether a policy reveals its training data.",
            "dose.onnx --data icu.csv --split split.json",
        ),
        Listing(
            privacy.defend,
            "Compare defences against that leak, and save the best.",
            "dose.onnx --data icu.csv --split split.json --out safe.onnx",
        ),
    ],
    "Backdoors": [
        Listing(
            backdoor.scan,
            "Search for a trigger in observations or an opponent's moves.",
            "agent.zip --game mygame:make",
        ),
        Listing(
            backdoor.repair,
            "Remove a possible backdoor.",
            "model.zip --env Hopper-v5 --out repaired.onnx",
        ),
        Listing(backdoor.monitor, "Flag unusual steps in a log.", "today.csv --states normal.csv"),
    ],
    "Suites and studies": [
        Listing(suite.audit, "Run many audits as one gate.", "audit.toml --sarif audit.sarif"),
        Listing(studies.demo, "Try each audit on cases with known answers.", "--out demo"),
        Listing(
            studies.bench, "Measure error rates, power and speed.", "calibration --task privacy"
        ),
    ],
}


# Typer does not export the types of the context and the formatter.
class CommandsByJob(TyperGroup):
    def format_commands(self, ctx: Any, formatter: Any) -> None:
        width = max(map(len, self.commands))
        for job, listings in COMMANDS_BY_JOB.items():
            with formatter.section(job):
                formatter.write_dl(
                    [(item.function.__name__.ljust(width), item.summary) for item in listings]
                )


class OptionsBySection(TyperCommand):
    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        """Typer would put braces around each argument."""
        arguments = [x for x in self.params if x.param_type_name == "argument"]
        return [
            "[OPTIONS]",
            *(f"{x.metavar}" if x.required else f"[{x.metavar}]" for x in arguments),
        ]

    def format_options(self, ctx: Any, formatter: Any) -> None:
        sections: dict[str, list[tuple[str, str]]] = {"Arguments": [], "Options": [], "Output": []}
        for parameter in self.get_params(ctx):
            usual = "Arguments" if parameter.param_type_name == "argument" else "Options"
            title = getattr(parameter, "rich_help_panel", None) or usual
            if record := parameter.get_help_record(ctx):
                # Typer adds Python types, brackets around choices, and ranges such as [0<=x<=9].
                name = re.sub(r" <(str|path|list\[str\])>$|[<>]", "", record[0])
                text = re.sub(r" +\[\d+<=x<=\d+\]$", "", record[1])
                sections.setdefault(title, []).append((name, text))
        for title, records in sections.items():
            if records:
                with formatter.section(title):
                    formatter.write_dl(records)

    def format_help_text(self, ctx: Any, formatter: Any) -> None:
        super().format_help_text(ctx, formatter)
        listings = (item for job in COMMANDS_BY_JOB.values() for item in job)
        example = next(item.example for item in listings if item.function.__name__ == self.name)
        with formatter.section("Example"):
            formatter.write(f"  rlaudit {self.name} {example}\n")
