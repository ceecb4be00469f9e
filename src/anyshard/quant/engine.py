"""Chooses the native kernels for this CPU, and hands them torch's thread pool."""

import ctypes
import functools
import os
import sys
from pathlib import Path

import torch

from anyshard._native import Engine
from anyshard._native import engines as supported_engines


@functools.cache
def engines() -> dict[str, Engine]:
    """The kernel sets that this CPU can run, fastest first."""
    suffix = "dylib" if sys.platform == "darwin" else "so"
    libtorch = ctypes.CDLL(str(Path(torch.__file__).parent / "lib" / f"libtorch_cpu.{suffix}"))
    return supported_engines(ctypes.cast(libtorch.torch_parallel_for, ctypes.c_void_p).value or 0)


def kernel_name() -> str:
    """The kernel set in use: the one that ANYSHARD_KERNEL names, or else the fastest."""
    name = os.environ.get("ANYSHARD_KERNEL") or next(iter(engines()))
    if name not in engines():
        raise ValueError(f"ANYSHARD_KERNEL is {name!r}, but this CPU runs only {', '.join(engines())}")
    return name


@functools.cache
def engine() -> Engine:
    return engines()[kernel_name()]
