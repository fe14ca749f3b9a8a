"""A suspect behind a real HTTP server, which each test starts on this machine."""

import itertools
import json
import time
import traceback
from dataclasses import replace
from email.utils import formatdate

import numpy as np
import pytest
from gymnasium.spaces import Dict, Discrete
from support import SAMPLES, Noise, box, random_network

import rlaudit
from rlaudit import InputError
from rlaudit.policies.live import with_spaces
from rlaudit.policies.loading import named_policy
from rlaudit.policies.served import endpoint
from rlaudit.policies.spaces import supported

KEY, MODEL, TOKEN = SAMPLES / "key-1.safetensors", "/v2/models/agent", "s3cret/t0ken+value"


def tensor(name, values):
    datatype = "FP32" if values.dtype.kind == "f" else "INT64"
    data = values.ravel().tolist()
    return {"name": name, "shape": list(values.shape), "datatype": datatype, "data": data}


def reply(content, status=200, **headers):
    return status, json.dumps(content).encode(), headers


def model(function, inputs=None, outputs=None):
    """Answers as the protocol says. `inputs` and `outputs` are shapes by name."""

    def answer(request):
        if request.command == "GET":
            listed = [
                [{"name": k, "datatype": "FP32", "shape": v} for k, v in (side or {}).items()]
                for side in (inputs, outputs)
            ]
            return reply({"name": "agent", "inputs": listed[0], "outputs": listed[1]})
        assert request.path == f"{MODEL}/infer"
        given = json.loads(request.body)["inputs"]
        arrays = {x["name"]: np.float32(x["data"]).reshape(x["shape"]) for x in given}
        for name, shape in (inputs or {}).items():
            assert all(n in (-1, m) for n, m in zip(shape, arrays[name].shape, strict=True))
        return reply({"outputs": [tensor(*item) for item in function(**arrays).items()]})

    return answer


def rows_of(requests):
    return [json.loads(r.body)["inputs"][0]["shape"][0] for r in requests if r.body]


@pytest.fixture(scope="module")
def key():
    return rlaudit.load_key(KEY)


@pytest.fixture
def copy(key):
    shape = [-1, *key.observation_space.shape]
    return model(lambda obs: {"action": key.owner.act(obs)}, {"obs": shape}, {"action": [-1]})


@pytest.fixture(autouse=True)
def token(monkeypatch):
    monkeypatch.setenv("RLAUDIT_TOKEN", TOKEN)
    monkeypatch.setattr(endpoint, "_FIRST_PAUSE", 0.001)


def test_a_served_copy_gets_the_result_of_its_actions_and_the_token_is_in_none(
    serve, copy, key, cli, tmp_path
):
    url, requests = serve(copy)
    flags = ("--alpha", 0.05, "--batch-size", 300, "--json", "--report", tmp_path / "page.html")
    status, output, error = cli("verify", KEY, f"{url}{MODEL}/infer", *flags)
    result, local = (
        json.loads(output),
        json.loads(rlaudit.verify(key, key.owner.act, alpha=0.05).to_json()),
    )
    assert status == 1
    assert all(result[x] == local[x] for x in ("verdict", "p_value", "comparisons", "flare"))
    assert max(rows_of(requests)) <= 300
    used = result["settings"]["served"]
    assert (used["queries"], used["requests"]) == (sum(rows_of(requests)), len(requests))
    assert {request.headers["Authorization"] for request in requests} == {f"Bearer {TOKEN}"}
    assert TOKEN not in output + error + (tmp_path / "page.html").read_text()


def test_an_unrelated_model_without_metadata_that_returns_logits_is_cleared(serve):
    def env():
        return Noise(box(12), Discrete(4))

    owner, stranger = (random_network(box(12), Discrete(4), seed) for seed in (0, 1))
    key = rlaudit.fingerprint(owner, env, flare=rlaudit.FlareSettings(masks=0), seed=0)
    url, _ = serve(model(lambda **x: {"out": stranger.outputs(x["input-0"])[0].numpy()}))
    served, local = (rlaudit.verify(key, x, env=env) for x in (url + MODEL, stranger))
    assert (served.verdict, served.comparisons) == ("no_finding", local.comparisons)


