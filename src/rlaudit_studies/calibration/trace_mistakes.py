"""The mistakes with which a user may give `trace` an unchanged stolen copy."""

from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np
from gymnasium.spaces import Box
from scipy.signal import lfilter

from rlaudit.policies.graph.nodes import Node
from rlaudit.policies.live import LivePolicy
from rlaudit.policies.network import Network
from rlaudit.policies.policy import Origin, Policy
from rlaudit.policies.spaces import Array
from rlaudit.trajectories.trajectories import Trajectories, Trajectory

Edit = Callable[[Array], Array]
"""From an episode's observations or actions, shape (steps, columns), to the spoiled ones."""


def column_mistakes(values: Array, rng: np.random.Generator) -> dict[str, Edit]:
    """Mistakes that treat every step alike. `values` are typical of the columns."""
    width, mean, deviation = values.shape[1], values.mean(axis=0), values.std(axis=0) + 1e-6
    columns = np.arange(width)
    first, second = rng.choice(width, 2, replace=width < 2)
    chosen, swapped, shuffled = columns == first, columns.copy(), rng.permutation(width)
    swapped[[first, second]] = second, first
    return {
        "two swapped": lambda x: x[:, swapped],
        "in random order": lambda x: x[:, shuffled],
        "one missing": lambda x: np.where(chosen, 0, x),
        "one named twice": lambda x: np.where(chosen, x[:, [second]], x),
        "one with the wrong sign": lambda x: np.where(chosen, -x, x),
        "one in degrees": lambda x: np.where(chosen, np.degrees(x), x),
        "half of them scaled by 4": lambda x: np.where(columns < width / 2, 4 * x, x),
        "one offset": lambda x: x + 2 * deviation * chosen,
        "standardised": lambda x: (x - mean) / deviation,
    }


def spoiled_logs(
    log: Trajectories, continuous: bool, rng: np.random.Generator
) -> Iterator[tuple[str, list[Trajectory]]]:
    pairs = [(e.observations, e.actions.reshape(len(e), -1)) for e in log]
    observations, actions = (np.concatenate(x) for x in zip(*pairs, strict=True))
    half = observations.shape[1] // 2

    def smoothed(x: Array) -> Array:
        return np.asarray(lfilter([0.3], [1, -0.7], x - x[0], axis=0) + x[0])

    observation_edits = column_mistakes(observations, rng) | {
        "low-pass filtered": smoothed,
        "half of them 3 steps late": lambda x: np.c_[x[:, :half], np.roll(x[:, half:], 3, axis=0)],
        "noisy": lambda x: x + 0.3 * observations.std(axis=0) * rng.normal(size=x.shape),
    }
    for name, edit in observation_edits.items():
        yield f"log, observations {name}", [Trajectory(edit(x), a) for x, a in pairs]

    action_edits: dict[str, Edit] = {
        "1 step late": lambda a: np.roll(a, 1, axis=0),
        "12 steps early": lambda a: np.roll(a, -12, axis=0),
        "shuffled": rng.permutation,
    }
    if continuous:
        action_edits |= {
            "reordered, scaled and offset": lambda a: 14 * a[:, ::-1] + 3,
            "low-pass filtered": smoothed,
            "as increments": lambda a: np.diff(a, axis=0, prepend=0),
            "clipped": lambda a: a.clip(*np.quantile(actions, [0.2, 0.8], axis=0)),
        }
    else:
        action_edits["renumbered"] = lambda a: actions.max() - a
    for name, edit in action_edits.items():
        yield f"log, actions {name}", [Trajectory(x, edit(a)) for x, a in pairs]

    def at_rate(rate: float) -> Callable[[int], Array]:
        return lambda steps: (np.arange(int(steps * rate)) / rate).astype(int)

    row_choices: dict[str, Callable[[int], Array]] = {
        **{f"at {rate:g} times the rate": at_rate(rate) for rate in (0.2, 0.5, 2.4, 10)},
        "with a fifth of its rows dropped": lambda n: np.flatnonzero(rng.random(n) > 0.2),
        "with shuffled rows": rng.permutation,
        "starting in mid-episode": lambda n: np.arange(n // 2, n),
    }
    for name, choose in row_choices.items():
        chosen = [(x, a, choose(len(a))) for x, a in pairs]
        yield f"log {name}", [Trajectory(x[rows], a[rows]) for x, a, rows in chosen]
    yield "log without episode boundaries", [Trajectory(observations, actions)]


def black_box(policy: Policy, inputs: Edit = np.asarray, outputs: Edit = np.asarray) -> Policy:
    """`policy` as something that can only be queried, with these edits around it."""

    def step(observations: Array, state: Array | None) -> tuple[Array, Array]:
        actions, state = policy.step(inputs(observations), state)
        return outputs(actions), state

    return LivePolicy(step, Origin(), policy.observation_space, policy.action_space)


def spoiled_policies(
    copy: Network, observations: Array, rng: np.random.Generator
) -> Iterator[tuple[str, Policy]]:
    for name, edit in column_mistakes(observations, rng).items():
        yield f"queries, observations {name}", black_box(copy, inputs=edit)
    if isinstance(copy.action_space, Box):
        yield (
            "queries, actions reordered and scaled",
            black_box(copy, outputs=lambda a: a[:, ::-1] / 4),
        )
        yield "queries, actions squashed", black_box(copy, outputs=np.tanh)
    else:
        yield "queries, actions renumbered", black_box(copy, outputs=lambda a: 1 - a)
    if copy.recurrent:
        yield (
            "queries without memory",
            LivePolicy(
                lambda x, _: (copy.act(x), np.zeros((len(x), 0))),
                Origin(),
                copy.observation_space,
                copy.action_space,
            ),
        )
    usual = copy.hidden_layers()[1]
    other = Node("tanh" if usual != "tanh" else "relu")
    nodes = tuple(other if node.op == usual else node for node in copy.nodes)
    misread = {
        "the wrong activation": replace(copy, nodes=nodes),
        "no normaliser": replace(copy, normalizer=None),
    }
    for name, network in misread.items():
        yield f"file with {name}", network
        yield f"queries with {name}", black_box(network)
