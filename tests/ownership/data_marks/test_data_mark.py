"""What a watermark changes in a data set, and which copies are refused."""

import shutil

import numpy as np
import pytest
from demonstrations import STEPS, demonstrations

import rlaudit
from rlaudit import InputError


@pytest.fixture
def mark(tmp_path):
    def run(arrays, licensees="acme", **settings):
        np.savez(tmp_path / "data.npz", **arrays)
        return rlaudit.mark(
            tmp_path / "data.npz", licensees=licensees, out=tmp_path / "out", **settings
        )

    return run


def test_the_change_is_small_smooth_within_bounds_and_each_licensees_own(sold):
    old = sold.arrays["actions"]
    acme, bolt = (sold.copies[name]["actions"] for name in ("acme", "bolt"))
    change = (acme - old)[:, :3] / old[:, :3].std(axis=0)
    assert change.std() == pytest.approx(0.03, rel=0.1) == sold.result.copies[0].actions_moved
    assert np.diff(change.reshape(-1, STEPS, 3), axis=1).std() < 0.3 * change.std()
    assert np.array_equal([acme.min(0), acme.max(0)], [old.min(0), old.max(0)])
    assert abs(np.corrcoef((acme - old).ravel(), (bolt - old).ravel())[0, 1]) < 0.15
    assert np.array_equal(acme[:, 3:], old[:, 3:]) and "Actions 3, 4" in sold.result.warnings[0]


def test_held_values_ids_and_glitches_are_handled_safely(mark, tmp_path):
    arrays = demonstrations(30)
    joints = arrays["actions"][:, :3].copy()
    columns = {
        "velocity": np.where(np.abs(joints[:, 0]) < 0.3, 0, joints[:, 0]),
        "ticks": np.round(1000 * joints[:, 1]),
        "glitch": np.r_[1e6, joints[1:, 2]],
        "token": np.random.default_rng(0).integers(256, size=len(joints)),
        "gripper with ramps": np.clip(20 * joints[:, 0], -1, 1),
    }
    old = np.column_stack(list(columns.values())).astype(np.float32)
    mark(arrays | {"actions": old})
    new = np.load(tmp_path / "out/acme.npz")["actions"]
    assert np.array_equal(new[old[:, 0] == 0, 0], old[old[:, 0] == 0, 0])
    assert np.array_equal(new[:, 1], new[:, 1].round()) and (new != old)[:, :3].any(axis=0).all()
    assert np.abs(new - old)[:, 2].max() < 0.2
    assert np.array_equal(new[:, 3:], old[:, 3:])


def test_discrete_actions_are_refused(mark):
    arrays = demonstrations()
    with pytest.raises(InputError, match="no continuous action"):
        mark(arrays | {"actions": arrays["actions"][:, 3].astype(int)})


def with_last_action(arrays):
    last = np.roll(arrays["actions"], 1, axis=0)
    return arrays | {"observations": np.c_[arrays["observations"], last]}


@pytest.mark.parametrize(
    ("edit", "settings", "reason", "can_be_waived"),
    [
        (lambda x: x, {"strength": 0.1}, "may harm the policies", True),
        (lambda x: x | {"raw": x["actions"].astype(float)}, {}, "also stored in 'raw'", True),
        (with_last_action, {}, "also stored in 'observations'", True),
        (lambda x: x | {"actions": x["actions"].round(1)}, {}, "too few digits", False),
        (lambda x: {k: v[:33, ...] for k, v in x.items()}, {"alpha": 1e-9}, "too small", False),
    ],
)
def test_a_copy_that_fails_its_test_is_not_written(
    mark, tmp_path, edit, settings, reason, can_be_waived
):
    arrays = edit(demonstrations())
    result = mark(arrays, **settings)
    assert reason in result.rejected[0].reason and result.commitment is None
    assert not (tmp_path / "out").exists()
    assert bool(mark(arrays, unchecked=True, **settings).copies) == can_be_waived


def test_later_runs_add_licensees_and_restore_missing_copies_exactly(mark, tmp_path):
    arrays = demonstrations()
    first = mark(arrays)
    content = (tmp_path / "out/acme.npz").read_bytes()
    assert not mark(arrays).copies
    (tmp_path / "out/acme.npz").unlink()
    second = mark(arrays, ["acme", "bolt"])
    assert second.commitment == first.commitment and second.free_slots == 998
    assert (tmp_path / "out/acme.npz").read_bytes() == content

    (tmp_path / "out/cord.npz").write_text("the user's own")
    with pytest.raises(InputError, match="already exists"):
        mark(arrays, "cord")
    with pytest.raises(InputError, match="another data set"):
        mark(demonstrations(seed=1))
    assert (tmp_path / "out/cord.npz").read_text() == "the user's own"


def test_a_key_from_a_backup_finds_the_copies_that_it_has_forgotten(mark, tmp_path):
    arrays = demonstrations()
    mark(arrays, slots=3)
    backup = (tmp_path / "out/marks.key").read_bytes()
    (bolt,) = mark(arrays, "bolt").copies
    (tmp_path / "out/marks.key").write_bytes(backup)
    result = mark(arrays, "cord")
    assert result.free_slots == 0 and any("does not list bolt.npz" in x for x in result.warnings)
    assert result.copies[0].slot != bolt.slot and not mark(arrays, "bolt").copies
    traced = rlaudit.trace(tmp_path / "out", tmp_path / "out/bolt.npz", data=tmp_path / "data.npz")
    assert traced.licensees == ["bolt"]


def test_neither_a_copy_nor_the_source_can_be_overwritten_or_marked_again(sold, tmp_path):
    with pytest.raises(InputError, match="watermarked copy of 'acme'"):
        rlaudit.mark(sold.out / "acme.npz", licensees="x", out=tmp_path)
    shutil.copy(sold.data, tmp_path / "data.npz")
    with pytest.raises(InputError, match="is an input"):
        rlaudit.mark(tmp_path / "data.npz", licensees="data", out=tmp_path, force=True)


def test_a_beacon_comes_between_the_commitment_and_the_copies(mark, tmp_path):
    arrays = demonstrations()
    commitment = mark(arrays, [], beacon_source="a lottery").commitment
    with pytest.raises(InputError, match="No copy can be made"):
        mark(arrays)
    assert mark(arrays, beacon="ab" * 16).commitment == commitment
    out = tmp_path / "out"
    judged = {"data": tmp_path / "data.npz", "commitment": commitment}
    assert rlaudit.trace(out, out / "acme.npz", beacon="ab" * 16, **judged).licensees == ["acme"]
    with pytest.raises(InputError, match="not made with that --beacon"):
        rlaudit.trace(out, out / "acme.npz", beacon="cd" * 16, **judged)
