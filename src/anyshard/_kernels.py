"""Chooses the native kernels for this CPU."""

import functools
import os
import sys
from pathlib import Path

from anyshard._native import KernelSet, load_kernel_sets


def kernel_name() -> str:
    """The name of the kernel set in use: the one in ANYSHARD_KERNEL, or else the fastest."""
    names = list(load_kernel_sets())
    name = os.environ.get("ANYSHARD_KERNEL") or names[0]
    if name not in names:
        raise ValueError(f"ANYSHARD_KERNEL is {name!r}, but this CPU runs only {', '.join(names)}")
    return name


@functools.cache
def serial_kernels() -> KernelSet:
    """Those in use, on the calling thread. `with_threads` gives them a thread pool of their own."""
    return load_kernel_sets()[kernel_name()]


@functools.cache
def kernel_sets() -> dict[str, KernelSet]:
    """All that this CPU can run, fastest first, on torch's thread pool. The caller has imported torch."""
    library = f"libtorch_cpu.{'dylib' if sys.platform == 'darwin' else 'so'}"
    return load_kernel_sets(str(Path(str(sys.modules["torch"].__file__)).parent / "lib" / library))


@functools.cache
def kernel_set() -> KernelSet:
    """Those in use, on torch's thread pool."""
    return kernel_sets()[kernel_name()]
