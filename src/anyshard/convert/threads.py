"""Divides work among threads by whole tasks, where torch would divide each op."""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

_setting = threading.Lock()


@contextmanager
def one_thread_each(most: int | None = None) -> Iterator[Executor]:
    """Puts torch on one thread, and yields a pool with as many threads as it had. A task's sums then have one order."""
    threads = _set_own_threads(1)
    try:
        with ThreadPoolExecutor(min(threads, most or threads), initializer=_set_own_threads, initargs=(1,)) as pool:
            yield pool
    finally:
        _set_own_threads(threads)


def _set_own_threads(count: int) -> int:
    """Returns this thread's earlier number. torch also gives the new one to every later thread, which this undoes."""
    with _setting:
        own, of_later_threads = torch.get_num_threads(), _on_a_new_thread(torch.get_num_threads)
        torch.set_num_threads(count)
        _on_a_new_thread(partial(torch.set_num_threads, of_later_threads))
    return own


def _on_a_new_thread(call: Callable[[], Any]) -> Any:
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(call).result()
