"""Runs a function on local ranks of one process group. cloudpickle takes lambdas and a script's own functions."""

import importlib
import io
import os
import sys
from collections.abc import Callable
from functools import partial
from types import ModuleType, SimpleNamespace
from typing import Any, TypeVar

import cloudpickle
import torch
import torch.distributed as dist

from anyshard.distributed.gpus import default_to_own_gpu, own_gpu
from anyshard.distributed.joining import join_locally
from anyshard.distributed.unfinished import wait_for_all
from anyshard.system import worker
from anyshard.system.process_pool import ProcessPool

Result = TypeVar("Result")


def launch(fn: Callable[..., Result], *args: Any, ranks: int, timeout: float | None = None) -> list[Result]:
    """Calls `fn(*args)` in `ranks` new processes, and returns their results in rank order.

    The ranks share this process's cores and talk over loopback. If one fails, all end and its exception is
    raised here. After `timeout` seconds all end with a TimeoutError.
    """
    with Workers(ranks) as workers:
        return workers.run(fn, *args, timeout=timeout, last=True)


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Also takes modules of a class of their own, such as `torch.distributed.config`.

    cloudpickle sends that one along with any function that names both `torch.distributed` and some `.config`.
    """

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, ModuleType) and type(value) is not ModuleType:
            return importlib.import_module, (value.__name__,)
        return super().reducer_override(value)


class _MainGlobals:
    """Stands for the globals of the receiver's `__main__`."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _main_globals, ()


def _main_globals() -> dict[str, Any]:
    return vars(sys.modules["__main__"])


class _JobPickler(Pickler):
    """Makes a script's globals those of the rank's `__main__`, which is where `torch.compile` looks them up."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.globals_ref[id(_main_globals())] = _MainGlobals()


def dumps(value: object, is_job: bool = False) -> bytes:
    # torch.save takes tensors of every dtype, and finds `Pickler` in the module that it is given.
    pickle_module: Any = SimpleNamespace(__name__=__name__, Pickler=_JobPickler if is_job else Pickler)
    buffer = io.BytesIO()
    torch.save(value, buffer, pickle_module=pickle_module, pickle_protocol=5)
    return buffer.getvalue()


def loads(data: bytes) -> Any:
    return torch.load(io.BytesIO(data), weights_only=False)


class Workers(ProcessPool):
    """Its ranks form torch's default process group, and its jobs and results may hold tensors."""

    _PROGRAM = __name__
    _dumps = staticmethod(partial(dumps, is_job=True))
    _loads = staticmethod(loads)


def main(folder: str, channel: str, lifeline: str) -> None:
    default_to_own_gpu()
    worker.main(folder, channel, lifeline, partial(_run_job, folder), dumps, loads)


def _run_job(folder: str, job: bytes) -> Any:
    if not dist.is_initialized():
        rank, world = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        join_locally(dist.FileStore(os.path.join(folder, "store"), world), rank, world)
        dist.all_reduce(torch.zeros(1))  # no rank may leave while another is still connecting
    fn, args = _load_job(job)
    result = fn(*args)
    wait_for_all()
    return result


def _load_job(job: bytes) -> Any:
    return torch.load(io.BytesIO(job), _to_own_gpu, weights_only=False)


def _to_own_gpu(storage: Any, location: str) -> Any:
    """Puts what the caller had on a GPU on this rank's GPU. None leaves the rest where it was."""
    if not location.startswith("cuda"):
        return None
    return storage.cuda(own_gpu())
