"""Secret random seeds, which are kept on disk only so that an unfinished run can resume."""

import itertools
import secrets
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import numpy as np
from filelock import FileLock, Timeout

from rlaudit.execution import cache
from rlaudit.execution.content import content_hash
from rlaudit.execution.context import current, use_context, warn


@contextmanager
def secret_seed(given: int | None, *job: object, bits: int = 62) -> Iterator[int]:
    """`given`, or else a random seed: that of an unfinished run of the same `job`, if there is one.

    `job` is hashed by content. A drawn seed, and all that is cached inside the block, lie in a
    folder of their own. It is removed once the enclosing `running` block succeeds, which includes
    saving the result; without such a block, once this one does.
    """
    if given is not None:
        yield given
        return
    seed = secrets.randbits(bits)
    root = cache.cache_folder()
    name = content_hash(*job)
    with ExitStack() as stack:
        folder = None
        if root is not None and name is not None:
            cache.prune(root)
            try:
                folder = (current().cleanup or stack).enter_context(_claimed(root, name))
            except (OSError, NotImplementedError) as error:  # the file system may lack locks
                warn(f"This run cannot be resumed, since its seed cannot be saved ({error}).")
        if folder is not None:
            if earlier := cache.load(folder, "seed"):
                seed = int(earlier["seed"])
            cache.store(folder, "seed", {"seed": np.array(seed, dtype=np.int64)})
        with use_context(current(), cache=folder or "off"):
            yield seed


@contextmanager
def _claimed(root: Path, name: str) -> Iterator[Path]:
    """Lock the first folder for `name` that no other run holds, so that no two share a secret."""
    for slot in itertools.count():
        (folder := root / f"unfinished-{name}-{slot}").mkdir(mode=0o700, exist_ok=True)
        lock = FileLock(folder / "lock", mode=0o600, thread_local=False)
        with suppress(Timeout, FileNotFoundError):  # held, or just now finished and removed
            lock.acquire(blocking=False)
            break
    try:
        yield folder
        with suppress(OSError):
            (folder / "seed.safetensors").unlink()
        shutil.rmtree(folder, ignore_errors=True)
    finally:
        lock.release()
