"""The program that each rank of `launch` runs, and the reports that it sends back."""

import io
import os
import shutil
import signal
import sys
import threading
import time
import traceback
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from anyshard.distributed.gpus import default_to_own_gpu, own_gpu
from anyshard.distributed.pickling import dumps, loads
from anyshard.distributed.startup import join_locally
from anyshard.distributed.unfinished import wait_for_all


class Success(NamedTuple):
    """A rank's report that the function returned."""

    result: Any


class Failure(NamedTuple):
    """A rank's report that the function raised. The time tells the first error from those that it caused."""

    time: float
    error: BaseException


def _load_job(data: bytes) -> Any:
    return torch.load(io.BytesIO(data), _to_own_gpu, weights_only=False)


def _to_own_gpu(storage: Any, location: str) -> Any:
    """Puts what the caller had on a GPU on this rank's GPU. None leaves the rest where it was."""
    if not location.startswith("cuda"):
        return None
    return storage.cuda(own_gpu())


def main(folder: str, channel: str, lifeline: str) -> None:
    """Runs jobs until the caller closes the connection. `channel` and `lifeline` are inherited file descriptors."""
    del sys.argv[1:]
    # Ctrl-C is for the caller to act on. Unlike a mask, a handler does not pass to the programs that a rank starts.
    if signal.getsignal(signal.SIGINT) != signal.SIG_IGN:
        signal.signal(signal.SIGINT, lambda *_: None)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGINT})
    os.set_inheritable(int(channel), False)
    threading.Thread(target=_die_with_parent, args=(int(lifeline), folder), daemon=True).start()
    rank, world = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    default_to_own_gpu()
    connection = Connection(int(channel))
    os.register_at_fork(after_in_child=connection.close)  # or a data loader's child would hide this rank's death
    with suppress(EOFError, ConnectionError):
        while True:
            job = connection.recv_bytes()
            try:
                if not dist.is_initialized():
                    join_locally(dist.FileStore(os.path.join(folder, "store"), world), rank, world)
                    dist.all_reduce(torch.zeros(1))  # no rank may leave while another is still connecting
                fn, args = _load_job(job)
                result = fn(*args)
                wait_for_all()
                report = dumps(Success(result))
            except BaseException as error:
                report = dumps(Failure(time.monotonic(), _portable(error, rank)))
            for stream in (sys.stdout, sys.stderr):
                with suppress(OSError, ValueError, AttributeError):
                    stream.flush()
            connection.send_bytes(report)


def _die_with_parent(lifeline: int, folder: str) -> None:
    os.read(lifeline, 1)  # returns only when the parent's end closes
    shutil.rmtree(folder, ignore_errors=True)
    os._exit(1)


def _portable(error: BaseException, rank: int) -> BaseException:
    """Returns the error in a form that the parent can unpickle, with this rank's traceback as a note."""
    note = f"Raised on rank {rank}:\n{''.join(traceback.format_exception(error)).rstrip()}"
    try:
        copy = loads(dumps(error))
    except Exception:
        copy = None
    if not isinstance(copy, Exception) or str(copy) != str(error):
        copy = RuntimeError(f"{type(error).__name__}: {error}")
    copy.add_note(note)
    return copy
