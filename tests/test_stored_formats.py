"""What an earlier release wrote must open. Add samples for a new version; never change these."""

import json
from dataclasses import replace

import numpy as np
import pytest
from support import SAMPLES

import rlaudit
from rlaudit.backdoor.observation.monitor_result import MonitorResult
from rlaudit.backdoor.observation.repair_result import BlindRepairResult
from rlaudit.backdoor.observation.scan_result import TriggerResult
from rlaudit.backdoor.result import RepairResult, ScanResult
from rlaudit.ownership.inventory.result import InventoryResult
from rlaudit.ownership.marks.key import load_mark_key
from rlaudit.ownership.marks.result import MarkResult
from rlaudit.ownership.marks.trace_result import TraceResult
from rlaudit.ownership.result import LineageResult, LineageSearchResult, VerifyResult
from rlaudit.policies.edits import prune
from rlaudit.policies.formats.native import to_record
from rlaudit.privacy.result import DefenceResult, PrivacyResult
from rlaudit.safety.result import CheckResult
from rlaudit.storage import store
from rlaudit.worlds.evaluation import Evaluation
from rlaudit_studies.backdoor import records as backdoor_records
from rlaudit_studies.backdoor.monitoring import Watched
from rlaudit_studies.calibration.records import Cases
from rlaudit_studies.marks.records import Group, MotionSuspect
from rlaudit_studies.ownership.records import OwnerRecord
from rlaudit_studies.privacy.fair import FairRecord, InnocentRecord
from rlaudit_studies.privacy.paper import PaperRecord
from rlaudit_studies.triggers import records as trigger_records
from rlaudit_studies.triggers.families import Planted

EPISODES = np.sin(2 * np.arange(18.0)).reshape(3, 2, 3)
NO_PICTURE = ("result-1-check", "result-1-evaluation", "result-1-lineage-search", "result-1-marks")
RECORDS = {
    "result-1-backdoor": ScanResult,
    "result-1-backdoor-films": ScanResult,
    "result-1-blind-repair": BlindRepairResult,
    "result-1-check": CheckResult,
    "result-1-defences": DefenceResult,
    "result-1-evaluation": Evaluation,
    "result-1-inventory": InventoryResult,
    "result-1-lineage": LineageResult,
    "result-1-lineage-search": LineageSearchResult,
    "result-1-marks": MarkResult,
    "result-1-monitor": MonitorResult,
    "result-1-ownership": VerifyResult,
    "result-1-privacy": PrivacyResult,
    "result-1-repair": RepairResult,
    "result-1-trigger": TriggerResult,
    "result-1-trace": TraceResult,
    "result-2-backdoor": ScanResult,
    "result-2-repair": RepairResult,
    "result-3-backdoor": ScanResult,
    "result-3-repair": RepairResult,
    "study-1-backdoor-agent": backdoor_records.TrainedAgent,
    "study-1-backdoor-play": backdoor_records.Play,
    "study-1-backdoor-repairs": backdoor_records.RepairRecords,
    "study-1-backdoor-scan": backdoor_records.TimedScan,
    "study-1-backdoor-search": backdoor_records.Searched,
    "study-1-calibration": Cases,
    "study-1-fair": FairRecord,
    "study-1-innocent": InnocentRecord,
    "study-1-marks": Group,
    "study-1-marks-motion": MotionSuspect,
    "study-1-monitor": Watched,
    "study-1-ownership": OwnerRecord,
    "study-1-paper": PaperRecord,
    "study-1-triggers-planted": Planted,
    "study-1-triggers-repair": trigger_records.TrojanRepairRecord,
    "study-1-triggers-scan": trigger_records.Scanned,
}


