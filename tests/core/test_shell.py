import os
import subprocess

import pytest

from rlaudit.core.errors import one_line
from rlaudit.core.shell import quote

NAMES = [
    "plain.csv",
    "St Mary's",
    "two  spaces",
    "no\xa0break",
    "a\nb\\1",
    "$(echo x)",
    "caf\udce9",
]


@pytest.mark.parametrize("name", NAMES, ids=ascii)
def test_the_shell_reads_a_printed_argument_as_it_was_given(name):
    command = one_line(f"printf %s {quote(name)}")
    assert subprocess.check_output(["bash", "-c", command]) == os.fsencode(name)
