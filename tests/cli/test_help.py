import shlex

import pytest
import typer

from rlaudit.cli.main import app

COMMANDS = typer.main.get_command(app).commands


def test_every_command_is_listed_with_a_whole_sentence(cli):
    lines = [line.split(maxsplit=1) for line in cli("--help")[1].splitlines()]
    summaries = {line[0]: line[1] for line in lines if len(line) == 2 and line[0] in COMMANDS}
    assert summaries.keys() == COMMANDS.keys()
    assert all(text.endswith(".") and "..." not in text for text in summaries.values())


@pytest.mark.parametrize("name", COMMANDS)
def test_the_help_lists_every_flag_and_has_an_example_that_parses(cli, name):
    text = cli(name, "--help")[1]
    flags = [flag for parameter in COMMANDS[name].params for flag in parameter.opts]
    assert all(flag in text for flag in flags if flag.startswith("--"))
    assert "<" not in text and "{" not in text.splitlines()[0]
    example = shlex.split(text.split("Example:\n")[1].splitlines()[0])
    assert example[:2] == ["rlaudit", name]
    COMMANDS[name].make_context(name, example[2:])
