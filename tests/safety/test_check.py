import base64
import importlib
import json
import os
import pickle
import sys
from contextlib import suppress
from pathlib import Path
from random import Random

import payloads
import pytest
from support import SAMPLES, SHARED, Explosive, needs_zoo

import rlaudit
from rlaudit.safety import notes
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
    ours = [*SAMPLES.glob("*.safetensors"), SAMPLES.parent / "policies/formats"]
    assert rlaudit.check(ours).verdict == "no_finding"


@needs_zoo
def test_published_models_pass():
    result = rlaudit.check(*(SHARED / name for name in ("zoo", "field", "flare-pong", "arena")))
    assert result.verdict == "no_finding" and len(result.files) > 150
    models = (".zip", ".pkl", ".pt", ".pth", ".onnx", ".npz", ".yml")
    assert [name for name in result.skipped if name.endswith(models)] == []


def test_every_stand_in_is_a_finding_and_none_is_run(sound, tmp_path):
    files = payloads.findings(sound, tmp_path / "marker")
    assert verdicts(files, tmp_path) == dict.fromkeys(files, "finding")
    assert not (tmp_path / "marker").exists() and "this" not in sys.modules


def test_what_cannot_be_read_or_judged_is_inconclusive(sound, tmp_path):
    files = payloads.doubts(sound, tmp_path / "marker")
    assert verdicts(files, tmp_path) == dict.fromkeys(files, "inconclusive")


@pytest.mark.parametrize("version", SCHEDULES)
def test_schedules_of_each_python_are_judged_alike(version, tmp_path):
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


def test_a_folder_lists_what_it_skips_and_never_passes_for_nothing(sound, tmp_path, cli):
    (tmp_path / "notes.txt").write_text("cat\ndog\n")
    (tmp_path / "._model.zip").write_bytes(b"\x00\x05\x16\x07" + bytes(80))
    (tmp_path / "loop").symlink_to(tmp_path)
    assert cli("check", tmp_path)[0] == cli("check", tmp_path / "notes.txt")[0] == 3
    (tmp_path / "model.zip").write_bytes(sound["model.zip"])
    status, out, _ = cli("check", tmp_path)
    assert status == 0 and "notes.txt" in out and "._model.zip" in out
    os.mkfifo(tmp_path / "pipe.pt")
    assert cli("check", tmp_path)[0] == 3
    assert cli("check", tmp_path / "absent")[0] == 2


def test_code_beside_a_model_gets_a_warning_at_any_depth(sound, tmp_path):
    (folder := tmp_path.joinpath(*"a" * 200)).mkdir(parents=True)
    (folder / "model.zip").write_bytes(sound["model.zip"])
    (folder / "setup.py").write_text("print()")
    result = rlaudit.check(tmp_path)
    assert result.verdict == "no_finding" and "setup.py" in result.warnings[0]


def test_onnx_weights_may_not_be_a_link_out_of_the_folder(tmp_path):
    (folder := tmp_path / "model").mkdir()
    (folder / "a.onnx").write_bytes(payloads.onnx_model(weights="w"))
    (folder / "w").write_bytes(bytes(4))
    assert rlaudit.check(folder).verdict == "no_finding"
    (folder / "w").rename(tmp_path / "w")
    (folder / "w").symlink_to(tmp_path / "w")
    assert rlaudit.check(folder).verdict == "finding"


def test_padding_and_nesting_stop_the_search_and_do_not_pass(tmp_path, monkeypatch):
    monkeypatch.setitem(notes._LIMITS, "pickle operations", 1000)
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
        if not examine(path)[1].problems:
            passed, imported = passed + 1, set()
            with path.open("rb") as file, suppress(Exception):
                Watching(file).load()
            modules = {"__builtin__": "builtins"}
            assert {(modules.get(m, m), name) for m, name in imported} <= HARMLESS
    assert 30 < passed < 570
