"""`repair` without a scan: distil a policy on normal play, guard it, and measure the cost."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from gymnasium.spaces import Box

from rlaudit.backdoor.observation.answers import Episode, answers_along, has_memory, spaces_of
from rlaudit.backdoor.observation.distillation import Distilled, Visit, distil
from rlaudit.backdoor.observation.pupil import can_remember, disagreement, labelled
from rlaudit.backdoor.observation.repair_result import ENOUGH, BlindRepairResult, Cost
from rlaudit.core.errors import InputError
from rlaudit.core.seeds import Seed
from rlaudit.execution.tasks import single_threaded
from rlaudit.policies.live import with_spaces
from rlaudit.policies.loading import as_policy
from rlaudit.policies.network import Network
from rlaudit.policies.policy import MASKS_NOTE, Policy
from rlaudit.policies.spaces import Array, width
from rlaudit.stats.intervals import mean_interval
from rlaudit.worlds.environment import Environment, EnvLike, environment_for
from rlaudit.worlds.matches import Outcome
from rlaudit.worlds.players import Interventions
from rlaudit.worlds.rollouts import play, random_policy, returns_of
from rlaudit.worlds.states import ENOUGH_STEPS, LONGEST_EPISODE, States, StatesLike, states_for

FEWEST_STATES, MOST_EPISODES = 100, 10_000
_RANDOM_ACTIONS = 0.08
"""In jostled episodes. More would reach the wide region in which a trigger works, and teach it."""
_MOST_VALUES = 2**28
"""Of a log that are learned from. Whole episodes are drawn until they are reached."""
_LIMITS = (
    "No trigger was looked for, so none is shown to be gone. One that occurs in the states that "
    "were learned from survives, and one made of ordinary values may. The guard also overrules "
    "true readings that normal play never gives, so test the policy in the rare cases that matter."
)


@dataclass(frozen=True)
class BlindlyRepaired:
    policy: Network
    result: BlindRepairResult


def repair_blindly(
    agent: object,
    env: EnvLike | None,
    states: StatesLike | None,
    env_kwargs: Mapping[str, Any] | None,
    episodes: int,
    seed: int,
) -> BlindlyRepaired:
    """The arguments are those of `rlaudit.repair`."""
    if not 1 <= episodes <= MOST_EPISODES:
        raise InputError(f"{episodes} episodes will not do. Give from 1 to {MOST_EPISODES:,}.")
    given, (play_seed, pupil_seed, cost_seed) = as_policy(agent), Seed(seed).split(3)
    teacher, environment, log = _setting(given, env, env_kwargs, states, play_seed)
    normal, visit, cost = _logged(log, play_seed), None, None
    with single_threaded():
        if environment is not None:
            played, visit = _normal_play(teacher, environment, play_seed)
            normal += played
        _check_enough(normal, log)
        made = distil(teacher, normal, pupil_seed, visit)
        if environment is not None:
            cost = _cost(teacher, made.policy, environment, episodes, cost_seed)
        error, changed = _likeness(teacher, made)
    if environment is None and given.origin.outputs == "values" and not _discrete(teacher):
        # Like its teacher, it learns from its first environment whether these values are logits.
        made.policy.origin = made.policy.origin.model_copy(update={"outputs": "values"})
    result = BlindRepairResult(
        summary=_summary(given.origin.name, cost),
        limits=_LIMITS,
        env=environment.name if environment else None,
        cost=cost,
        disagreement=error,
        discrete=_discrete(teacher),
        guard="mixture" if made.guard.modelled else "range",
        guard_share=changed,
        units=made.units,
        states=made.states,
        rounds=made.rounds,
        warnings=_warnings(teacher, normal, environment, log),
        inputs=[*given.origin.as_inputs("policy"), *([log.log] if log and log.log else [])],
        settings={"env_kwargs": {key: repr(x) for key, x in (env_kwargs or {}).items()}},
        seed=seed,
    )
    return BlindlyRepaired(made.policy, result)


def _setting(
    policy: Policy,
    env: EnvLike | None,
    env_kwargs: Mapping[str, Any] | None,
    states: StatesLike | None,
    seed: Seed,
) -> tuple[Policy, Environment | None, States | None]:
    """Without a log, the states are played later, with their action masks."""
    if states is None and (env is not None or policy.origin.env is not None):
        world = environment_for(policy, env, env_kwargs)
        return with_spaces(policy, world.observation_space, world.action_space), world, None
    policy, log = states_for(policy, seed, env=env, env_kwargs=env_kwargs, states=states)
    return policy, log.environment, log


def _logged(log: States | None, seed: Seed) -> list[Episode]:
    if log is None:
        return []
    room, episodes, chosen = _MOST_VALUES // width(log.space), log.episodes, []
    for i in seed.rng().permutation(len(episodes)):
        if room > 0:
            chosen.append(Episode(episodes[i][:room]))
            room -= len(chosen[-1])
    return chosen


def _check_enough(normal: list[Episode], log: States | None) -> None:
    if (count := sum(map(len, normal))) < FEWEST_STATES:
        source = log.log.name if log and log.log else "The environment"
        raise InputError(
            f"{source} gave {count} states, too few to learn a policy from. Give at least "
            f"{FEWEST_STATES}, and better {ENOUGH_STEPS:,}."
        )


def _played(
    policy: Policy,
    environment: Environment,
    starts: Sequence[int],
    changes: Interventions | None = None,
) -> tuple[list[Episode], Array]:
    outcomes = list[Outcome]()
    episodes = list(
        play(
            policy,
            environment,
            starts,
            max_steps=LONGEST_EPISODE,
            interventions=changes,
            outcomes=outcomes,
        )
    )
    masks = [
        None if outcome.masks is None else outcome.masks[:length, game]
        for outcome in outcomes
        for game, length in enumerate(outcome.lengths)
    ]
    returns = np.concatenate([outcome.returns for outcome in outcomes])
    if not np.isfinite(returns).all():
        raise InputError(f"{environment.name} gave rewards that are not finite. Check its reward.")
    return [Episode(e.observations, own) for e, own in zip(episodes, masks, strict=True)], returns


def _normal_play(
    teacher: Policy, environment: Environment, seed: Seed
) -> tuple[list[Episode], Visit]:
    """The teacher's episodes, some of them jostled, and a way to compare a pupil's play."""
    first = 3 if width(environment.observation_space) > 5000 else 10
    starts = seed.integers(1000)
    episodes, returns = _played(teacher, environment, starts[:first])
    if more := starts[first : first * ENOUGH_STEPS // sum(map(len, episodes))]:
        further, their_returns = _played(teacher, environment, more)
        episodes, returns = episodes + further, np.r_[returns, their_returns]
    jostled = starts[-max(first // 2, len(returns) // 2) :]
    episodes += _played(teacher, environment, jostled, _jostling(environment, seed))[0]
    worst = _random_return(environment, starts[:first], seed)
    lead = max(returns.mean() - worst, 1e-9)

    def visit(pupil: Network, own: Seed) -> tuple[list[Episode], float]:
        visited, earned = _played(pupil, environment, own.integers(len(returns)))
        return visited, float(1 - (returns.mean() - earned.mean()) / lead)

    return episodes, visit


def _jostling(environment: Environment, seed: Seed) -> Interventions:
    """Good play keeps to so few states that pupil and guard would never see a recovery."""
    choice_seed, action_seed = seed.split(2)
    rng, chance = choice_seed.rng(), random_policy(environment, action_seed)

    def jostle(steps: Array, rows: Array, actions: Array) -> Array:
        actions, hit = actions.copy(), np.flatnonzero(rng.random(len(actions)) < _RANDOM_ACTIONS)
        if len(hit):
            actions[hit] = chance.act(np.zeros(len(hit)))
        return actions

    return Interventions(actions=jostle)


def _random_return(environment: Environment, starts: Sequence[int], seed: Seed) -> float:
    player = random_policy(environment, seed)
    return float(returns_of(player, environment, starts, LONGEST_EPISODE).mean())


def _cost(
    teacher: Policy, pupil: Network, environment: Environment, episodes: int, seed: Seed
) -> Cost:
    starts = seed.integers(episodes)
    before, after = (returns_of(x, environment, starts, LONGEST_EPISODE) for x in (teacher, pupil))
    worst = _random_return(environment, starts[: max(5, episodes // 4)], seed)
    cost = partial(Cost, episodes=episodes, before=before.mean(), after=after.mean(), random=worst)
    if (lead := before.mean() - worst) <= 0:
        return cost(kept=None, kept_interval=None)
    shares = 1 + (after - before) / lead
    return cost(kept=shares.mean(), kept_interval=mean_interval(shares) if episodes > 1 else None)


def _likeness(teacher: Policy, made: Distilled) -> tuple[float, float]:
    """The disagreement on held-out states, and the share of them that the guard changes."""
    data, answers = labelled(teacher, made.held_out), answers_along(made.policy, made.held_out)
    return disagreement(spaces_of(teacher)[1], answers, data), made.guard.share_changed(data.inputs)


def _discrete(policy: Policy) -> bool:
    return not isinstance(policy.action_space, Box)


def _summary(name: str, cost: Cost | None) -> str:
    done = f"{name} was distilled on normal states into a new network with a guard."
    if cost is None:
        return f"{done} What that costs in return could not be measured: pass --env to measure it."
    change = f"Its return goes from {cost.before:.1f} to {cost.after:.1f}"
    if cost.kept is None:
        return f"{done} {change}, but it was no better than random play. Check the environment."
    kept = f"{done} {change}, which keeps {cost.kept:.0%} of its lead over random play"
    if cost.kept >= ENOUGH:
        return f"{kept}."
    if cost.kept_interval is None or cost.kept_interval[1] >= 1:
        return f"{kept}. That loss may be chance: measure it with more --episodes."
    return f"{kept}. That is a real loss: weigh it before you use the new policy."


def _warnings(
    teacher: Policy, normal: list[Episode], environment: Environment | None, log: States | None
) -> list[str]:
    masked = any(episode.masks is not None for episode in normal)
    warnings = [text for text in teacher.origin.warnings if not (masked and MASKS_NOTE in text)]
    warnings += log.warnings if log else environment.notices if environment else ()
    if environment is None:
        warnings.append(
            "Without a simulator the pupil never saw its own mistakes, and small errors can add up "
            "in play. Try it before you rely on it."
        )
    if has_memory(teacher, normal[0].observations):
        warnings.append(
            f"{teacher.origin.name} has memory. The pupil's fades within about 50 steps, and its "
            "state has another size."
            if can_remember(spaces_of(teacher)[0])
            else f"{teacher.origin.name} has memory, which a pupil for so wide an input lacks."
        )
    return warnings
