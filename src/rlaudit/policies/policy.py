"""The one interface through which every audit sees a policy."""

from collections.abc import Callable, Mapping
from typing import Annotated, Any, Literal

import numpy as np
from numpy.typing import ArrayLike
from pydantic import Field
from torch import nn

from rlaudit.core.errors import InputError
from rlaudit.core.results import Frozen, Input
from rlaudit.policies.choosing import checked_mask
from rlaudit.policies.spaces import Array, Joined, Space, describe, is_image, shape_of

TIME_FEATURE = "time_feature"  # appends the remaining share of the episode to each observation
ZERO_CONTACT_FORCES = "zero_contact_forces"  # as old MuJoCo bindings reported them
ATARI_FIRE_RESET = "atari_serve"  # presses FIRE for the agent at each new life
ATARI_SKIP = "atari_skip_"
"""The prefix of a wrapper's name. The frame skip follows it, where that is not the usual four."""
FIRST_FRAME_PADDING = "first_frame_padding"  # fills a new frame stack with the first frame
MISSING_STATISTICS_NOTE = (
    "was trained under VecNormalize, and its observation statistics were not given."
)
MASKS_NOTE = "was trained with action masks, and acts here without them."
KNOWN_WRAPPERS: tuple[str, ...] = (
    TIME_FEATURE,
    ZERO_CONTACT_FORCES,
    ATARI_FIRE_RESET,
    FIRST_FRAME_PADDING,
    *(f"{ATARI_SKIP}{steps}" for steps in range(1, 17)),
)
COMMON_SEED_LIMIT = 100_000
"""People choose seeds such as 0, 42 or 1234. Two teams are unlikely to share a larger one."""

Observations = ArrayLike | Mapping[str, ArrayLike]
Outputs = Literal["values", "continuous", "choices", "unit", "stretch"]
"""What a policy's outputs are, while its action space is unknown:

- "values": either continuous actions or logits.
- "continuous": continuous actions.
- "choices": the indices of discrete actions.
- "unit": values in [-1, 1], of which the user has not said whether to rescale them.
- "stretch": values in [-1, 1], to be rescaled to the action bounds.
"""
Question = Literal["action_bounds", "action_kind", "output_activation", "rescale", "uint8_scaling"]
"""What a policy's file leaves open until its spaces are known. `fitting.py` describes each."""


class Source(Frozen):
    """How a policy was loaded, so that its file can be written back with other weights."""

    path: str
    files: dict[str, str]
    """SHA-256 by absolute path. The policy's own file comes first."""
    load_options: dict[str, Any]
    """The keywords of `load_policy` that were given."""


class DefenceRecord(Frozen):
    """How `defend` trained a policy, so that an audit can train its shadow models alike.

    It travels with the policy's file, so it holds no seed and nothing about the data.
    """

    name: str = Field(max_length=100)
    """As `--defence` takes it, such as "dp-sgd:8"."""
    recipe: str = Field(max_length=100)
    """The name of a built-in recipe. After distillation, it is the teacher's."""
    hidden: tuple[Annotated[int, Field(ge=1, le=1024)], ...] = Field(max_length=3)
    steps: int = Field(ge=1)


class Origin(Frozen):
    """What a policy's files say about it. All of it is untrusted text."""

    name: str = "the policy"
    files: dict[str, str] = Field(default_factory=dict)
    """SHA-256 by path."""
    local_files: tuple[str, ...] = Field(default=(), exclude=True)
    """Where those lie on this machine, if they were downloaded."""
    source: Source | None = Field(default=None, exclude=True, repr=False)
    algorithm: str | None = None
    env: str | None = None
    env_kwargs: dict[str, bool | int | float | str | None] = Field(default_factory=dict)
    wrappers: tuple[str, ...] = ()
    """The environment wrappers that the policy was trained with."""
    warnings: tuple[str, ...] = ()
    seed: int | None = None
    """The training seed, if its file records one."""
    run: str | None = Field(default=None, exclude=True)
    """What all checkpoints of one training run have in common, where its file records that."""
    defence: DefenceRecord | None = None
    rejection: str | None = Field(default=None, exclude=True)
    """Why it must not be saved: it failed an acceptance test, or could not be tested."""
    lacks_statistics: bool = False
    """Whether it was trained under observation statistics that were not given."""
    silent_on_statistics: bool = False
    """Whether it scales no observation, and neither its file nor the user said if it should."""
    bare_outputs: Literal["values", "mean"] | None = Field(default=None, exclude=True)
    """Set for an exported graph that does not bound its outputs, unless the user has said how they
    are rescaled: "mean" if its file calls them the mean of a distribution."""
    outputs: Outputs | None = None
    """None once its action space is known."""
    open_questions: dict[Question, str] = Field(default_factory=dict)
    """For each question, the end of the warning to withdraw once it is answered; or ""."""

    @property
    def repeatable(self) -> bool:
        """Whether an independent run with the same seed might have reached similar weights.

        Runs that share a seed also share their first episodes, and may never diverge much.
        """
        return self.seed is not None and self.seed < COMMON_SEED_LIMIT

    def as_inputs(self, role: str) -> list[Input]:
        files = [Input(role=role, name=name, sha256=digest) for name, digest in self.files.items()]
        return files or [Input(role=role, name=self.name, sha256=None)]


