"""Tracing suspects whose origin is known."""

import json
import re
import shlex

import numpy as np
import pandas as pd
import pytest
import torch
from gymnasium.spaces import Discrete, MultiBinary, MultiDiscrete
from support import box, random_network

import rlaudit
from rlaudit import InputError, Trajectory
from rlaudit.core.seeds import Seed
from rlaudit.policies.edits import prune
from rlaudit.policies.graph.nodes import Node, branches, columns
from rlaudit.policies.network import Network
from rlaudit.training.imitation import Demonstrations, ImitationSettings, imitate
from rlaudit.worlds.replay import replay
from rlaudit_studies.marks.thieves import averaged
from rlaudit_studies.ownership.copies import add_noise, disguise

FRESH = np.random.default_rng(5).normal(size=(3000, 12)).astype(np.float32)


def log_of(policy, steps=500, noise=0.0):
    actions = policy.act(FRESH[:steps])
    errors = noise * actions.std(axis=0) * np.random.default_rng(6).normal(size=actions.shape)
    return [Trajectory(FRESH[:steps], actions + errors)]


def found_in(result):
    return {reading.code: max(reading.scores) >= reading.needed for reading in result.readings}


def test_a_copy_is_traced_from_its_file_its_code_and_its_log(licensed):
    copy = licensed.copies["bolt"]
    results = [rlaudit.trace(licensed.key, x) for x in (copy, copy.act, log_of(copy))]
    assert [x.read_from for x in results] == ["file", "queries", "log"]
    assert all(x.licensees == ["bolt"] and x.p_value < 1e-50 for x in results)
    assert found_in(results[0]) == {"behaviour": True, "weights": True}
    assert results[0].p_value_kind == "exact"
    # Only a file can show the weight code, so only its p-value is corrected for that.
    assert [x.tests for x in results] == [50 * 4 * 2, 50 * 4, 50 * 4]


def test_a_served_copy_is_traced_within_its_budget(licensed, serve):
    def answer(request):
        if request.command == "GET":
            return 200, b"{}", {}
        (given,) = json.loads(request.body)["inputs"]
        actions = licensed.copies["cog"].act(np.reshape(given["data"], given["shape"]))
        tensor = {"shape": actions.shape, "datatype": "FP32", "data": actions.ravel().tolist()}
        return 200, json.dumps({"outputs": [{"name": "action", **tensor}]}).encode(), {}

    url, requests = serve(answer)
    with pytest.raises(InputError, match="max-queries"):
        rlaudit.trace(licensed.key, f"{url}/v2/models/robot", max_queries=100)
    assert not any(request.body for request in requests)
    assert rlaudit.trace(licensed.key, f"{url}/v2/models/robot").licensees == ["cog"]


def test_the_unmarked_owner_and_an_independent_policy_are_cleared(licensed):
    independent = random_network(box(12, bound=50), box(6, bound=50), seed=2, hidden=(48, 48))
    for suspect in (licensed.owner, independent, log_of(licensed.owner), log_of(independent)):
        result = rlaudit.trace(licensed.key, suspect, alpha=1e-3)
        assert (result.verdict, result.licensees) == ("no_finding", [])


def test_a_log_is_as_long_as_no_finding_says_that_it_must_be(licensed):
    cleared = rlaudit.trace(licensed.key, log_of(licensed.owner, 3000, noise=0.25))
    steps = cleared.steps_needed
    assert cleared.verdict == "no_finding" and f"about {steps:,} steps" in cleared.power
    for name, copy in licensed.copies.items():
        assert rlaudit.trace(licensed.key, log_of(copy, steps, noise=0.25)).licensees == [name]
    short = rlaudit.trace(licensed.key, log_of(licensed.copies["acme"], 20, noise=0.25))
    assert short.verdict == "inconclusive" and steps / 3 < short.steps_needed < 3 * steps


@pytest.mark.parametrize(("lag", "words"), [(1, "1 row after"), (-2, "2 rows before")])
def test_actions_that_are_logged_in_another_row_are_realigned(licensed, lag, words):
    (episode,) = log_of(licensed.copies["acme"])
    log = [Trajectory(episode.observations, np.roll(episode.actions, lag, axis=0))]
    result = rlaudit.trace(licensed.key, log)
    assert result.licensees == ["acme"] and any(words in warning for warning in result.warnings)
    assert rlaudit.trace(licensed.key, [episode]).warnings == []


def test_a_copy_is_not_cleared_by_a_log_that_hides_its_watermark(licensed):
    (episode,) = log_of(licensed.copies["acme"])
    degrees = episode.observations * np.where(np.isin(range(12), (2, 7)), 57.3, 1)
    result = rlaudit.trace(licensed.key, [Trajectory(degrees, episode.actions)])
    assert result.verdict == "inconclusive" and "2, 7 " in result.summary
    noisy = rlaudit.trace(licensed.key, log_of(licensed.copies["acme"], 200, noise=0.8))
    assert noisy.verdict == "inconclusive" and noisy.steps_needed > 200
    # These features are distributed alike, so only the search can show that they are out of order.
    turned = rlaudit.trace(licensed.key, [Trajectory(FRESH[:500, ::-1], episode.actions)])
    assert turned.verdict == "inconclusive" and "in another order" in turned.summary


