import subprocess
import sys

from support import SAMPLES

CHATTY = """
import sys
from rlaudit.cli import main

@main.app.command()
def chatty():
    for _ in range(20_000):
        print("output"), print("progress", file=sys.stderr)
    open("written", "w").close()

main.main()
"""


def status_without_a_reader(folder, *arguments):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen([sys.executable, *arguments], cwd=folder, **pipes) as process:
        process.stdout.close()
        return process.wait()


def test_a_command_that_prints_as_it_works_goes_on_to_its_end(tmp_path):
    assert status_without_a_reader(tmp_path, "-c", CHATTY, "chatty") == 141
    assert (tmp_path / "written").exists()


def test_a_suite_writes_its_page_and_its_card(tmp_path):
    policy = (SAMPLES / "policy-1-lstm.safetensors").as_posix()
    (tmp_path / "audit.toml").write_text(f"[[lineage]]\nowner='{policy}'\npolicy='{policy}'")
    command = ["-m", "rlaudit", "audit", "audit.toml", "--report", "r.html", "--markdown", "c.md"]
    assert status_without_a_reader(tmp_path, *command) == 141
    assert "Lineage" in (tmp_path / "r.html").read_text()
    assert "Lineage" in (tmp_path / "c.md").read_text()
