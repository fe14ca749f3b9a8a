"""Runs `rlaudit inspect` on each file that is named, and prints what each cost as a line of JSON.

Peak memory can only grow within a process, so each file gets a fork of this one.
"""

import contextlib
import io
import json
import os
import resource
import sys

import onnx  # noqa: F401  (imported before the fork, so that it is not measured)

from rlaudit.cli.main import run


def measure(path):
    before = resource.getrusage(resource.RUSAGE_SELF)
    with contextlib.redirect_stderr(error := io.StringIO()):
        status = run(["inspect", path])
    after = resource.getrusage(resource.RUSAGE_SELF)
    bytes_per_unit = 1 if sys.platform == "darwin" else 1024
    return {
        "path": path,
        "status": status,
        "error": error.getvalue(),
        "seconds": after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime,
        "megabytes": (after.ru_maxrss - before.ru_maxrss) * bytes_per_unit / 2**20,
    }


if __name__ == "__main__":
    measure(__file__)  # which is refused, once everything has been imported
    for path in sys.argv[1:]:
        if (child := os.fork()) == 0:
            os.write(sys.stdout.fileno(), f"{json.dumps(measure(path))}\n".encode())
            os._exit(0)
        os.waitpid(child, 0)
