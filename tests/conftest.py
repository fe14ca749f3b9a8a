import os

import pytest
import torch
from hypothesis import settings

from rlaudit.cli.main import run

os.environ["RLAUDIT_CACHE"] = "off"
settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=150
)
settings.load_profile("seeded")
torch.set_num_threads(1)


def pytest_collection_modifyitems(items):
    """The longest tests go first, so that no worker is left with one at the end."""
    longest = {"test_manual.py", "studies"}
    items.sort(key=lambda item: longest.isdisjoint(item.path.parts[-2:]))


@pytest.fixture
def cli(capsys):
    """Run the command line in this process; gives its status, output and errors."""

    def invoke(*arguments):
        capsys.readouterr()
        status = run([str(argument) for argument in arguments])
        return status, *capsys.readouterr()

    return invoke
