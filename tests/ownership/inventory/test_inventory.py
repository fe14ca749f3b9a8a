"""`inventory`, from Python, the command line and a suite."""

import hashlib
import json
import os
import shutil
from xml.etree import ElementTree

import numpy as np
import onnx
import pytest
import safetensors.torch
import torch
from support import SHARED, Explosive

import rlaudit
from rlaudit.ownership.inventory import reading
from rlaudit.ownership.inventory.result import COPY_RELATIONS
from rlaudit_studies.inventory.registry import generate
from rlaudit_studies.inventory.study import score


@pytest.fixture(autouse=True)
def one_process():
    with rlaudit.running(workers=1):
        yield


def weights(seed):
    generator = torch.Generator().manual_seed(seed)
    shapes = {"0.weight": (32, 6), "2.weight": (32, 32), "4.weight": (2, 32)}
    return {name: torch.randn(shape, generator=generator) for name, shape in shapes.items()}


@pytest.fixture
def folder(tmp_path):
    (folder := tmp_path / "registry").mkdir()
    torch.save(weights(0), folder / "a.pt")
    safetensors.torch.save_file(weights(0), folder / "b.safetensors")
    torch.save(weights(1), folder / "other.pt")
    return folder


def relations(result):
    return {(link.first, link.second): link.relation for link in result.links}


def test_planted_relatives_are_found_and_no_stranger_is_linked(tmp_path):
    planted = generate(tmp_path, 80, seed=0)
    result = rlaudit.inventory(tmp_path)
    scores = score(result, planted)
    outcomes = scores["outcomes"].values()
    assert sum(x.found for x in outcomes) == sum(x.planted for x in outcomes) > 20
    assert sum(x.described_rightly for x in outcomes) >= 0.8 * sum(x.planted for x in outcomes)
    assert (scores["false_copies"], scores["false_links"]) == (0, 0)
    assert result.pairs_compared < 4 * len(planted)
    assert len(result.links) == sum(len(family) - 1 for family in result.families)


def test_the_json_lists_each_policy_and_family(cli, folder):
    status, out, _ = cli("inventory", folder, "--json")
    result = json.loads(out)
    content = (folder / "a.pt").read_bytes()
    assert (status, result["families"]) == (0, [["a.pt", "b.safetensors"]])
    assert result["policies"][0] == {
        "path": "a.pt",
        "format": "PyTorch checkpoint",
        "safety": "no_finding",
        "size": len(content),
        "sha256": hashlib.sha256(content).hexdigest(),
        "parameters": 32 * (6 + 32 + 2),
        "unreadable": None,
    }


def test_bad_files_are_listed_and_stop_nothing(folder):
    (folder / "empty.onnx").touch()
    (folder / "cut.pt").write_bytes((folder / "a.pt").read_bytes()[:900])
    (folder / "pointer.pt").write_text("version https://git-lfs.github.com/spec/v1\n")
    torch.save({"0.weight": torch.full((32, 6), torch.nan)}, folder / "nan.pt")
    torch.save({"0.weight": torch.zeros(1).expand(2**20, 2**20)}, folder / "huge.pt")
    torch.save({"0.weight": torch.zeros(2**19 + 1, 2, dtype=torch.half)}, folder / "long.pt")
    torch.save({"bias": torch.ones(3)}, folder / "no-layers.pt")
    os.mkfifo(folder / "pipe.pt")
    (folder / "loop").symlink_to(folder)
    result = rlaudit.inventory(folder)
    unreadable = {x.path for x in result.policies if x.unreadable}
    assert unreadable == {"empty.onnx", "cut.pt", "pointer.pt", "nan.pt", "huge.pt", "long.pt"}
    assert result.families == [["a.pt", "b.safetensors"]]
    assert result.verdict == rlaudit.check(folder).verdict == "inconclusive"


def test_an_unsafe_file_fails_the_gate_until_it_is_accepted(cli, folder, tmp_path):
    marker, sarif, junit = (tmp_path / name for name in ("ran", "out.sarif", "out.xml"))
    torch.save(weights(1) | {"extra": Explosive(marker)}, folder / "unsafe.pt")
    status, out, _ = cli("inventory", folder, "--json", "--sarif", sarif, "--junit", junit)
    unsafe = [x["path"] for x in json.loads(out)["policies"] if x["safety"] == "finding"]
    assert (status, unsafe, marker.exists()) == (1, ["unsafe.pt"], False)
    assert [x["ruleId"] for x in json.loads(sarif.read_text())["runs"][0]["results"]] == ["check"]
    assert ElementTree.parse(junit).find("testsuite").get("failures") == "1"

    suite = tmp_path / "audit.toml"
    suite.write_text('[[inventory]]\nfolder = "registry"\n')
    assert cli("audit", suite)[0] == 1
    assert cli("inventory", folder, "--baseline", tmp_path / "ok.json", "--update-baseline")[0] == 0
    suite.write_text('[[inventory]]\nfolder = "registry"\nbaseline = "ok.json"\n')
    result = rlaudit.audit_suite(suite)
    assert result.status == 0
    stored = type(result).model_validate_json(result.to_json())
    assert ["a.pt", "b.safetensors"] in stored.audits[0].result.families


