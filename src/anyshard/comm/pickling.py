"""Turns jobs and their results into bytes. cloudpickle takes lambdas and a script's own functions."""

import importlib
import io
import sys
from types import ModuleType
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


def dumps(value: object) -> bytes:
    # torch.save takes tensors of every dtype, and finds `Pickler` in the module that it is given.
    buffer = io.BytesIO()
    torch.save(value, buffer, pickle_module=sys.modules[__name__], pickle_protocol=5)
    return buffer.getvalue()


def loads(data: bytes) -> Any:
    return torch.load(io.BytesIO(data), weights_only=False)
