"""Runs one save at a time on a thread of its own, whose collectives cannot meet those of training."""

import threading
from collections.abc import Callable

from anyshard.distributed import MeshContext, SingleProcess, spare_world_context
from anyshard.distributed.unfinished import require_at_exit

Context = MeshContext | SingleProcess


class BackgroundSave:
    """A save that is under way. The process does not exit before it ends, and fails if it does."""

    def __init__(self, write: Callable[[Context], None]) -> None:
        global _latest
        self._error: Exception | None = None
        self._is_reported = False
        self._thread = threading.Thread(target=self._run, args=(write, spare_world_context()), name="anyshard save")
        self._thread.start()
        _latest = self

    def _run(self, write: Callable[[Context], None], context: Context) -> None:
        try:
            write(context)
        except Exception as error:
            self._error = error

    def done(self) -> bool:
        return not self._thread.is_alive()

    def result(self) -> None:
        """Waits until the checkpoint is complete, or raises what stopped it."""
        self._thread.join()
        self._is_reported = True
        if self._error is not None:
            raise self._error


_latest: BackgroundSave | None = None


def finish_earlier_save(context: Context) -> None:
    """Waits for it, and raises its error if nobody has asked for that. Every rank calls this."""
    with context.shared_errors():
        _raise_unseen_error()


def _raise_unseen_error() -> None:
    if _latest is not None and not _latest._is_reported:
        try:
            _latest.result()
        except Exception as error:
            error.add_note("This stopped an earlier save, which ran in the background.")
            raise


require_at_exit(_raise_unseen_error)
