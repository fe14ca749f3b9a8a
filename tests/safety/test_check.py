import base64
import importlib
import json
import os
import pickle
import sys
import time
from contextlib import suppress
from pathlib import Path
from random import Random

import payloads
import pytest
from support import SAMPLES, SHARED, Explosive, needs_zoo

import rlaudit
from rlaudit.safety import archives, problems
from rlaudit.safety.audit import examine
from rlaudit.safety.result import CheckResult
from rlaudit.storage.allowed_names import HARMLESS

SCHEDULES = json.loads(Path(__file__).with_name("schedules.json").read_text())


def verdicts(files, folder):
    for name, content in files.items():
        (folder / name).write_bytes(content)
    result = rlaudit.check(folder)
    assert not result.skipped
    return {Path(file.path).name: file.verdict for file in result.files}


def test_what_the_libraries_write_passes(sound, tmp_path):
    assert verdicts(sound, tmp_path) == dict.fromkeys(sound, "no_finding")
    ours = rlaudit.check([*SAMPLES.glob("*.safetensors"), SAMPLES.parent / "policies/formats"])
    assert [file for file in ours.files if file.problems and file.kind != "code"] == []


@needs_zoo
def test_published_models_pass():
    folders = ("zoo", "field", "flare-pong", "arena", "other")
    result = rlaudit.check(*(SHARED / name for name in folders))
    failed = [
        Path(file.path).name for file in result.files if file.problems and file.kind != "code"
    ]
    assert failed == ["talker.mcap"] and len(result.files) > 200
    models = (".zip", ".pkl", ".pt", ".pth", ".onnx", ".npz", ".yml")
    assert [name for name in result.skipped if name.endswith(models)] == []


def test_every_stand_in_is_a_finding_and_none_is_run(sound, tmp_path):
    files = payloads.findings(sound, tmp_path / "marker")
    assert verdicts(files, tmp_path) == dict.fromkeys(files, "finding")
    assert not (tmp_path / "marker").exists() and "this" not in sys.modules


def test_what_cannot_be_read_or_checked_is_inconclusive(sound, tmp_path):
    files = payloads.inconclusive(sound, tmp_path / "marker")
    assert verdicts(files, tmp_path) == dict.fromkeys(files, "inconclusive")


@pytest.mark.parametrize("version", SCHEDULES)
def test_schedules_of_each_python_get_the_same_verdicts(version, tmp_path):
    files = {
        f"{verdict}-{number}.pkl": base64.b64decode(content)
        for verdict, pickles in SCHEDULES[version].items()
        for number, content in enumerate(pickles)
    }
    assert verdicts(files, tmp_path) == {name: name.partition("-")[0] for name in files}


def test_bytecode_that_reads_past_its_constants_does_not_pass(tmp_path):
    content = base64.b64decode(SCHEDULES["3.10"]["no_finding"][0])
    past = content.replace(b"d\x01S\x00", b"d\x63S\x00")  # LOAD_CONST 99, RETURN_VALUE
    assert verdicts({"a.pkl": past}, tmp_path) == {"a.pkl": "inconclusive"}


@pytest.mark.filterwarnings("ignore")
def test_each_listed_name_is_its_own_modules_and_no_module():
    """A name that a module merely imports would open the way to another library."""
    for module, name in HARMLESS:
        if module.startswith(("ray.", "jax.")):  # slow to import
            continue
        try:
            found = getattr(importlib.import_module(module), name, None)
        except ImportError:  # a library, or a version of one, that is not installed
            continue
        if found is not None:
            assert type(found) is not type(os), (module, name)
            home = getattr(found, "__module__", None) or module
            assert home.split(".")[0].lstrip("_") == module.split(".")[0], (module, name)


def test_a_finding_names_the_entry_and_the_call(sound, tmp_path, cli):
    bomb = pickle.dumps(Explosive(tmp_path / "marker"))
    (path := tmp_path / "model.zip").write_bytes(payloads.with_field(sound, lr_schedule=bomb))
    status, out, _ = cli("check", path, "--json")
    ((problem,),) = (file.problems for file in CheckResult.model_validate_json(out).files)
    assert (status, problem.entry) == (1, "data > lr_schedule") and problem.name.endswith("io.open")


