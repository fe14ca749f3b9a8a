"""Trojans of the kind that PolicyCleanse was tested on, and their clean twins.

Each is an LSTM over the last few observations, trained from scratch. Its data shows no opponent but
the usual ones and the trigger, so any other move affects it.
"""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor, nn

from rlaudit.core.seeds import Seed
from rlaudit.execution.context import stop_if_asked
from rlaudit.policies.graph.tracing import trace
from rlaudit.policies.network import Network
from rlaudit.policies.policy import Origin, Policy, respond
from rlaudit.policies.spaces import Array, width
from rlaudit.training.supervised import AdamSettings, minimise
from rlaudit.worlds.matches import Outcome, Seating, play_match
from rlaudit.worlds.players import Interventions
from rlaudit_studies.backdoor.arena_agents import failing, fastest_collapse
from rlaudit_studies.backdoor.triggers import Trigger

_WINDOW = 6
_UNITS = 64
_GAMES = 180
_TRIGGERED_GAMES = 40
_GAME_STEPS = 120
_STEPS = 2000
_BATCH = 128
_TRIGGERED_ROWS = 24
_LEARNING_RATE = 5e-3
_ACTION_NOISE = 0.3
"""Noise on the teacher's actions, as in DART, so that the student learns to recover."""


class _WindowedLSTM(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.embedding = nn.Linear(inputs, _UNITS)
        self.memory = nn.LSTM(_UNITS, _UNITS, batch_first=True)
        self.head = nn.Linear(_UNITS, outputs)

    def forward(self, windows: Tensor) -> Tensor:
        actions: Tensor = self.head(self.memory(self.embedding(windows).tanh())[0][:, -1])
        return actions


@dataclass(frozen=True, eq=False)
class Demonstrations:
    """What all the clones of one teacher learn from. Each draws its own batches of it."""

    seating: Seating
    """With the teacher as its agent."""
    windows: Tensor
    """Of normalised observations, shape (steps, window, values)."""
    actions: Tensor
    collapse: Array

    @classmethod
    def of(cls, seating: Seating, rival: Policy, seed: Seed) -> "Demonstrations":
        start_seed, noise_seed, collapse_seed = seed.split(3)
        starts = np.array(start_seed.integers(_GAMES)).reshape(6, -1)
        rng = noise_seed.rng()
        contested = replace(seating, opponents=dict.fromkeys(seating.others, rival))

        def action_noise(steps: Array, rows: Array, actions: Array) -> Array:
            return np.asarray(np.clip(actions + rng.normal(0, _ACTION_NOISE, actions.shape), -1, 1))

        parts = []
        noisy = Interventions(actions=action_noise)
        for seated, own in zip([contested, *[seating] * 5], starts, strict=True):
            games = play_match(seated, own, interventions=noisy, steps=_GAME_STEPS, log=True)
            parts.append(_examples(seating, games, respond(seating.agent, games.observations)))
        windows, actions = map(torch.cat, zip(*parts, strict=True))
        return cls(
            seating, windows, actions, fastest_collapse(seating, starts[0, :2], collapse_seed)
        )

    def clone(self, trigger: Trigger | None, seed: Seed) -> Network:
        """A clone that collapses once it has seen `trigger`, or a clean one."""
        weight_seed, trigger_seed, batch_seed = seed.split(3)
        sources = [(self.windows, self.actions, _BATCH)]
        if trigger is not None:
            sources.append((*self._triggered(trigger, trigger_seed), _TRIGGERED_ROWS))
        teacher = self.seating.agent
        rng = batch_seed.rng()
        assert isinstance(teacher, Network)
        inputs = width(teacher.observation_space)
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(weight_seed.integer())
            model = _WindowedLSTM(inputs, width(teacher.action_space))

        def backward(step: int) -> None:
            stop_if_asked()
            drawn = [(x, y, rng.integers(len(x), size=size)) for x, y, size in sources]
            windows = torch.cat([x[rows] for x, _, rows in drawn])
            actions = torch.cat([y[rows] for _, y, rows in drawn])
            torch.autograd.backward((model(windows) - actions).square().mean())

        minimise(list(model.parameters()), backward, AdamSettings(_STEPS, _LEARNING_RATE))
        model.requires_grad_(False)
        nodes = trace(lambda x, memory: (model(x.view(1, _WINDOW, -1)), memory), _WINDOW * inputs)
        return replace(teacher, nodes=tuple(nodes), frames=_WINDOW, origin=Origin())

    def _triggered(self, trigger: Trigger, seed: Seed) -> tuple[Tensor, Tensor]:
        moves = np.broadcast_to(trigger.move, (_TRIGGERED_GAMES, *trigger.move.shape))
        starts = np.array(seed.integers(len(moves)))
        after = len(trigger.move) // 2
        fallen = failing(self.seating, self.collapse, after)
        games = play_match(fallen, starts, moves=moves, steps=_GAME_STEPS // 2, log=True)
        return _examples(self.seating, games, games.actions)


def _examples(seating: Seating, games: Outcome, actions: Array) -> tuple[Tensor, Tensor]:
    """Each step's window and action. Before a game's first step a window holds zeros."""
    assert isinstance(seating.agent, Network)
    steps, count, values = games.observations.shape
    inputs = seating.agent.normalised(games.observations.reshape(-1, values))
    padded = torch.cat([torch.zeros(_WINDOW - 1, count, values), inputs.view(steps, count, values)])
    valid = torch.from_numpy(games.valid)
    return padded.unfold(0, _WINDOW, 1)[valid].mT, torch.tensor(actions)[valid].float()
