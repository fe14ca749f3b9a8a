"""The study of watermarked data sets, on a small set and with two of its cheapest kinds of case."""

from dataclasses import replace

import numpy as np
from demonstrations import demonstrations

from rlaudit_studies.marks.data_sets import cases, study


def test_it_counts_leaks_and_innocents_and_resumes(cli, tmp_path, monkeypatch):
    arms = [demonstrations(20, seed) for seed in range(4)]
    joined = {k: np.hstack([x[k][:, :3] for x in arms]) for k in ("observations", "actions")}
    np.savez(tmp_path / "data.npz", **arms[0] | joined)
    every_kind, train = study._kinds, cases.train
    monkeypatch.setattr(cases, "train", lambda kind, data, _, seed: train(kind, data, 20, seed))
    monkeypatch.setattr(
        study,
        "_kinds",
        lambda *given: [
            replace(kind, count=2)
            for kind in every_kind(*given)
            if kind.name in ("leaks", "innocents")
        ],
    )
    command = ["bench", "marks", "--task", "data", "--demonstrations", tmp_path / "data.npz"]
    status, out, _ = cli(*command, "--out", tmp_path)
    assert status == 0 and "| one leaked episode | 2 of 2" in out
    assert "actions replaced by next states | 0 of 2" in out
    assert "| policies | 0 of 8" in out and "| data sets | 0 of 8" in out
    monkeypatch.setattr(cases, "Sale", None)
    assert cli(*command, "--out", tmp_path)[1] == out