def test_file_names_stay_text(cli, folder, tmp_path):
    for name in ("<script>$\\frac{$[red].pt", "日本\x1b[2J.pt", os.fsdecode(b"\xe9.pt")):
        shutil.copy(folder / "a.pt", folder / name)
    status, out, _ = cli("inventory", folder, "--verbose", "--report", tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text()
    assert status == 0
    assert "<script>$\\frac{$[red].pt" in out
    assert "\x1b" not in out
    assert "<script" not in page
    assert "&lt;script&gt;$\\frac{$[red].pt</text>" in page
    assert "\\xe9.pt" in page


def test_names_that_are_shown_alike_keep_their_own_content(cli, folder, tmp_path):
    shutil.copy(folder / "a.pt", folder / os.fsdecode(b"\xe9.pt"))
    torch.save(weights(2), folder / "\\xe9.pt")
    (folder / os.fsdecode(b"empty\xe9.pt")).touch()
    _, out, _ = cli("inventory", folder, "--json", "--report", tmp_path / "page.html")
    assert len({policy["sha256"] for policy in json.loads(out)["policies"]}) == 5


def test_a_second_run_reads_only_what_is_new(folder, tmp_path, monkeypatch):
    opened, read = [], reading.read_weights
    monkeypatch.setattr(reading, "read_weights", lambda x: opened.append(x.name) or read(x))
    with rlaudit.running(workers=1, cache=tmp_path / "cache"):
        rlaudit.inventory(folder)
        opened.clear()
        (folder / "a.pt").rename(folder / "z.pt")
        assert rlaudit.inventory(folder).families == [["b.safetensors", "z.pt"]]
        assert opened == []
        torch.save({"0.weight": torch.rand(3, 5)}, folder / "z.pt")
        assert rlaudit.inventory(folder).families == []
        assert opened == ["z.pt"]


def test_equal_onnx_files_with_other_external_weights_are_not_the_same(tmp_path):
    for name, seed in (("a", 0), ("b", 1), ("c", 0)):
        (place := tmp_path / "registry" / name).mkdir(parents=True)
        matrix = np.random.default_rng(seed).normal(size=(6, 2)).astype(np.float32)
        x, y = (onnx.helper.make_tensor_value_info(n, 1, [1, k]) for n, k in (("x", 6), ("y", 2)))
        node = onnx.helper.make_node("MatMul", ["x", "w"], ["y"])
        graph = onnx.helper.make_graph(
            [node], "g", [x], [y], [onnx.numpy_helper.from_array(matrix, "w")]
        )
        options = {"save_as_external_data": True, "location": "m.data", "size_threshold": 0}
        onnx.save(onnx.helper.make_model(graph), place / "m.onnx", **options)
    with rlaudit.running(workers=1, cache=tmp_path / "cache"):
        for _ in range(2):
            result = rlaudit.inventory(tmp_path / "registry")
            assert len({policy.sha256 for policy in result.policies}) == 1
            assert relations(result) == {("a/m.onnx", "c/m.onnx"): "same_file"}


def test_a_failed_comparison_is_a_warning(folder, monkeypatch):
    monkeypatch.setattr(reading, "relate", lambda *_: 1 / 0)
    result = rlaudit.inventory(folder)
    assert result.families == []
    assert len(result.warnings) == 3
    assert all("was not compared" in warning for warning in result.warnings)


def test_a_file_or_an_empty_folder_is_no_pass(cli, folder, tmp_path):
    (tmp_path / "empty").mkdir()
    assert cli("inventory", folder / "a.pt")[0] == cli("inventory", folder / "absent")[0] == 2
    assert cli("inventory", tmp_path / "empty", "--report", tmp_path / "page.html")[0] == 3


@pytest.mark.skipif(not (SHARED / "field").is_dir(), reason="the real files are not in ../shared")
def test_the_known_relations_of_real_files_are_found_and_no_other_copy(tmp_path):
    for name in ("field", "zoo"):
        (tmp_path / name).symlink_to(SHARED / name)
    result = rlaudit.inventory(tmp_path)
    assert [x.path for x in result.policies if x.unreadable] == []
    found = {tuple(x.rpartition("/")[2] for x in pair): y for pair, y in relations(result).items()}
    copies = {name for pair, y in found.items() if y in COPY_RELATIONS for name in pair}
    pairs = [
        ("dance.onnx", "dance.pt"),
        ("gangnam.onnx", "gangnam.pt"),
        ("act", "act-tuned"),
        ("best_000039296_20119552_reward_722.298.pth", "checkpoint_000040064_20512768.pth"),
    ]
    balls = {"3DBall-499255.onnx", "3DBall-499255.pt", "3DBall-511255.onnx"}
    assert {
        pair for pair, y in found.items() if y in COPY_RELATIONS and not set(pair) <= balls
    } == set(pairs)
    assert balls <= copies
    assert found["berkeley-a.onnx", "berkeley-b.onnx"] == "shared_start"
    linked = {name for pair in found for name in pair}
    assert not linked & {"reach-1.onnx", "reach-2.onnx", "limx-gym.onnx", "berkeley-legs.onnx"}
