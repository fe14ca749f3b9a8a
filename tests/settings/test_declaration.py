import inspect

import pytest
import typer

import rlaudit
from rlaudit.cli.main import app
from rlaudit.suites.plan import AUDIT_TABLES

COMMANDS = typer.main.get_command(app).commands
FUNCTIONS = {name: "audit_privacy" if name == "privacy" else name for name in AUDIT_TABLES}


@pytest.mark.parametrize("audit", AUDIT_TABLES)
def test_python_the_command_and_the_file_take_the_same_options(audit):
    function = getattr(rlaudit, FUNCTIONS[audit])
    keywords = set(inspect.signature(function).parameters)
    assert keywords <= {parameter.name for parameter in COMMANDS[audit].params}
    assert all(f"\n    {keyword}: " in function.__doc__ for keyword in keywords)
    set_by_the_suite = {"policy", "suspect", "agent", "alpha"}
    assert keywords - set_by_the_suite <= set(AUDIT_TABLES[audit].model_fields)


@pytest.mark.parametrize(
    "keyword, value", [("retries", 101), ("batch_size", 0), ("seed", -1), ("alpha", 0.6)]
)
def test_a_value_out_of_range_is_refused_everywhere(cli, tmp_path, keyword, value):
    with pytest.raises(rlaudit.InputError, match=keyword.replace("_", "-")):
        rlaudit.trace("no.key", "no.zip", **{keyword: value})
    suite = tmp_path / "audit.toml"
    table = "[[trace]]\nkey = 'no.key'\npolicies = 'no.zip'\n"
    line = f"{keyword} = {value}\n"
    suite.write_text(line + table if keyword == "alpha" else table + line)
    with pytest.raises(rlaudit.InputError, match=keyword):
        rlaudit.audit_suite(suite)
    if keyword != "alpha":
        flag = "--" + keyword.replace("_", "-")
        status, _, error = cli("trace", "no.key", "no.zip", f"{flag}={value}")
        assert status == 2 and flag in error


def test_a_choice_that_is_not_offered_is_refused_with_those_that_are():
    with pytest.raises(rlaudit.InputError, match="Choose 'cem' or 'ppo'"):
        rlaudit.scan("no.zip", "sumo-discs", search="random")
