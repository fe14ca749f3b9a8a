"""Whole commands beside their peers, each in a new interpreter, start-up included."""

import io
import json
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from rlaudit.core.errors import as_input_error
from rlaudit.execution.context import cores, progress
from rlaudit.policies.formats.tensors import load_tensors, open_zip, read_entry
from rlaudit.storage.files import existing
from rlaudit.storage.outputs import write_atomically
from rlaudit.worlds.environment import open_environment
from rlaudit_studies.speed import peer as speed_peer
from rlaudit_studies.speed.clocks import quickest_threads, run_python
from rlaudit_studies.speed.records import Race

ROBOTS = ("Hopper", "HalfCheetah")
_PEERS_ENVS = 25


def race_help(folder: Path, repeats: int = 5) -> Race:
    progress("Timing --help")
    ours, theirs = (
        sorted(
            (run_python(command, folder=folder).time for _ in range(repeats)),
            key=lambda time: time.seconds,
        )[repeats // 2]
        for command in (["-m", "rlaudit", "--help"], ["-c", "import torch"])
    )
    return Race(
        work=f"`rlaudit --help` (median of {repeats})",
        peer='`python -c "import torch"`',
        ours=ours,
        theirs=theirs,
        target=5,
        quality="",
        equal_quality=True,
    )


def zoo_agent(zoo: Path, robot: str) -> Path:
    return existing(zoo / "sac" / f"{robot}-v3_1" / f"{robot}-v3.zip")


def race_evaluate(
    agent: Path, env: str, folder: Path, seed: int, episodes: int = 100
) -> list[Race]:
    """Beside `evaluate_policy` as it is commonly called, and as it can be made to run faster."""
    file = folder / f"sac-{env}.zip"
    model = _saved_again(agent, env, file)
    progress(f"Timing rlaudit evaluate on {env}")
    flags = ["--env", env, "--episodes", episodes, "--seed", seed, "--json"]
    ours = run_python(["-m", "rlaudit", "evaluate", file.name, *flags], folder=folder)
    our_returns, races = np.array(json.loads(ours.outputs[0])["returns"]), []

    many, crowd = min(_PEERS_ENVS, episodes), min(cores(), episodes)
    for processes, envs in dict.fromkeys([(1, 1), (1, many), (crowd, many)]):
        peer = "one environment" if envs == 1 else f"{envs} environments"
        peer += f" in each of {processes} processes" if processes > 1 else ""
        progress(f"Timing evaluate_policy on {env}, with {peer}")
        seen = np.zeros((envs, *model.observation_space.shape))
        threads = 1 if processes > 1 else quickest_threads(partial(_predict, model, seen))
        commands = [
            [speed_peer.__file__, file.name, env, len(share), envs, threads, seed + share[0]]
            for share in np.array_split(np.arange(episodes), processes)
        ]
        theirs = run_python(*commands, folder=folder)
        returns = np.concatenate([json.loads(out.splitlines()[-1]) for out in theirs.outputs])
        error = np.sqrt((our_returns.var() + returns.var()) / episodes)
        races.append(
            Race(
                work=f"`rlaudit evaluate`, {episodes} episodes of {env}",
                peer=f"`evaluate_policy`, {peer}",
                ours=ours.time,
                theirs=theirs.time,
                target=3,
                quality=f"mean return {our_returns.mean():.0f}, {returns.mean():.0f}",
                equal_quality=abs(our_returns.mean() - returns.mean()) <= 3 * error,
            )
        )
    return races


def _predict(model: Any, seen: Any) -> None:
    for _ in range(50):
        model.predict(seen, deterministic=True)


def _saved_again(agent: Path, env: str, file: Path) -> Any:
    """The agent's weights in a new file, since the peer would run the pickles in the old one."""
    from stable_baselines3 import SAC

    model, content = SAC("MlpPolicy", open_environment(env).make(), buffer_size=1), io.BytesIO()
    with (
        as_input_error(f"{agent} is not the Zoo's SAC agent", "Check --zoo."),
        open_zip(agent, str(agent)) as archive,
    ):
        model.policy.load_state_dict(load_tensors(read_entry(archive, "policy.pth"), str(agent)))
    model.save(content)
    write_atomically(file, content.getvalue(), force=True)
    return model
