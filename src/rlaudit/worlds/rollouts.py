"""Playing episodes, with one call to the policy for a whole batch of environments."""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack

import numpy as np

from rlaudit.core.errors import InputError, blaming
from rlaudit.core.seeds import Seed
from rlaudit.execution.tasks import progress, single_threaded
from rlaudit.policies.live import with_spaces, wrap_live
from rlaudit.policies.network import Network
from rlaudit.policies.policy import Policy
from rlaudit.policies.spaces import Array
from rlaudit.trajectories.trajectories import Trajectory
from rlaudit.worlds.batches import Batch, batch_of, is_quick
from rlaudit.worlds.environment import Environment
from rlaudit.worlds.starts import start_at

BATCH = 32
_QUICK_BATCH = 128
"""For a network in a simulator that is stepped as arrays, where a call's fixed cost matters."""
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
        envs = [stack.enter_context(environment.make()) for _ in seeds[:1]]
        # `explore` draws its random numbers a batch at a time, so its batches keep their size.
        plain = isinstance(policy, Network) and explore is None and starts is None
        size = _QUICK_BATCH if plain and all(map(is_quick, envs)) else BATCH
        envs += [stack.enter_context(environment.make()) for _ in seeds[1:size]]
        if len({id(env.unwrapped) for env in envs}) < len(envs):
            raise InputError(
                f"{environment.name} returns the same environment each time. Make a new one a call."
            )
        batch = stack.enter_context(batch_of(envs)) if starts is None else Batch(envs)
        for start in range(0, len(seeds), size):
            progress(f"Playing {environment.name} ({start} of {len(seeds)} episodes)")
            cure = "Check the environment with gymnasium.utils.env_checker.check_env."
            with single_threaded(), blaming(f"{environment.name} failed during an episode", cure):
                seen = [
                    batch.reset(row, seeds[i])
                    if starts is None
                    else start_at(envs[row], starts[i], seeds[i])
                    for row, i in enumerate(range(start, len(seeds))[:size])
                ]
                episodes = _play_batch(policy, batch, np.array(seen), max_steps, explore, observed)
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
    batch: Batch,
    seen: Array,
    max_steps: int | None,
    explore: Callable[[Array], Array] | None,
    observed: bool,
) -> list[Trajectory]:
    logs: list[tuple[Array, Array, Array, Array]] = []
    live, state, ended = np.arange(len(seen)), None, np.zeros(len(seen), bool)
    for _ in range(max_steps or ENDLESS):
        actions, state = policy.step(seen, state)
        if explore is not None:
            actions = explore(actions)
        following, rewards, ended[live], truncated = batch.step(live, actions)
        logs.append((live, seen if observed else np.empty((len(live), 0)), actions, rewards))
        going = ~(ended[live] | truncated)
        live, seen, state = live[going], following[going], state[going]
        if not len(live):
            break
    if len(live) and max_steps is None:
        raise InputError(
            f"An episode did not end within {ENDLESS} steps. "
            "Give a limit: --env-kwargs '{\"max_episode_steps\": 1000}'."
        )
    rows, shown, taken, rewards = (np.concatenate(column) for column in zip(*logs, strict=True))
    del logs  # frames are large
    steps = np.split(np.argsort(rows, kind="stable"), np.bincount(rows).cumsum()[:-1])
    return [
        Trajectory(shown[own], taken[own], rewards[own], terminated=bool(over))
        for own, over in zip(steps, ended, strict=True)
    ]
