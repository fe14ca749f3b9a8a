"""A policy's return."""

from dataclasses import replace
from typing import Any

import numpy as np

from rlaudit.core.errors import InputError
from rlaudit.core.results import Measurement
from rlaudit.core.seeds import Seed
from rlaudit.policies.loading import as_policy
from rlaudit.policies.policy import MASKS_NOTE, Policy
from rlaudit.settings.declaration import with_settings
from rlaudit.settings.evaluation import RANDOM_OPPONENT, EvaluateSettings
from rlaudit.stats.intervals import Interval, mean_interval
from rlaudit.worlds.environment import GameGivenError, environment_for
from rlaudit.worlds.matches import Outcome, Seating, play_batches, player_warnings
from rlaudit.worlds.petting_zoo import PettingZooGame
from rlaudit.worlds.rollouts import BATCH, MAX_EPISODE_STEPS, check_ended, random_policy, returns_of
from rlaudit.worlds.seating import GameLike, seat_players


class Evaluation(Measurement):
    env: str
    episodes: int
    mean_return: float
    std_return: float
    mean_interval: Interval | None
    """The mean's 95% confidence interval. None for one episode."""
    returns: list[float]


@with_settings(EvaluateSettings)
def evaluate(settings: EvaluateSettings) -> Evaluation:
    """Play a policy with deterministic actions, choosing only legal ones, and give its return."""
    agent = as_policy(settings.policy)
    first_seed = Seed(settings.seed).root
    seeds = range(first_seed, first_seed + settings.episodes)
    inputs = agent.origin.as_inputs("policy")
    outcomes: list[Outcome] = []
    game = settings.game
    recorded: dict[str, Any] = {
        "env_kwargs": {k: repr(v) for k, v in (settings.env_kwargs or {}).items()}
    }
    try:
        environment = (
            None if game is not None else environment_for(agent, settings.env, settings.env_kwargs)
        )
    except GameGivenError:
        environment = None
        game = settings.env
    if game is not None:
        seating = _seated(game, agent, settings)
        outcomes = play_batches(seating, np.array(seeds, np.uint64), batch=BATCH)
        returns = np.concatenate([outcome.returns for outcome in outcomes])
        name = seating.game.name
        notices = _game_notices(seating, outcomes)
        recorded["player"] = seating.game.players[seating.seat]
        for opponent_policy in list(seating.opponents.values())[:1]:
            inputs += opponent_policy.origin.as_inputs("opponent")
    elif environment is None or settings.player is not None or settings.opponent is not None:
        raise InputError("--player and --opponent are for games. Name one with --game.")
    else:
        returns = returns_of(agent, environment, seeds, outcomes=outcomes)
        name = environment.name
        notices = list(environment.notices)
    if outcomes[0].agent.masked and agent.origin.algorithm and not _trained_with_masks(agent):
        notices.append(f"{agent.origin.name} was restricted by the action masks of {name}.")
    return Evaluation(
        env=name,
        episodes=settings.episodes,
        mean_return=returns.mean(),
        std_return=returns.std(),
        mean_interval=mean_interval(returns) if settings.episodes > 1 else None,
        returns=returns.tolist(),
        warnings=[*player_warnings(outcomes), *notices],
        inputs=inputs,
        settings=recorded,
        seed=settings.seed,
    )


def _seated(game: GameLike, agent: Policy, settings: EvaluateSettings) -> Seating:
    opponent = settings.opponent
    opponent_policy = (
        None if opponent is None or opponent == RANDOM_OPPONENT else as_policy(opponent)
    )
    seating = seat_players(
        game, agent, settings.player, opponent_policy, settings=settings.env_kwargs
    )
    if isinstance(seating.game, PettingZooGame):
        seating.game.horizon = MAX_EPISODE_STEPS  # a return is that of a whole game
    if opponent != RANDOM_OPPONENT:
        return seating
    seeds = zip(seating.others, Seed(settings.seed).split(len(seating.others)), strict=True)
    random_opponents = {
        seat: random_policy(seating.game.spaces(seat)[1], own) for seat, own in seeds
    }
    return replace(seating, opponents=random_opponents)


def _game_notices(seating: Seating, outcomes: list[Outcome]) -> list[str]:
    if seating.game.horizon == MAX_EPISODE_STEPS:
        for outcome in outcomes:
            check_ended(outcome)
    idle = [seating.game.players[seat] for seat in seating.others if seat not in seating.opponents]
    fix = "The opponent does not fit." if seating.opponents else "Try --opponent random."
    return [f"{', '.join(idle)} stayed passive. {fix}"] if idle else []


def _trained_with_masks(agent: Policy) -> bool:
    return any(MASKS_NOTE in text for text in agent.origin.warnings)
