"""Ray is never imported here. It runs only inside a network namespace that leads nowhere."""

import json
import os
import queue
import shutil
import socket
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path
from unittest.mock import Mock

import pytest

from rlaudit import InputError
from rlaudit.execution import cluster
from rlaudit.execution.processes import Request
from rlaudit.execution.tasks import run_all, running

ISOLATED = "unshare --map-root-user --net --uts --pid --fork --kill-child --mount-proc".split()  # noqa: SIM905
needs_ray = pytest.mark.skipif(find_spec("ray") is None, reason="the ray extra is not installed")


@needs_ray
@pytest.mark.parametrize("nodes", [1, pytest.param(3, marks=pytest.mark.slow)])
def test_a_cluster_that_loses_a_worker_or_a_node_gives_the_local_key_and_contacts_nothing(nodes):
    trial = [*ISOLATED, "ip", "link", "set", "lo", "up"]
    if not shutil.which("unshare") or subprocess.run(trial, capture_output=True).returncode:
        pytest.skip("no private network namespace can be made with unshare and ip")
    # Short, since Ray's sockets lie in it.
    with tempfile.TemporaryDirectory(dir="/tmp") as name:
        home = Path(name)
        # Without this file Ray asks the clouds' metadata addresses where it is.
        (home / "ray_bootstrap_config.yaml").write_text("max_workers: 0\n")
        settings = {
            "HOME": name,
            "RAY_TMPDIR": name,
            "PATH": os.environ["PATH"],
            "PYTHONPATH": os.pathsep.join(
                [str(Path(__file__).parents[1]), os.getenv("PYTHONPATH", "")]
            ).rstrip(os.pathsep),
            "RAY_AUTH_MODE": "token",  # the test's cluster writes its token in this home folder
            "RAY_USAGE_STATS_ENABLED": "0",
            # Ray would still report that reporting is off. It gives up on text that is no URL.
            "RAY_USAGE_STATS_REPORT_URL": "nowhere",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # or it finds its address by a public one
        }
        script = Path(__file__).with_name("on_a_cluster.py")
        program = [*ISOLATED, sys.executable, "-B", script, str(nodes)]
        ran = subprocess.run(program, cwd=home, env=settings, capture_output=True, timeout=600)
        assert ran.returncode == 0, ran.stderr.decode()
        facts = json.loads(ran.stdout)
        assert (home / "cluster.key").read_bytes() == (home / "local.key").read_bytes()
        assert len(list(home.glob("cache/*/*"))) == 7 + 1 + 1  # imitators, a reference, masks
        assert not (home / "nodes-cache").exists()
    assert facts["killed_at"] == "Training imitators (1 of 7)"
    before, after = facts["before"], facts["after"]  # each node's worker
    assert len(before) == nodes
    assert set(after) == set(before) - {facts.get("killed_node")}
    assert set(before.values()) - set(after.values())
    assert facts["warnings"] == []  # so no task ran anywhere but on the cluster
    assert facts["attempts_to_leave"] == 0


@needs_ray
def test_an_address_where_nothing_listens_is_refused_before_ray_is_loaded():
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{reserved.getsockname()[1]}"
        with pytest.raises(InputError, match=f"{address} cannot be used"), running(ray=address):
            run_all(abs, [1], "")


@pytest.mark.parametrize("address", ["local", "", "head", "head:0", "head:99999", "http://head:1"])
def test_what_is_no_address_is_refused(address):
    with pytest.raises(InputError, match="HOST:PORT"):
        cluster.check_address(address)


def test_a_missing_extra_gives_its_install_command(monkeypatch):
    monkeypatch.setattr(cluster, "find_spec", lambda name: None)
    with pytest.raises(InputError, match="pip install 'ray"):
        cluster.check_address("auto")


def test_the_user_is_told_when_no_node_can_run_the_tasks(monkeypatch):
    parent, ray = Mock(requests=queue.SimpleQueue()), Mock()
    parent.requests.put(Request(0, b"task", b"work"))
    ray.cluster_resources.side_effect = [{"CPU": 1.0}, {"memory": 1.0}, KeyboardInterrupt]
    ray.wait.return_value = [], []
    monkeypatch.setattr(cluster, "_SECONDS_BETWEEN_LOOKS", -1)
    with pytest.raises(KeyboardInterrupt):
        cluster._serve(parent, ray, "cpu")
    assert [call.args[0].kind for call in parent.send.call_args_list] == ["ready", "waiting"]