def test_a_distilled_student_keeps_the_behaviour_code(licensed):
    copy = licensed.copies["dyno"]
    states = np.random.default_rng(7).normal(size=(8000, 12)).astype(np.float32)
    data = Demonstrations(copy.observation_space, copy.action_space, states, copy.act(states))
    student = imitate(data, ImitationSettings((96,), steps=1200, learning_rate=0.02), [Seed(0)])[0]
    assert rlaudit.trace(licensed.key, log_of(student, 3000)).licensees == ["dyno"]
    assert "weights could not be read" in rlaudit.trace(licensed.key, student).warnings[-1]


def test_the_weights_code_survives_noise_pruning_and_reordered_units(licensed):
    changed = disguise(prune(add_noise(licensed.copies["acme"], 0.05, Seed(0)), 0.3), Seed(1))
    result = rlaudit.trace(licensed.key, changed)
    assert result.licensees == ["acme"] and found_in(result)["weights"]


def test_colluders_are_all_named_and_nobody_else(licensed):
    mixed = averaged([licensed.copies[name] for name in ("acme", "cog", "dyno")])
    for suspect in (mixed, log_of(mixed)):
        assert sorted(rlaudit.trace(licensed.key, suspect).licensees) == ["acme", "cog", "dyno"]


def test_a_messy_table_is_traced_and_the_printed_command_repeats_it(licensed, cli, tmp_path):
    """It has gaps, and three of the six actions: out of order, in other units, and rounded."""
    rng, (episode,) = np.random.default_rng(0), log_of(licensed.copies["cog"], 1500, noise=0.03)
    table = pd.DataFrame(episode.observations.round(3)).add_prefix("q")
    table[["hip", "knee", "toe"]] = (30 * episode.actions[:, [4, 0, 3]] + 7).round(2)
    table.mask(rng.random(table.shape) < 0.003).to_csv(log := tmp_path / "a log.csv", index=False)
    flags = "--observation-columns", "q*", "--action-columns", "hip,knee,toe", "--fill", "forward"
    page = tmp_path / "page.html"
    status, out, _ = cli("trace", licensed.key, log, *flags, "--json", "--report", page)
    result = json.loads(out)
    assert (status, result["licensees"], result["commitment_checked"]) == (1, ["cog"], False)
    assert any("actions 4, 0, 3" in warning for warning in result["warnings"])

    again = json.loads(cli(*shlex.split(result["command"])[1:], "--json")[1])
    assert again["matches"] == result["matches"] and again["commitment_checked"]
    text = page.read_text()
    wanted = result["date"], licensed.marks.commitment, "<svg", "can build any licensee"
    assert all(x in text for x in (*wanted, *(x["sha256"] for x in result["inputs"])))
    secret = re.search(rb'secret\\": \\"(\w{64})', licensed.key.read_bytes())[1].decode()
    assert secret not in text + out and "bolt" not in text + out


def test_a_suite_traces_files_and_logs(licensed, tmp_path):
    (episode,) = log_of(licensed.copies["acme"])
    np.savez(tmp_path / "log.npz", observations=episode.observations, actions=episode.actions)
    suspects = json.dumps(["log.npz", str(licensed.folder / "owner.safetensors")])
    key = json.dumps(str(licensed.key))
    (tmp_path / "audit.toml").write_text(f"[[trace]]\nkey = {key}\npolicies = {suspects}\n")
    suite = rlaudit.audit_suite(tmp_path / "audit.toml")
    assert [entry.result.licensees for entry in suite.audits] == [["acme"], []]
    assert type(suite).model_validate_json(suite.to_json()) == suite


def test_unusable_suspects_get_a_one_line_error(licensed, cli, tmp_path):
    np.savez(tmp_path / "narrow.npz", observations=FRESH[:, :5], actions=FRESH[:, :6])
    owner = licensed.folder / "owner.safetensors"
    for key, suspect, words in (
        (licensed.key, licensed.folder / "states.npy", "holds no actions"),
        (licensed.key, tmp_path / "narrow.npz", "observes 12 values"),
        (owner, owner, "not a key from `rlaudit mark`"),
    ):
        status, _, err = cli("trace", key, suspect)
        assert status == 2 and words in err and err.count("\n") == 1


def dense(inputs, outputs, scale=1.0):
    weight = scale * torch.randn(outputs, inputs) / inputs**0.5
    return Node("linear", {"weight": weight, "bias": 0.1 * torch.randn(outputs)})


def recurrent():
    shapes = {"weight_ih": (96, 8), "weight_hh": (96, 32), "bias_ih": (96,), "bias_hh": (96,)}
    return [Node("gru", {name: 0.3 * torch.randn(shape) for name, shape in shapes.items()})]


