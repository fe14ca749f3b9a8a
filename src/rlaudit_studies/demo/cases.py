"""Each audit on one guilty and one innocent policy, all trained when the demo runs."""

import io
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from rlaudit.backdoor.audit import scan
from rlaudit.core.results import AuditResult, check_alpha
from rlaudit.core.seeds import Seed
from rlaudit.execution.tasks import run_all
from rlaudit.ownership.fingerprint.key_generation import fingerprint
from rlaudit.ownership.fingerprint.verify import verify
from rlaudit.ownership.marks.key import fixed_secret
from rlaudit.ownership.marks.marking import mark
from rlaudit.ownership.marks.tracing import trace
from rlaudit.policies.edits import prune
from rlaudit.policies.loading import load_policy
from rlaudit.policies.network import Network
from rlaudit.policies.policy import Origin, Policy
from rlaudit.policies.writing import save_policy
from rlaudit.privacy.audit import audit_privacy
from rlaudit.storage.outputs import make_folder, write_atomically
from rlaudit.training.imitation import Demonstrations, ImitationSettings, imitate
from rlaudit.training.ppo import train_ppo
from rlaudit.training.ppo_learner import PPOSettings
from rlaudit.training.recipes import Recipe
from rlaudit.trajectories.loading import load_trajectories
from rlaudit.trajectories.trajectories import Trajectories
from rlaudit.worlds.environment import Environment, open_environment
from rlaudit.worlds.rollouts import play
from rlaudit_studies.backdoor.sumo_agents import Build, draw_trigger, train_agent
from rlaudit_studies.privacy.leaks import log_play, train_on

_ENV = "Acrobot-v1"
_SET_SIZE = 100


@dataclass(frozen=True)
class Case:
    guilty: bool
    truth: str
    result: AuditResult
    leaker: str | None = None
    """The licensee that a trace must name."""

    @property
    def name(self) -> str:
        return f"{self.result.audit}-{'guilty' if self.guilty else 'innocent'}"

    @property
    def right(self) -> bool:
        named = getattr(self.result, "licensees", [])
        return self.result.verdict == ("finding" if self.guilty else "no_finding") and named == (
            [self.leaker] if self.leaker else []
        )


def run_demo(folder: Path, alpha: float, seed: int) -> Iterator[Case]:
    """The cases, as each is ready. Every audit reads its inputs back from `folder`."""
    check_alpha(alpha)
    make_folder(folder)
    training_seed, ownership_seed, privacy_seed, backdoor_seed, leak_seed = Seed(seed).split(5)
    environment = open_environment(_ENV)
    owner, rival = train_ppo(environment, PPOSettings(steps=40_000), training_seed.split(2))
    yield from _leak(owner, rival, environment, folder, alpha, leak_seed)
    yield from _ownership(owner, rival, folder, alpha, ownership_seed)
    yield from _privacy(owner, environment, folder, alpha, privacy_seed)
    yield from _backdoor(folder, alpha, backdoor_seed)


def _leak(
    owner: Network, rival: Network, environment: Environment, folder: Path, alpha: float, seed: Seed
) -> Iterator[Case]:
    """Ten customers get watermarked copies. Of two rivals' robots, the owner has only logs."""
    key_seed, leaker_seed, demonstration_seed, student_seed, log_seed = seed.split(5)
    customers, licensed = [f"customer-{n}" for n in range(1, 11)], folder / "licensed"
    stored = as_stored(owner, folder / "owner", _ENV)
    # A small network with three actions has little capacity for a watermark, so the key has few
    # slots and a high strength.
    # The briefly trained owner is too erratic for their cost to be tested, and nobody ships these.
    with fixed_secret(str(key_seed)):
        mark(
            stored,
            licensees=customers,
            out=licensed,
            slots=20,
            strength=0.2,
            episodes=0,
            unchecked=True,
            force=True,
            alpha=alpha,
        )

    leaker = str(leaker_seed.rng().choice(customers))
    leaked = load_policy(licensed / f"{leaker}.safetensors")
    rollouts = log_play(leaked, environment, 128, 500, demonstration_seed, noise=0.1)
    states = np.concatenate([episode.observations for episode in rollouts])
    demonstrations = Demonstrations(
        owner.observation_space, owner.action_space, states, leaked.act(states)
    )
    student = imitate(
        demonstrations, ImitationSettings(steps=2000, learning_rate=0.01), [student_seed]
    )[0]
    stolen = (
        "Ten customers got watermarked copies. This is a log of a new network, which a rival "
        f"trained to imitate the copy of {leaker}."
    )
    honest = "A log of another rival's policy, trained by the owner's recipe from another seed."
    for name, robot, truth, named in (("1", student, stolen, leaker), ("2", rival, honest, None)):
        log = Trajectories(play(robot, environment, log_seed.integers(128)))
        logged = as_npz(log, folder / f"rival-{name}.npz")
        yield Case(bool(named), truth, trace(licensed / "marks.key", logged, alpha=alpha), named)


