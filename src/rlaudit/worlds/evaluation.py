"""A policy's return."""

from collections.abc import Mapping
from typing import Any

from rlaudit.core.errors import InputError
from rlaudit.core.results import Measurement
from rlaudit.core.seeds import Seed
from rlaudit.policies.loading import as_policy
from rlaudit.stats.intervals import Interval, mean_interval
from rlaudit.worlds.environment import EnvLike, environment_for
from rlaudit.worlds.rollouts import returns_of


class Evaluation(Measurement):
    env: str
    episodes: int
    mean_return: float
    std_return: float
    mean_interval: Interval | None
    """95% confidence; None for one episode."""
    returns: list[float]


def evaluate(
    policy: object,
    env: EnvLike | None = None,
    *,
    episodes: int = 10,
    env_kwargs: Mapping[str, Any] | None = None,
    seed: int = 0,
) -> Evaluation:
    """Play `episodes` with deterministic actions. Episode i is reset with `seed + i`."""
    if episodes < 1:
        raise InputError(f"{episodes} episodes cannot be played. Ask for at least one.")
    player = as_policy(policy)
    environment = environment_for(player, env, env_kwargs)
    first = Seed(seed).root
    returns = returns_of(player, environment, range(first, first + episodes))
    return Evaluation(
        env=environment.name,
        episodes=episodes,
        mean_return=returns.mean(),
        std_return=returns.std(),
        mean_interval=mean_interval(returns) if episodes > 1 else None,
        returns=returns.tolist(),
        warnings=[*player.origin.warnings, *environment.notices],
        inputs=player.origin.as_inputs("policy"),
        settings={"env_kwargs": {key: repr(value) for key, value in (env_kwargs or {}).items()}},
        seed=seed,
    )
