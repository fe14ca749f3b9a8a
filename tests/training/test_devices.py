"""Each case runs on the CPU, on a pretended GPU, and on a real one if there is one."""

from contextlib import contextmanager
from functools import partial

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete
from support import SAMPLES, box, random_network
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

import rlaudit
from rlaudit.core.seeds import Seed
from rlaudit.execution.tasks import run_all, running
from rlaudit.ownership.fingerprint.flare import make_masks
from rlaudit.policies import placement
from rlaudit.policies.graph.nodes import Node, affine, branches, columns
from rlaudit.policies.live import wrap_live
from rlaudit.policies.network import Network
from rlaudit.training import private
from rlaudit.training.experience import Experience
from rlaudit.training.imitation import Demonstrations, ImitationSettings, imitate
from rlaudit.training.ppo import train_ppo
from rlaudit.training.ppo_learner import PPOSettings
from rlaudit.training.recipes import Recipe
from rlaudit.worlds.environment import open_environment
from rlaudit.worlds.states import States

RNG, SEEDS, HALVES = (
    np.random.default_rng(0),
    Seed(0).split(2),
    np.array([[1, 1, 0], [0, 1, 1]]) > 0,
)
X = RNG.normal(size=(40, 3)).astype(np.float32)
IMAGES = RNG.integers(256, size=(20, 6, 6, 2), dtype=np.uint8)
LOGS = Experience(
    box(3),
    box(2),
    [rlaudit.Trajectory(x, np.tanh(x[:, :2]), x[:, 2]) for x in np.split(X[:39], 3)],
    np.arange(3),
)
ELSEWHERE = torch.device("meta")


class Remote(torch.Tensor):
    """Holds real values, but says that it is on another device, and so refuses `.numpy()`."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, values):
        self = torch.Tensor._make_wrapper_subclass(
            cls, values.shape, values.stride(), dtype=values.dtype, device=ELSEWHERE
        )
        self.held = values
        return self

    @classmethod
    def __torch_dispatch__(cls, operation, types, args=(), kwargs=None):
        return PretendedGPU().__torch_dispatch__(operation, types, args, kwargs)


class PretendedGPU(TorchDispatchMode):
    """Applies CUDA's rule: only a scalar or an index may come from the CPU."""

    operations = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        mixed = args[:1] if operation is torch.ops.aten.index.Tensor else (args, kwargs)
        remote = any(isinstance(x, Remote) for x in tree_leaves((args, kwargs)))
        if remote and any(type(x) is torch.Tensor and x.ndim for x in tree_leaves(mixed)):
            raise RuntimeError(f"{operation} was given tensors on two devices")
        if kwargs.get("device"):
            remote, kwargs["device"] = kwargs["device"] == ELSEWHERE, torch.device("cpu")
        plain, options = tree_map(lambda x: getattr(x, "held", x), (args, kwargs))
        result = operation(*plain, **options)
        PretendedGPU.operations += remote
        if operation.__name__.partition(".")[0].endswith("_"):
            return args[0]
        return tree_map(lambda x: Remote(x) if remote and torch.is_tensor(x) else x, result)


@contextmanager
def pretending(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(placement, "_CUDA", ELSEWHERE)
    adam = torch.optim.Adam  # its fused kernel knows real devices only
    monkeypatch.setattr(torch.optim, "Adam", lambda *a, fused, **k: adam(*a, **k))
    PretendedGPU.operations = 0
    with running(device="cuda"), PretendedGPU():
        yield
    assert PretendedGPU.operations > 0


def shadows(recipe):
    return [policy.act(X) for policy in Recipe(recipe, (8,), 2)(LOGS, HALVES, SEEDS)]


def dp_sgd():
    settings = private.PrivateSettings(8, steps=3, rate=0.6)
    return [x.act(X) for x in private.imitate_privately(LOGS, HALVES, SEEDS, settings, X)]


def imitators_of_images():
    data = Demonstrations(Box(0, 255, (6, 6, 2), np.uint8), Discrete(2), IMAGES, np.arange(20) % 2)
    return imitate(data, ImitationSettings((8,), steps=2, batch=8), SEEDS).outputs(IMAGES).numpy()


def references(env):
    environment = open_environment(env)
    settings = PPOSettings(steps=1, envs=2, rollout=4, epochs=1, minibatches=1)
    probe = np.ones((1, *environment.observation_space.shape))
    return train_ppo(environment, settings, SEEDS).outputs(probe).numpy()


def masks():
    owner, helper = (random_network(box(3), Discrete(3), seed) for seed in (0, 1))
    states = States(box(3, bound=9), X, np.array([20, 20]), np.zeros(2))
    settings = rlaudit.FlareSettings(fooling_rate=0, non_transferability=0, tries=3, states=4)
    made = make_masks(owner, [helper], states, settings, Seed(0))
    assert len(made.values)
    return made.values


def searched(name):
    policy = placement.placed(STORED[name])
    actions, state = policy.step(X, policy.step(X)[1])
    return np.c_[actions.reshape(len(X), -1), state]


STORED = {x: rlaudit.load_policy(SAMPLES / f"policy-1-{x}.safetensors") for x in ("lstm", "bcq")}
STORED["branches"] = Network(
    box(3), box(3), branches([columns(0, 1), affine(2, 1)], [columns(1), Node("softmax")])
)
CASES = {
    **{recipe: partial(shadows, recipe) for recipe in ("imitation", "bcq", "td3+bc")},
    **{env: partial(references, env) for env in ("CartPole-v1", "Pendulum-v1")},
    **{f"placed {name}": partial(searched, name) for name in STORED},
    **{case.__name__: case for case in (dp_sgd, imitators_of_images, masks)},
}


@pytest.fixture(params=CASES)
def case(request, monkeypatch):
    monkeypatch.setenv("RLAUDIT_CACHE", "off")
    monkeypatch.setattr(private, "noise_multiplier", lambda settings, with_scale: 1.0)
    return CASES[request.param]


def test_no_operation_mixes_devices_and_results_come_back(case, monkeypatch):
    def pretended(_):
        with pretending(monkeypatch):
            return case()

    expected = case()
    # The pretence holds for one thread, and tasks within a task stay in its thread.
    np.testing.assert_allclose(run_all(pretended, [0], "")[0], expected, atol=1e-4)


def test_the_pretended_gpu_notices_a_mix(monkeypatch):
    with pretending(monkeypatch), pytest.raises(RuntimeError, match="two devices"):
        torch.ones(2).to(placement.device()) + torch.ones(2)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="PyTorch finds no GPU")
def test_a_gpu_agrees_with_the_cpu(case):
    expected = case()
    torch.cuda.reset_peak_memory_stats()
    with running(device="cuda"):
        np.testing.assert_allclose(case(), expected, atol=2e-2)
    assert torch.cuda.max_memory_allocated() > torch.cuda.memory_allocated()


def test_code_and_the_cpu_need_no_placing(monkeypatch):
    code = wrap_live(np.tanh)
    assert placement.placed(STORED["lstm"]) is STORED["lstm"]
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    with running(device="cuda"):
        assert placement.placed(code) is code


def test_cuda_without_a_gpu_is_refused_in_one_line(cli, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    status, out, err = cli("evaluate", SAMPLES / "policy-1-bcq.safetensors", "--device", "cuda")
    assert (status, out, err.count("\n")) == (2, "", 1) and "Use --device cpu" in err
