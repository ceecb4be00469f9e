"""Lets the ranks of a group leave notices for each other without a collective, through torch's store."""

import json
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch.distributed as dist

# A call to a store that has been cut off lasts until torch's timeout. A rank waits for it this long.
_PATIENCE_SECONDS = 1.0


class Board:
    """A list of JSON values that every rank can add to, and that each reads at its own pace.

    The store ends with the process that hosts it. Notices are then lost, and collectives report the loss themselves.
    """

    def __init__(self, store_of_group: Callable[[], dist.Store], topic: str) -> None:
        self._store = store_of_group
        self._prefix = f"anyshard/{topic}"
        self._lock = threading.Lock()
        self._last_fetched = 0
        self._fetched: deque[Any] = deque()
        self._fetcher: threading.Thread | None = None
        with suppress(RuntimeError):  # a restarted job may find the notices of its last attempt
            self._last_fetched = self._store().add(self._prefix, 0)

    def post(self, notice: Any) -> None:
        def send() -> None:
            with suppress(RuntimeError):
                number = self._store().add(self._prefix, 1)
                self._store().set(f"{self._prefix}/{number}", json.dumps(notice))

        _run_patiently(send)

    def read_new(self) -> list[Any]:
        """Returns the notices that this rank has not read yet, its own included. It does not wait for any."""
        with self._lock:
            if self._fetcher is None or not self._fetcher.is_alive():
                self._fetcher = _run_patiently(self._fetch)
            return [self._fetched.popleft() for _ in range(len(self._fetched))]

    def _fetch(self) -> None:
        with suppress(RuntimeError):
            while self._store().check([key := f"{self._prefix}/{self._last_fetched + 1}"]):
                self._fetched.append(json.loads(self._store().get(key)))
                self._last_fetched += 1


def _run_patiently(work: Callable[[], None]) -> threading.Thread:
    thread = threading.Thread(target=work, name="anyshard store", daemon=True)
    try:
        thread.start()
    except RuntimeError:  # Python 3.12 starts no thread once it has begun to exit
        work()
    else:
        thread.join(_PATIENCE_SECONDS)
    return thread