def test_policies_of_format_1_act_as_they_did():
    bcq = rlaudit.load_policy(SAMPLES / "policy-1-bcq.safetensors")
    expected = [-0.3087, -0.3305, -0.2432, -0.3075, -0.2824, -0.2595]
    np.testing.assert_allclose(bcq.act(EPISODES.reshape(6, 3))[:, 0], expected, atol=1e-4)
    assert bcq.critic and bcq.origin.env == "Pendulum-v1"

    lstm, state = rlaudit.load_policy(SAMPLES / "policy-1-lstm.safetensors"), None
    for observations in EPISODES:
        logits, state = lstm.outputs(observations, state)
    np.testing.assert_allclose(logits[0], [0.0887, -0.2969, -0.7263, -0.6424, -0.2458], atol=1e-4)


def test_a_key_of_format_1_keeps_its_digest_and_its_verdict():
    key = rlaudit.load_key(SAMPLES / "key-1.safetensors")
    assert key.digest == "9e33c396487a7692a56eca2fc4867b723feaf0abe2c35c0be62f01df63120340"
    result = rlaudit.verify(key, key.owner, alpha=0.05)
    assert (result.verdict, result.flare.votes, len(key.references)) == ("finding", 2, 1)


def test_a_marks_key_keeps_its_commitment_its_codes_and_its_verdict():
    key, copy = SAMPLES / "key-3-marks.safetensors", SAMPLES / "policy-1-marked.safetensors"
    then = TraceResult.model_validate_json((SAMPLES / "result-1-trace.json").read_text())
    now = rlaudit.trace(key, copy, commitment=then.commitment, beacon="8c1f" * 8)
    assert now.licensees == ["bolt"] and len(now.readings) == 3
    for old, new in zip(then.readings, now.readings, strict=True):
        assert new.scores[1] == pytest.approx(old.scores[1], abs=0.05)
    states = EPISODES.reshape(3, 6)
    again = load_mark_key(key).marked_network(1).act(states)
    np.testing.assert_allclose(again, rlaudit.load_policy(copy).act(states), atol=1e-4)


def test_a_key_with_its_imitators_responses_keeps_its_scores():
    key = rlaudit.load_key(SAMPLES / "key-3-imitators.safetensors")
    assert key.probes.baseline is not None and list(key.boundary_pairs) == ["edges"]
    result = rlaudit.verify(key, prune(key.owner, 0.1))
    assert round(result.comparisons[0].score, 2) == 0.83
    # Its probes were never held against random play, so a changed copy has the bar for calm logs.
    assert result.verdict == "inconclusive" and "Make a new key" in result.power
    assert rlaudit.verify(key, key.owner).verdict == "finding"


RENAMED_CONTROLS = {"transplant": "memory_kept", "ghost": "shown_not_made", "mirage": "body_shown"}


def without_retired_keys(content):
    """This figure was a point on the ROC curve, which a result's `scores` still give."""
    return {key: value for key, value in content.items() if key != "tpr_at_1pct_fpr"}


@pytest.mark.parametrize("name", RECORDS)
def test_results_open_whole(name, tmp_path):
    text = (SAMPLES / f"{name}.json").read_text()
    result = RECORDS[name].model_validate_json(text)
    for old, new in RENAMED_CONTROLS.items():
        text = text.replace(f'"{old}"', f'"{new}"')
    stored = json.loads(text, object_hook=without_retired_keys)
    assert json.loads(result.model_dump_json(exclude_unset=True)) == stored
    if name.startswith("result"):
        rlaudit.write_report(result, tmp_path / "report.html")
        assert ("<svg" in (tmp_path / "report.html").read_text()) == (name not in NO_PICTURE)


def test_a_later_format_asks_for_an_upgrade(tmp_path):
    policy = rlaudit.load_policy(SAMPLES / "policy-1-lstm.safetensors")
    later = replace(to_record(policy), format=99)
    (tmp_path / "policy").write_bytes(store.record_bytes("policy", later))
    with pytest.raises(rlaudit.InputError, match="Upgrade"):
        rlaudit.load_policy(tmp_path / "policy")
