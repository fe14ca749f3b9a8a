"""The user's own game: any PettingZoo parallel environment."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
from gymnasium.spaces import Discrete
from PIL import Image

from rlaudit.core.errors import InputError, blaming
from rlaudit.policies.spaces import Array, Joined, Space, shape_of, supported
from rlaudit.worlds.game import Match

_CURE = "Check it with pettingzoo.test.parallel_api_test."


class ParallelGame:
    horizon = 1000
    """A game that lasts longer is cut here."""
    info = None

    def __init__(self, name: str, build: Callable[[], Any]) -> None:
        self.name, self._build = name, build
        self._idle: list[Any] = []
        first, second = self.borrow(), self.borrow()
        if first.unwrapped is second.unwrapped:
            raise InputError(f"{name} returns the same game each time. Make a new one a call.")
        with self.blamed():
            self.keys = tuple(first.possible_agents)
            self._spaces = [
                (
                    supported(
                        first.observation_space(key),
                        f"What {key} observes in {name}",
                        dictionary=True,
                    ),
                    supported(first.action_space(key), f"The action space of {key} in {name}"),
                )
                for key in self.keys
            ]
        self.players = tuple(map(str, self.keys))
        if len(self.players) < 2:
            raise InputError(f"{name} has no second player to make a move. Give a game that has.")
        self.hand_back([first, second])

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_idle": []}

    def spaces(self, seat: int) -> tuple[Space, Space]:
        return self._spaces[seat]

    def start(self, seeds: Array) -> Match:
        return _Games(self, seeds)

    def borrow(self) -> Any:
        from pettingzoo import AECEnv, ParallelEnv

        with suppress(IndexError):
            return self._idle.pop()
        cure = "It must take no arguments, and return a PettingZoo ParallelEnv."
        with blaming(f"{self.name} could not be made", cure):
            env = self._build()
        if isinstance(env, AECEnv):
            raise InputError(
                f"{self.name} gives a game of turns. Return its parallel_env, or wrap it in "
                "pettingzoo.utils.aec_to_parallel."
            )
        if not isinstance(env, ParallelEnv):
            raise InputError(f"{self.name} gives a {type(env).__name__}. {cure}")
        return env

    def hand_back(self, envs: Sequence[Any]) -> None:
        self._idle += envs

    @contextmanager
    def blamed(self) -> Iterator[None]:
        with blaming(f"{self.name} failed during a game", _CURE):
            yield


class _Games(Match):
    def __init__(self, game: ParallelGame, seeds: Array) -> None:
        self._game, self._envs = game, [game.borrow() for _ in seeds]
        with game.blamed():
            self._seen = [
                env.reset(seed=int(s))[0] for env, s in zip(self._envs, seeds, strict=True)
            ]

    def observe(self, rows: Array, seat: int) -> Array:
        space, key = self._game.spaces(seat)[0], self._game.keys[seat]
        absent = np.zeros(shape_of(space), space.dtype) + getattr(space, "start", 0)

        def flat(seen: Any) -> Array:
            if isinstance(space, Joined):
                return np.asarray(space.join({name: [part] for name, part in seen.items()})[0])
            return np.reshape(seen, absent.shape)

        with self._game.blamed():
            views = (self._seen[row] for row in rows)
            return np.array([flat(v[key]) if key in v else absent for v in views], space.dtype)

    def step(self, rows: Array, actions: Sequence[Array]) -> tuple[Array, Array]:
        game, keys = self._game, self._game.keys
        spaces = [game.spaces(seat)[1] for seat in range(len(keys))]
        typed = [
            batch.astype(int).tolist() if isinstance(space, Discrete) else batch.astype(space.dtype)
            for batch, space in zip(actions, spaces, strict=True)
        ]
        rewards, over = np.zeros((len(rows), len(keys))), np.zeros((len(rows), len(keys)), bool)
        with game.blamed():
            for i, row in enumerate(rows):
                env = self._envs[row]
                taken = {key: typed[seat][i] for seat, key in enumerate(keys) if key in env.agents}
                self._seen[row], paid, ended, cut, _ = env.step(taken)
                rewards[i] = [paid.get(key, 0) for key in keys]
                over[i] = [ended.get(key) or cut.get(key) or not env.agents for key in keys]
        if not np.isfinite(rewards).all():
            raise InputError(f"{game.name} gave rewards that are not finite. Check its reward.")
        return rewards, over

    def playing(self) -> set[int]:
        with self._game.blamed():
            names = {key for env in self._envs for key in env.agents}
        return {seat for seat, key in enumerate(self._game.keys) if key in names}

    def picture(self, row: int, seat: int) -> Image.Image | None:
        env = self._envs[row]
        if getattr(env.unwrapped, "render_mode", None) != "rgb_array":
            return None
        with self._game.blamed():
            image = Image.fromarray(np.array(env.render(), np.uint8)).convert("RGB")
        image.thumbnail((400, 400))
        return image

    def close(self) -> None:
        self._game.hand_back(self._envs)
        self._envs = []
