"""Objects with Python's buffer protocol in place of tensors."""

import ctypes
import subprocess
import sys

import numpy as np
import pytest
import torch

from anyshard import _native
from tests.native.parts import (
    HEAD_DIM,
    HIDDEN,
    KERNELS,
    cache,
    floats,
    linear,
    mlp,
    model,
    norm,
    packed,
    step,
    weight_format,
)


def read_only(array):
    return np.frombuffer(array.tobytes(), array.dtype).reshape(array.shape)


def multiply(x, out=None, convert=np.asarray):
    out = np.empty((3, 19), np.float32) if out is None else out
    arrays = {name: convert(array) for name, array in packed(70, 19).items()}
    KERNELS.multiply(weight_format(70, 19), x, bias=convert(floats(19)), out=out, **arrays)
    return out


@pytest.mark.parametrize("convert", [np.asarray, read_only, memoryview, np.ctypeslib.as_ctypes])
def test_buffers_give_what_tensors_give(convert):
    expected = multiply(torch.from_numpy(floats(3, 70)), torch.empty(3, 19), torch.from_numpy)
    assert np.array_equal(multiply(convert(floats(3, 70)), convert=convert), expected)


def test_a_model_keeps_its_mapped_weights_alive(tmp_path):
    def mapped(name, array):
        np.save(tmp_path / name, array)
        return np.load(tmp_path / f"{name}.npy", mmap_mode="r")

    native = model(
        mlp(down_proj=linear(70, HIDDEN, **{name: mapped(name, each) for name, each in packed(70, HIDDEN).items()}))
    )
    assert np.array_equal(step(native, cache(0)), step(model(mlp()), cache(0)))


def test_a_buffer_is_pinned_for_as_long_as_it_is_held():
    memory = bytearray(4 * HIDDEN)
    native = model(final_norm=norm(weight=memoryview(memory).cast("f")))
    with pytest.raises(BufferError):
        memory.clear()
    del native
    memory.clear()


@pytest.mark.parametrize(
    ("bad", "problem"),
    [
        (floats(3, 70).astype(np.float64), "must be float32"),
        (floats(3, 70).astype(np.dtype(np.float32).newbyteorder()), "must be float32"),
        (bytes(840), "must be float32"),
        ((ctypes.py_object * 105)(), "objects"),
        (floats(70, 3).T, "not contiguous"),
        (floats(210)[::-1], "not contiguous"),
        (np.broadcast_to(np.float32(1), 210), "not contiguous"),
        (np.frombuffer(bytearray(841), np.float32, offset=1), "not aligned"),
        (floats(209), "does not fit"),
    ],
)
def test_a_bad_buffer_is_refused(bad, problem):
    with pytest.raises(ValueError, match=f"the input .*{problem}"):
        multiply(bad)


def test_whatever_is_written_must_be_writable():
    form, keys = weight_format(32, 16), floats(2, 3, HEAD_DIM)
    codes, scales, column_scales = packed(32, 16).values()
    weights, grid, index = floats(32, 16), floats(16), np.zeros(1, np.int64)
    feedback = {"weights": weights, "targets": weights, "shares": floats(32, 32), "costs": floats(32), "trials": 1}
    feedback |= {"rounded": weights.copy(), "codes": np.zeros(32 * 16, np.int32), "scales": grid.copy()}
    uses = [
        (floats(3, 19), lambda out: multiply(floats(3, 70), out)),
        (grid, lambda out: KERNELS.multiply_grouped(form, floats(1, 32), codes, scales, index, index, out)),
        (floats(1), lambda out: KERNELS.multiply_wide(floats(1, 32), column_scales, True, out)),
        (weights, lambda out: KERNELS.decode(form, codes, scales, 0, out)),
        (weights, lambda out: KERNELS.rotate(form, out, column_scales)),
        (codes, lambda out: KERNELS.pack(form, np.zeros(128, np.int32), out)),
        (grid, lambda out: KERNELS.fit(form, weights, out, codes.copy())),
        (codes, lambda out: KERNELS.encode(form, weights, read_only(grid), out)),
        *(
            (feedback[name], lambda out, name=name: KERNELS.feed_back(form, **feedback | {name: out}))
            for name in ("rounded", "codes", "scales")
        ),
        (floats(2, HIDDEN), lambda out: step(inputs=read_only(floats(3, HIDDEN)), out=out)),
        (
            floats(HIDDEN),
            lambda out: _native.finish(KERNELS, model(), residual=floats(HIDDEN), out=out, threads=1, peers=None),
        ),
        (keys, lambda out: cache().read(0, [0], 0, out, keys.copy())),
        (keys, lambda out: cache().read(0, [0], 0, keys.copy(), out)),
    ]
    for array, use in uses:
        use(array.copy())
        with pytest.raises(ValueError, match="read-only"):
            use(read_only(array))
    cache().write(0, [0], 0, read_only(keys), read_only(keys))


WITHOUT_TORCH = """
import array, importlib.util, sys
spec = importlib.util.spec_from_file_location("_native", sys.argv[1])
native = importlib.util.module_from_spec(spec)
spec.loader.exec_module(native)
kernels = native.load_kernel_sets()["portable"].with_threads(2)
options = {"temperature": 0.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0, "draw": 0.0}
assert native.sample(kernels, array.array("f", [1, 3, 2]), **options) == 1
try:
    native.sample(kernels, [1.0], **options)
except TypeError as error:
    print(error)
assert "torch" not in sys.modules and "numpy" not in sys.modules
import torch
assert native.sample(kernels, torch.arange(3.0), **options) == 2
"""


def test_the_module_does_not_import_torch_but_finds_it_later():
    done = subprocess.run([sys.executable, "-c", WITHOUT_TORCH, _native.__file__], capture_output=True, text=True)
    assert done.returncode == 0 and "must be a tensor or a buffer" in done.stdout, done.stderr
