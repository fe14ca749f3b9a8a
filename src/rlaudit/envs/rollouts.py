"""Playing episodes, with one call to the policy for a whole batch of environments."""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack

import numpy as np

from rlaudit.envs.environment import Environment
from rlaudit.envs.starts import start_at
from rlaudit.envs.wrappers import Env
from rlaudit.errors import InputError, blaming
from rlaudit.policies.live import with_spaces, wrap_live
from rlaudit.policies.policy import Policy
from rlaudit.policies.spaces import Array
from rlaudit.runs.execution import progress, single_threaded
from rlaudit.runs.seeds import Seed
from rlaudit.trajectories.trajectories import Trajectory

BATCH = 32
ENDLESS = 100_000


def play(
    policy: Policy,
    environment: Environment,
    seeds: Sequence[int],
    *,
    max_steps: int | None = None,
    explore: Callable[[Array], Array] | None = None,
    observed: bool = True,
    starts: Array | None = None,
) -> Iterator[Trajectory]:
    """One episode for each seed, in order, so short episodes are never favoured.

    `explore` changes each batch of actions before it is taken and logged. Unless `observed`,
    observations are logged as empty arrays. `starts` are the episodes' first observations.
    """
    policy = with_spaces(policy, environment.observation_space, environment.action_space)
    with ExitStack() as stack:
        envs = [stack.enter_context(environment.make()) for _ in seeds[:BATCH]]
        if len({id(env.unwrapped) for env in envs}) < len(envs):
            raise InputError(
                f"{environment.name} returns the same environment each time. Make a new one a call."
            )
        for start in range(0, len(seeds), BATCH):
            progress(f"Playing {environment.name} ({start} of {len(seeds)} episodes)")
            cure = "Check the environment with gymnasium.utils.env_checker.check_env."
            with single_threaded(), blaming(f"{environment.name} failed during an episode", cure):
                seen = [
                    env.reset(seed=seeds[i])[0]
                    if starts is None
                    else start_at(env, starts[i], seeds[i])
                    for env, i in zip(envs, range(start, len(seeds)), strict=False)
                ]
                episodes = _play_batch(policy, envs, seen, max_steps, explore, observed)
            yield from episodes


def returns_of(
    policy: Policy, environment: Environment, seeds: Sequence[int], max_steps: int | None = None
) -> Array:
    """The return of one episode for each seed."""
    episodes = play(policy, environment, seeds, max_steps=max_steps, observed=False)
    returns = np.array([np.sum(e.rewards) for e in episodes if e.rewards is not None])
    if not np.isfinite(returns).all():
        raise InputError(f"{environment.name} gave rewards that are not finite. Check its reward.")
    return returns


def random_policy(environment: Environment, seed: Seed) -> Policy:
    space = copy.deepcopy(environment.action_space)
    space.seed(seed.integer())
    return wrap_live(lambda observations: [space.sample() for _ in observations], "random play")


def _play_batch(
    policy: Policy,
    envs: list[Env],
    seen: list[Array],
    max_steps: int | None,
    explore: Callable[[Array], Array] | None,
    observed: bool,
) -> list[Trajectory]:
    logs: list[list[tuple[Array, Array, float]]] = [[] for _ in seen]
    live, state, ended = list(range(len(seen))), None, [False] * len(seen)
    for _ in range(max_steps or ENDLESS):
        observations = np.array([seen[i] for i in live])
        actions, state = policy.step(observations, state)
        if explore is not None:
            actions = explore(actions)
        going = []
        for row, i in enumerate(live):
            seen[i], reward, ended[i], truncated, _info = envs[i].step(actions[row])
            logs[i].append(
                (observations[row] if observed else np.empty(0), actions[row], float(reward))
            )
            if not (ended[i] or truncated):
                going.append(row)
        live, state = [live[row] for row in going], state[going]
        if not live:
            break
    if live and max_steps is None:
        raise InputError(
            f"An episode did not end within {ENDLESS} steps. "
            "Give a limit: --env-kwargs '{\"max_episode_steps\": 1000}'."
        )
    columns = ([np.array(column) for column in zip(*log, strict=True)] for log in logs)
    return [
        Trajectory(shown, taken, rewards, terminated=bool(over))
        for (shown, taken, rewards), over in zip(columns, ended, strict=True)
    ]
