"""Watermarks of LeRobot's ACT with a camera, traced from stolen files and through lossy video."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory
from typing import Literal

import numpy as np
import scipy.ndimage
import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

import rlaudit
from rlaudit.core.errors import InputError
from rlaudit.core.results import Frozen, Measurement, Result, Verdict
from rlaudit.core.seeds import Seed
from rlaudit.ownership.marks.key import fixed_secret
from rlaudit.ownership.marks.result import LicensedCopy
from rlaudit.policies.spaces import Array
from rlaudit.storage.outputs import make_folder
from rlaudit.storage.tensor_files import SINGLE_FILE
from rlaudit.trajectories.trajectories import Trajectories
from rlaudit_studies.markdown import table
from rlaudit_studies.privacy.lerobot_policies import train
from rlaudit_studies.privacy.reaching import STATE, TOP, Encoding, write_dataset
from rlaudit_studies.resuming import check_tasks, kept

TASK = "lerobot"
STRENGTHS = (0.001, 0.02, 0.05, 0.1)
LICENSEES = ("acme", "bolt")
PIXELS = 64
STEPS = 30
"""Of one episode. The policy plans every ten steps."""
AV1: Encoding = "libsvtav1", {"crf": "30", "preset": "12", "svtav1-params": "lp=1"}
"""What `lerobot-record` uses by default."""
LOSSLESS: Encoding = "libx264rgb", {"crf": "0"}
RECORDINGS = {"AV1": (AV1, (10, 60)), "lossless": (LOSSLESS, (10,))}
"""Each encoding, and the numbers of episodes that are traced."""
_POLICIES = {"quick": 3, "full": 12}
_TRAINING_EPISODES = 150
_DEMONSTRATION_STEPS = 10
_STATE_EPISODES = 20
_THIEF_EPISODES = 30
_TRAINING_STEPS = 600
_FINE_TUNING = {"fine-tuned at 1e-5": 1e-5, "fine-tuned at 1e-4": 1e-4}
"""The thief's learning rates. The first is LeRobot's default for ACT."""
_FINE_TUNING_STEPS = 100
_SENSOR_NOISE = 2.0
"""In levels of 255."""
_ACT = {"chunk_size": 10, "n_action_steps": 10, "dim_model": 128, "dim_feedforward": 256}
Controller = Callable[[Mapping[str, Array], Array], Array]
"""From a batch of observations and the hidden targets, to actions."""


class FolderTrace(Frozen):
    evidence: str
    strength: float | None
    """None for a suspect that no copy went into, and 0 for a copy that has only the weight code."""
    verdict: Verdict
    guilty_named: bool
    innocent_named: bool


class PolicyRecord(Result):
    traces: list[FolderTrace]
    costs: list[tuple[float, float, float]]
    """For each copy, its strength, how far its actions moved, and its final error over the
    owner's, on episodes that `mark` never saw."""


class FolderMarksStudy(Measurement):
    kind: Literal["folder marks study"] = "folder marks study"
    alpha: float
    policies: list[PolicyRecord]


def run_study(
    out: Path,
    tasks: Sequence[str],
    backbone: Path | None,
    size: Literal["quick", "full"],
    alpha: float,
    seed: int,
) -> FolderMarksStudy:
    """`backbone` is a safetensors file of a pretrained ResNet-18. Work in `out` is reused."""
    check_tasks(tasks, [TASK])
    if find_spec("lerobot") is None:
        raise InputError(f"The task {TASK} needs LeRobot. Run: pip install 'lerobot>=0.7.1'")
    folder = make_folder(out / "marks" / f"{size}-{seed}")
    records = [
        kept(
            folder,
            f"lerobot policy {number}",
            (alpha, backbone is None),
            PolicyRecord,
            partial(study_policy, backbone, alpha, Seed(seed, (number,))),
        )
        for number in range(_POLICIES[size])
    ]
    return FolderMarksStudy(
        alpha=alpha,
        policies=records,
        warnings=[] if backbone else ["The backbone has random weights. Pass one as --policy."],
        inputs=[],
        settings={"tasks": [TASK], "size": size},
        seed=seed,
    )