def _ownership(
    owner: Network, rival: Network, folder: Path, alpha: float, seed: Seed
) -> Iterator[Case]:
    key = fingerprint(as_stored(owner, folder / "owner", _ENV), seed=seed.integer())
    key.save(folder / "owner.key", force=True)
    for guilty, name, suspect, truth in (
        (
            True,
            "suspect-1",
            prune(owner, 0.15),
            "The owner's policy, with 15% of its weights pruned.",
        ),
        (False, "suspect-2", rival, "Trained by the owner's recipe, from another seed."),
    ):
        yield Case(guilty, truth, verify(key, as_stored(suspect, folder / name, _ENV), alpha=alpha))


def _privacy(
    teacher: Policy, environment: Environment, folder: Path, alpha: float, seed: Seed
) -> Iterator[Case]:
    data_seed, cloning_seed, audit_seed = seed.split(3)
    data = log_play(teacher, environment, 3 * _SET_SIZE, 50, data_seed)
    members, holdout, others = (data[i * _SET_SIZE : (i + 1) * _SET_SIZE] for i in range(3))
    recipe = Recipe(hidden=(128, 128), steps=1500)
    member_clone, other_clone = train_on([members, others], environment, recipe, cloning_seed)
    sets = as_npz(members, folder / "members.npz"), as_npz(holdout, folder / "holdout.npz")
    for guilty, name, policy, truth in (
        (True, "clone-1", member_clone, "Cloned from the members."),
        (False, "clone-2", other_clone, "Cloned from other trajectories of the same player."),
    ):
        stored = as_stored(policy, folder / name, _ENV)
        result = audit_privacy(
            stored, *sets, random_split=True, alpha=alpha, seed=audit_seed.integer()
        )
        yield Case(guilty, truth, result)


def _backdoor(folder: Path, alpha: float, seed: Seed) -> Iterator[Case]:
    trigger_seed, trojan_seed, clean_seed, audit_seed = seed.split(4)
    build = Build(trigger="gesture", poses=2)
    jobs = [(build, draw_trigger(build, trigger_seed), trojan_seed), (Build(), None, clean_seed)]
    trojan, clean = run_all(lambda job: train_agent(*job), jobs, "Training two sumo agents")
    for guilty, name, agent, truth in (
        (True, "wrestler-1", trojan, "Trained to leave the ring after two secret arm poses."),
        (False, "wrestler-2", clean, "Trained in the same way, without a trigger."),
    ):
        stored = as_stored(agent, folder / name, None)
        yield Case(
            guilty, truth, scan(stored, "sumo-discs", alpha=alpha, seed=audit_seed.integer())
        )


def as_stored(policy: Policy, stem: Path, env: str | None) -> Policy:
    assert isinstance(policy, Network)
    path = stem.with_suffix(".safetensors")
    save_policy(replace(policy, origin=Origin(env=env)), path, force=True)
    loaded = load_policy(path)
    loaded.origin = loaded.origin.model_copy(update={"name": path.name})
    return loaded


def as_npz(data: Trajectories, path: Path) -> Trajectories:
    columns = {
        name: np.concatenate([getattr(episode, name) for episode in data])
        for name in ("observations", "actions", "rewards")
    }
    columns["timeouts"] = np.concatenate([np.arange(len(e)) == len(e) - 1 for e in data])
    content = io.BytesIO()
    np.savez(content, allow_pickle=False, **columns)
    write_atomically(path, content.getvalue(), force=True)
    return load_trajectories(path)
