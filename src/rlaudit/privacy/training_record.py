"""Comparing the split with the episodes that LeRobot's trainer recorded beside a policy."""

from pathlib import Path

from pydantic import BaseModel, ValidationError

from rlaudit.policies.policy import Policy
from rlaudit.privacy.splits import Sets
from rlaudit.storage.files import first_bytes

RECORD = "train_config.json"
_MAX_BYTES = 2**24


class _Dataset(BaseModel):
    episodes: list[int] | None = None
    """None means all of them."""
    exclude_episodes: list[int] | None = None


class _Record(BaseModel):
    dataset: _Dataset


def episodes_off_record(policy: Policy, sets: Sets) -> tuple[int, int] | None:
    """How many held-out episodes the policy was trained on, and how many members it was not.

    None if there is no readable record, or if the sets are not parts of one LeRobot dataset.
    """
    files = policy.origin.local_files or tuple(policy.origin.files)
    if not files or sets.holdout is None or not sets.members[0].features:
        return None
    members = {episode.id for episode in sets.members}
    holdout = {episode.id for episode in sets.holdout}
    path = Path(files[0]).parent / RECORD
    if members & holdout or not path.is_file():
        return None
    try:
        dataset = _Record.model_validate_json(first_bytes(path, _MAX_BYTES)).dataset
    except (OSError, ValidationError):
        return None
    trained = members | holdout if dataset.episodes is None else set(map(str, dataset.episodes))
    trained -= set(map(str, dataset.exclude_episodes or ()))
    return len(holdout & trained), len(members - trained)
