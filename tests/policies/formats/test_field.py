"""Policies as robot and game teams ship them. Each one's own runtime is the oracle."""

import os

import numpy as np
import pytest
import torch
from gymnasium.spaces import Discrete
from support import SHARED

import rlaudit
from rlaudit import load_policy
from rlaudit.policies.spaces import Joined, describe

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
import onnx
import onnxruntime

FIELD = SHARED / "field"
pytestmark = [
    pytest.mark.skipif(not FIELD.is_dir(), reason="the teams' files are not in ../shared"),
    pytest.mark.filterwarnings("ignore"),
]
STEPS = 50
SCRIPTS = {
    "g1-walk/motion.pt": (47, 12),
    "torchscript/charleston.pt": (376, 29),
    "torchscript/dance.pt": (154, 29),
    "torchscript/go2-himloco.pt": (270, 12),
    "torchscript/go2.pt": (45, 12),
    "torchscript/l4w4.pt": (570, 16),
}
MODELS = {
    "boxing/trojan.onnx": (32, 18),
    "godot/FlyBy.onnx": (8, 2),
    **{f"godot/reach-{run}.onnx": (84, 2) for run in (1, 2)},
    **{f"ml-agents/3DBall-{step}.onnx": (8, 2) for step in (499255, 511255)},
    **{f"onnx/berkeley-{name}.onnx": (45, 12) for name in ("a", "b", "legs")},
    "onnx/brax-go1.onnx": (48, 12),
    "onnx/dance.onnx": (154, 29),
    **{f"onnx/limx-{name}.onnx": (36, 6) for name in ("gym", "lab")},
    "onnx/mjlab/policy.onnx": (96, 29),
}


def episode(*shape):
    return np.random.default_rng(0).normal(0, 0.5, (STEPS, 1, *shape)).astype(np.float32)


def played(policy, observations):
    actions, state = [], None
    for seen in observations:
        action, state = policy.step(seen, state)
        actions.append(action)
    return np.concatenate(actions)


def runtime(model):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


@pytest.mark.parametrize("name", SCRIPTS)
def test_torchscript(name, capfd):
    policy, module = load_policy(FIELD / name), torch.jit.load(FIELD / name)
    assert (*policy.observation_space.shape, *policy.action_space.shape) == SCRIPTS[name]
    assert policy.recurrent == ("motion" in name)
    seen = episode(SCRIPTS[name][0])
    expected = torch.cat([module(torch.tensor(x)) for x in seen]).detach()
    np.testing.assert_allclose(played(policy, seen), expected, atol=1e-4)


@pytest.mark.parametrize("name", MODELS)
def test_onnx_with_one_observation(name):
    policy, session = load_policy(FIELD / name), runtime(FIELD / name)
    assert (*policy.observation_space.shape, *policy.action_space.shape) == MODELS[name]
    assert not policy.recurrent
    seen, port = episode(MODELS[name][0]), session.get_inputs()[0]
    dummy = {"state_ins": np.zeros(1, np.float32)} if "godot" in name else {}
    wanted = ["deterministic_continuous_actions"] if "3DBall" in name else None
    rows = seen if len(port.shape) == 2 else seen[:, 0]
    expected = [session.run(wanted, {port.name: x, **dummy})[0].ravel() for x in rows]
    np.testing.assert_allclose(played(policy, seen), expected, atol=1e-4)


@pytest.mark.parametrize("name, choices", [("DungeonEscape", 7), ("Hallway", 5)])
def test_ml_agents_with_masks_and_memory(name, choices):
    path, rng = FIELD / "ml-agents" / f"{name}.onnx", np.random.default_rng(0)
    policy, model = load_policy(path), onnx.load(path)
    assert policy.action_space == Discrete(choices)
    assert describe(policy.observation_space) in (
        "371 values",
        "a dictionary (obs_0: 105 values; obs_1: 3 values)",
    )
    softmax = next(node for node in model.graph.node if node.op_type == "Softmax")
    model.graph.output.add(name=softmax.output[0])
    session, state = runtime(model.SerializeToString()), None
    memory = {"recurrent_in": np.zeros((1, 1, 128), np.float32)} if policy.recurrent else {}
    assert bool(memory) == (name == "Hallway")
    for x in episode(*policy.observation_space.shape):
        mask = rng.permutation(np.arange(choices) > 1)[None]
        space = policy.observation_space
        parts = space.split(x) if isinstance(space, Joined) else {"vector_observation": x}
        *rest, chances = session.run(None, parts | memory | {"action_masks": mask.astype("f")})
        memory = dict.fromkeys(memory, rest[-1])
        fed = policy.program.feed(1, torch.tensor(mask), None)
        np.testing.assert_allclose(policy.outputs(x, state, fed)[0].softmax(1), chances, atol=1e-4)
        many = [None if y is None else np.repeat(y, 2000, axis=0) for y in (x, state, mask)]
        action, state = policy.step(x, state, mask=mask)
        assert action == chances.argmax()
    drawn = policy.step(*many[:2], mask=many[2], rng=rng)[0]
    np.testing.assert_allclose(np.bincount(drawn, minlength=choices) / 2000, chances[0], atol=0.04)


def test_lineage_finds_a_torchscript_module_in_its_onnx_export():
    result = rlaudit.lineage(FIELD / "torchscript/dance.pt", FIELD / "onnx/dance.onnx")
    assert result.verdict == "finding"
