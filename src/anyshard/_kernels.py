"""Chooses the native kernels for this CPU, which run on torch's thread pool."""

import functools
import os
import sys
from pathlib import Path

import torch

from anyshard._native import KernelSet, load_kernel_sets


@functools.cache
def kernel_sets() -> dict[str, KernelSet]:
    """The kernel sets that this CPU can run, fastest first."""
    suffix = "dylib" if sys.platform == "darwin" else "so"
    return load_kernel_sets(str(Path(torch.__file__).parent / "lib" / f"libtorch_cpu.{suffix}"))


def kernel_name() -> str:
    """The name of the kernel set in use: the one in ANYSHARD_KERNEL, or else the fastest."""
    name = os.environ.get("ANYSHARD_KERNEL") or next(iter(kernel_sets()))
    if name not in kernel_sets():
        raise ValueError(f"ANYSHARD_KERNEL is {name!r}, but this CPU runs only {', '.join(kernel_sets())}")
    return name


@functools.cache
def kernel_set() -> KernelSet:
    """The kernel set in use."""
    return kernel_sets()[kernel_name()]