@pytest.mark.parametrize("batch", [-1, 1])
def test_memory_travels_with_each_request_and_a_fixed_batch_is_kept(serve, batch):
    def step(obs, h_in):
        return {"h_out": h_in + obs[None], "action": h_in[0] - obs}

    memory = [1, batch, 2]
    inputs, outputs = {"obs": [batch, 2], "h_in": memory}, {"h_out": memory, "action": [batch, 2]}
    policy, state = named_policy(serve(model(step, inputs, outputs))[0] + MODEL), None
    episodes = np.arange(18.0).reshape(3, 3, 2)
    for seen in episodes:
        actions, state = policy.step(seen, state)
    np.testing.assert_array_equal(actions, episodes[0] + episodes[1] - episodes[2])


def test_a_dictionary_is_sent_as_its_parts_and_outputs_are_rescaled(serve):
    shapes = {"goal": [-1, 2], "door": [-1, 1]}
    url, _ = serve(model(lambda goal, door: {"a": goal * door}, shapes, {"a": [-1, 2]}))
    space = supported(Dict(goal=box(2), door=Discrete(3)), "", dictionary=True)
    policy = with_spaces(named_policy(url + MODEL, rescale="env"), space, box(2, bound=4))
    np.testing.assert_array_equal(policy.act({"goal": [[0.25, -0.5]], "door": [2]}), [[2, -4]])
    assert rlaudit.evaluate(policy, lambda: Noise(Dict(space.parts), box(2, bound=4), 2)).returns


def test_actions_that_look_unscaled_are_not_cleared(serve):
    shapes = {"goal": [-1, 2], "door": [-1, 1]}
    url, _ = serve(model(lambda goal, door: {"a": np.tanh(goal)}, shapes, {"a": [-1, 2]}))
    key = rlaudit.load_key(SAMPLES / "key-2.safetensors")
    key = replace(key, visited_answers=np.full_like(key.visited_answers, 2))
    result = rlaudit.verify(key, url + MODEL, alpha=0.1)
    assert result.verdict == "inconclusive" and "--rescale" in result.power


def test_passing_failures_are_retried_and_a_batch_too_large_is_halved(serve, copy, key):
    failures = iter([None, reply({}, 503), reply({}, 429, **{"Retry-After": 0})])

    def answer(request):
        if request.body and rows_of([request])[0] > 100:
            return reply({"error": "too large"}, 413)
        return next(failures, None) if len(requests) <= 3 else copy(request)

    url, requests = serve(answer)
    assert rlaudit.verify(key, url + MODEL, alpha=0.05).verdict == "finding"
    assert sum(rows > 100 for rows in rows_of(requests)) <= 2


def dripping():
    while True:
        time.sleep(0.02)
        yield b" "


FAILURES = {
    "status 503.*in 3 tries": lambda _: reply({}, 503),
    "within 0.2 seconds": lambda _: time.sleep(0.5),
    "did not answer within": lambda _: (200, dripping(), {}),
    "over the limit": lambda _: (200, itertools.repeat(b" " * 2**22), {}),
    "valid token in RLAUDIT_TOKEN": lambda r: reply({"error": r.headers["Authorization"]}, 401),
    "status 400": lambda r: reply({"error": "x" * 130 + r.headers["Authorization"]}, 400),
    "not answer in JSON": lambda r: (200, f"<p>{TOKEN}".encode(), {}),
    "makes no sense": lambda r: reply({"outputs": [{"name": "action", "data": [TOKEN]}]}),
    "not finite": lambda r: reply({"outputs": [tensor("action", np.full(rows_of([r]), np.nan))]}),
    "do.* not fit": lambda r: reply({"outputs": [tensor("action", np.full(rows_of([r]), 9))]}),
    "got actions of shape": lambda r: reply({"outputs": [tensor("action", np.zeros(1, int))]}),
}


@pytest.mark.parametrize("message", FAILURES)
def test_a_server_that_fails_gives_no_verdict_and_never_shows_the_token(serve, copy, key, message):
    url, _ = serve(lambda r: FAILURES[message](r) if r.body else copy(r))
    with pytest.raises(InputError, match=message) as caught:
        rlaudit.verify(key, url + MODEL, timeout=0.2 if "within" in message else 30, retries=2)
    assert TOKEN[:6] not in "".join(traceback.format_exception(caught.value))


