"""Lets the ranks of a group leave notices for each other without a collective, through torch's store."""

import json
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch.distributed as dist


class Board:
    """A list of JSON values that every rank can add to, and that each reads at its own pace.

    The store ends with the process that hosts it. Notices are then lost, and collectives report the loss themselves.
    """

    def __init__(self, store_of_group: Callable[[], dist.Store], topic: str) -> None:
        self._store = store_of_group
        self._prefix = f"anyshard/{topic}"
        self._lock = threading.Lock()
        self._last_read = 0
        with suppress(RuntimeError):  # a restarted job may find the notices of its last attempt
            self._last_read = self._store().add(self._prefix, 0)

    def post(self, notice: Any) -> None:
        with suppress(RuntimeError):
            number = self._store().add(self._prefix, 1)
            self._store().set(f"{self._prefix}/{number}", json.dumps(notice))

    def read_new(self) -> list[Any]:
        """Returns the notices that this rank has not read yet, its own included. It does not wait for any."""
        notices = []
        with self._lock, suppress(RuntimeError):
            while self._store().check([key := f"{self._prefix}/{self._last_read + 1}"]):
                notices.append(json.loads(self._store().get(key)))
                self._last_read += 1
        return notices