def play(
    controller: Controller, episodes: int, seed: Seed, steps: int = STEPS
) -> tuple[list[dict[str, Array]], float]:
    """A gripper moves to a target that only a noisy camera shows, above a textured table.

    Returns the episodes, and the mean final distance from the target.
    """
    rng = seed.rng()
    position, target = rng.uniform(-0.7, 0.7, (2, episodes, 3))
    texture = np.random.default_rng(0).normal(size=(PIXELS, PIXELS, 1))
    table_top = 80 + 60 * scipy.ndimage.gaussian_filter(texture, (2, 2, 0))
    axis = np.linspace(-1, 1, PIXELS)

    def disc(points: Array) -> Array:
        """Its size shows the height."""
        x, y, height = points.T[:, :, None, None]
        distance = np.hypot(axis[:, None] - x, axis - y)
        return np.asarray(((0.4 + 0.2 * height - distance) * PIXELS / 8).clip(0, 1)[..., None])

    rows = []
    for _ in range(steps):
        image = table_top + disc(target) * [150, 0, 0] + disc(position) * [0, 150, 0]
        image += rng.normal(0, _SENSOR_NOISE, image.shape)
        seen = {STATE: position.astype(np.float32), TOP: image.clip(0, 255).astype(np.uint8)}
        action = controller(seen, target).astype(np.float32)
        rows.append(seen | {"action": action})
        position = position + 0.25 * (action - position) + rng.normal(0, 0.01, position.shape)
    recorded = [
        {k: np.array([row[k][i] for row in rows]) for k in rows[0]} for i in range(episodes)
    ]
    return recorded, float(np.linalg.norm(position - target, axis=1).mean())


def _operator(seen: Mapping[str, Array], target: Array) -> Array:
    """Like a leader arm, it commands a position part of the way to the target."""
    return np.asarray(seen[STATE] + 0.7 * (target - seen[STATE]))


def _deployed(folder: Path) -> Controller:
    policy = rlaudit.load_policy(folder).as_deployed()
    state = None

    def act(seen: Mapping[str, Array], _: Array) -> Array:
        nonlocal state
        actions, state = policy.step(seen, state)
        return actions

    return act


def _saved(folder: Path, episodes: list[dict[str, Array]], encoding: Encoding) -> Trajectories:
    return rlaudit.load_trajectories(write_dataset(folder, episodes, encoding))


def study_policy(backbone: Path | None, alpha: float, seed: Seed) -> PolicyRecord:
    with TemporaryDirectory() as scratch:
        return _PolicyStudy(Path(scratch), backbone, alpha, seed).run()


