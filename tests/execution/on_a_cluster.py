"""Starts a Ray cluster, audits on it, and prints what happened. `test_cluster.py` runs this.

Its argument is the number of nodes. Midway it kills the only worker, or else one whole node.
"""

import json
import logging
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

# As the first process of its namespaces, this reaches nothing, and takes the cluster down with it.
assert os.getpid() == 1
assert not any(line[:3] != "lo\t" for line in Path("/proc/net/route").read_text().splitlines()[1:])
subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
socket.sethostname("localhost")

NODES = int(sys.argv[1])
# For each node id that it reads, this kills that node's processes without warning.
HEAD = """
import sys
from ray.cluster_utils import Cluster
cluster = Cluster()
# Without a number of TPUs, Ray asks a cloud's metadata address for it.
options = dict(resources={"TPU": 0}, include_dashboard=False, object_store_memory=2**27)
head = cluster.add_node(**options)
nodes = [cluster.add_node(**options) for _ in range(int(sys.argv[1]) - 1)]
print(cluster.address, head.node_id, flush=True)
for line in sys.stdin:
    (node,) = (node for node in nodes if node.node_id == line.strip())
    cluster.remove_node(node, allow_graceful=False)
    print("killed", flush=True)
"""
# The user's own code. Each task waits for the others, so they must run on different nodes.
MINE = """
import os, pathlib, time
def where(task):
    import ray
    folder, number, count = task
    pathlib.Path(folder, str(number)).touch()
    deadline = time.monotonic() + 200
    while len(os.listdir(folder)) < count and time.monotonic() < deadline:
        time.sleep(0.1)
    return ray.get_runtime_context().get_node_id(), os.getpid()
"""
head = subprocess.Popen(
    [sys.executable, "-c", HEAD, str(NODES)],
    stdin=subprocess.PIPE,
    stdout=subprocess.PIPE,
    env=os.environ | {"RLAUDIT_CACHE": "nodes-cache"},
    text=True,
)


def busy_node(workers, head_node):
    """A node whose worker is in the middle of a task, as its process title shows."""
    for _ in range(10_000):
        for node, pid in workers.items():
            if node != head_node and b"run_serialized" in Path(f"/proc/{pid}/cmdline").read_bytes():
                return node
        time.sleep(0.001)
    raise AssertionError("No other node was working.")


def main():
    from gymnasium.spaces import Discrete
    from support import box, random_network

    import rlaudit
    from rlaudit.execution.tasks import executing, run_all
    from rlaudit.ownership.fingerprint import imitators

    Path("mine.py").write_text(MINE)
    sys.path.insert(0, str(Path.cwd()))
    import mine

    Path("mine.py").unlink()  # so that no worker can import it
    imitators._VECTOR_RECIPE = replace(imitators._VECTOR_RECIPE, steps=40)
    owner, facts = random_network(box(4), Discrete(2), 1), {"warnings": []}
    logging.getLogger("rlaudit").addFilter(lambda x: facts["warnings"].append(x.getMessage()))

    def fingerprint(name):
        flare = rlaudit.FlareSettings(fooling_rate=0.01, non_transferability=0, tries=10)
        rlaudit.fingerprint(
            owner,
            "CartPole-v1",
            train_references=1,
            reference_steps=1,
            flare=flare,
            seed=3,
        ).save(name)

    def workers_by_node(count):
        folder = tempfile.mkdtemp(dir=Path.cwd())
        return dict(run_all(mine.where, [(folder, i, count) for i in range(count)], ""))

    def kill_midway(message):
        if not message.startswith("Training imitators (1 of"):
            return
        facts["killed_at"] = message
        if NODES == 1:
            os.kill(facts["before"][head_node], signal.SIGKILL)
            return
        node = facts["killed_node"] = busy_node(facts["before"], head_node)
        head.stdin.write(f"{node}\n")
        head.stdin.flush()
        assert head.stdout.readline() == "killed\n"

    with executing(1, None, cache="off"):
        fingerprint("local.key")
    address, head_node = head.stdout.readline().split()
    with executing(None, kill_midway, ray=address, cache="cache"):
        facts["before"] = workers_by_node(NODES)
        fingerprint("cluster.key")
        facts["after"] = workers_by_node(max(1, NODES - 1))

    counters = [line.split() for line in Path("/proc/net/snmp").read_text().splitlines()[:2]]
    facts["attempts_to_leave"] = int(dict(zip(*counters, strict=True))["OutNoRoutes"])
    sys.stdout.write(json.dumps(facts))


main()
