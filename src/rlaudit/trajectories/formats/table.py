"""From a table's rows, in any order, to episodes."""

import re
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np

from rlaudit.core.errors import InputError
from rlaudit.trajectories.formats.columns import Header, Layout, Names, natural_order
from rlaudit.trajectories.formats.flat import FLAGS, as_flags, is_terminal, split_episodes
from rlaudit.trajectories.limits import check_episodes
from rlaudit.trajectories.trajectories import Array, Contents, Trajectory


@dataclass
class Table:
    """Gathers rows block by block. A missing number is NaN, and a text is held as its code."""

    name: str
    wanted: Names
    warnings: list[str] = field(default_factory=list)
    _blocks: dict[str, list[Array]] = field(default_factory=dict)
    _codes: dict[str, int] = field(default_factory=dict)
    _guessed: list[str] = field(default_factory=list)

    def layout(self, header: Header) -> Layout:
        layout = header.layout(self.wanted)
        if self._blocks and layout.keys() != self._blocks.keys():
            raise InputError(
                f"{header.file} has other columns than the files before it. Repair it."
            )
        if not header.names_observations(self.wanted) and not self._blocks:
            self._guessed = [header.names[i] for i in layout["observations"]]
            others = [
                name or "an unnamed one" for name in header.names if name not in self._guessed
            ]
            if others:
                self.warnings.append(
                    f"All columns of {self.name} were read as observations, except "
                    f"{', '.join(others[:8])}. To choose others, use --observation-columns."
                )
        unread = header.unread_observations(layout)
        if unread and self.wanted.observations is None and not self._blocks:
            self.warnings.append(
                f"{self.name} also has {', '.join(unread[:5])}, which were not read. If the "
                "policy sees them, name every part with --observation-columns."
            )
        return layout

    def add(self, role: str, block: Array) -> None:
        self._blocks.setdefault(role, []).append(block)

    def codes(self, texts: Iterable[str]) -> Array:
        """One code for each distinct text."""
        known = self._codes
        return np.array([known.setdefault(_as_id(t), len(known)) for t in texts], dtype=np.int64)

    def contents(self) -> Contents:
        arrays = {}
        while self._blocks:
            role, blocks = self._blocks.popitem()
            arrays[role] = blocks[0] if len(blocks) == 1 else np.concatenate(blocks)
        if not (rows := len(arrays.get("observations", ()))):
            return Contents([])
        arrays.setdefault("actions", np.empty((rows, 0)))
        for name, values in zip(
            self._guessed, arrays["observations"].reshape(rows, -1).T, strict=False
        ):
            stride = np.diff(values)
            if (
                rows > 20
                and np.mean(stride > 0) > 0.9
                and np.mean(np.isclose(stride, np.median(stride), rtol=0.05, atol=0)) > 0.9
            ):
                raise InputError(
                    f"'{name}' in {self.name} rises evenly, like a time or a row number. Say which "
                    "columns the policy sees, with --observation-columns."
                )
        for role in arrays.keys() - {"observations", "actions"}:
            if arrays[role].size != len(arrays[role]):
                raise InputError(f"{self.name} has several values a row for {role}. Store one.")
            arrays[role] = arrays[role].ravel()
        texts = list(self._codes)
        for role in ("episode", "group"):
            if role in arrays and (blank := arrays[role] == self._codes.get("", -1)).any():
                raise InputError(
                    f"Data row {blank.argmax() + 1} of {self.name} names no {role}. Fill it in."
                )
        if "step" in arrays and not (known := np.isfinite(arrays["step"])).all():
            raise InputError(
                f"Data row {known.argmin() + 1} of {self.name} has no step. Fill it in."
            )
        if "episode" not in arrays:
            arrays["episode"], numbers = self._episodes_from_flags(arrays)
            arrays["episode"] += len(texts)
            texts += numbers
        return Contents(self._episodes(arrays, texts), self.warnings)

    def _episodes_from_flags(self, arrays: dict[str, Array]) -> tuple[Array, list[str]]:
        """With no ids, the rows must be in order already."""
        if not arrays.keys() & set(FLAGS) and self.wanted.observations_only:
            back = np.diff(arrays.get("step", np.arange(len(arrays["actions"])))) < 0
            if not back.any():
                self.warnings.append(
                    f"{self.name} does not say where episodes end, so it was read as one."
                )
            return np.r_[0, back.cumsum()], [str(i) for i in range(1 + back.sum())]
        if not arrays.keys() & set(FLAGS):
            raise InputError(
                f"{self.name} does not say where episodes end. Name their column with "
                "--episode-column, or add 'terminated' and 'truncated' columns."
            )
        flat = split_episodes({role: array.view for role, array in arrays.items()}, self.name, ())
        self.warnings += flat.warnings
        episode = np.repeat(np.arange(len(flat.episodes)), [len(e) for e in flat.episodes])
        if "step" in arrays:
            back = (np.diff(arrays["step"]) <= 0) & (np.diff(episode) == 0)
            if back.any():
                raise InputError(
                    f"The steps of {self.name} go back at data row {back.argmax() + 2}, where no "
                    "flag ends an episode. Name the episodes' column with --episode-column."
                )
        return episode, [e.id for e in flat.episodes]

    def _episodes(self, arrays: dict[str, Array], texts: list[str]) -> list[Trajectory]:
        order = self._order(arrays, texts)
        if (np.diff(order) != 1).any():
            for role in arrays:
                arrays[role] = arrays[role][order]
        starts = np.r_[0, np.flatnonzero(np.diff(arrays["episode"])) + 1, len(order)]
        # Many logs close each episode with the observation that no action followed.
        last = arrays["actions"][starts[1:] - 1]
        if last.size and np.isnan(last).all() and (np.diff(starts) > 1).all():
            for flag in arrays.keys() & set(FLAGS):
                closing = np.nan_to_num(arrays[flag][starts[1:] - 1])
                arrays[flag][starts[1:] - 2] = np.maximum(arrays[flag][starts[1:] - 2], closing)
            arrays = {role: np.delete(a, starts[1:] - 1, axis=0) for role, a in arrays.items()}
            starts -= np.arange(len(starts))
        self._check_continuity(arrays, texts)

        actions = arrays["actions"]
        if actions.size == len(actions) and actions.dtype.kind == "f":
            with np.errstate(invalid="ignore"):
                whole = actions.astype(np.int32)
            # A discrete action reads the same whether it was written as 1 or as 1.0.
            actions = (
                whole.astype(np.int64) if ((whole == actions) & (whole >= 0)).all() else actions
            )
        return [
            Trajectory(
                arrays["observations"][start:stop],
                actions[start:stop],
                arrays["rewards"][start:stop] if "rewards" in arrays else None,
                id=texts[arrays["episode"][start]],
                labels=self._labels(arrays, slice(start, stop), texts),
                terminated=is_terminal(arrays, stop - 1),
            )
            for start, stop in pairwise(starts)
        ]

    def _order(self, arrays: dict[str, Array], texts: list[str]) -> Array:
        episode = arrays["episode"]
        present = np.unique(episode).tolist()
        check_episodes(len(present), self.name)
        rank = np.zeros(len(texts), dtype=np.int64)
        present.sort(key=lambda code: (natural_order(texts[code]), texts[code]))
        rank[present] = np.arange(len(present))
        if "step" in arrays:
            return np.lexsort((arrays["step"], rank[episode]))
        if 1 + np.count_nonzero(np.diff(episode)) > len(present):
            raise InputError(
                f"The episodes of {self.name} are mixed, and it has no step column to put their "
                "rows in order. Name one with --step-column."
            )
        return np.argsort(rank[episode], kind="stable")

    def _check_continuity(self, arrays: dict[str, Array], texts: list[str]) -> None:
        episode = arrays["episode"]
        within = np.diff(episode) == 0
        if "step" in arrays and within.any():
            stride = np.diff(arrays["step"])
            if (twice := within & (stride == 0)).any():
                row = twice.argmax()
                raise InputError(
                    f"Episode {texts[episode[row]]} of {self.name} has step "
                    f"{arrays['step'][row]:.12g} twice. Remove repeated rows, or give each "
                    "episode an id of its own."
                )
            if (gaps := within & (stride > 1.5 * np.median(stride[within]))).any():
                self.warnings.append(
                    f"{self.name} skips steps in {gaps.sum()} places, first in episode "
                    f"{texts[episode[gaps.argmax()]]}. Check that no rows were lost."
                )
        for flag in sorted(arrays.keys() & set(FLAGS)):
            raised = as_flags(arrays[flag], flag, self.name)
            if (early := raised[:-1] & ~raised[1:] & within).any():
                self.warnings.append(
                    f"Episode {texts[episode[early.argmax()]]} of {self.name} goes on after "
                    f"'{flag}' is set. Check that each episode has an id of its own."
                )

    def _labels(self, arrays: dict[str, Array], rows: slice, texts: list[str]) -> dict[str, str]:
        if self.wanted.group is None:
            return {}
        codes = arrays["group"][rows]
        if (codes != codes[0]).any():
            raise InputError(
                f"'{self.wanted.group}' changes within an episode of {self.name}. "
                "Name a column that does not."
            )
        return {self.wanted.group: texts[codes[0]]}


def _as_id(cell: str) -> str:
    """`3.0` and `3.00e+00` are `3`, but `007` and `1.10` stay as they are."""
    text = unicodedata.normalize("NFC", cell.strip())
    if re.fullmatch(r"-?(\d{1,15}[.,](0|00|0000+)|0[.,]000|\d[.,]\d+e\+\d\d)", text, re.IGNORECASE):
        value = float(text.replace(",", "."))
        return f"{value:.0f}" if value.is_integer() else text
    return text
