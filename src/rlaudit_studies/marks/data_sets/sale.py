"""A vendor's data set, watermarked and traced through the public interface."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

import rlaudit
from rlaudit.core.seeds import Seed
from rlaudit.ownership.marks.key import fixed_secret
from rlaudit.ownership.marks.result import LicensedCopy
from rlaudit.trajectories.trajectories import Trajectory
from rlaudit_studies.marks.data_sets.records import DataTrace

LICENSEES = ("acme", "bolt", "cord")


def save_episodes(path: Path, episodes: Sequence[Trajectory]) -> Path:
    arrays = {
        "observations": np.concatenate([x.observations for x in episodes]),
        "actions": np.concatenate([x.actions for x in episodes]),
        "timeouts": np.concatenate([np.arange(len(x)) == len(x) - 1 for x in episodes]),
    }
    if episodes[0].rewards is not None:
        arrays["rewards"] = np.concatenate([np.asarray(x.rewards) for x in episodes])
        last_steps = np.flatnonzero(arrays["timeouts"])
        arrays["terminals"] = np.zeros_like(arrays["timeouts"])
        arrays["terminals"][last_steps] = [x.terminated for x in episodes]
    np.savez(path, **arrays)  # type: ignore[arg-type]
    return path


@dataclass(frozen=True)
class Sale:
    data: Path
    folder: Path
    copies: dict[str, LicensedCopy]
    alpha: float

    @classmethod
    def of(cls, data: Path, scratch: Path, alpha: float, seed: Seed) -> "Sale":
        """With a fresh key and the default settings."""
        with fixed_secret(repr(seed)):
            result = rlaudit.mark(data, licensees=LICENSEES, out=scratch / "copies", alpha=alpha)
        if result.rejected:
            raise rlaudit.InputError(f"{data} cannot be watermarked. {result.rejected[0].reason}")
        return cls(data, scratch / "copies", {x.licensee: x for x in result.copies}, alpha)

    def episodes(self, licensee: str) -> list[Trajectory]:
        return list(rlaudit.load_trajectories(self.folder / self.copies[licensee].file))

    def trace(self, kind: str, suspect: object, used: Collection[str]) -> DataTrace:
        """`used` names the licensees whose copies the suspect was made from."""
        result = rlaudit.trace(self.folder, suspect, data=self.data, alpha=self.alpha)
        slots = [self.copies[licensee].slot for licensee in used]
        (reading,) = result.readings
        scores = [reading.scores[slot] * math.sqrt(reading.dimensions) for slot in slots]
        return DataTrace(
            suspect=kind,
            innocent=not used,
            verdict=result.verdict,
            traced=any(name in used for name in result.licensees),
            innocent_named=any(name not in used for name in result.licensees),
            innocent_slot_matched=any(match.slot not in slots for match in result.matches),
            z=max(scores, default=None),
        )