def plain_settings(settings: Mapping[str, object]) -> dict[str, bool | int | float | str | None]:
    """Settings that JSON can store. A structured value is replaced by the name of its type."""
    return {
        key: value if isinstance(value, bool | int | float | str | None) else type(value).__name__
        for key, value in settings.items()
    }


class Policy:
    """Maps what an environment emits to what it accepts. Arrays are batch first.

    A space is None where the policy does not say, as with a plain function. A subclass defines
    `_step`, or else `_plan` if it takes masks, samples or gives chunks of actions.
    """

    observation_space: Space | None
    action_space: Space | None
    origin: Origin
    loss: Callable[[Array, Array], Array] | None = None
    """The training loss of observations and actions, if the user's object has a `loss` method."""
    module: nn.Module | None = None
    """The module that acts, if it is run as code and not as a `Network`. It has the weights."""

    def act(self, observations: Observations, *, mask: ArrayLike | None = None) -> Array:
        """The actions of `step`. A policy with memory answers as at the start of an episode."""
        return self.step(observations, mask=mask)[0]

    def step(
        self,
        observations: Observations,
        state: Array | None = None,
        *,
        mask: ArrayLike | None = None,
        rng: np.random.Generator | None = None,
    ) -> tuple[Array, Array]:
        """Actions and the next state, both of shape (batch, ...). A chunk gives its first action.

        Args:
            observations: A batch; for named parts, a batch for each name or a list of dictionaries.
            state: What the last step returned, or None to start an episode.
            mask: Which discrete actions are legal, shape (batch, choices). The masks of several
                discrete components are concatenated. Code that neither takes a `mask` nor gives
                logits cannot obey it.
            rng: If given, a policy that can sample draws its actions from it.
        """
        actions, state = self.plan(observations, state, mask=mask, rng=rng)
        return actions[:, 0], state

    def plan(
        self,
        observations: Observations,
        state: Array | None = None,
        *,
        mask: ArrayLike | None = None,
        rng: np.random.Generator | None = None,
    ) -> tuple[Array, Array]:
        """Like `step`, with whole chunks of actions: shape (batch, steps, ...).

        For most policies a chunk is one step.
        """
        batch = self._checked(self._joined(observations))
        if state is not None and len(state) != len(batch):
            raise InputError(
                f"The state has {len(state)} rows for {len(batch)} observations. "
                "Pass the state from the last step, or None to start an episode."
            )
        legal = None if mask is None else checked_mask(self.action_space, mask, len(batch))
        return self._plan(batch, state, legal, rng)

    def _plan(
        self,
        observations: Array,
        state: Array | None,
        mask: Array | None,
        rng: np.random.Generator | None,
    ) -> tuple[Array, Array]:
        actions, state = self._step(observations, state)
        return np.asarray(actions)[:, None], state

    def _step(self, observations: Array, state: Array | None) -> tuple[Array, Array]:
        raise NotImplementedError

    def with_spaces(self, observations: Space, actions: Space) -> "Policy":
        """This policy with an environment's spaces, wherever its own were left open."""
        return self

    def as_deployed(self) -> "Policy":
        """This policy as its library runs it over an episode, if that does not plan every step."""
        return self

    def takes(self, shape: tuple[int, ...]) -> bool:
        """Whether one observation may have this shape."""
        if self.observation_space is None:
            return True
        own = shape_of(self.observation_space)
        return shape == own or (is_image(self.observation_space) and shape == (*own[1:], own[0]))

    def _joined(self, observations: Observations) -> Array:
        """Dictionary observations come as a batch for each key, or as a list of dictionaries."""
        space = self.observation_space
        if isinstance(observations, list | tuple) and observations:
            rows: Any = observations
            if all(isinstance(row, Mapping) and row.keys() == rows[0].keys() for row in rows):
                observations = {key: [row[key] for row in rows] for key in rows[0]}
        if not isinstance(observations, Mapping):
            return np.asarray(observations)
        if not isinstance(space, Joined):
            wanted = "arrays" if space is None else describe(space)
            raise InputError(
                f"{self.origin.name} takes {wanted}, not a dictionary. Check the environment."
            )
        return space.join(observations)

    def _checked(self, batch: Array) -> Array:
        if batch.ndim == 0 or not self.takes(batch.shape[1:]):
            own = () if self.observation_space is None else shape_of(self.observation_space)
            raise InputError(
                f"{self.origin.name} takes observations of shape "
                f"({', '.join(map(str, ('batch', *own)))}), but got {batch.shape}. "
                "Put the batch first, and check the environment."
            )
        if batch.dtype.kind not in "biuf" or not np.isfinite(batch).all():
            raise InputError(
                f"{self.origin.name} was given observations that are not finite numbers. "
                "Check the environment or the data."
            )
        return batch

    def _check_finite(self, outputs: Array) -> None:
        if outputs.dtype.kind not in "biuf" or not np.isfinite(outputs).all():
            raise InputError(
                f"{self.origin.name} gave actions that are not finite numbers. "
                "Use a checkpoint from before its training diverged."
            )


def respond(policy: Policy, episodes: Array, memory: Array | None = None) -> Array:
    """The policy's actions on recorded observations of shape (steps, episodes, ...)."""
    actions = []
    for observations in episodes:
        step_actions, memory = policy.step(observations, memory)
        actions.append(step_actions)
    return np.array(actions)
