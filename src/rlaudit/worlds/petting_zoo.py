"""The user's own game: any PettingZoo environment, parallel or turn-based (AEC)."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from typing import Any

import numpy as np
from gymnasium.spaces import Discrete
from PIL import Image

from rlaudit.core.errors import InputError, as_input_error
from rlaudit.policies.policy import Policy
from rlaudit.policies.spaces import Array, Space, shape_of, supported
from rlaudit.worlds.game import NOBODY, GameInfo, Match
from rlaudit.worlds.masks import as_array, mask_in, space_for, stacked


class PettingZooGame:
    horizon = 1000
    """A game that lasts longer is cut here."""

    def __init__(
        self, name: str, build: Callable[..., Any], settings: Mapping[str, Any] | None = None
    ) -> None:
        self.name = name
        self._build = build
        self._settings = settings or {}
        self.idle: list[Any] = []
        first = self.acquire()
        second = self.acquire()
        if first.unwrapped is second.unwrapped:
            raise InputError(
                f"{name} returns the same game each time. Make a new one in each call."
            )
        self._in_turns = hasattr(first, "agent_iter")
        self._spaces = []
        with self.user_errors():
            self.keys = tuple(first.possible_agents)
            for key in self.keys:
                what = f"What {key} observes in {name}"
                observations = supported(first.observation_space(key), what, dictionary=True)
                what = f"The action space of {key} in {name}"
                self._spaces.append((observations, supported(first.action_space(key), what)))
        self.players = tuple(map(str, self.keys))
        self.idle = [first, second]

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"idle": []}

    def info(self, seat: int) -> GameInfo:
        return GameInfo()

    def spaces(self, seat: int) -> tuple[Space, Space]:
        return self._spaces[seat]

    def fit_observations(self, seat: int, policy: Policy) -> None:
        """Leave the action mask out of what `seat` observes, unless `policy` takes it."""
        self._spaces[seat] = space_for(policy, self._spaces[seat][0]), self._spaces[seat][1]

    def start(self, seeds: Array) -> Match:
        return _TurnBasedGames(self, seeds) if self._in_turns else _ParallelGames(self, seeds)

    def acquire(self) -> Any:
        """An idle copy of the environment, or else a new one."""
        from pettingzoo import AECEnv, ParallelEnv
        from pettingzoo.utils.conversions import turn_based_aec_to_parallel_wrapper

        with suppress(IndexError):
            return self.idle.pop()
        fix = "It must take no arguments, and return a PettingZoo ParallelEnv or AECEnv."
        with as_input_error(f"{self.name} could not be made", fix):
            env = self._build(**self._settings)
        if not isinstance(env, ParallelEnv | AECEnv):
            raise InputError(f"{self.name} gives a {type(env).__name__}. {fix}")
        # That wrapper asks every player to act at every turn, and ignores all but one.
        return env.aec_env if isinstance(env, turn_based_aec_to_parallel_wrapper) else env

    def user_errors(self) -> AbstractContextManager[None]:
        test = "api_test" if self._in_turns else "parallel_api_test"
        return as_input_error(
            f"{self.name} failed during a game", f"Check it with pettingzoo.test.{test}."
        )


class _Games(Match):
    """Each game's `_observations` and `_infos` are by player, and lack those who are absent."""

    def __init__(self, game: PettingZooGame, seeds: Array) -> None:
        self._game = game
        self._envs = [game.acquire() for _ in seeds]
        self._observations: list[Any] = [{} for _ in seeds]
        self._infos: list[Any] = [{} for _ in seeds]

    def observe(self, rows: Array, seat: int) -> Array:
        space = self._game.spaces(seat)[0]
        absent = np.zeros(shape_of(space), space.dtype) + getattr(space, "start", 0)
        with self._game.user_errors():
            observations = (self._observation(row, self._game.keys[seat]) for row in rows)
            return np.array(
                [absent if x is None else as_array(space, x) for x in observations], space.dtype
            )

    def masks(self, rows: Array, seat: int) -> Array | None:
        with self._game.user_errors():
            masks = [self._mask(row, self._game.keys[seat]) for row in rows.tolist()]
            return stacked(self._game.spaces(seat)[1], masks)

    def playing(self) -> set[int]:
        with self._game.user_errors():
            names = {key for env in self._envs for key in env.agents}
        return {seat for seat, key in enumerate(self._game.keys) if key in names}

    def picture(self, row: int, seat: int) -> Image.Image | None:
        env = self._envs[row]
        if getattr(env.unwrapped, "render_mode", None) != "rgb_array":
            return None
        with self._game.user_errors():
            image = Image.fromarray(np.array(env.render(), np.uint8)).convert("RGB")
        image.thumbnail((400, 400))
        return image

    def close(self) -> None:
        self._game.idle += self._envs
        self._envs = []

    def _observation(self, row: int, key: Any) -> Any:
        return self._observations[row].get(key)

    def _mask(self, row: int, key: Any) -> Any:
        return mask_in(self._observation(row, key), self._infos[row].get(key))

    def _typed(self, seat: int, actions: Array) -> Any:
        space = self._game.spaces(seat)[1]
        whole = isinstance(space, Discrete)
        return actions.astype(int).tolist() if whole else actions.astype(space.dtype)

    def _checked(self, rewards: Sequence[Any], over: Sequence[Any]) -> tuple[Array, Array]:
        values = np.array(rewards, float)
        if not np.isfinite(values).all():
            raise InputError(
                f"{self._game.name} gave rewards that are not finite. Check its reward."
            )
        return values, np.array(over, bool)