def convolutional():
    image = Node(
        "image", options={"channels": 2, "height": 2, "width": 2, "order": "channels_first"}
    )
    tensors = {"weight": torch.randn(32, 2, 2, 2) / 2, "bias": torch.zeros(32)}
    return [image, Node("conv", tensors, {"stride": 1}), Node("relu"), Node("flatten")]


def body():
    return [dense(8, 32, 2), Node("relu")]


def dueling():
    return branches([*body(), dense(32, 4)], [*body(), dense(32, 1)], join="add")


def chosen_inside():
    best = Node("reduce", options={"how": "argmax"})
    return [*body(), dense(32, 4), best, Node("onehot", {"choices": torch.tensor([4])})]


GRAPHS = {
    "memory": (box(3, bound=9), lambda: [*recurrent(), dense(32, 3)]),
    "image": (Discrete(4), lambda: [*convolutional(), dense(32, 4)]),
    "mean and deviation": (box(3), lambda: [*body(), dense(32, 6), columns(0, 3), Node("tanh")]),
    "two heads": (
        MultiDiscrete([2, 3]),
        lambda: [*body(), *branches([dense(32, 2)], [dense(32, 3)])],
    ),
    "switches": (MultiBinary(3), lambda: [*body(), dense(32, 3)]),
    "dueling": (Discrete(4), dueling),
    "chosen inside": (Discrete(4, start=2), chosen_inside),
    "chunks": (box(3, bound=9), lambda: [*body(), dense(32, 6)]),
}


@pytest.mark.parametrize("name", GRAPHS)
def test_any_graph_is_traced_from_a_log(name, tmp_path):
    torch.manual_seed(0)
    (space, nodes), shape = GRAPHS[name], (2, 2, 2) if name == "image" else (8,)
    owner = Network(box(*shape, bound=9), space, tuple(nodes()), chunk=1 + (name == "chunks"))
    own, seen = np.random.default_rng(0).normal(size=(2, 60, 40, *shape)).astype(np.float32)
    states = rlaudit.Trajectories([Trajectory(x, x[:, :0]) for x in own], observations_only=True)
    marks = rlaudit.mark(
        owner,
        states=states,
        licensees=["a", "b"],
        out=tmp_path,
        slots=5,
        seed=1,
        strength=0.05 if space.dtype.kind == "f" else 0.1,
        unchecked=True,
    )
    copy = rlaudit.load_policy(tmp_path / "b.safetensors")
    assert [node.op for node in copy.nodes] == [node.op for node in owner.nodes]
    assert 0.02 < marks.copies[1].actions_moved < 0.2
    actions = np.split(replay(copy.step, seen), len(seen))
    if name == "memory":
        owners = replay(owner.step, seen)
        moved = np.sqrt(np.square(np.concatenate(actions) - owners).mean() / owners.var(0).mean())
        assert marks.copies[1].actions_moved == pytest.approx(moved, rel=0.1)
    assert rlaudit.trace(tmp_path, list(map(Trajectory, seen, actions))).licensees == ["b"]
    assert found_in(rlaudit.trace(tmp_path, copy)) == {"behaviour": True, "weights": True}


def test_a_network_with_few_basis_directions_gets_more_from_its_spare_units(tmp_path):
    """On states this narrow its tanh units are all but linear."""
    owner = random_network(box(4), Discrete(2), seed=0, hidden=(64, 64), activation="tanh")
    states = 0.03 * np.random.default_rng(0).normal(size=(4000, 4)).astype(np.float32)
    marks = rlaudit.mark(
        owner,
        states=states,
        licensees="a",
        out=tmp_path,
        slots=20,
        seed=1,
        strength=0.1,
        unchecked=True,
    )
    result = rlaudit.trace(tmp_path, rlaudit.load_policy(tmp_path / "a.safetensors").act)
    assert result.licensees == ["a"] and result.readings[0].dimensions > 30
    assert marks.copies[0].actions_moved < 0.2


def test_a_log_in_which_a_third_of_the_choices_are_random_is_read_nearly_as_well(tmp_path):
    owner = random_network(box(12, bound=50), Discrete(3), seed=0, hidden=(16,))
    rlaudit.mark(
        owner,
        states=FRESH[:1000],
        licensees="a",
        out=tmp_path,
        slots=5,
        strength=0.2,
        seed=1,
        unchecked=True,
    )
    actions, rng = (
        rlaudit.load_policy(tmp_path / "a.safetensors").act(FRESH),
        np.random.default_rng(0),
    )
    slipped = np.where(rng.random(len(FRESH)) < 1 / 3, rng.integers(3, size=len(FRESH)), actions)
    clean, noisy = (rlaudit.trace(tmp_path, [Trajectory(FRESH, x)]) for x in (actions, slipped))
    assert noisy.licensees == ["a"] and noisy.matches[0].score > clean.matches[0].score - 0.1
