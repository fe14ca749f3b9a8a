"""Thread settings that make arithmetic bit-identical in any thread of any process."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import torch
from threadpoolctl import ThreadpoolController


@contextmanager
def single_threaded() -> Iterator[None]:
    """Keep each array operation on one core.

    Its sums then come in one order on any number of cores, and networks this small gain more
    from parallel tasks than from splitting an operation.
    """
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        with thread_pools().limit(limits=1, user_api="blas"):
            yield
    finally:
        torch.set_num_threads(before)


def prepare_thread() -> None:
    """Apply the settings that PyTorch keeps for each thread."""
    torch.set_num_threads(1)
    # Adam's moments for dead units decay into denormal numbers, which are slow to compute with.
    torch.set_flush_denormal(True)


@cache
def thread_pools() -> ThreadpoolController:
    return ThreadpoolController()
