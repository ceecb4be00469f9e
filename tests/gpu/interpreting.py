"""Runs the kernels on the CPU, in Triton's interpreter, with stand-ins for the PTX that it lacks."""

import numpy as np
import triton.language as tl
from triton.runtime.interpreter import InterpretedFunction, TensorHandle

from anyshard.quant import gpu, op

_CALL = InterpretedFunction.__call__


def _words(array):
    return tl.tensor(TensorHandle(array, tl.uint32), tl.block_type(tl.uint32, list(array.shape)))


def pick_bytes(low, high, selectors):
    """`prmt.b32`, as the PTX manual defines its default mode."""
    low, high, selectors = np.broadcast_arrays(*(each.handle.data.astype(np.uint64) for each in (low, high, selectors)))
    places = np.arange(4, dtype=np.uint64)
    nibbles = selectors[..., None] >> 4 * places
    picked = (low | high << 32)[..., None] >> 8 * (nibbles & 7) & 255
    return _words((np.where(nibbles & 8, (picked >> 7) * 255, picked) << 8 * places).sum(-1).astype(np.uint32))


def multiply_add_pairs(*words):
    a, b, c = (np.ascontiguousarray(each.handle.data).view(np.float16).astype(np.float64) for each in words)
    return _words((a * b + c).astype(np.float16).view(np.uint32))


def in_register(value, like):
    return tl.full(like.shape, value, tl.uint32)


def _call(function, *args, **kwargs):
    """Triton patches its whole language again at each call, which takes most of a kernel's time."""
    is_ours = function.fn.__module__.startswith("anyshard")
    return function.rewrite()(*args, **kwargs) if is_ours else _CALL(function, *args, **kwargs)


def interpret(monkeypatch):
    monkeypatch.setattr(gpu.tiling, "gpu_of", lambda _: gpu.tiling.Gpu(8, 8, 99 << 10))
    monkeypatch.setattr(op, "triton_kernels", lambda _: gpu)
    monkeypatch.setattr(InterpretedFunction, "__call__", _call)
    for stand_in in pick_bytes, multiply_add_pairs, in_register:
        monkeypatch.setattr(gpu.instructions, stand_in.__name__, stand_in)
