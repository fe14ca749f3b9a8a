"""A Gymnasium environment as a single-player world, and playing whole episodes in it."""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Box

from rlaudit.core.errors import InputError, as_input_error
from rlaudit.core.seeds import Seed
from rlaudit.execution.tasks import progress, single_threaded
from rlaudit.policies.choosing import choose
from rlaudit.policies.live import with_spaces, wrap_live
from rlaudit.policies.network import Network
from rlaudit.policies.policy import Policy
from rlaudit.policies.spaces import Array, Space, width
from rlaudit.trajectories.trajectories import Trajectory
from rlaudit.worlds.batches import Batch, batch_of, is_vectorised
from rlaudit.worlds.environment import Environment
from rlaudit.worlds.game import GameInfo, Match
from rlaudit.worlds.matches import Outcome, Seating, play_match
from rlaudit.worlds.players import Interventions
from rlaudit.worlds.starts import start_at

BATCH = 32
_VECTORISED_BATCH = 128
"""Episodes played at once by a network in a vectorised simulator. Otherwise it is `BATCH`."""
MAX_EPISODE_STEPS = 100_000
"""An episode that reaches this many steps is taken never to end."""


class _SinglePlayer(Match):
    """Both the world and its one batch in progress, so that the environments are made once."""

    players = ("agent",)

    def __init__(self, environment: Environment, batch: Batch, horizon: int) -> None:
        self.name = environment.name
        self._environment = environment
        self._batch = batch
        self.horizon = horizon
        self.first_observations: Array | None = None
        """The observations to start from, if the seeds do not decide them."""

    def info(self, seat: int) -> GameInfo:
        return GameInfo()

    def spaces(self, seat: int) -> tuple[Space, Space]:
        return self._environment.observation_space, self._environment.action_space

    def start(self, seeds: Array) -> Match:
        batch = self._batch
        self.terminated = np.zeros(len(seeds), bool)
        if self.first_observations is None:
            self._observations = np.array(
                [batch.reset(row, int(seed)) for row, seed in enumerate(seeds)]
            )
        else:
            self._observations = np.array(self.first_observations)
            for row, seed in enumerate(seeds):
                batch.infos[row] = start_at(
                    batch.envs[row], self.first_observations[row], int(seed)
                )
        return self

    def observe(self, rows: Array, seat: int) -> Array:
        # With one seat, the rows asked for are always the unfinished ones.
        return self._observations

    def masks(self, rows: Array, seat: int) -> Array | None:
        return self._batch.masks(rows, self._environment.action_space)

    def step(self, rows: Array, actions: Sequence[Array]) -> tuple[Array, Array]:
        self._observations, rewards, terminated, truncated = self._batch.step(rows, actions[0])
        if np.count_nonzero(over := terminated | truncated):
            self._observations = self._observations[~over]
            self.terminated[rows] = terminated
        return rewards[:, None], over[:, None]


def play(
    policy: Policy,
    environment: Environment,
    seeds: Sequence[int],
    *,
    max_steps: int | None = None,
    explore: Callable[[Array], Array] | None = None,
    keep_observations: bool = True,
    starts: Array | None = None,
    interventions: Interventions | None = None,
    outcomes: list[Outcome] | None = None,
) -> Iterator[Trajectory]:
    """One episode for each seed, in order, so short episodes are never favoured.

    Args:
        policy: It chooses only actions that the environment's masks allow.
        environment: Where to play.
        seeds: One for each episode.
        max_steps: Where to cut an episode. Without it, an endless episode is an error.
        explore: Changes each batch of actions before it is taken and logged.
        keep_observations: If false, observations are logged as empty arrays, which saves memory.
        starts: The episodes' first observations, if the seeds should not decide them.
        interventions: Other changes to the policy's play, in place of `explore`.
        outcomes: Gets each batch's outcome, for `player_warnings`.
    """
    policy = with_spaces(policy, environment.observation_space, environment.action_space)
    policy = policy.as_deployed()
    if explore is not None:
        interventions = Interventions(actions=lambda steps, rows, actions: explore(actions))
    with ExitStack() as stack:
        envs = [stack.enter_context(environment.make()) for _ in seeds[:1]]
        # `explore` draws its random numbers a batch at a time, so its batches keep their size.
        can_enlarge_batch = isinstance(policy, Network) and explore is None and starts is None
        size = _VECTORISED_BATCH if can_enlarge_batch and all(map(is_vectorised, envs)) else BATCH
        envs += [stack.enter_context(environment.make()) for _ in seeds[1:size]]
        if len({id(env.unwrapped) for env in envs}) < len(envs):
            raise InputError(
                f"{environment.name} returns the same environment each time. Make a new one."
            )
        batch = stack.enter_context(batch_of(envs)) if starts is None else Batch(envs)
        world = _SinglePlayer(environment, batch, max_steps or MAX_EPISODE_STEPS)
        for first in range(0, len(seeds), size):
            progress(f"Playing {environment.name} ({first} of {len(seeds)} episodes)")
            if starts is not None:
                world.first_observations = starts[first : first + size]
            fix = "Check the environment with gymnasium.utils.env_checker.check_env."
            with (
                single_threaded(),
                as_input_error(f"{environment.name} failed during an episode", fix),
            ):
                outcome = play_match(
                    Seating(world, policy),
                    np.array(seeds[first : first + size], object),
                    interventions=interventions or Interventions(),
                    log=True if keep_observations else ("actions",),
                )
            if max_steps is None:
                check_ended(outcome)
            if outcomes is not None:
                outcomes.append(outcome)
            yield from _trajectories(outcome, world.terminated, keep_observations)


def check_ended(outcome: Outcome) -> None:
    if outcome.unfinished:
        raise InputError(
            f"An episode did not end within {MAX_EPISODE_STEPS} steps. "
            "Give a limit: --env-kwargs '{\"max_episode_steps\": 1000}'."
        )


def returns_of(
    policy: Policy,
    environment: Environment,
    seeds: Sequence[int],
    max_steps: int | None = None,
    outcomes: list[Outcome] | None = None,
    interventions: Interventions | None = None,
) -> Array:
    """The return of one episode for each seed. The arguments are those of `play`."""
    episodes = play(
        policy,
        environment,
        seeds,
        max_steps=max_steps,
        keep_observations=False,
        outcomes=outcomes,
        interventions=interventions,
    )
    returns = np.array([np.sum(e.rewards) for e in episodes if e.rewards is not None])
    if not np.isfinite(returns).all():
        raise InputError(f"{environment.name} gave rewards that are not finite. Check its reward.")
    return returns


def random_policy(where: Environment | Space, seed: Seed) -> Policy:
    """Plays uniformly among the legal actions of an environment, or of an action space."""
    space = copy.deepcopy(where.action_space if isinstance(where, Environment) else where)
    space.seed(seed.integer())

    def act(observations: Array, mask: Array | None = None) -> Any:
        if mask is None or isinstance(space, Box):
            return [space.sample() for _ in observations]
        return choose(space, torch.zeros(len(mask), 1, width(space)), mask, space.np_random)[:, 0]

    return wrap_live(act, "random play")


def _trajectories(
    outcome: Outcome, terminated: Array, keep_observations: bool
) -> Iterator[Trajectory]:
    actions, indices = outcome.agent.logged("actions")
    observations = (
        outcome.agent.logged("observations")[0]
        if keep_observations
        else np.empty((len(actions), 0))
    )
    for game, length in enumerate(outcome.lengths):
        own = indices[:length, game]
        rewards = outcome.rewards[:length, game].copy()
        yield Trajectory(
            observations[own], actions[own], rewards, terminated=bool(terminated[game])
        )
