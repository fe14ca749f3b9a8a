import os
from dataclasses import replace

import numpy as np
import pytest

from rlaudit import InputError
from rlaudit.core.seeds import Seed
from rlaudit.storage import store
from rlaudit.storage.files import existing
from rlaudit.storage.outputs import write_atomically, write_key


def test_a_failed_write_leaves_the_old_file_and_nothing_else(tmp_path, monkeypatch):
    path = tmp_path / "file"
    path.write_bytes(b"old")

    def full(_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(InputError, match="No space left"):
        write_atomically(path, b"new", force=True)
    assert [(p.name, p.read_bytes()) for p in tmp_path.iterdir()] == [("file", b"old")]


def test_a_file_is_overwritten_only_by_force(tmp_path):
    write_atomically(tmp_path / "file", b"old", force=False)
    with pytest.raises(InputError, match="--force"):
        write_atomically(tmp_path / "file", b"new", force=False)
    write_atomically(tmp_path / "file", b"new", force=True)
    assert (tmp_path / "file").read_bytes() == b"new"


def test_a_pipe_and_a_git_lfs_pointer_are_named_for_what_they_are(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "model.zip").write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(InputError, match="not a regular file"):
        existing(tmp_path / "pipe")
    with pytest.raises(InputError, match="git lfs pull"):
        existing(tmp_path / "model.zip")


def test_a_changed_bit_and_a_newer_format_are_refused(tmp_path):
    path, record = tmp_path / "file", store.Record({}, {"a": np.arange(9.0)})
    path.write_bytes(store.record_bytes("policy", record))
    path.write_bytes(path.read_bytes()[:-1] + b"\x41")
    with pytest.raises(InputError, match="checksum"), store.open_record(path, "policy"):
        pass
    path.write_bytes(store.record_bytes("policy", replace(record, format=99)))
    with pytest.raises(InputError, match="Upgrade"), store.open_record(path, "policy"):
        pass


def test_seeds_are_distinct_and_do_not_depend_on_their_siblings():
    children = Seed(3).split(50)
    assert children[1].integer() == Seed(3).split(2)[1].integer()
    assert len({seed.integer() for seed in [Seed(3), *children, *children[0].split(50)]}) == 101


def test_a_write_goes_through_a_symbolic_link(tmp_path):
    (tmp_path / "link").symlink_to(tmp_path / "vault")
    for content in (b"first", b"second"):
        write_atomically(tmp_path / "link", content, force=True)
        assert (tmp_path / "link").is_symlink() and (tmp_path / "vault").read_bytes() == content


def test_a_private_file_stays_private_when_it_is_replaced(tmp_path):
    write_atomically(tmp_path / "file", b"old", force=False, secret=True)
    write_atomically(tmp_path / "file", b"new", force=True)
    assert (tmp_path / "file").stat().st_mode & 0o077 == 0


def test_every_replaced_key_is_kept(tmp_path):
    records = [store.Record({"number": number}, {}) for number in range(3)]
    backups = [write_key(tmp_path / "a.key", "key", record, force=True) for record in records]
    assert backups[0] is None
    for backup, record in zip(backups[1:], records, strict=False):
        assert backup.read_bytes() == store.record_bytes("key", record)
        assert backup.stat().st_mode & 0o077 == 0
