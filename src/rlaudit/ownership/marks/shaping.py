"""Shaping a watermark: moving its energy to the actions where it costs the least return.

A robot's motion shows a watermark about equally well in each action, but the loss of return differs
between actions by orders of magnitude. The loss is measured with trial codes, before any slot's
code exists, and the result is stored in the basis, so the commitment covers it.
"""

import math
from dataclasses import dataclass, replace

import numpy as np

from rlaudit.core.seeds import Seed
from rlaudit.execution.tasks import run_all
from rlaudit.ownership.marks.basis import Basis
from rlaudit.ownership.marks.head import Head
from rlaudit.ownership.marks.key import Design
from rlaudit.ownership.marks.noninferiority import Comparison
from rlaudit.policies.spaces import Array
from rlaudit.worlds.disturbance import Rollouts, roll_out_from
from rlaudit.worlds.environment import Environment

TRIAL_CODES = 6
EPISODES_PER_CODE = 2
"""Each action's cost is measured with this many codes, and this many episodes for each."""
TRIAL_SCALE = 2.0
"""A trial code puts all the energy of a watermark at this scale into one action."""
NEGLIGIBLE_COST = 0.005
"""It is added to each cost, so that actions which all cost less get about the same weight."""
MAX_WEIGHT = 2.0
"""No action moves by more than this multiple of the strength, however little it seems to cost."""


def shaped(design: Design, environment: Environment, seed: Seed) -> Design:
    """The design of a continuous policy, with each action's share of the watermark reweighted."""
    head = design.head
    basis = design.bases["behaviour"]
    actions = range(len(basis.sizes))
    if len(actions) == 1:
        return design
    start_seed, code_seed = seed.split(2)
    starts = start_seed.integers(TRIAL_CODES * EPISODES_PER_CODE)
    unmarked = roll_out_from(head.network, environment, starts)
    trials = _CostTrials(head, basis, environment, starts, unmarked, code_seed)
    costs = run_all(trials.cost, actions, "Measuring the cost of each action", threads=False)
    variances = head.actions(head.scores_and_features(design.states)[0]).var(axis=0)
    sizes = basis.sizes * action_weights(np.array(costs), variances)
    return replace(design, bases={"behaviour": replace(basis, sizes=sizes)})


def action_weights(costs: Array, variances: Array) -> Array:
    """Factors that make all actions cost about the same, and do not enlarge their total change.

    A cost grows about as the square of the factor. `variances` are those of the unmarked actions.
    """
    weights = 1 / np.sqrt(costs + NEGLIGIBLE_COST)
    # A few episodes give rough costs, so no action is allowed to differ much from a typical one.
    weights = (weights / np.exp(np.log(weights).mean())).clip(1 / MAX_WEIGHT, MAX_WEIGHT)
    total_change = np.sqrt(np.average(np.square(weights), weights=variances + 1e-30))
    return np.asarray(np.minimum(weights / total_change, MAX_WEIGHT))


@dataclass(frozen=True, eq=False)
class _CostTrials:
    head: Head
    basis: Basis
    environment: Environment
    starts: list[int]
    unmarked: Rollouts
    """The unmarked policy's episodes from `starts`."""
    seed: Seed

    def cost(self, action: int) -> float:
        """The root mean square of the relative change in return, with codes in this action alone.

        A gain counts like a loss, since the opposite code is as likely and would lose as much.
        """
        directions, actions = self.basis.shape
        rng = self.seed.rng()
        played = []
        for first in range(0, len(self.starts), EPISODES_PER_CODE):
            code = np.zeros(self.basis.shape)
            code[:, action] = TRIAL_SCALE * math.sqrt(actions) * rng.standard_normal(directions)
            copy = self.basis.embed(self.head, code).network
            starts = self.starts[first : first + EPISODES_PER_CODE]
            played.append(roll_out_from(copy, self.environment, starts))
        gains = Comparison(self.unmarked, sum(played[1:], played[0])).return_gains
        return float(np.sqrt(np.square(gains).mean()))
