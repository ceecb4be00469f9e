"""How fast some threads can read memory, by the fastest way that we know."""

import ctypes
import functools
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch

from anyshard._buffers import allocate

NBYTES = 1 << 29
# Each thread reads several parts of its share side by side. On some CPUs that is a third faster than one after another.
_SOURCE = r"""
typedef long Vector __attribute__((vector_size(32)));
extern "C" void read_all(const char* memory, long nbytes, long threads, long streams) {
#pragma omp parallel for num_threads(threads)
  for (int thread = 0; thread < threads; ++thread) {
    const long length = nbytes / threads / streams / 64 * 64;
    Vector sum = {};
    for (long at = 0; at < length; at += 64) {
      for (long stream = 0; stream < streams; ++stream) {
        const char* line = memory + (thread * streams + stream) * length + at;
        __builtin_prefetch(line + 1024);
        sum ^= *(const Vector*)line ^ *(const Vector*)(line + 32);
      }
    }
    asm volatile("" : : "m"(sum));
  }
}
"""


def readers(threads: int = 2) -> dict[str, Callable[[], object]]:
    """Functions that each read NBYTES."""
    with tempfile.TemporaryDirectory() as folder:
        path = str(Path(folder, "read.so"))
        flags = ["-O2", "-march=native", "-fopenmp", "-shared", "-fPIC"]
        subprocess.run(["c++", *flags, "-x", "c++", "-", "-o", path], input=_SOURCE, text=True, check=True)
        read_all = ctypes.CDLL(path).read_all
    read_all.argtypes = ctypes.c_void_p, ctypes.c_long, ctypes.c_long, ctypes.c_long
    memory = allocate((NBYTES // 4,), torch.float32).fill_(1)
    read = functools.partial(read_all, memory.data_ptr(), NBYTES, threads)
    loops = {f"{count} streams": functools.partial(read, count) for count in (1, 3, 4)}
    return loops | {"torch.sum": memory.sum}
