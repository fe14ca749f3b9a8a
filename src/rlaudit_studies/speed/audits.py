"""Each audit's time and peak memory as a whole command, at its usual size and at ten times that.

Ten times is ten times the weights for `fingerprint`, `verify`, `lineage` and `scan`, the
trajectories for `privacy`, `split` and `monitor`, the copies for `mark`, the logged steps for
`trace`, and the files for `check`.
"""

import json
import shutil
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from rlaudit.core.seeds import Seed
from rlaudit.execution.context import progress
from rlaudit.execution.tasks import single_threaded
from rlaudit.policies.edits import prune
from rlaudit.policies.graph.nodes import Node
from rlaudit.policies.loading import load_policy
from rlaudit.policies.network import Network
from rlaudit.policies.stack import Stack
from rlaudit.training.ppo import train_ppo
from rlaudit.training.ppo_learner import PPOSettings
from rlaudit.training.recipes import Recipe
from rlaudit.worlds.environment import open_environment
from rlaudit_studies.backdoor.sumo_agents import Build, train_agent
from rlaudit_studies.demo.cases import as_npz, as_stored
from rlaudit_studies.privacy.leaks import log_play, train_on
from rlaudit_studies.speed.clocks import run_python
from rlaudit_studies.speed.records import Cost

FACTORS = (1, 10)
_ENV, _SET_SIZE, _STEPS, _WIDTH = "Acrobot-v1", 250, 50, 256


def audit_costs(folder: Path, seed: Seed) -> list[Cost]:
    owner_seed, lineage_seed, privacy_seed, agent_seed, log_seed = seed.split(5)
    (owner,) = train_ppo(open_environment(_ENV), PPOSettings(steps=40_000), [owner_seed])
    return [
        *_ownership(owner, folder, seed.root),
        *_lineage(folder, lineage_seed),
        *_privacy(owner, folder, privacy_seed),
        *_backdoor(folder, agent_seed),
        *_logs_and_files(owner, folder, log_seed),
    ]


def command_cost(arguments: Sequence[str], size: str, factor: int, folder: Path) -> Cost:
    progress(f"Timing rlaudit {arguments[0]} with {size}")
    no_cache = [] if arguments[0] in ("inspect", "check") else ["--cache", "off"]
    command = ["-m", "rlaudit", *arguments, *no_cache, "--json"]
    time, (output,), peak = run_python(command, folder=folder, memory=True)
    outcome = json.loads(output).get("verdict", "done").replace("_", " ")
    return Cost(
        command=arguments[0], size=size, factor=factor, time=time, peak_bytes=peak, outcome=outcome
    )


def _ownership(owner: Network, folder: Path, seed: int) -> Iterator[Cost]:
    for factor in FACTORS:
        larger = enlarged(owner, factor)
        original = as_stored(larger, folder / "owner", _ENV).origin.name
        copy = as_stored(prune(larger, 0.15), folder / "copy", _ENV).origin.name
        making = [original, "--out", "owner.key", "--force", "--seed", str(seed)]
        for arguments in (["fingerprint", *making], ["verify", "owner.key", copy]):
            yield command_cost(arguments, f"{larger.size:,} weights", factor, folder)


def _lineage(folder: Path, seed: Seed) -> Iterator[Cost]:
    environment = open_environment(_ENV)
    for factor in FACTORS:
        hidden = round(_WIDTH * factor**0.5)
        layers = Stack.random([6, hidden, hidden, 3], "relu", [seed]).finished().nodes(0)
        owner = Network(environment.observation_space, environment.action_space, layers)
        files = [
            as_stored(policy, folder / name, _ENV).origin.name
            for name, policy in (("network", owner), ("pruned", prune(owner, 0.15)))
        ]
        yield command_cost(["lineage", *files], f"{owner.size:,} weights", factor, folder)


def _privacy(teacher: Network, folder: Path, seed: Seed) -> Iterator[Cost]:
    data_seed, cloning_seed = seed.split(2)
    environment = open_environment(_ENV)
    data = log_play(teacher, environment, 2 * _SET_SIZE * max(FACTORS), _STEPS, data_seed)
    for factor in FACTORS:
        count = _SET_SIZE * factor
        members, holdout = data[:count], data[count : 2 * count]
        (clone,) = train_on([members], environment, Recipe(), cloning_seed)
        file = as_stored(clone, folder / "clone", _ENV).origin.name
        as_npz(members, folder / "members.npz")
        as_npz(holdout, folder / "holdout.npz")
        sets = ["--members", "members.npz", "--holdout", "holdout.npz", "--random-split"]
        size = f"{2 * count:,} trajectories of {_STEPS} steps"
        yield command_cost(["privacy", file, *sets], size, factor, folder)


def _backdoor(folder: Path, seed: Seed) -> Iterator[Cost]:
    progress("Training a sumo agent")
    with single_threaded():
        agent = train_agent(Build(), None, seed)
    for factor in FACTORS:
        scanned = enlarged(agent, factor)
        file = as_stored(scanned, folder / "agent", None).origin.name
        size = f"{scanned.size:,} weights"
        yield command_cost(["scan", file, "--game", "sumo-discs"], size, factor, folder)


def _logs_and_files(owner: Network, folder: Path, seed: Seed) -> Iterator[Cost]:
    environment, (normal_seed, leak_seed) = open_environment(_ENV), seed.split(2)
    original = as_stored(owner, folder / "owner", _ENV).origin.name
    normal = log_play(owner, environment, 2 * _SET_SIZE * max(FACTORS), _STEPS, normal_seed)
    as_npz(normal[:_SET_SIZE], folder / "states.npz")
    for factor in FACTORS:
        count, copies = _SET_SIZE * factor, folder / "copies"
        shutil.rmtree(copies, ignore_errors=True)
        names = [f"--licensee=customer-{number}" for number in range(100 * factor)]
        marking = [original, "--states", "states.npz", "--out", copies.name, *names]
        yield command_cost(["mark", *marking], f"{len(names):,} copies", factor, folder)

        leaked = load_policy(copies / "customer-0.safetensors")
        as_npz(log_play(leaked, environment, 40 * factor, _STEPS, leak_seed, 0), folder / "log.npz")
        tracing = [f"{copies.name}/marks.key", "log.npz"]
        yield command_cost(
            ["trace", *tracing], f"{40 * factor * _STEPS:,} logged steps", factor, folder
        )

        (copies / "marks.key").unlink()
        yield command_cost(["check", copies.name], f"{len(names):,} files", factor, folder)

        as_npz(normal[:count], folder / "normal.npz")
        as_npz(normal[count : 2 * count], folder / "log.npz")
        size = f"{count:,} trajectories of {_STEPS} steps"
        yield command_cost(["monitor", "log.npz", "--states", "normal.npz"], size, factor, folder)
        yield command_cost(
            ["split", "log.npz", "--out", "split.json", "--force"], size, factor, folder
        )


def enlarged(policy: Network, factor: int) -> Network:
    """The same actions from about `factor` times the weights: the last hidden units repeat."""
    *body, hidden, activation, last = policy.nodes
    repeated = sum(x.numel() for x in (*hidden.tensors.values(), last.tensors["weight"]))
    copies = 1 + round((factor - 1) * policy.size / repeated)
    incoming = {name: x.repeat_interleave(copies, dim=0) for name, x in hidden.tensors.items()}
    outgoing = {"weight": last.tensors["weight"].repeat_interleave(copies, dim=1) / copies}
    head = Node("linear", incoming), activation, Node("linear", {**last.tensors, **outgoing})
    return replace(policy, nodes=(*body, *head))
