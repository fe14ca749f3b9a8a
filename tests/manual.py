"""Running the examples on a page of the manual."""

import re
import shlex
from pathlib import Path

import rlaudit
from rlaudit.ownership.marks.key import fixed_secret

ROOT = Path(__file__).parents[1]
LEROBOT_GUIDE = ROOT / "docs" / "guide-lerobot.md"
BLOCK = re.compile(r"(?:^<!-- (not run|file): (.*?) -->\n)?^```(\w*)\n(.*?)^```", re.M | re.S)


def commands(text):
    return [shlex.split(line, comments=True) for line in text.replace("\\\n", " ").splitlines()]


@fixed_secret("manual")  # with fresh keys, a verdict would be wrong in a share alpha of the runs
def run_page(page, cli):
    """Runs its examples in the current folder, and gives the last exit status of each command."""
    names = {}
    statuses = {}
    for mark, name, language, text in BLOCK.findall(page.read_text()):
        if mark == "file":
            Path(name).write_text(text)
        if mark != "not run" and language == "python":
            exec(compile(text, page.name, "exec"), names)
        for words in commands(text) if not mark and language == "sh" else ():
            assert words[0] == "rlaudit", page.name
            words, output = (words[:-2], words[-1]) if ">" in words else (words, "output")
            digest = rlaudit.load_key("model.key").digest if "HEX" in words else None
            status, out, err = cli(*({"HEX": digest, "N": 1}.get(w, w) for w in words[1:]))
            assert status in (0, 1, 3), (page.name, words, err)
            Path(output).write_text(out)
            statuses[words[1]] = status
    return statuses