def test_a_folder_summarises_what_it_skips_and_never_passes_without_a_model(sound, tmp_path, cli):
    for number in range(500):
        (tmp_path / f"notes-{number}.txt").write_text("cat\ndog\n")
    (tmp_path / "._model.zip").write_bytes(b"\x00\x05\x16\x07" + bytes(80))
    (tmp_path / "loop").symlink_to(tmp_path)
    assert cli("check", tmp_path)[0] == 3
    assert cli("check", tmp_path / "notes-0.txt")[0] == 0
    (tmp_path / "model.zip").write_bytes(sound["model.zip"])
    status, out, _ = cli("check", tmp_path)
    assert status == 0 and ".txt (500)" in out and len(out) < 1000
    assert len(rlaudit.check(tmp_path).skipped) == 501
    os.mkfifo(tmp_path / "pipe.pt")
    assert cli("check", tmp_path)[0] == 3
    assert cli("check", tmp_path / "absent")[0] == 2


def test_code_beside_a_model_is_inconclusive_at_any_depth(sound, tmp_path):
    (folder := tmp_path.joinpath(*"a" * 200)).mkdir(parents=True)
    (folder / "model.zip").write_bytes(sound["model.zip"])
    (folder / "setup.py").write_text("print()")
    assert [file.verdict for file in rlaudit.check(tmp_path).files] == [
        "no_finding",
        "inconclusive",
    ]


@pytest.mark.parametrize("suffix", payloads.COMPRESSORS)
def test_a_compressed_stream_stops_at_the_limit(suffix, tmp_path, monkeypatch):
    monkeypatch.setattr(archives, "MAX_ENTRY_BYTES", 2**17)
    (path := tmp_path / f"a.csv.{suffix}").write_bytes(payloads.COMPRESSORS[suffix](b"1" * 2**18))
    assert "too large" in rlaudit.check(path).files[0].problems[0].reason


def test_long_strings_take_linear_time(tmp_path):
    texts = ["a" * 10**6, "a.A" + "a" * 10**6 + "-", "isaaclab" + ".mdp" * 10**5, "${" * 10**5]
    (path := tmp_path / "a.json").write_text(json.dumps({"func": texts, texts[0]: texts}))
    start = time.process_time()
    rlaudit.check(path)
    assert time.process_time() - start < 3


def test_naming_a_file_as_onnx_weights_does_not_hide_what_it_is(tmp_path):
    bomb = pickle.dumps(Explosive(tmp_path / "marker"))
    for content, verdict in (bytes(range(256)), "no_finding"), (bomb, "finding"):
        files = {"a.bin": content, "z.onnx": payloads.onnx_model(weights="a.bin")}
        for name, data in (files | {"both.tar": payloads.tarred(files)}).items():
            (tmp_path / name).write_bytes(data)
        assert rlaudit.check(tmp_path / "both.tar").verdict == verdict
        assert rlaudit.check(tmp_path / "a.bin", tmp_path / "z.onnx").verdict == verdict


def test_onnx_weights_may_not_be_a_link_out_of_the_folder(tmp_path):
    (folder := tmp_path / "model").mkdir()
    (folder / "a.onnx").write_bytes(payloads.onnx_model(weights="w"))
    (folder / "w").write_bytes(bytes(4))
    assert rlaudit.check(folder).verdict == "no_finding"
    (folder / "w").rename(tmp_path / "w")
    (folder / "w").symlink_to(tmp_path / "w")
    assert rlaudit.check(folder).verdict == "finding"


def test_padding_and_nesting_stop_the_search_and_do_not_pass(tmp_path, monkeypatch):
    monkeypatch.setitem(problems.LIMITS, "pickle operations", 1000)
    bomb = nested = pickle.dumps(Explosive(tmp_path / "marker"), 0)
    for _ in range(12):
        nested = payloads.zipped({"inner.pt": nested})
    files = {"padded.pkl": b"N0" * 1000 + bomb, "padded": b"N0" * 1000 + bomb, "deep.zip": nested}
    assert verdicts(files, tmp_path) == dict.fromkeys(files, "inconclusive")


def test_no_damage_makes_a_pickle_pass_that_python_would_follow_further(tmp_path):
    """Python's own unpickler is the oracle. It is given nothing to call."""

    class Watching(pickle.Unpickler):
        def find_class(self, module, name):
            imported.add((module, name))
            return lambda *_: None

    random, passed = Random(0), 0
    for number in range(600):
        content = bytearray(pickle.dumps([{"io": "open"}, slice(1), "os", {1}], number % 6))
        at = random.randrange(len(content))
        content[at : at + random.randrange(2)] = random.choice(b"\x93ci0(2RNhgb.\x94").to_bytes()
        (path := tmp_path / "a.pkl").write_bytes(content)
        examine(path, log := problems.ProblemLog())
        if not log.problems:
            passed, imported = passed + 1, set()
            with path.open("rb") as file, suppress(Exception):
                Watching(file).load()
            modules = {"__builtin__": "builtins"}
            assert {(modules.get(m, m), name) for m, name in imported} <= HARMLESS
    assert 30 < passed < 570
