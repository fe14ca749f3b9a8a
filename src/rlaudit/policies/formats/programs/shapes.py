"""The shapes of a program's inputs. A scripted module records none, so likely ones are tried."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from rlaudit.core.errors import one_line
from rlaudit.policies.formats.load_options import LoadOptionError, LoadOptions
from rlaudit.policies.formats.programs.running import Run, SavedProgram
from rlaudit.policies.formats.signature import looks_like_memory
from rlaudit.policies.graph.budget import Budget, TooCostlyError
from rlaudit.policies.graph.translation import UnsupportedError

Shapes = tuple[tuple[int, ...], ...]
_MAX_SEARCH_COST = 4
"""The search may cost as much as this many actions of the highest allowed cost."""
_LARGEST_GUESS = 2**16
_LEADING_DIMENSIONS = ((1,), (), (1, 1), (2, 1), (3, 1), (2,), (3,))
"""A batch of one, no batch, or one time step. The others are for multi-layer recurrent states."""
_FIX = "Pass --input-shape for one observation, such as 45 or 4x84x84"


def example_inputs(
    program: SavedProgram, options: LoadOptions, name: str
) -> tuple[list[Tensor], list[str]]:
    """A tensor of zeros for each input, and any warnings about their shapes."""
    given = options.shapes()
    known = [x for x in program.inputs.values() if x is not None]
    if len(known) == len(program.inputs) and given is None:
        Budget().spend(sum(x.numel() for x in known))
        return [torch.zeros(x.shape, dtype=x.dtype) for x in known], []
    search = _ShapeSearch(program)
    listed = ", ".join(one_line(x, 40) for x in program.inputs)
    if given is not None:
        if len(given) != len(program.inputs):
            raise LoadOptionError(f"{name} takes {listed}. Give --input-shape one shape for each.")
        for shapes in (tuple((1, *shape) for shape in given), given):
            if search.runs(shapes):
                return _zeros(shapes), []
        raise LoadOptionError(
            f"{name} does not run on that --input-shape ({search.failure}). Check it."
        )
    if (found := search.smallest()) is None:
        raise LoadOptionError(
            f"{name} does not say what shape its input has, and no likely one ran "
            f"({search.failure}). {_FIX}, with commas between those of {listed}."
        )
    output_shapes = search.runs(found)
    if not any(search.runs(shapes) == output_shapes for shapes in _larger(found)):
        return _zeros(found), []
    read_as = ",".join("x".join(map(str, shape[1:] or shape)) for shape in found)
    note = f"{name} runs on inputs of several shapes, and was read with {read_as}."
    return _zeros(found), [f"{note} If that is wrong, pass --input-shape."]


def _zeros(shapes: Shapes) -> list[Tensor]:
    Budget().spend(sum(map(math.prod, shapes)))
    return [torch.zeros(shape) for shape in shapes]


def _replaced(shapes: Shapes, positions: list[int], shape: tuple[int, ...]) -> Shapes:
    return tuple(shape if i in positions else current for i, current in enumerate(shapes))


def _larger(shapes: Shapes) -> Iterator[Shapes]:
    """Variants of `shapes` in which one non-batch dimension is increased by 1 or doubled."""
    for position, shape in enumerate(shapes):
        for axis in range(len(shape) > 1, len(shape)):
            for length in (shape[axis] + 1, 2 * shape[axis]):
                yield _replaced(shapes, [position], (*shape[:axis], length, *shape[axis + 1 :]))


class _ShapeSearch:
    """A greedy search. It changes one input at a time, and keeps the change that runs furthest."""

    def __init__(self, program: SavedProgram) -> None:
        self._program = program
        self._cost = 0.0
        self._tried: dict[Shapes, tuple[int, int]] = {}
        """For each failure, how many steps ran and how many input features a layer lacked."""
        self._furthest = -1
        self.failure = ""

    def runs(self, shapes: Shapes) -> list[torch.Size] | None:
        """The shapes of its outputs, or None if it fails."""
        run = Run()
        inputs = dict(zip(self._program.inputs, _zeros(shapes), strict=True))
        try:
            with run.meter:
                outputs = self._program.forward(run, inputs)
        except (TooCostlyError, UnsupportedError):
            raise
        except Exception as error:  # a wrong shape can raise anything
            self._tried[shapes] = run.meter.steps, run.operators.missing_features
            if run.meter.steps > self._furthest:
                self._furthest = run.meter.steps
                self.failure = one_line(str(error), 120)
            return None
        finally:
            self._cost += max(run.meter.used, 0.001)
        return [output.shape for output in outputs.values()] or [torch.Size()]

    def smallest(self) -> Shapes | None:
        # Not 1, which would be broadcast to the size of the observation statistics.
        best: Shapes = ((1, 2),) * len(self._program.inputs)
        if self.runs(best):
            return best
        while True:
            for shapes in self._changes(best):
                if self._cost > _MAX_SEARCH_COST:
                    return None
                if shapes not in self._tried and self.runs(shapes):
                    return shapes
            best, last = max(self._tried, key=self._progress), best
            if best == last:
                return None

    def _progress(self, shapes: Shapes) -> tuple[int, float]:
        steps, gap = self._tried[shapes]
        return steps, -abs(gap) or -math.inf

    def _changes(self, shapes: Shapes) -> Iterator[Shapes]:
        sizes = sorted({n for n in self._program.sizes if 1 < n <= _LARGEST_GUESS})
        # An LSTM's hidden and cell states must change together to get any further.
        memory = [i for i, name in enumerate(self._program.inputs) if i and looks_like_memory(name)]
        groups = [[i] for i in range(len(shapes))]
        if len(memory) > 1:
            groups.append(memory)
        for leading in _LEADING_DIMENSIONS:
            has_layers = leading[:1] > (1,)  # which the observation, the first input, never has
            for positions in groups[1:] if has_layers else groups:
                exact_size = shapes[positions[0]][-1] + self._tried[shapes][1]
                for size in [exact_size, *sizes] if 0 < exact_size <= _LARGEST_GUESS else sizes:
                    yield _replaced(shapes, positions, (*leading, size))
            if max(self._tried, key=self._progress) != shapes:
                return