class _ParallelGames(_Games):
    def __init__(self, game: PettingZooGame, seeds: Array) -> None:
        super().__init__(game, seeds)
        with game.user_errors():
            for row, env in enumerate(self._envs):
                self._observations[row], self._infos[row] = env.reset(seed=int(seeds[row]))

    def step(self, rows: Array, actions: Sequence[Array]) -> tuple[Array, Array]:
        keys = self._game.keys
        rewards = []
        over = []
        typed = [self._typed(seat, batch) for seat, batch in enumerate(actions)]
        with self._game.user_errors():
            for i, row in enumerate(rows):
                env = self._envs[row]
                chosen = {key: typed[seat][i] for seat, key in enumerate(keys) if key in env.agents}
                self._observations[row], step_rewards, terminated, truncated, self._infos[row] = (
                    env.step(chosen)
                )
                rewards.append([step_rewards.get(key, 0) for key in keys])
                over.append(
                    [terminated.get(key) or truncated.get(key) or not env.agents for key in keys]
                )
            return self._checked(rewards, over)


class _TurnBasedGames(_Games):
    """Observations are asked for when needed, and kept until the game's next turn."""

    in_turns = True

    def __init__(self, game: PettingZooGame, seeds: Array) -> None:
        super().__init__(game, seeds)
        self._done: list[set[Any]] = [set() for _ in seeds]
        self._current_seats = np.full(len(seeds), NOBODY)
        with game.user_errors():
            for row, env in enumerate(self._envs):
                env.reset(seed=int(seeds[row]))
                self._advance(row)

    def turns(self, rows: Array) -> Array:
        return self._current_seats[rows]

    def take_turn(self, rows: Array, seat: int, actions: Array) -> tuple[Array, Array]:
        keys = self._game.keys
        rewards = np.zeros((len(rows), len(self._game.keys)))
        over = []
        with self._game.user_errors():
            for i, (row, action) in enumerate(zip(rows, self._typed(seat, actions), strict=True)):
                if self._current_seats[row] == seat:
                    self._envs[row].step(action)
                    rewards[i] = [self._envs[row].rewards.get(key, 0) for key in keys]
                    self._advance(row)
                over.append(
                    [key in self._done[row] or self._current_seats[row] == NOBODY for key in keys]
                )
            return self._checked(list(rewards), over)

    def _advance(self, row: int) -> None:
        """Find who moves next. PettingZoo gives each finished player one last turn, to leave."""
        env = self._envs[row]
        done = self._done[row]
        for _ in self._game.keys:
            done |= {key for key in env.agents if env.terminations[key] or env.truncations[key]}
            if done >= set(env.agents) or env.agent_selection not in done:
                break
            env.step(None)
        finished = done >= set(env.agents)
        self._current_seats[row] = (
            NOBODY if finished else self._game.keys.index(env.agent_selection)
        )
        self._observations[row] = {}
        self._infos[row] = env.infos

    def _observation(self, row: int, key: Any) -> Any:
        env = self._envs[row]
        observations = self._observations[row]
        if key not in observations and key in env.agents:
            observations[key] = env.observe(key)
        return observations.get(key)

    def _mask(self, row: int, key: Any) -> Any:
        if key in self._done[row]:
            return None
        method = getattr(self._envs[row], "action_masks", None)
        return method() if callable(method) else super()._mask(row, key)
