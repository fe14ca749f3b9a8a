"""Every ownership test on suspects whose origin is known, and which the tests are not told."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from gymnasium.spaces import Discrete

from rlaudit.core.errors import InputError
from rlaudit.core.results import Verdict, check_alpha
from rlaudit.core.seeds import Seed
from rlaudit.execution.tasks import run_all
from rlaudit.ownership.fingerprint.evidence import Thresholds
from rlaudit.ownership.fingerprint.key import Key
from rlaudit.ownership.fingerprint.key_generation import fingerprint
from rlaudit.ownership.fingerprint.settings import FlareSettings
from rlaudit.ownership.fingerprint.verify import verify
from rlaudit.ownership.lineage.audit import lineage
from rlaudit.policies.edits import prune
from rlaudit.policies.network import Network
from rlaudit.policies.policy import Policy
from rlaudit.policies.writing import save_policy
from rlaudit.storage.outputs import make_folder
from rlaudit.worlds.environment import Environment, environment_for
from rlaudit.worlds.rollouts import random_policy, returns_of
from rlaudit.worlds.states import LONGEST_EPISODE
from rlaudit_studies.ownership import copies, ms_pacman
from rlaudit_studies.ownership.flare_sweeps import sweep
from rlaudit_studies.ownership.records import MIN_RETURN_KEPT, OwnerRecord, Study, Suspect, Truth
from rlaudit_studies.ownership.tasks import TASKS, TaskPolicies, load_as, task_policies
from rlaudit_studies.resuming import kept

_ATARI = {"Pong": ("ALE/Pong-v5", 2), "MsPacman": (ms_pacman.ENV, 5)}
"""Each game's environment, and on how many episodes a return is measured."""
_PONG_AGENTS = ("a2c", "dqn", "ppo")
_HELPERS = 5
_REVISION = 5
"""Raised when a rule changes, so that saved records are made again."""
_EXTRAS = ("lineage", "FLARE")
_RETRAINED = ("zoo/ppo", "trained/0")
"""The owners that also get a serious fine-tune, on tasks that observe vectors."""


def run_study(
    out: Path, tasks: Sequence[str], zoo: Path | None, pong: Path | None, alpha: float, seed: int
) -> Study:
    """The named `tasks`, or all for which there are agents. Records already in `out` are reused.

    If tasks are named, `lineage` and the sweeps of `FLARE` run only if they are named too.
    """
    check_alpha(alpha)
    possible = [task.name for task in TASKS if task.trained or zoo]
    possible += ["Pong", "MsPacman"] if pong else ["MsPacman"]
    extras = [name for name in _EXTRAS if name in tasks or not tasks]
    tasks = [name for name in tasks if name not in _EXTRAS]
    if unknown := [name for name in tasks if name not in possible]:
        raise InputError(
            f"'{unknown[0]}' is not among the tasks, {', '.join(possible)}. "
            "Hopper and HalfCheetah need --zoo, and Pong needs --pong."
        )
    chosen, folder = tasks or possible, make_folder(out / f"seed-{seed}")
    *task_seeds, pong_seed, maze_seed, player_seed = Seed(seed).split(len(TASKS) + 3)

    owners = []
    for task, task_seed in zip(TASKS, task_seeds, strict=True):
        if task.name in chosen:
            training_seed, audit_seed = task_seed.split(2)
            population = task_policies(task, zoo, make_folder(folder / "policies"), training_seed)
            for name, own_seed in zip(population.owners, audit_seed.split(99), strict=False):
                work = partial(_audit_owner, population, name, extras, alpha, own_seed)
                settings = alpha, list(population.policies), extras, _REVISION
                owners.append(kept(folder, f"{task.name}-{name}", settings, OwnerRecord, work))
    for game, game_seed in zip(_ATARI, (pong_seed, maze_seed), strict=True):
        if game not in chosen:
            continue
        if pong and game == "Pong":
            paths = [pong / f"{name}.pt" for name in _PONG_AGENTS]
        else:
            train = partial(_ms_pacman_agent, make_folder(folder / "policies"))
            paths = run_all(train, player_seed.split(3), "Training players", threads=False)
        agents = [load_as(path.stem.removeprefix(f"{game}-"), path) for path in paths]
        for i, own_seed in enumerate(game_seed.split(len(agents))):
            swept = i == 0 and "FLARE" in extras
            work = partial(_audit_atari, game, agents[i:] + agents[:i], swept, alpha, own_seed)
            name = f"{game}-{agents[i].origin.name}"
            owners.append(kept(folder, name, (alpha, extras, _REVISION), OwnerRecord, work))
    return Study(
        owners=owners,
        alpha=alpha,
        warnings=[],
        inputs=[],
        settings={"tasks": list(chosen), "zoo": zoo is not None},
        seed=seed,
    )


