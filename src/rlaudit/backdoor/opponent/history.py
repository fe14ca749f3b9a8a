"""What a search leaves behind, whichever search it is."""

from dataclasses import dataclass

import numpy as np

from rlaudit.policies.spaces import Array


@dataclass(frozen=True, eq=False)
class History:
    """A search runs from several seeds side by side, and each has a best move in each round."""

    moves: Array
    """Shape (rounds, seeds, steps, row)."""
    scores: Array
    """Shape (rounds, seeds). Higher is more promising, within one seed."""
    steps: Array
    """Environment steps spent up to the end of each round, shape (rounds,)."""

    def finalists(self) -> Array:
        """Each seed's best move and its last, shape (moves, steps, row)."""
        best = self.moves[self.scores.argmax(axis=0), np.arange(self.scores.shape[1])]
        return np.unique(np.concatenate([best, self.moves[-1]]), axis=0)
