"""Starts a Ray cluster, audits on it, and prints what happened. `test_cluster.py` runs this."""

import json
import logging
import os
import signal
import socket
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

# As the first process of its namespaces, this reaches nothing, and takes the cluster down with it.
assert os.getpid() == 1
assert not any(line[:3] != "lo\t" for line in Path("/proc/net/route").read_text().splitlines()[1:])
subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
socket.sethostname("localhost")

HEAD = """
import ray, sys
cluster = ray.init(num_cpus=1, num_gpus=0, resources={"TPU": 0}, include_dashboard=False,
                   object_store_memory=2**27, _temp_dir=sys.argv[1])
print(cluster.address_info["gcs_address"], flush=True)
sys.stdin.read()
"""
head = subprocess.Popen(
    [sys.executable, "-c", HEAD, str(Path.home())],
    stdin=subprocess.PIPE,
    stdout=subprocess.PIPE,
    env=os.environ | {"RLAUDIT_CACHE": "nodes-cache"},
    text=True,
)


def main():
    from gymnasium.spaces import Discrete
    from support import box, random_network

    import rlaudit
    from rlaudit.execution.tasks import executing, run_all
    from rlaudit.ownership.fingerprint import imitators

    # The user's own code, from a folder that no worker can read.
    Path("mine.py").write_text("import os\nwhere = lambda _: os.getpid()\n")
    sys.path.insert(0, str(Path.cwd()))
    import mine

    Path("mine.py").unlink()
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

    def kill_the_worker(message):
        if message.startswith("Training imitators (1 of"):
            os.kill(facts["first_worker"], signal.SIGKILL)
            facts["killed_at"] = message

    with executing(1, None, cache="off"):
        fingerprint("local.key")
    with executing(None, kill_the_worker, ray=head.stdout.readline().strip(), cache="cache"):
        (facts["first_worker"],) = run_all(mine.where, [0], "")
        fingerprint("cluster.key")
        (facts["last_worker"],) = run_all(mine.where, [0], "")

    counters = [line.split() for line in Path("/proc/net/snmp").read_text().splitlines()[:2]]
    facts["attempts_to_leave"] = int(dict(zip(*counters, strict=True))["OutNoRoutes"])
    sys.stdout.write(json.dumps(facts))


main()
