"""Commands that look at one file. Each imports its work late, to keep `--help` quick."""

from typing import Annotated

from typer import Argument, Option

from rlaudit.cli import options as o
from rlaudit.cli.output import finish, working
from rlaudit.cli.reading import Reading
from rlaudit.cli.running import Running


def inspect(
    *,
    file: Annotated[str, Argument(metavar="FILE", help="A policy, trajectories or a key.")],
    reading: Reading,
    json: o.Json = False,
) -> None:
    """Say what a file holds, without running any of its code."""
    from rlaudit.ownership.key import is_key, load_key
    from rlaudit.policies.inspection import inspect_policy, inspect_trajectories
    from rlaudit.runs.results import Result
    from rlaudit.trajectories.loading import holds_trajectories, load_trajectories

    facts: Result
    with working():
        if holds_trajectories(file):
            facts = inspect_trajectories(load_trajectories(file))
        elif is_key(file):
            facts = load_key(file).describe()
        else:
            facts = inspect_policy(reading.policy(file))
    finish(facts, json)


def evaluate(
    *,
    policy: o.PolicyName,
    env: o.Env = None,
    episodes: Annotated[int, Option(metavar="N", min=1, help="How many to play.")] = 10,
    env_kwargs: o.EnvKwargs = None,
    reading: Reading,
    seed: o.Seed = 0,
    json: o.Json = False,
    report: o.Report = None,
    running: Running,
) -> None:
    """Play a policy and give its return."""
    from rlaudit.envs import evaluation

    with working(running, report):
        result = evaluation.evaluate(
            reading.policy(policy),
            env,
            episodes=episodes,
            env_kwargs=o.parse_env_kwargs(env_kwargs),
            seed=seed,
        )
    finish(result, json, report)
