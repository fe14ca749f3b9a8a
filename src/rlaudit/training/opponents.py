"""Collecting PPO rollouts in a game, for a population of adversarial opponents."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from gymnasium.spaces import Box, MultiBinary
from torch import Tensor

from rlaudit.core.seeds import Seed
from rlaudit.policies.network import Network, Normalizer
from rlaudit.policies.spaces import Array, choices, features, negative_log_likelihood, width
from rlaudit.policies.stack import Stack
from rlaudit.training.ppo_learner import (
    CLIP_INPUTS,
    OUTPUT_INIT_SCALE,
    PPOSettings,
    Rollout,
    generalised_advantages,
    normal_log_prob,
    ppo_update,
)
from rlaudit.worlds.game import Match
from rlaudit.worlds.matches import Outcome, Seating, play_match

OPPONENT_SETTINGS = PPOSettings(learning_rate=3e-4, minibatches=2)
"""The caller chooses the games, so the settings for steps and environments do not apply."""


class Opponents:
    """K policies, each of which plays all the other seats for the first `steps` steps of a game.

    A policy's inputs are those seats' observations and, with `observe_time`, the step number.
    """

    def __init__(
        self,
        seating: Seating,
        steps: int,
        settings: PPOSettings,
        seeds: Sequence[Seed],
        *,
        observe_time: bool = True,
    ) -> None:
        self.seating = seating
        self.steps = steps
        self.settings = settings
        self._observe_time = observe_time
        actor_seeds, critic_seeds, own_seeds = zip(*(seed.split(3) for seed in seeds), strict=True)
        inputs = sum(width(seating.game.spaces(seat)[0]) for seat in seating.others)
        sizes = [inputs + 1 if observe_time else inputs, *settings.hidden]
        outputs = seating.moves.encoding_size
        self._actor = Stack.random([*sizes, outputs], "tanh", actor_seeds, orthogonal=True)
        self._actor.weights[-1].data *= OUTPUT_INIT_SCALE
        self._critic = Stack.random([*sizes, 1], "tanh", critic_seeds, orthogonal=True)
        self._log_std = torch.full((len(seeds), 1, outputs), settings.log_std, requires_grad=True)
        parameters = [*self._actor.parameters(), self._log_std, *self._critic.parameters()]
        self._optimizer = torch.optim.Adam(parameters, settings.learning_rate, fused=True)
        self._rngs = [seed.rng() for seed in own_seeds]
        self._log: list[tuple[Tensor, Tensor]] = []
        self._games = 0

    def play(self, starts: Array, steps: int | None = None) -> tuple[Outcome, Array]:
        """Play from `starts`, shape (K, games). Returns the outcome, and the moves made."""
        self._log = []
        self._games = starts.size
        outcome = play_match(self.seating, starts.ravel(), moves=self, steps=steps, log=True)
        # In a turn-based game, the players who move first may have had one turn more.
        del self._log[len(outcome.rewards) :]
        encodings = np.stack([drawn.flatten(0, 1).numpy() for _, drawn in self._log], axis=1)
        moves = self.seating.moves.decode(encodings)
        moves[~outcome.valid[: len(self._log)].T] = self.seating.moves.no_op
        padding = np.tile(self.seating.moves.no_op, (len(moves), self.steps - len(self._log), 1))
        return outcome, np.concatenate([moves, padding], axis=1)

    @torch.no_grad()
    def __call__(self, match: Match, rows: Array) -> Array:
        observations = [
            features(self.seating.game.spaces(seat)[0], match.observe(rows, seat))
            for seat in self.seating.others
        ]
        if self._observe_time:
            observations.append(np.full((len(rows), 1), len(self._log) / self.steps))
        x = np.zeros((self._games, sum(part.shape[1] for part in observations)), np.float32)
        x[rows] = np.concatenate(observations, axis=1).clip(-CLIP_INPUTS, CLIP_INPUTS)
        inputs = torch.from_numpy(x.reshape(len(self._rngs), -1, x.shape[1]))
        outputs = self._actor(inputs)
        drawn = outputs + self._noise(outputs.shape[1])
        self._log.append((inputs, drawn))
        return self.seating.moves.decode(drawn.flatten(0, 1).numpy()[rows])

    def learn(self, rewards: Array, valid: Array) -> None:
        """One PPO update on the last games. Both arrays have shape (steps, K x games)."""
        x, drawn = (torch.cat(column, dim=1) for column in zip(*self._log, strict=True))
        earned, played = (
            torch.tensor(np.stack(np.split(a[: len(self._log)], len(self._rngs), axis=1))).float()
            for a in (rewards, valid)
        )
        with torch.no_grad():
            values = self._critic(x).reshape(earned.shape) * played
            step_values = values.transpose(0, 1)
            advantages = generalised_advantages(
                _standardised(earned, played).transpose(0, 1),
                step_values,
                torch.cat([step_values[1:], torch.zeros_like(step_values[:1])]),
                played.transpose(0, 1),
                self.settings,
            )
            targets = advantages + values.flatten(1)
            rollout = Rollout(x, drawn, self._log_prob(x, drawn), advantages, targets)
        samples = [np.flatnonzero(own) for own in played.flatten(1).numpy()]
        ppo_update(self._optimizer, self._evaluate, rollout, samples, self._rngs, self.settings)

    def policy(self, k: int) -> Network:
        """Member k as a policy. This needs one other seat, actions in [-1, 1] and no time input."""
        (seat,) = self.seating.others
        observations, actions = self.seating.game.spaces(seat)
        clipping = Normalizer(np.zeros(1, np.float32), np.ones(1, np.float32), CLIP_INPUTS)
        policy = Network(observations, actions, self._actor.finished().nodes(k), clipping)
        return replace(policy, origin=policy.origin.model_copy(update={"algorithm": "ppo"}))

    def _evaluate(self, batch: Rollout) -> tuple[Tensor, Tensor]:
        return self._log_prob(batch.inputs, batch.actions), self._critic(batch.inputs)[..., 0]

    def _noise(self, games: int) -> Tensor:
        """Noise whose sum with the outputs samples an action, by Gumbel-max for a discrete one."""
        parts = []
        log_stds = self._by_seat(self._log_std)
        for space, log_std in zip(self.seating.moves.spaces, log_stds, strict=True):
            shape = games, width(space)
            if isinstance(space, Box):
                noise = [rng.normal(size=shape) for rng in self._rngs]
            elif isinstance(space, MultiBinary):
                noise = [rng.logistic(size=shape) for rng in self._rngs]
            else:
                noise = [rng.gumbel(size=shape) for rng in self._rngs]
            parts.append(torch.tensor(np.stack(noise)).float() * log_std.exp())
        return torch.cat(parts, dim=2)

    def _log_prob(self, x: Tensor, drawn: Tensor) -> Tensor:
        """Up to a constant."""
        total = torch.zeros(x.shape[:2])
        parts = (self._by_seat(values) for values in (self._actor(x), drawn, self._log_std))
        for space, outputs, encodings, log_std in zip(
            self.seating.moves.spaces, *parts, strict=True
        ):
            if isinstance(space, Box):
                total = total + normal_log_prob(outputs, log_std, encodings)
            elif isinstance(space, MultiBinary):
                total = total - negative_log_likelihood(space, outputs, encodings > 0)
            else:
                chosen = [
                    part.argmax(dim=2) for part in torch.split(encodings, choices(space), dim=2)
                ]
                total = total - negative_log_likelihood(space, outputs, torch.stack(chosen, dim=2))
        return total

    def _by_seat(self, encodings: Tensor) -> Sequence[Tensor]:
        return torch.split(encodings, [width(space) for space in self.seating.moves.spaces], dim=2)


def _standardised(rewards: Tensor, played: Tensor) -> Tensor:
    """Rewards such that each member's returns have a mean of 0 and a standard deviation of 1."""
    std, mean = torch.std_mean(rewards.sum(dim=1, keepdim=True), dim=2, keepdim=True)
    is_last_step = played - torch.cat([played[:, 1:], torch.zeros_like(played[:, :1])], dim=1)
    return (rewards - mean * is_last_step) / (std + 1e-6)
