"""Turns jobs and their results into bytes. cloudpickle takes lambdas and a script's own functions."""

import importlib
import io
import sys
from types import ModuleType, SimpleNamespace
from typing import Any

import cloudpickle
import torch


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
