"""Calls that wait on other processes or hosts."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

Result = TypeVar("Result")


def in_background(call: Callable[[], Result]) -> Future[Result]:
    """Runs it on a daemon thread. At exit, Python waits for an executor's before any finalizer can end the call."""
    future = Future[Result]()

    def run() -> None:
        try:
            future.set_result(call())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, name="anyshard", daemon=True).start()
    return future
