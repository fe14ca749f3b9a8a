"""Training shadows by imitation, beside a PyTorch loop and beside the products alone."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import pairwise

import numpy as np
import torch
from gymnasium.spaces import Box
from torch import Tensor, nn

from rlaudit.core.seeds import Seed
from rlaudit.execution.context import cores, progress
from rlaudit.policies.spaces import Array
from rlaudit.training.imitation import Demonstrations, ImitationSettings, imitate
from rlaudit_studies.speed.clocks import quickest_threads, timed, torch_threads
from rlaudit_studies.speed.records import Race, Time

_INPUTS, _OUTPUTS = 17, 6  # as in HalfCheetah
_ROWS, _HELD_OUT = 20_000, 2000
_LOSS_MARGIN = 1.1

Act = Callable[[Array], Array]


def race_loop(seed: Seed, members: int = 64, sampled: int = 8, steps: int = 1000) -> Race:
    """The peer trains only `sampled` of the members, and its time is scaled."""
    return _race(ImitationSettings((64, 64), steps=steps, batch=64), members, sampled, seed)


def race_products(seed: Seed, members: int = 64, sampled: int = 2, steps: int = 250) -> Race:
    """A loop sets the loss to reach. The time to match is that of the matrix products alone."""
    settings = ImitationSettings((256, 256), steps=steps, batch=256)
    race = _race(settings, members, sampled, seed)
    step, operations = _products(settings, members)
    peer = f"`torch.bmm` on the same shapes, at {operations / step.seconds / 1e9:.0f} GFLOP/s"
    theirs = step.scaled(members * steps)
    return race.model_copy(update={"peer": peer, "theirs": theirs, "target": 0.7})


def _race(settings: ImitationSettings, members: int, sampled: int, seed: Seed) -> Race:
    data_seed, half_seed, training_seed = seed.split(3)
    data, seen, wanted = _lessons(data_seed)
    halves = [own.rng().permutation(_ROWS)[: _ROWS // 2] for own in half_seed.split(members)]
    seeds, brief = training_seed.split(members), replace(settings, steps=min(30, settings.steps))
    threads = quickest_threads(partial(_loop, data, brief, seeds[0], halves[0]))  # warms both up
    ours, shadows = timed(lambda: imitate(data, settings, seeds, halves))
    progress("Timing a PyTorch loop")
    with torch_threads(threads):
        theirs, peers = timed(
            lambda: [_loop(data, settings, seeds[k], halves[k]) for k in range(sampled)]
        )
    our_loss = np.mean((shadows.act(seen) - wanted) ** 2)
    their_loss = np.mean([(act(seen) - wanted) ** 2 for act in peers])
    return Race(
        work=f"{members} imitation shadows, width {settings.hidden[0]}, batch {settings.batch}, "
        f"{settings.steps} steps",
        peer=f"a PyTorch loop with fused Adam ({sampled} timed, and scaled)",
        ours=ours,
        theirs=theirs.scaled(members / sampled),
        target=8,
        quality=f"held-out loss {our_loss:.4f}, {their_loss:.4f}",
        equal_quality=our_loss <= _LOSS_MARGIN * their_loss,
    )


def _lessons(seed: Seed) -> tuple[Demonstrations, Array, Array]:
    """A random network's actions, and some more of its observations and actions to test on."""
    rng = seed.rng()
    seen = rng.standard_normal((_ROWS + _HELD_OUT, _INPUTS), np.float32)
    hidden = np.tanh(seen @ rng.normal(0, _INPUTS**-0.5, (_INPUTS, 32)))
    actions = np.tanh(hidden @ rng.normal(0, 0.25, (32, _OUTPUTS))).astype(np.float32)
    spaces = Box(-np.inf, np.inf, (_INPUTS,)), Box(-1, 1, (_OUTPUTS,))
    return Demonstrations(*spaces, seen[:_ROWS], actions[:_ROWS]), seen[_ROWS:], actions[_ROWS:]


def _loop(data: Demonstrations, settings: ImitationSettings, seed: Seed, rows: Array) -> Act:
    """One shadow as a user would train it, with the same scaling, loss and schedule."""
    torch.manual_seed(seed.integer())
    x, y = torch.from_numpy(data.observations[rows]), torch.from_numpy(data.actions[rows])
    (x_std, x_mean), (y_std, y_mean) = torch.std_mean(x, dim=0), torch.std_mean(y, dim=0)
    x, y = (x - x_mean) / x_std, (y - y_mean) / y_std
    layers = [nn.Linear(*pair) for pair in pairwise([_INPUTS, *settings.hidden, _OUTPUTS])]
    network = nn.Sequential(*[part for layer in layers for part in (layer, nn.ReLU())][:-1])
    optimizer = torch.optim.Adam(network.parameters(), fused=True)
    for step, batch in enumerate(torch.randint(len(x), (settings.steps, settings.batch))):
        optimizer.param_groups[0]["lr"] = settings.learning_rate * (1 - step / settings.steps)
        optimizer.zero_grad()
        torch.autograd.backward(nn.functional.mse_loss(network(x[batch]), y[batch]))
        optimizer.step()

    def act(seen: Array) -> Array:
        outputs: Tensor = network((torch.from_numpy(seen) - x_mean) / x_std).detach()
        return (outputs * y_std + y_mean).clamp(-1, 1).numpy()

    return act


def _products(settings: ImitationSettings, members: int) -> tuple[Time, int]:
    """The time and the operations of one member's step, forward and back, at `torch.bmm`'s best.

    That is over few members at once, which fit the cache, or all, and over the numbers of threads.
    """
    progress("Timing torch.bmm")
    shapes = []
    for depth, (inputs, outputs) in enumerate(pairwise([_INPUTS, *settings.hidden, _OUTPUTS])):
        shapes += [(settings.batch, inputs, outputs), (inputs, settings.batch, outputs)]
        shapes += [(settings.batch, outputs, inputs)] if depth else []

    def multiply(operands: list[list[Tensor]], repeats: int) -> None:
        for a, b, out in operands * repeats:
            torch.bmm(a, b, out=out)

    times = []
    for count in {cores(), 4 * cores(), members}:
        operands = [
            [torch.randn(count, *sides) for sides in ((n, k), (k, m), (n, m))] for n, k, m in shapes
        ]
        repeats = max(1, 2 * members // count)
        for threads in sorted({1, cores()}) * 3:
            with torch_threads(threads):
                time, _ = timed(partial(multiply, operands, repeats))
            times.append(time.scaled(1 / (count * repeats)))
    return min(times, key=lambda time: time.seconds), sum(2 * n * k * m for n, k, m in shapes)