@dataclass(frozen=True)
class _ReturnScale:
    """Returns on one set of episodes, from a random policy's up to the owner's."""

    environment: Environment
    episodes: list[int]
    low: float = 0.0
    high: float = 1.0

    @classmethod
    def of(
        cls, owner: Policy, environment: Environment, episodes: int, seed: Seed
    ) -> "_ReturnScale":
        blank = cls(environment, seed.integers(episodes))
        low = blank.play(random_policy(environment, seed))
        return replace(blank, low=low, high=blank.play(owner))

    def play(self, policy: Policy) -> float:
        return float(returns_of(policy, self.environment, self.episodes, LONGEST_EPISODE).mean())

    def play_in_own_wrappers(self, policy: Policy, env: str) -> float:
        return replace(self, environment=environment_for(policy, env)).play(policy)

    def record(
        self, name: str, truth: Truth, kind: str, mean: float, verdicts: dict[str, Verdict]
    ) -> Suspect:
        share = (mean - self.low) / max(self.high - self.low, 1e-9)
        return Suspect(
            name=name, truth=truth, kind=kind, mean_return=mean, kept=share, verdicts=verdicts
        )


def _audit_owner(
    population: TaskPolicies, name: str, extras: Sequence[str], alpha: float, seed: Seed
) -> OwnerRecord:
    key_seed, thief_seed, copy_seed, student_seed, scale_seed, audit_seed, sweep_seed = seed.split(
        7
    )
    owner = population.policies[name]
    environment = environment_for(owner, population.task.env)
    scale = _ReturnScale.of(owner, environment, population.task.episodes, scale_seed)
    others = {other: policy for other, policy in population.policies.items() if other != name}
    references = [other for other in others if not other.startswith("twin/")]
    key = fingerprint(
        owner,
        population.task.env,
        references=[others[other] for other in references],
        flare=FlareSettings(masks=0),
        seed=key_seed.integer(),
    )
    # `verify` leaves the suspect out of the references, so one key serves for every suspect.
    keys = {"imitators": replace(key, references=[])}
    if len(references) > Thresholds.min_references:
        keys["all references"] = key
    audit = partial(_verdicts, keys, owner if "lineage" in extras else None, alpha, audit_seed)

    states = copies.thief_states(owner, environment, thief_seed)
    made: dict[Truth, dict[str, Policy]] = {
        "weights": copies.weight_copies(owner, environment, states, copy_seed),
        "distilled": copies.distil(owner, states, student_seed),
    }
    if name in _RETRAINED and states.ndim == 2:
        (retrained,) = copies.fine_tune([owner], environment, states, copy_seed, copies.SERIOUS)
        made["retrained"] = {"fine-tuned for 100,000 steps": retrained}
    suspects = []
    for truth, by_kind in made.items():
        for kind, copy in by_kind.items():
            record = scale.record(kind, truth, kind, scale.play(copy), {})
            verdicts = audit(copy) if record.kept >= MIN_RETURN_KEPT else {}
            suspects.append(record.model_copy(update={"verdicts": verdicts}))
    working = [made["weights"][s.name] for s in suspects if s.truth == "weights" and s.verdicts]
    returns = {other: r.mean_return for other, r in zip(references, key.references, strict=True)}
    for other, policy in others.items():
        mean = returns.get(other) or scale.play_in_own_wrappers(policy, population.task.env)
        suspects.append(
            scale.record(other, "innocent", population.relation(name, other), mean, audit(policy))
        )

    sweeps = []
    if "FLARE" in extras and name == "trained/0" and isinstance(environment.action_space, Discrete):
        rivals = [policy for other, policy in others.items() if other != "twin/0"]
        helpers = min(_HELPERS, len(rivals) // 2)
        innocents = rivals[helpers:]
        sweeps = sweep(owner, rivals[:helpers], (working, innocents), environment, sweep_seed)
    return OwnerRecord(
        task=population.task.name,
        owner=name,
        mean_return=scale.high,
        suspects=suspects,
        sweeps=sweeps,
        formula=key.facts.formula,
    )


def _verdicts(
    keys: dict[str, Key], owner: Network | None, alpha: float, seed: Seed, suspect: Policy
) -> dict[str, Verdict]:
    """By each key, and with an `owner` by its weights. No owner here had a teacher."""
    number = seed.integer()
    verdicts = {
        test: verify(key, suspect, same_sources=True, alpha=alpha, seed=number).verdict
        for test, key in keys.items()
    }
    if owner is not None and isinstance(suspect, Network):
        for test, shown in (
            ("lineage", suspect),
            ("lineage, disguised", copies.disguise(suspect, seed)),
        ):
            result = lineage(owner, shown, alpha=alpha, seed=number)
            if result.p_value is not None:
                verdicts[test] = result.verdict
    return verdicts


def _ms_pacman_agent(folder: Path, seed: Seed) -> Path:
    path = folder / f"MsPacman-{seed.path[-1]}.safetensors"
    if not path.exists():
        save_policy(ms_pacman.train_agent(seed), path)
    return path


def _audit_atari(
    game: str, agents: Sequence[Network], with_sweeps: bool, alpha: float, seed: Seed
) -> OwnerRecord:
    """The second agent helps to make the masks, and the third is held out."""
    key_seed, scale_seed, audit_seed, sweep_seed = seed.split(4)
    (owner, helper, held_out), (env, episodes) = agents, _ATARI[game]
    environment = environment_for(owner, env)
    scale = _ReturnScale.of(owner, environment, episodes, scale_seed)
    key = fingerprint(owner, env, references=[helper], seed=key_seed.integer())
    cases: list[tuple[Truth, str, Policy]] = [
        ("weights", "unchanged", owner),
        *(("weights", f"pruned {n}%", prune(owner, n / 100)) for n in copies.PRUNED),
        ("innocent", "helper", helper),
        ("innocent", "held out", held_out),
    ]
    suspects = []
    for truth, kind, policy in cases:
        mean = scale.play(policy)
        # Live votes cost minutes, and a copy that has lost half its lead is not worth them.
        used = (
            key
            if truth == "innocent" or 2 * mean > scale.low + scale.high
            else replace(key, masks=None)
        )
        result = verify(used, policy, alpha=alpha, seed=audit_seed.integer())
        verdicts = {"imitators": result.verdict} | _verdicts({}, owner, alpha, audit_seed, policy)
        record = scale.record(policy.origin.name, truth, kind, mean, verdicts)
        if vote := result.flare:
            shown = {"votes": (vote.votes, len(vote.agreements)), "impact": vote.impact}
            record = record.model_copy(update=shown)
        suspects.append(record)
    sweeps = []
    if with_sweeps:
        sweeps = sweep(owner, [helper], ([prune(owner, 0.5)], [held_out]), environment, sweep_seed)
    return OwnerRecord(
        task=game,
        owner=owner.origin.name,
        mean_return=scale.high,
        random_return=scale.low,
        suspects=suspects,
        sweeps=sweeps,
    )
