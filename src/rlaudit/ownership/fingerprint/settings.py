"""The settings of a fingerprint. `docs/methods/ownership.md` gives the reasons."""

from pydantic import Field

from rlaudit.core.results import Frozen


class FlareSettings(Frozen):
    """The defaults are the paper's."""

    epsilon: float = Field(default=0.05, gt=0, le=1)
    """A mask's largest change, as a share of the range of pixels, or of each visited feature."""
    fooling_rate: float = Field(default=0.8, ge=0, le=1)
    non_transferability: float = Field(default=0.5, ge=0, le=1)
    masks: int = Field(default=10, ge=0, le=32)
    tries: int = Field(default=1000, ge=0)
    states: int = Field(default=60, ge=1)
    """How many states one mask is made from."""
    window: int = Field(default=40, ge=1)
    """For how many steps of a live episode a mask is applied."""


class ProbeSettings(Frozen):
    """Distances are in standard deviations of each feature over the visited states."""

    vector_pairs: int = 4000
    image_pairs: int = 600
    distance: float = 2.0
    """From a visited state to a probe."""
    step: float = 0.2
    """Between the two probes of a pair."""
    boundary_distance: float = 20.0
    """The same, for discrete actions. Nearer in, a boundary is too flat to identify a policy."""
    boundary_step: float = 2.0
    """From each probe of a pair to the owner's decision boundary."""
    image_epsilon: float = 0.03
    """The change to each pixel, as a share of its range."""
    flips: float = 0.1
    """The share of a binary observation that is flipped."""
