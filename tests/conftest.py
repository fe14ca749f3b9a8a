import os
import socket
import threading
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import torch
from hypothesis import settings

from rlaudit.cli.main import run
from rlaudit.ownership.fingerprint import imitators

os.environ["RLAUDIT_CACHE"] = "off"
settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=150
)
settings.load_profile("seeded")
torch.set_num_threads(1)
# Most tests need some key, and not the seconds that it takes to train its imitators to the end.
USERS_IMITATORS = imitators._VECTOR_RECIPE
imitators._VECTOR_RECIPE = replace(USERS_IMITATORS, steps=40)
imitators._IMAGE_RECIPE = replace(imitators._IMAGE_RECIPE, steps=40)


@pytest.fixture
def full_imitators(monkeypatch):
    """For a test of the verdicts that users get on trained policies."""
    monkeypatch.setattr(imitators, "_VECTOR_RECIPE", USERS_IMITATORS)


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


@pytest.fixture
def serve(monkeypatch):
    """Starts a server on this machine, and gives its URL and the requests that it gets.

    `answer(request)` returns a status, the body or its chunks, and headers; None hangs up.
    """
    servers, look_up = [], socket.getaddrinfo

    def only_ours(host, port, *more, **options):
        if (host, int(port)) not in [server.server_address for server in servers]:
            pytest.fail(f"{host}:{port} is not a server of this test")
        return look_up(host, port, *more, **options)

    monkeypatch.setattr(socket, "getaddrinfo", only_ours)
    monkeypatch.setenv("no_proxy", "*")

    def start(answer):
        requests = []

        class Handler(BaseHTTPRequestHandler):
            def handle_any(self):
                self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
                requests.append(self)
                if (reply := answer(self)) is None:
                    return
                status, body, headers = reply
                self.send_response(status)
                length = {"Content-Length": len(body)} if isinstance(body, bytes) else {}
                for name, value in (length | headers).items():
                    self.send_header(name, str(value))
                self.end_headers()
                for chunk in () if self.command == "HEAD" else [body] if length else body:
                    self.wfile.write(chunk)

            do_GET = do_HEAD = do_POST = handle_any

            def log_message(self, *_):
                pass

        server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        server.handle_error = lambda *_: None  # a client that gave up
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        servers.append(server)
        return f"http://127.0.0.1:{server.server_port}", requests

    yield start
    for server in servers:
        server.shutdown()
        server.server_close()
