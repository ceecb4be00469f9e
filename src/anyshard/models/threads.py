"""Divides work among threads by whole tasks, where torch would divide each op."""

from collections.abc import Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import contextmanager

import torch


@contextmanager
def one_thread_each(most: int | None = None) -> Iterator[Executor]:
    """Puts torch on one thread, and yields a pool with as many threads as it had. A task's sums then have one order."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        with ThreadPoolExecutor(
            min(threads, most or threads), initializer=torch.set_num_threads, initargs=(1,)
        ) as pool:
            yield pool
    finally:
        torch.set_num_threads(threads)
