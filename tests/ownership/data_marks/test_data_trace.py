"""Tracing a policy or a leaked data set to a licensee's copy, and clearing innocent ones."""

import json
import shlex
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import scipy.stats
import torch
from demonstrations import STEPS, demonstrations, memorizer
from support import SAMPLES

import rlaudit
from rlaudit import InputError, Trajectory
from rlaudit.core.seeds import Seed
from rlaudit.ownership.data_marks.key import DataKey
from rlaudit.ownership.marks.codes import cosine_p_values
from rlaudit_studies.privacy.robots import Chunking, train


def policy_of(sold, actions, **more):
    return memorizer(sold.arrays["observations"], actions, **more)


def failed(result):
    return [check.name for check in result.checks if check.passed is False]


def test_a_trained_chunking_policy_is_traced_and_its_unmarked_twin_is_cleared(tmp_path):
    """Each observation holds the time and the episode, as a real robot's scene would."""
    arrays = demonstrations(8)
    rows = np.arange(8 * STEPS)
    phases = (rows % STEPS)[:, None] / np.array([3, 6, 12])
    scene = np.c_[np.eye(8)[rows // STEPS], np.sin(phases), np.cos(phases)]
    np.savez(
        tmp_path / "data.npz", **arrays | {"observations": np.c_[arrays["observations"], scene]}
    )
    rlaudit.mark(tmp_path / "data.npz", licensees=["acme", "bolt"], out=tmp_path / "out")
    results = []
    for path in ("out/bolt.npz", "data.npz"):
        policy = train(Chunking, rlaudit.load_trajectories(tmp_path / path), 1000, Seed(0))
        results.append(rlaudit.trace(tmp_path / "out", policy, data=tmp_path / "data.npz"))
    assert [(x.verdict, x.licensees) for x in results] == [
        ("finding", ["bolt"]),
        ("no_finding", []),
    ]
    assert results[0].p_value_kind == "exact" and results[0].warnings == []


@pytest.mark.parametrize(
    "change", [lambda x: x[:, [2, 0, 1, 3, 4]], np.degrees, lambda x: x[:, :3]]
)
def test_a_policy_with_other_action_columns_or_units_is_still_traced(sold, change):
    assert sold.trace(policy_of(sold, change(sold.copies["acme"]["actions"]))).licensees == ["acme"]


def test_a_policy_at_a_url_is_traced(sold, serve):
    policy = policy_of(sold, sold.copies["acme"]["actions"])

    def answer(request):
        if request.command == "GET":
            return 200, json.dumps({"name": "arm", "inputs": [], "outputs": []}).encode(), {}
        (given,) = json.loads(request.body)["inputs"]
        actions = policy(np.float32(given["data"]).reshape(given["shape"]))
        output = {"name": "actions", "shape": actions.shape, "datatype": "FP32"}
        output["data"] = actions.ravel().tolist()
        return 200, json.dumps({"outputs": [output]}).encode(), {}

    url = f"{serve(answer)[0]}/v2/models/arm/infer"
    assert sold.trace(url).licensees == ["acme"]
    with pytest.raises(InputError, match="--max-queries"):
        sold.trace(url, max_queries=100)


def test_two_averaged_copies_name_both_licensees(sold):
    mean = (sold.copies["acme"]["actions"] + sold.copies["bolt"]["actions"]) / 2
    assert sorted(sold.trace(policy_of(sold, mean)).licensees) == ["acme", "bolt"]


def test_the_stated_power_is_true_and_follows_the_suspects_errors(sold):
    old = sold.arrays["actions"]
    exact, rough = (sold.trace(policy_of(sold, old, error=error)) for error in (0.01, 0.08))
    assert exact.verdict == rough.verdict == "no_finding"
    assert exact.faintest_share < rough.faintest_share
    assert f"{rough.faintest_share:.0%} of its strength" in rough.power
    faint = old + rough.faintest_share * (sold.copies["bolt"]["actions"] - old)
    assert sold.trace(policy_of(sold, faint, error=0.08)).licensees == ["bolt"]
    assert failed(sold.trace(policy_of(sold, old, error=0.4))) == ["trial_watermarks_are_read"]


def test_a_guilty_policy_that_gets_the_wrong_inputs_is_not_cleared(sold):
    policy = policy_of(sold, sold.copies["acme"]["actions"])
    result = sold.trace(lambda batch: policy(np.asarray(batch) * 57))
    assert (result.verdict, failed(result)) == ("inconclusive", ["suspect_resembles_the_data"])


def test_the_scores_of_innocent_slots_follow_the_null_distribution(sold):
    """The suspect is guilty, and its errors are heavy-tailed and correlated in time."""
    noise = np.random.default_rng(0).standard_cauchy(sold.arrays["actions"].shape).cumsum(axis=0)
    result = sold.trace(policy_of(sold, sold.copies["acme"]["actions"] + 1e-4 * noise))
    (reading,) = result.readings
    innocent = np.delete(reading.scores, sold.result.copies[0].slot)
    assert (
        scipy.stats.kstest(cosine_p_values(innocent, reading.dimensions), "uniform").pvalue > 0.01
    )


def test_a_stochastic_policy_gives_one_result_whatever_the_seed(sold):
    policy = policy_of(sold, sold.arrays["actions"])

    def sampling(batch):
        return policy(batch) + 0.01 * torch.randn(len(batch), 5).numpy()

    assert sold.trace(sampling, seed=1).readings == sold.trace(sampling, seed=2).readings


LEAKS = {
    "three episodes": lambda x, a: (x[300:480], a[300:480]),
    "shuffled and rounded": lambda x, a: (x[::-3].round(2), a[::-3].round(2)),
    "in degrees": lambda x, a: (np.degrees(x), np.degrees(a)),
    "with other observations": lambda x, a: (np.ones((len(x), 1)), a),
    "among other data": lambda x, a: (
        np.r_[demonstrations(30, seed=3)["observations"], x[:600]],
        np.r_[demonstrations(30, seed=3)["actions"], a[:600]],
    ),
}


@pytest.mark.parametrize("kind", LEAKS)
def test_a_leak_is_traced_and_the_same_part_of_the_unmarked_data_is_not(sold, kind):
    results = [
        sold.trace([Trajectory(*LEAKS[kind](arrays["observations"], arrays["actions"]))])
        for arrays in (sold.copies["bolt"], sold.arrays)
    ]
    assert [result.licensees for result in results] == [["bolt"], []]


def test_unrelated_data_is_not_cleared_as_if_it_had_been_compared(sold):
    arrays = sold.copies["bolt"]
    result = sold.trace([Trajectory(arrays["observations"][:99] + 50, arrays["actions"][:99] + 50)])
    assert result.verdict == "inconclusive" and not result.licensees


def test_data_that_would_frame_a_licensee_is_refused(sold, tmp_path):
    innocent = policy_of(sold, sold.arrays["actions"])
    forged = 2 * sold.arrays["actions"] - sold.copies["acme"]["actions"]
    for change in ({"actions": forged}, {"observations": sold.arrays["observations"] + 1e-3}):
        np.savez(tmp_path / "data.npz", **sold.arrays | change)
        with pytest.raises(InputError, match="other data, or was changed"):
            sold.trace(innocent, data=tmp_path / "data.npz")
    with pytest.raises(InputError, match="the copy of 'bolt'"):
        sold.trace(innocent, data=sold.out / "bolt.npz")
    with pytest.raises(InputError, match="not a whole data set"):
        sold.trace(innocent, data=rlaudit.load_trajectories(sold.data)[:5])


def test_a_key_cannot_name_code_to_run(sold, tmp_path):
    key = DataKey.load(sold.out)
    header = key.committed.header | {"read_with": {"preprocess": "builtins:print"}}
    replace(key, committed=replace(key.committed, header=header)).save(
        tmp_path / "marks.key", force=False
    )
    with pytest.raises(InputError, match="unknown option"):
        rlaudit.trace(tmp_path, sold.out / "acme.npz", data=sold.data)


def test_the_commands_work_on_a_table_and_the_printed_one_repeats_the_verdict(
    cli, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    arrays = demonstrations()
    columns = np.c_[arrays["observations"], arrays["actions"][:, :3], arrays["timeouts"]]
    names = ["q1", "q2", "q3", "u1", "u2", "u3", "done"]
    pd.DataFrame(columns, columns=names).to_csv("log.csv", index=False)
    flags = "--observation-columns", "q", "--action-columns", "u"
    assert cli("mark", "log.csv", "--licensee", "acme", "--out", "v1", *flags)[0] == 0
    assert "The key traces 1" in cli("inspect", "v1/marks.key")[1]
    assert "--data" in cli("trace", "v1", "v1/acme.csv", *flags)[2]
    status, out, _ = cli(
        "trace", "v1", "v1/acme.csv", "--data", "log.csv", *flags, "--report", "r.html"
    )
    assert status == 1 and "recorded actions" in (tmp_path / "r.html").read_text()
    assert cli(*shlex.split(out.partition("To repeat it: rlaudit")[2].splitlines()[0]))[0] == 1

    torch.manual_seed(0)
    layer = torch.nn.Linear(3, 3)
    layer.weight.data, layer.bias.data = torch.eye(3), torch.zeros(3)
    torch.onnx.export(layer, torch.zeros(1, 3), "copycat.onnx", dynamo=False)
    assert cli("trace", "v1", "copycat.onnx", "--data", "log.csv")[0] == 0
    swapped = "--observation-columns", "u", "--action-columns", "q"
    assert "other actions" in cli("trace", "v1", "copycat.onnx", "--data", "log.csv", *swapped)[2]


def test_a_stored_key_keeps_its_commitment_and_traces_its_copy():
    folder = SAMPLES / "data-marks-1"
    result = rlaudit.trace(
        folder / "key.safetensors",
        folder / "bolt.npz",
        data=folder / "data.npz",
        commitment="4947d450c266da89f3a2387ad2aac8abced47dd998c1a6bbc38a6b01d88f4f64",
    )
    assert result.licensees == ["bolt"] and result.matches[0].score == pytest.approx(
        0.825, abs=1e-3
    )
