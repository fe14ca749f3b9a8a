"""The program of a local worker process."""

from importlib import import_module

from rlaudit.execution.processes import ParentConnection, Reply


def main() -> None:
    parent = ParentConnection()  # before the slow imports, to notice at once if the parent dies
    from rlaudit.execution.serialization import run_serialized

    # An optimiser imports this on first use. The import is slow, so no task should wait for it.
    import_module("torch._dynamo")
    parent.send(Reply("ready", value=1))
    work = b""
    while True:
        request = parent.requests.get()
        work = request.work_bytes or work
        parent.send(run_serialized(request.task, request.task_bytes, work))
