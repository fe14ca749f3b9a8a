"""The program that passes tasks on to a Ray cluster.

It is a process of its own because a Ray driver takes over its process: it handles signals, logs
to the terminal, and exits with status 1, which here means a finding, when it loses its cluster.
"""

import os
import queue
import re
import socket
import sys
import time
from contextlib import suppress
from importlib.util import find_spec
from typing import Any

from rlaudit.core.errors import InputError, as_input_error, one_line
from rlaudit.execution.processes import ParentConnection, Reply

_ADDRESS = re.compile(r"(ray://)?(?P<host>[\w.-]+|\[[0-9a-fA-F:]+\]):(?P<port>[0-9]{1,5})")
_MAX_PENDING_TASKS = 1024
_RETRIES = 3
_CONNECT_TIMEOUT = 10
_KEEPALIVE_MILLISECONDS = 60_000
"""A task on a node that stops answering is only run again once a keepalive ping times out."""
_SECONDS_BETWEEN_LOOKS = 5
"""How often the cluster is asked whether any node can run the tasks."""


def check_address(address: str) -> None:
    """Accept only the address of an existing cluster. Ray would start a new one for "local"."""
    match = _ADDRESS.fullmatch(address)
    if address != "auto" and not (match and 0 < int(match["port"]) < 2**16):
        raise InputError(
            f"'{address}' is not the address of a Ray cluster. Give HOST:PORT, ray://HOST:PORT, "
            "or auto for the cluster that this machine belongs to."
        )
    if find_spec("ray") is None:
        raise InputError("A cluster needs the ray extra. Run: pip install 'ray>=2.40'")
    if address.startswith("ray://") and find_spec("grpc") is None:
        raise InputError("A ray:// address needs Ray's client. Run: pip install 'ray[client]'")


def main() -> None:
    parent = ParentConnection()
    address, device = sys.argv[1:]
    try:
        with as_input_error(
            f"The Ray cluster at {address} cannot be used",
            "Check the address, and that it runs the same Ray and Python as this machine.",
        ):
            _serve(parent, _connect(address, device), device)
    except InputError as error:
        parent.send(Reply("refused", value=str(error)))


def _connect(address: str, device: str) -> Any:
    if match := _ADDRESS.fullmatch(address):  # Ray itself would keep trying for many minutes
        endpoint = match["host"].strip("[]"), int(match["port"])
        socket.create_connection(endpoint, _CONNECT_TIMEOUT).close()
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    for name in ("RAY_grpc_client_keepalive_time_ms", "RAY_grpc_client_keepalive_timeout_ms"):
        os.environ.setdefault(name, str(_KEEPALIVE_MILLISECONDS))
    os.environ.pop("RAY_ADDRESS", None)  # it would override "auto", and may say "local"
    import ray

    ray.init(address, log_to_driver=False)
    if device == "cuda" and not ray.cluster_resources().get("GPU"):
        raise InputError(f"The Ray cluster at {address} has no GPU. Add one, or use --device cpu.")
    return ray


def _serve(parent: ParentConnection, ray: Any, device: str) -> None:
    def run_serialized(task: int, task_bytes: bytes, work_bytes: bytes) -> Reply:
        from rlaudit.execution import serialization

        return serialization.run_serialized(task, task_bytes, work_bytes)

    # A worker that may be used again keeps PyTorch loaded.
    options = {"num_gpus": int(device == "cuda"), "max_retries": _RETRIES, "max_calls": 0}
    remote = ray.remote(num_cpus=1, **options)(run_serialized)
    parent.send(Reply("ready", value=_MAX_PENDING_TASKS))
    work = None
    sent: dict[Any, int] = {}
    last_look = time.monotonic()
    while True:
        with suppress(queue.Empty):
            while True:
                request = parent.requests.get(block=not sent)
                work = ray.put(request.work_bytes) if request.work_bytes else work
                sent[remote.remote(request.task, request.task_bytes, work)] = request.task
        if time.monotonic() - last_look > _SECONDS_BETWEEN_LOOKS:
            last_look = time.monotonic()
            # Ray keeps such tasks pending for ever, since an autoscaler may still add a node.
            if not ray.cluster_resources().get(resource := "GPU" if device == "cuda" else "CPU"):
                text = f"The Ray cluster has no node with a {resource}. Waiting for one to join."
                parent.send(Reply("waiting", value=text))
        for finished in ray.wait(list(sent), timeout=0.1)[0]:
            task = sent.pop(finished)
            try:
                parent.send(ray.get(finished))
            except ray.exceptions.RayError as error:
                cause = getattr(error, "cause", error)
                parent.send(Reply("failed", task, one_line(repr(cause), limit=200)))
