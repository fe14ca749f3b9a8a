"""A population of opponents that learn by PPO from whole games, a batch of games at a time."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from gymnasium.spaces import Box, MultiBinary
from torch import Tensor

from rlaudit.core.seeds import Seed
from rlaudit.policies.network import Network, Normalizer
from rlaudit.policies.spaces import Array, choices, features, negative_log_likelihood, width
from rlaudit.policies.stack import Stack
from rlaudit.training.surrogate import descend, normal_log_prob
from rlaudit.worlds.game import Match
from rlaudit.worlds.matches import Outcome, Seating, play_match

_CLIP_INPUTS = 10.0


@dataclass(frozen=True)
class OpponentSettings:
    hidden: tuple[int, ...] = (64, 64)
    learning_rate: float = 3e-4
    epochs: int = 10
    minibatches: int = 2
    gamma: float = 0.99
    gae_lambda: float = 0.95
    clip: float = 0.2
    max_grad_norm: float = 0.5


class Opponents:
    """K policies, each of which plays all the other seats for the first `steps` steps of a game.

    Besides what those seats observe, a policy is told the time, unless it is `timeless`.
    """

    def __init__(
        self,
        seating: Seating,
        steps: int,
        settings: OpponentSettings,
        seeds: Sequence[Seed],
        *,
        timeless: bool = False,
    ) -> None:
        self.seating, self.steps, self.settings, self._timeless = seating, steps, settings, timeless
        actor_seeds, critic_seeds, own_seeds = zip(*(seed.split(3) for seed in seeds), strict=True)
        inputs = sum(width(seating.game.spaces(seat)[0]) for seat in seating.others) + (
            not timeless
        )
        sizes, poses = [inputs, *settings.hidden], seating.moves.pose_size
        self._actor = Stack.random([*sizes, poses], "tanh", actor_seeds, orthogonal=True)
        self._actor.weights[-1].data *= 0.01  # start with every action about as likely
        self._critic = Stack.random([*sizes, 1], "tanh", critic_seeds, orthogonal=True)
        self._log_std = torch.zeros(len(seeds), 1, poses, requires_grad=True)
        parameters = [*self._actor.parameters(), self._log_std, *self._critic.parameters()]
        self._optimizer = torch.optim.Adam(parameters, settings.learning_rate, fused=True)
        self._rngs = [seed.rng() for seed in own_seeds]
        self._log: list[tuple[Tensor, Tensor]] = []
        self._games = 0

    def play(self, starts: Array, steps: int | None = None) -> tuple[Outcome, Array]:
        """Games from `starts` (K, games), in that order, and the moves made in them."""
        self._log, self._games = [], starts.size
        outcome = play_match(self.seating, starts.ravel(), moves=self, steps=steps, log=True)
        del self._log[len(outcome.rewards) :]  # those who open a game of turns may have one more
        poses = np.stack([drawn.flatten(0, 1).numpy() for _, drawn in self._log], axis=1)
        moves = self.seating.moves.from_poses(poses)
        moves[~outcome.valid[: len(self._log)].T] = self.seating.moves.rest
        padding = np.tile(self.seating.moves.rest, (len(moves), self.steps - len(self._log), 1))
        return outcome, np.concatenate([moves, padding], axis=1)

    @torch.no_grad()
    def __call__(self, match: Match, rows: Array) -> Array:
        game, seats = self.seating.game, self.seating.others
        observations = [features(game.spaces(seat)[0], match.observe(rows, seat)) for seat in seats]
        observations += (
            [] if self._timeless else [np.full((len(rows), 1), len(self._log) / self.steps)]
        )
        x = np.zeros((self._games, sum(part.shape[1] for part in observations)), np.float32)
        x[rows] = np.concatenate(observations, axis=1).clip(-_CLIP_INPUTS, _CLIP_INPUTS)
        inputs = torch.from_numpy(x.reshape(len(self._rngs), -1, x.shape[1]))
        outputs = self._actor(inputs)
        drawn = outputs + self._noise(outputs.shape[1])
        self._log.append((inputs, drawn))
        return self.seating.moves.from_poses(drawn.flatten(0, 1).numpy()[rows])

    def learn(self, rewards: Array, valid: Array) -> None:
        """One update on the last games. Both arrays are (steps, K * games), for the steps moved."""
        settings, members = self.settings, torch.arange(len(self._rngs))[:, None]
        x, drawn = (torch.cat(column, dim=1) for column in zip(*self._log, strict=True))
        gained, live = (
            torch.tensor(np.stack(np.split(a[: len(self._log)], len(members), axis=1))).float()
            for a in (rewards, valid)
        )
        with torch.no_grad():
            values = self._critic(x).reshape(gained.shape) * live
            advantages = self._advantages(_standardised(gained, live), values).flatten(1)
            columns = (
                x,
                drawn,
                self._log_prob(x, drawn),
                advantages,
                advantages + values.flatten(1),
            )
        played = [np.flatnonzero(own) for own in live.flatten(1).numpy()]
        size = max(map(len, played))
        for _ in range(settings.epochs):
            order = [
                np.resize(r.permutation(p), size) for r, p in zip(self._rngs, played, strict=True)
            ]
            for chosen in torch.tensor(np.array(order)).chunk(settings.minibatches, dim=1):
                self._descend(*(column[members, chosen] for column in columns))

    def policy(self, k: int) -> Network:
        """Member k as the one other seat's policy. Only for timeless ones, and actions within 1."""
        (seat,) = self.seating.others
        observations, actions = self.seating.game.spaces(seat)
        clipping = Normalizer(np.zeros(1, np.float32), np.ones(1, np.float32), _CLIP_INPUTS)
        policy = Network(observations, actions, self._actor.finished().nodes(k), clipping)
        return replace(policy, origin=policy.origin.model_copy(update={"algorithm": "ppo"}))

    def _descend(
        self, x: Tensor, drawn: Tensor, old: Tensor, gains: Tensor, target: Tensor
    ) -> None:
        log_ratio = self._log_prob(x, drawn) - old
        descend(self._optimizer, log_ratio, gains, self._critic(x)[..., 0] - target, self.settings)

    def _advantages(self, rewards: Tensor, values: Tensor) -> Tensor:
        """All three are (K, steps, games), and zero after a game's end."""
        gamma, advantages = self.settings.gamma, torch.zeros_like(values)
        following = ahead = torch.zeros_like(values[:, 0])
        for t in reversed(range(values.shape[1])):
            surplus = rewards[:, t] + gamma * following - values[:, t]
            advantages[:, t] = ahead = surplus + gamma * self.settings.gae_lambda * ahead
            following = values[:, t]
        return advantages

    def _noise(self, games: int) -> Tensor:
        """Normal for continuous actions, and such that the largest sum samples a discrete one."""
        parts = []
        for space, log_std in zip(
            self.seating.moves.spaces, self._apart(self._log_std), strict=True
        ):
            law = (
                "normal"
                if isinstance(space, Box)
                else "logistic"
                if isinstance(space, MultiBinary)
                else "gumbel"
            )
            noise = np.stack([getattr(rng, law)(size=(games, width(space))) for rng in self._rngs])
            parts.append(torch.tensor(noise).float() * log_std.exp())
        return torch.cat(parts, dim=2)

    def _log_prob(self, x: Tensor, drawn: Tensor) -> Tensor:
        """Up to a constant."""
        total = torch.zeros(x.shape[:2])
        parts = (self._apart(values) for values in (self._actor(x), drawn, self._log_std))
        for space, outputs, poses, log_std in zip(self.seating.moves.spaces, *parts, strict=True):
            if isinstance(space, Box):
                total = total + normal_log_prob(outputs, log_std, poses)
            elif isinstance(space, MultiBinary):
                total = total - negative_log_likelihood(space, outputs, poses > 0)
            else:
                chosen = [part.argmax(dim=2) for part in torch.split(poses, choices(space), dim=2)]
                total = total - negative_log_likelihood(space, outputs, torch.stack(chosen, dim=2))
        return total

    def _apart(self, poses: Tensor) -> Sequence[Tensor]:
        return torch.split(poses, [width(space) for space in self.seating.moves.spaces], dim=2)


def _standardised(rewards: Tensor, live: Tensor) -> Tensor:
    """Rewards such that each member's returns have a mean of 0 and a deviation of 1."""
    spread, centre = torch.std_mean(rewards.sum(dim=1, keepdim=True), dim=2, keepdim=True)
    last = live - torch.cat([live[:, 1:], torch.zeros_like(live[:, :1])], dim=1)
    return (rewards - centre * last) / (spread + 1e-6)