def test_no_redirect_is_followed(serve, copy, cli):
    elsewhere, received = serve(copy)
    url, _ = serve(lambda request: reply({}, 307, Location=elsewhere + request.path))
    status, _, error = cli("verify", KEY, url + MODEL)
    assert (status, received) == (2, []) and "redirect" in error


def test_the_budget_is_never_passed(serve, copy, key):
    url, requests = serve(copy)
    with pytest.raises(InputError, match=r"0 were sent\. Raise --max-queries"):
        rlaudit.verify(key, url + MODEL, max_queries=10)
    assert rows_of(requests) == []
    whole = rlaudit.verify(key, url + MODEL, alpha=0.05).settings["served"]["queries"]
    requests.clear()
    result = rlaudit.verify(key, url + MODEL, alpha=0.05, max_queries=whole - 1)
    assert (result.verdict, result.flare) == ("finding", None) and "budget" in result.flare_note
    assert sum(rows_of(requests)) < whole


def test_a_bad_address_or_token_is_refused_before_anything_is_sent(serve, copy, cli, monkeypatch):
    url, requests = serve(copy)
    for arguments, word in (
        ([url], "/v2/models/NAME"),
        ([f"{url}{MODEL}?token=hunter2"], "RLAUDIT_TOKEN"),
        ([url.replace("//", "//me:hunter2@") + MODEL], "RLAUDIT_TOKEN"),
        ([url + MODEL, "--timeout", 0], "--timeout"),
        ([url + MODEL, "--reference", url + MODEL], "Only the suspect"),
    ):
        status, _, error = cli("verify", KEY, *arguments)
        assert status == 2 and word in error and "hunter2" not in error
    monkeypatch.setenv("RLAUDIT_TOKEN", "hunter2\nX: y")
    status, _, error = cli("verify", KEY, url + MODEL)
    assert (status, requests) == (2, []) and "hunter2" not in error


def test_answers_from_two_versions_are_refused(serve):
    def canary(request):
        _, body, _ = model(lambda **x: {"action": x["input-0"][:, 0]})(request)
        return reply(json.loads(body) | {"model_version": str(len(requests) // 4 + 1)})

    url, requests = serve(canary)
    policy = named_policy(url + MODEL)
    assert policy.act(np.ones((300, 2))).shape == (300, 1)
    with pytest.raises(InputError, match=f"then from version 2. Name one, as .*{MODEL}/versions/1"):
        policy.act(np.ones((1, 2)))


@pytest.mark.parametrize("has_metadata", [True, False])
def test_text_outputs_are_passed_over_and_missing_metadata_may_have_status_400(serve, has_metadata):
    def answer(request):
        text = {"name": "trace_id", "datatype": "BYTES", "shape": [1], "data": ["a1"]}
        if request.command == "POST":
            return reply({"outputs": [text, tensor("out", np.full((1, 1), 0.5))]})
        numbers = [{"name": x, "datatype": "FP32", "shape": [-1, 1]} for x in ("obs", "out")]
        listed = {"inputs": numbers[:1], "outputs": [text, numbers[1]]}
        return reply(listed) if has_metadata else reply({"error": "no metadata"}, 400)

    assert named_policy(serve(answer)[0] + MODEL).act(np.zeros((1, 1))).tolist() == [[0.5]]


def test_a_date_in_retry_after_is_waited_for(serve, monkeypatch):
    pauses, plain = [], model(lambda **x: {"action": x["input-0"]})
    monkeypatch.setattr(endpoint.time, "sleep", pauses.append)
    asked = [formatdate(time.time() + 20, usegmt=True), "soon", formatdate(0, usegmt=True)]
    url, _ = serve(lambda r: reply({}, 429, **{"Retry-After": asked.pop(0)}) if asked else plain(r))
    named_policy(url + MODEL).act(np.zeros((1, 1)))
    assert 10 < pauses[0] <= 20 and pauses[1:] == [0.002, 0.004]