class _PolicyStudy:
    def __init__(self, folder: Path, backbone: Path | None, alpha: float, seed: Seed) -> None:
        self._folder = folder
        self._alpha = alpha
        self._key_seed, self._play_seed, self._thief_seed, data_seed, own_seed = seed.split(5)
        self._owner = folder / "owner"
        demonstrations = play(_operator, _TRAINING_EPISODES, data_seed, _DEMONSTRATION_STEPS)[0]
        self._data = _saved(folder / "data", demonstrations, AV1)
        public = load_file(backbone) if backbone else {}
        self._train(
            self._data,
            _TRAINING_STEPS,
            self._owner,
            own_seed,
            {f"model.backbone.{name}": x for name, x in public.items()},
            learning_rate=1e-3,
        )
        weights = load_file(self._owner / SINGLE_FILE)
        self._backbone = {name: x for name, x in weights.items() if ".backbone." in name}

    def run(self) -> PolicyRecord:
        traces = list(self._stolen_files())
        costs = []
        episodes = max(max(counts) for _, counts in RECORDINGS.values())
        unmarked, own_error = play(_deployed(self._owner), episodes, self._play_seed)
        innocent = _saved(self._folder / "unmarked", unmarked, AV1)
        for strength in STRENGTHS:
            out, copies = self._mark(strength)
            traces.append(self._trace(out, innocent, "a recording of the original", None, None))
            for copy in copies:
                recorded, error = play(_deployed(out / copy.file), episodes, self._play_seed)
                costs.append((strength, copy.actions_moved or 0.0, error / own_error))
                for name, (encoding, counts) in RECORDINGS.items():
                    log = _saved(self._folder / f"log {len(traces)}", recorded, encoding)
                    for count in counts:
                        evidence = f"{count * STEPS:,} steps, {name}"
                        part = log[:count]
                        traces.append(self._trace(out, part, evidence, strength, copy.licensee))
        return PolicyRecord(traces=traces, costs=costs)

    def _stolen_files(self) -> Iterator[FolderTrace]:
        """Every thief also puts the public backbone back, which holds 95% of the weights."""
        out, copies = self._mark(None)
        demonstrations = play(_operator, _THIEF_EPISODES, self._thief_seed, _DEMONSTRATION_STEPS)[0]
        data = _saved(self._folder / "thief's data", demonstrations, AV1)
        suspect = self._folder / "suspect"
        self._train(data, _FINE_TUNING_STEPS, suspect, self._thief_seed, self._backbone, 1e-3)
        yield self._trace(out, suspect, "a stranger with the same backbone", None, None)
        for copy in copies:
            weights = load_file(out / copy.file / SINGLE_FILE) | self._backbone
            for name, edit in _EDITS.items():
                edited = {k: edit(x) if x.ndim > 1 else x for k, x in weights.items()}
                save_file(edited, suspect / SINGLE_FILE)
                yield self._trace(out, suspect, f"files, {name}", 0, copy.licensee)
            for name, rate in _FINE_TUNING.items():
                self._train(data, _FINE_TUNING_STEPS, suspect, self._thief_seed, weights, rate)
                yield self._trace(out, suspect, f"files, {name}", 0, copy.licensee)

    def _train(
        self,
        data: Trajectories,
        steps: int,
        folder: Path,
        seed: Seed,
        start: Mapping[str, Tensor],
        learning_rate: float,
    ) -> None:
        train(
            "act",
            data,
            steps,
            folder,
            seed,
            settings=_ACT,
            start=start,
            learning_rate=learning_rate,
        )

    def _mark(self, strength: float | None) -> tuple[Path, list[LicensedCopy]]:
        out = self._folder / f"copies {strength}"
        with fixed_secret(f"{self._key_seed.integer()} {strength}"):
            result = rlaudit.mark(
                self._owner,
                states=None if strength is None else self._data[:_STATE_EPISODES],
                licensees=LICENSEES,
                out=out,
                strength=strength,
                unchecked=True,
            )
        return out, result.copies

    def _trace(
        self, key: Path, suspect: object, evidence: str, strength: float | None, guilty: str | None
    ) -> FolderTrace:
        result = rlaudit.trace(key, suspect, alpha=self._alpha)
        return FolderTrace(
            evidence=evidence,
            strength=strength,
            verdict=result.verdict,
            guilty_named=guilty in result.licensees,
            innocent_named=bool(set(result.licensees) - {guilty}),
        )


def _int8(weight: Tensor) -> Tensor:
    step = weight.abs().max() / 127 + 1e-30
    return (weight / step).round() * step


def _pruned(weight: Tensor) -> Tensor:
    return weight * (weight.abs() >= weight.abs().median())


_EDITS: dict[str, Callable[[Tensor], Tensor]] = {
    "unchanged": torch.clone,
    "bfloat16": lambda weight: weight.bfloat16().float(),
    "int8": _int8,
    "half pruned": _pruned,
}


def tables(study: FolderMarksStudy) -> str:
    traces = [trace for policy in study.policies for trace in policy.traces]
    costs = [cost for policy in study.policies for cost in policy.costs]

    def outcomes(evidence: str, strength: float | None) -> str:
        found = [x for x in traces if (x.evidence, x.strength) == (evidence, strength)]
        counts = (
            sum(x.guilty_named or (strength is None and x.verdict == "finding") for x in found),
            sum(x.verdict == "inconclusive" for x in found),
            sum(x.verdict == "no_finding" for x in found),
        )
        return " / ".join(map(str, counts))

    def kinds(*strengths: float | None) -> dict[str, float | None]:
        return {x.evidence: x.strength for x in traces if x.strength in strengths}

    recordings = [[x, *(outcomes(x, s) for s in STRENGTHS)] for x in kinds(*STRENGTHS)]
    for label, column in (("actions moved", 1), ("final error, over the original's", 2)):
        means = (fmean(cost[column] for cost in costs if cost[0] == s) for s in STRENGTHS)
        recordings.append([label, *(f"{mean:.2%}" for mean in means)])
    others = [[x, outcomes(x, strength)] for x, strength in kinds(0, None).items()]
    legend = "named / inconclusive / cleared"
    parts = [
        table(f"Recordings ({legend})", ["strength", *map(str, STRENGTHS)], recordings),
        table("Files at the default strength, and innocents", ["suspect", legend], others),
        f"An innocent licensee was named in {sum(x.innocent_named for x in traces)} of "
        f"{len(traces)} traces.",
        *(f"Warning: {warning}" for warning in study.warnings),
    ]
    return "\n\n".join(parts)
