"""The ways to train a policy on logged trajectories: built in, or the user's own function."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass
from itertools import compress

from pydantic import JsonValue

from rlaudit.core.errors import InputError, as_input_error
from rlaudit.core.seeds import Seed
from rlaudit.core.user_code import import_named, names_code
from rlaudit.execution.tasks import progress
from rlaudit.policies.graph.nodes import is_chain
from rlaudit.policies.live import with_spaces
from rlaudit.policies.loading import as_policy
from rlaudit.policies.network import Network
from rlaudit.policies.policy import Policy
from rlaudit.policies.spaces import Array, width
from rlaudit.training import bcq, discrete, td3_bc
from rlaudit.training.experience import Experience
from rlaudit.training.imitation import ImitationSettings, imitate
from rlaudit.training.offline import OfflineSettings, train_offline
from rlaudit.training.private import EPSILONS, PrivateSettings, imitate_privately
from rlaudit.trajectories.trajectories import Trajectories
from rlaudit.worlds.environment import check_fit

UserTrainer = Callable[[Trajectories, int], object]
_OFFLINE = {
    "bcq": (bcq.train, bcq.NAME),
    "td3+bc": (td3_bc.train, td3_bc.NAME),
    "discrete-bcq": (discrete.train_bcq, discrete.BCQ),
    "discrete-cql": (discrete.train_cql, discrete.CQL),
}
BUILT_IN = ("imitation", *_OFFLINE)
MAX_WIDTH = 256
"""Shadow models of a wider policy get layers of this width, to bound the cost of training."""
BATCH_SIZE = 256


@dataclass(frozen=True)
class Recipe:
    """A `Trainer`. The sizes apply to the built-in methods alone, and not to DP-SGD."""

    name: str = "imitation"
    hidden: tuple[int, ...] = (MAX_WIDTH, MAX_WIDTH)
    steps: int = 3000
    function: UserTrainer | None = None
    epsilon: float | None = None
    """The privacy budget, if the recipe is DP-SGD."""

    def __call__(self, data: Experience, subsets: Array, seeds: Sequence[Seed]) -> Sequence[Policy]:
        if self.function is not None:
            return [self._by_user(data, *job) for job in zip(subsets, seeds, strict=True)]
        if self.epsilon is not None:
            private = PrivateSettings.for_units(self.epsilon, int(subsets[0].sum()))
            return imitate_privately(data, subsets, seeds, private)
        if self.name == "imitation":
            settings = ImitationSettings(self.hidden, steps=self.steps, batch=BATCH_SIZE)
            rows = [data.rows(chosen) for chosen in subsets]
            trained = imitate(data.demonstrations(), settings, seeds, rows, label="Imitating")
            return data.as_policies(trained)
        offline = OfflineSettings(self.hidden, steps=self.steps)
        return train_offline(*_OFFLINE[self.name], data, subsets, offline, seeds)

    def describe(self) -> JsonValue:
        if self.function is not None or self.epsilon is not None:
            return {"name": self.name}
        return {"name": self.name, "hidden": list(self.hidden), "steps": self.steps}

    def _by_user(self, data: Experience, chosen: Array, seed: Seed) -> Policy:
        assert self.function is not None
        progress(f"Training with {self.name}")
        # Copies, since the function may normalise or shuffle in place.
        copies = deepcopy(list(compress(data.trajectories, chosen[data.unit_of])))
        fix = "It must take (trajectories, seed), and return a policy."
        with as_input_error(f"{self.name} failed", fix):
            policy = as_policy(self.function(Trajectories(copies), seed.integer()))
        check_fit(policy, data.observation_space, data.action_space, "the data")
        return with_spaces(policy, data.observation_space, data.action_space)


def recipe_for(policy: Policy, named: str | UserTrainer | None, steps: int | None) -> Recipe:
    """The recipe that the user named, or else the policy's own as far as it is known."""
    if steps is not None and steps < 1:
        raise InputError(f"A recipe cannot take {steps} steps. Give at least one.")
    if callable(named) or (named is not None and names_code(named)):
        if steps is not None:
            raise InputError("--recipe-steps is for the built-in recipes. Leave it out.")
        if callable(named):
            return Recipe(getattr(named, "__name__", "the recipe"), function=named)
        return Recipe(named, function=import_named(named))
    own = (policy.origin.algorithm or "").lower().replace(" ", "-")
    name = named.lower() if named else own if own in BUILT_IN else "imitation"
    if name.partition(":")[0] == "dp-sgd":
        if steps is not None:
            raise InputError("DP-SGD sets its own number of steps. Leave out --recipe-steps.")
        return Recipe(name, epsilon=parse_parameter(name, "an epsilon", *EPSILONS))
    if name not in BUILT_IN:
        raise InputError(
            f"There is no recipe '{named}'. Choose {', '.join(BUILT_IN)}, dp-sgd:EPSILON, or "
            "module:function."
        )
    hidden = tuple(min(size, MAX_WIDTH) for size in _first_branch(policy)[:3])
    return Recipe(name, hidden or Recipe.hidden, steps or Recipe.steps)


def parse_parameter(text: str, meaning: str, low: float, high: float) -> float:
    """The number in a name such as "dp-sgd:8", which must lie between `low` and `high`."""
    name, _, number = text.partition(":")
    with suppress(ValueError):
        if low <= float(number) <= high:
            return float(number)
    raise InputError(f"'{text}' needs {meaning} from {low:g} to {high:g}. Write {name}:NUMBER.")


def _first_branch(policy: Policy) -> tuple[int, ...]:
    """The hidden sizes. If there are parallel branches, as in BCQ, those of the first."""
    if not isinstance(policy, Network):
        return ()
    sizes = policy.hidden_layers()[0]
    outputs = width(policy.action_space)
    if outputs in sizes and not is_chain(policy.nodes):
        return sizes[: sizes.index(outputs)]
    return sizes
