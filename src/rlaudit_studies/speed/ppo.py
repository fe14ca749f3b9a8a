"""Training references on CartPole, beside Stable-Baselines3.

Each side has a schedule of 100,000 steps. After each of its updates a policy plays the same
episodes, off the clock, and it is done as soon as their mean return reaches the goal.
"""

from collections.abc import Sequence
from typing import Any

from rlaudit.core.seeds import Seed
from rlaudit.execution.context import progress
from rlaudit.execution.tasks import run_all, running
from rlaudit.ownership.fingerprint.references import ppo_recipe
from rlaudit.policies.loading import as_policy
from rlaudit.policies.policy import Policy
from rlaudit.settings.ownership import ReferenceSettings
from rlaudit.training.ppo import VECTORISED_BLOCK
from rlaudit.training.ppo_learner import PPOSettings
from rlaudit.worlds.environment import open_environment
from rlaudit.worlds.rollouts import returns_of
from rlaudit_studies.early_stopping import train_until
from rlaudit_studies.speed.clocks import quickest_threads, timed, torch_threads
from rlaudit_studies.speed.records import Race, Time

_ENV, _EPISODES = "CartPole-v1", 20
_ZOO_ENVS = 8
_ZOO: dict[str, Any] = {
    "n_steps": 32,
    "batch_size": 256,
    "n_epochs": 20,
    "gamma": 0.98,
    "gae_lambda": 0.8,
    "learning_rate": lambda remaining: 1e-3 * remaining,
    "clip_range": lambda remaining: 0.2 * remaining,
}
"""RL Baselines3 Zoo's settings for PPO on CartPole-v1."""
_TUNED = PPOSettings(
    ReferenceSettings.reference_steps,
    envs=32,
    rollout=8,
    epochs=2,
    minibatches=1,
    learning_rate=1e-2,
)
"""Ours for this one task, with as many steps between updates as the Zoo's."""


def race_ppo(seed: Seed, members: int = 32, sampled: int = 4, goal: float = 475) -> list[Race]:
    """With the recipe that references get, and with settings for CartPole, as the peer has.

    The peer trains only `sampled` of the members, and its time is scaled.
    """
    our_seed, their_seed, episode_seed = seed.split(3)
    judge, races = _Judge(episode_seed.integers(_EPISODES), goal), []
    threads = quickest_threads(lambda: _model(0).learn(512))
    with torch_threads(threads):
        runs = [_theirs(own, judge) for own in their_seed.integers(sampled)]
    times, their_returns = zip(*runs, strict=True)
    seconds = sorted(time.seconds for time in times)
    usual = ppo_recipe(judge.environment, ReferenceSettings.reference_steps)
    for name, recipe in (("the references' recipe", usual), ("settings for CartPole", _TUNED)):
        ours, our_returns = _ours(recipe, our_seed.split(members), judge)
        races.append(
            Race(
                work=f"{members} PPO policies on CartPole to a return of {goal:g}, by {name}",
                peer=f"Stable-Baselines3, one after another ({sampled} timed, at {seconds[0]:.1f} "
                f"to {seconds[-1]:.1f} s each, and scaled)",
                ours=ours,
                theirs=sum(times[1:], times[0]).scaled(members / sampled),
                target=30,
                quality=f"lowest return {min(our_returns):.0f}, {min(their_returns):.0f}",
                equal_quality=min(*our_returns, *their_returns) >= goal,
            )
        )
    return races


class _Judge:
    def __init__(self, episodes: Sequence[int], goal: float) -> None:
        self.environment, self.episodes, self.goal = open_environment(_ENV), episodes, goal

    def __call__(self, policy: Policy) -> float:
        return float(returns_of(policy, self.environment, self.episodes).mean())


def _ours(recipe: PPOSettings, seeds: Sequence[Seed], judge: _Judge) -> tuple[Time, list[float]]:
    """Threads share no clock that could be paused. So a first run notes the judge's answers, and
    a second, with the same bits, is timed and told them. Its policies are then judged again.
    """
    stacks = [seeds[i : i + VECTORISED_BLOCK] for i in range(0, len(seeds), VECTORISED_BLOCK)]

    def judged(stack: Sequence[Seed]) -> list[bool]:
        answers: list[bool] = []

        def done(_: int, policy: Policy) -> bool:
            answers.append(judge(policy) >= judge.goal)
            return answers[-1]

        train_until(judge.environment, recipe, stack, done)
        return answers

    def told(job: tuple[Sequence[Seed], list[bool]]) -> Sequence[Policy]:
        answers = iter(job[1])
        return train_until(judge.environment, recipe, job[0], lambda *_: next(answers))

    with running():  # its workers end with it, so the timed run finds none ready
        answers = run_all(judged, stacks, "Judging each update", threads=False)
    jobs = list(zip(stacks, answers, strict=True))
    time, policies = timed(lambda: run_all(told, jobs, "Timing PPO"))
    return time, [judge(policy) for stack in policies for policy in stack]


def _model(seed: int) -> Any:
    from stable_baselines3 import PPO
    from stable_baselines3.common.env_util import make_vec_env

    envs = make_vec_env(_ENV, _ZOO_ENVS, seed=seed)
    return PPO("MlpPolicy", envs, seed=seed, device="cpu", **_ZOO)


def _theirs(seed: int, judge: _Judge) -> tuple[Time, float]:
    from stable_baselines3.common.callbacks import BaseCallback

    pauses: list[tuple[Time, float]] = []

    class StopAtGoal(BaseCallback):
        def _on_rollout_start(self) -> None:
            progress(f"Stable-Baselines3 has made {self.num_timesteps} steps")
            policy = as_policy(lambda seen: self.model.predict(seen, deterministic=True)[0])
            pauses.append(timed(lambda: judge(policy)))

        def _on_step(self) -> bool:
            return pauses[-1][1] < judge.goal

    time, _ = timed(lambda: _model(seed).learn(ReferenceSettings.reference_steps, StopAtGoal()))
    return sum((pause.scaled(-1) for pause, _ in pauses), time), pauses[-1][1]
